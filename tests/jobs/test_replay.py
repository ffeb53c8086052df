import json

import numpy as np
import polars as pl
import pytest

from rankd.clock import DAY, HOUR
from rankd_training.config import Config
from rankd_training.demo.simulator import NewsSite
from rankd_training.jobs.replay import replay
from rankd_training.online import loop
from tests.processes import rankd
from tests.sites import END

EVERY = 12 * HOUR


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    NewsSite(END, users=60, articles=200).write(folder := tmp_path_factory.mktemp("log"), 1500)
    (folder / "rankd.toml").write_text((folder / "rankd.toml").read_text().replace("[128, 64]", "[32]\ndim = 8"))
    return folder, pl.read_csv(folder / "events.csv", try_parse_dates=True)


def replayed(logged, events, **options):
    folder = logged[0]
    events.write_csv(folder / "events.csv")
    result = replay(Config(folder / "rankd.toml"), EVERY, predictions=folder / "scores.parquet", **options)
    return result, pl.read_parquet(folder / "scores.parquet")


@pytest.fixture(scope="module")
def whole(logged):
    return replayed(logged, logged[1])


def test_the_predictions_hold_every_row_after_the_first_model(logged, whole):
    times = logged[1]["timestamp"].dt.epoch("ms")
    assert len(whole[1]) == (times >= ((times[0] + 300_000) // EVERY + 1) * EVERY).sum()
    assert whole[0]["test"]["all"]["request_auc"] > 0.6


@pytest.mark.parametrize("change", ["deleted", "changed"])
def test_what_happens_after_a_moment_changes_no_earlier_prediction(logged, whole, change):
    earlier, later = logged[1][:12_010], logged[1][12_010:]
    later = later.with_columns(clicked=1 - pl.col("clicked"), item_id=pl.col("item_id").reverse(), user_id=pl.lit("x"))
    _, scores = replayed(logged, earlier if change == "deleted" else pl.concat([earlier, later]))
    count = len(whole[1]) - len(later)
    assert scores["score"][:count].to_list() == whole[1]["score"][:count].to_list()


def test_labels_shuffled_within_each_request_cannot_be_learned(logged):
    order = pl.Series(np.random.default_rng(0).random(len(logged[1])))
    events = logged[1].with_columns(order=order).with_columns(pl.col("clicked").sort_by("order").over("request_id"))
    assert replayed(logged, events)[0]["test"]["all"]["request_auc"] == pytest.approx(0.5, abs=0.02)


def test_stage_one_meets_ids_as_they_were_served_and_leaves_the_table_alone(logged, monkeypatch):
    seen, learn = [], loop.Trainer.learn

    def watched(trainer, stage, groups, *arguments):
        before, field = trainer.table.weights.clone(), trainer.schema.side("item")[0]
        unknown, loss = trainer.batches.unknown_rate(field, groups), learn(trainer, stage, groups, *arguments)
        seen.append((stage is trainer.first, unknown > 0, trainer.table.weights.equal(before)))
        return loss

    monkeypatch.setattr(loop.Trainer, "learn", watched)
    replayed(logged, logged[1])
    assert seen[:12] == [(False, False, False)] * 12
    assert seen[-4:] == [(True, True, True), (False, False, False)] * 2


def test_the_command_takes_its_switches(logged, whole):
    logged[1].write_csv(logged[0] / "events.csv")
    switches = [
        word for name in ("counters", "two-stages", "id-dropout", "history", "gate") for word in ("--without", name)
    ]
    times = "--learn-until", END - 12 * DAY, "--report-from", "2023-11-10"
    result = json.loads(rankd("replay", "--every", "12h", "--json", *switches, *times, cwd=logged[0]).stdout)
    assert result["periods"] == {"published": 4}
    assert (
        result["test"]["all"]["rows"]
        == (logged[1]["timestamp"].dt.day() >= 10).sum() - (logged[1]["timestamp"].dt.month() == 10).sum()
    )
    assert "expected a duration" in rankd("replay", "--every", "hour", cwd=logged[0], check=False).stderr
