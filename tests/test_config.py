from pathlib import Path

import pytest

from rankd.errors import RankdError
from rankd_training.config import Config
from rankd_training.jobs.train import train
from tests.sites import write_files

BASE = '[data]\nevents = "events.csv"\nlabel = "clicked"\n[features.item]\nitem_id = "category"\n'
EVENTS = "item_id,clicked\n" + "a,1\nb,0\n" * 20


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE + "[models.main]\nhiden = [4]", 'models.main has no setting "hiden"; did you mean "hidden"?'),
        (BASE + '[models.main]\ntype = "fibinett"', 'did you mean "fibinet"?'),
        (BASE + "[models.main]\ndim = 0", "models.main.dim is 0"),
        (BASE + '[models."../up"]', "cannot name a model"),
        (BASE + '[models.main]\ntype = "din"', 'is to read a history, but the events have no column "user_id"'),
        (BASE + 'clicked = "category"', "cannot be a feature"),
        (BASE + 'x = "float"', "features.item.x.type is 'float'"),
        (BASE + 'x = { type = "number", separator = "|" }', '"separator" is for fields of type tags'),
        (BASE + 'itemid = "category"', 'has no column "itemid", which features.item needs; did you mean "item_id"?'),
        (BASE + '[history]\nfields = ["genres"]', 'history.fields has "genres"'),
        (BASE + "[featurs.user]", 'did you mean "features"?'),
        (BASE + "x = ", "rankd.toml: Invalid value"),
        (BASE.replace("label =", 'label_delay = "soon"\nlabel ='), "expected a duration"),
        (BASE.replace("label =", 'timestamp = "ts"\nlabel ='), 'has no column "ts"'),
        (BASE.replace("events.csv", "absent.csv"), "absent.csv: no such file"),
    ],
)
def test_a_mistake_is_named_before_training(tmp_path, text, message):
    with pytest.raises(RankdError) as caught:
        train(write_files(tmp_path, text, events=EVENTS))
    assert message in str(caught.value)
    assert not (tmp_path / "models_store").exists()


@pytest.mark.parametrize("path", sorted((Path(__file__).parents[1] / "examples").glob("*.toml")), ids=lambda p: p.name)
def test_the_examples_are_valid(path):
    assert Config(path).model_name(None) == "main"


def test_a_snapshot_from_after_the_events_is_not_trained_on_as_blanks(tmp_path):
    text = BASE.replace("label =", 'items = "items.csv"\nlabel =') + 'kind = "category"\n[models.main]\nhidden = [4]'
    items = "item_id,kind,updated_at\na,x,2024-05-18\nb,y,2024-05-18\n"
    timed = "item_id,clicked,timestamp\n" + "".join(f"a,{k % 2},{k}\n" for k in range(40))
    with pytest.raises(RankdError, match='no value of "kind" was known'):
        train(write_files(tmp_path, text, events=timed, items=items))
    assert train(write_files(tmp_path, text, events=EVENTS, items=items))["version"]
