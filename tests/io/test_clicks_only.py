import pytest

from rankd.errors import RankdError
from rankd_training.config import Config
from rankd_training.jobs.check import check
from rankd_training.jobs.init import init
from rankd_training.jobs.load import load
from rankd_training.online.checkpoint import Checkpoint
from rankd_training.samples.data_files import read_log
from tests.sites import write_files

CONFIG = '[data]\nevents = "events.csv"\n{data}\n[features.item]\nitem_id = "category"\n{more}'


def project(folder, name, values, data="", more=""):
    rows = "".join(f"u{k % 3},{k % 7},{k},{values[k % len(values)]}\n" for k in range(40))
    text = CONFIG.format(data=data, more=more)
    return write_files(folder, text, events=f"user_id,item_id,timestamp,{name}\n{rows}")


@pytest.mark.parametrize(
    ("name", "values", "more"),
    [
        ("clicked", "01", ""),
        ("clicked", "01", 'clicked = "category"'),
        ("won", ["True", "False"], ""),
        ("won", ["1", ""], ""),
        ("outcome", ["-1", "1"], ""),
        ("userRating", ["1", "3.5", "5"], ""),
        ("action", ["view", "click"], ""),
    ],
)
def test_a_column_that_looks_like_a_label_must_be_explained(tmp_path, name, values, more):
    for job in (check, lambda config: load(config, str(tmp_path / "store.sqlite"))):
        with pytest.raises(RankdError, match=f'label = "{name}".*clicks_only = true'):
            job(project(tmp_path, name, values, more=more))
    assert read_log(project(tmp_path, name, values, "clicks_only = true", more)).events.roles["label"].sum() == 40


@pytest.mark.parametrize(
    ("name", "values", "more"),
    [
        ("device", ["phone", "desk"], ""),
        ("clicked", "1", ""),
        ("mobile", "01", '[features.context]\nmobile = "category"'),
        ("bought", "01", "[labels.bought]"),
    ],
)
def test_a_plain_file_of_clicks_needs_no_setting(tmp_path, name, values, more):
    assert read_log(project(tmp_path, name, values, more=more)).events.roles["label"].sum() == 40


def test_clicks_only_and_a_label_exclude_each_other(tmp_path):
    with pytest.raises(RankdError, match="keep one"):
        project(tmp_path, "clicked", "01", 'label = "clicked"\nclicks_only = true')


@pytest.mark.parametrize(("values", "asked"), [(["phone", "desk"], False), ("01", True)])
def test_init_writes_clicks_only(tmp_path, values, asked):
    project(tmp_path, "device", values)
    init(path := tmp_path / "new.toml", {"events": str(tmp_path / "events.csv")}, {}, clicks_only=asked)
    assert Config(path).data.clicks_only


def test_saying_clicks_only_asks_for_no_refit(tmp_path):
    configs = [project(tmp_path, "device", "ab", data) for data in ("", "clicks_only = true")]
    before, after = (Checkpoint(tmp_path, config, "main")._recipe() for config in configs)
    assert before == after
