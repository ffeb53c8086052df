"""What a model reads, given its config."""

import json

import polars as pl
import pytest

from rankd.clock import DAY
from rankd.errors import RankdError
from rankd_training.io.event_tables import EventTable
from rankd_training.online.checkpoint import Checkpoint
from rankd_training.samples.data_files import read_log
from rankd_training.samples.schemas import model_schema
from tests.loops import CONFIG, FILES, Shop, export
from tests.processes import rankd
from tests.sites import EVERY_TYPE, write_files

COUNTING = EVERY_TYPE.replace("enabled = false", 'fields = ["section"]')


def schema(folder, without):
    return model_schema(write_files(folder, f"{COUNTING}[models.x]\nwithout = {without}"), "x")


def test_a_feature_that_is_left_out_reaches_the_model_by_no_route(tmp_path):
    assert schema(tmp_path, []).model_dump_json().count('"section"') == 4
    found = schema(tmp_path, ["section", "age"])
    assert '"section"' not in found.model_dump_json() and '"age"' not in found.model_dump_json()
    assert (found.counters, found.history_fields, found.affinity_fields) == (1, ("item_id", "topics"), ("topics",))


@pytest.mark.parametrize(
    ("name", "expected"),
    [("counters", (0, (), 6)), ("user-counters", (2, (), 6)), ("history", (2, ("impression", "click"), 0))],
)
def test_a_model_can_do_without_a_live_feature(tmp_path, name, expected):
    found = schema(tmp_path, [name])
    assert (found.counters, found.user_counters, found.history_length) == expected


def test_a_misspelt_or_needed_feature_is_refused(tmp_path):
    with pytest.raises(RankdError, match=r'models.x.without has "sectoin"; did you mean "section"'):
        schema(tmp_path, ["sectoin"])
    with pytest.raises(RankdError, match="cannot do without its history"):
        model_schema(write_files(tmp_path, COUNTING + 'without = ["history"]'), "din")


def test_impressions_are_not_counted_for_users_where_clicks_are_the_rows(tmp_path):
    config = write_files(tmp_path, CONFIG.replace("[data]", "[data]\nclicks_only = true"))
    assert model_schema(config, "main").user_counters == ("click",)


def test_leaving_a_feature_out_of_a_model_that_is_learning_refits_it(tmp_path):
    shop = Shop(tmp_path)
    shop.hour(100)
    shop.retrain()
    shop.configure(CONFIG + 'without = ["user_id"]')
    shop.hour(100)
    version = shop.retrain()[-1]["version"]
    assert '"name": "user_id"' not in (shop.settings.models / "main" / version / "manifest.json").read_text()


def test_only_turning_the_users_counters_off_asks_for_a_refit(tmp_path):
    shop, off = Shop(tmp_path), CONFIG + "[counters]\nuser = false"

    def goes_on_with(text):
        shop.configure(text)
        return Checkpoint(tmp_path / ".rankd", shop.config, "main").load()[0] is not None

    shop.hour(100)
    shop.retrain()
    assert not goes_on_with(off)
    shop.retrain()
    assert goes_on_with(off) and goes_on_with(CONFIG)
    notes = json.loads(rankd("status", "--json", cwd=tmp_path, store=shop.settings.store, check=False).stdout)["notes"]
    assert any("gains them at its next refit" in note for note in notes)


def test_the_rows_of_a_scored_file_are_no_impressions_unless_they_have_labels(tmp_path):
    log = read_log(write_files(tmp_path, FILES, events=export(20).write_csv()))
    later = log.events.roles.with_columns(pl.col("time") + DAY)
    assert len(log.impressions(EventTable(log.events.table, later.drop("label")))) == 200
    assert len(log.impressions(EventTable(log.events.table, later))) == 400
