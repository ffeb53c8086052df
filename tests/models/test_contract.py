"""Every model must pass these tests: it learns, exports, checkpoints and serves in the same way."""

from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import torch

from rankd.bundles.bundle import Bundle
from rankd.errors import RankdError
from rankd_training.evaluate.metrics import auc
from rankd_training.fit.stage import tensors
from rankd_training.fit.states import restore_trainer, trainer_state
from rankd_training.models import NETWORKS
from rankd_training.online.candidates import InMemoryCandidates
from rankd_training.online.loop import OnlineLoop, Period
from rankd_training.online.two_stages import split_stages
from tests.processes import eventually, service
from tests.sites import EVERY_TYPE, fitted, write_files, write_site

OWN = """
from rankd_training.layers.pairs import FieldPairs, inner
from rankd_training.models.network import FieldsConfig, OverFields

class Dots(OverFields):
    Config = FieldsConfig

    def interact(self, fields, user, item):
        return FieldPairs(self.users, self.items).map(user, item, inner).total()
"""
SETTINGS = {name: f'type = "{name}"\n' for name in NETWORKS} | {"own": 'type = "own_model:Dots"\n'}
SETTINGS |= {
    "wide_deep": 'type = "wide_deep"\ncrosses = [["user_id", "item_id"]]\n',
    "gbdt_lr": 'type = "gbdt_lr"\ntrees = 30\nleaves = 15\n',
    "options": 'type = "deepfm"\nres_embedding = ["section", "topics"]\nembedding_mb = 0.03\n',
    "pnn_outer": 'type = "pnn"\nproduct = "outer"\n',
    "odd_width": 'type = "fibinet"\nsqueeze = "mean"\ndim = 7\n',
    "dcn_1": 'type = "dcn"\nversion = 1\n',
    "cross_all": 'type = "cross"\npairs = "all"\nproduct = "field_aware"\n',
}
SEQUENCES = "din", "dien", "dsin", "mind"


def config_of(folder, text, name, more, **files):
    (folder / "own_model.py").write_text(OWN)
    kind = SETTINGS[name].split('"')[1]
    small = "hidden = [32]\n" * (kind in NETWORKS and "hidden" in NETWORKS[kind].Config.model_fields)
    return write_files(folder, f"{text}[models.{name}]\n{SETTINGS[name]}{small}{more}", **files)


@pytest.mark.parametrize("name", [name for name in SETTINGS if name not in ("options", "odd_width")])
def test_it_learns_a_signal_that_needs_its_mechanism(tmp_path, name):
    """A user likes the items of their own parity. No item is better than another, but for `lr`.

    The sequence models get no user id and meet new users, so only the history can tell them.
    """
    random, rows = np.random.default_rng(0), 4000
    user = np.arange(rows) // 20 if name in SEQUENCES else random.integers(10, size=rows)
    item = random.integers(10, size=rows)
    events = {"user_id": user, "item_id": item, "clicked": item % 2 == (0 if name == "lr" else user % 2)}
    text = '[data]\nevents = "events.csv"\nlabel = "clicked"\n[features.item]\nitem_id = "category"\n'
    if name in SEQUENCES:
        events["timestamp"], text = np.arange(rows) * 100, f"{text}[history]\nlength = 5\n[counters]\nenabled = false\n"
    else:
        text += '[features.user]\nuser_id = "category"\n'
    config = config_of(tmp_path, text, name, "epochs = 3\nbatch_size = 64", events=pl.DataFrame(events).write_csv())
    model = fitted(config, name)
    assert (
        auc(model.samples.labels[model.samples.rows_of(model.split.test)], model.trainer.scores(model.split.test)) > 0.9
    )


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    write_site(folder := tmp_path_factory.mktemp("family"), requests=150)
    with service(models=folder / "models", store=folder / "store.sqlite", precision="float32") as http:
        yield SimpleNamespace(folder=folder, http=http)


@pytest.fixture(scope="module", params=SETTINGS)
def model(request, served):
    text = EVERY_TYPE.split("[models.main]")[0].replace("enabled = false", "enabled = true")
    config = config_of(served.folder, text, request.param, "epochs = 1\nembedding_learning_rate = 0.05")
    return fitted(config, request.param, served.folder / "models")


def request(model, candidates, entries):
    rows = np.random.default_rng(0).integers(len(model.samples.rows), size=(1, candidates))
    lengths = model.samples.histories.lengths(np.arange(len(model.samples)))
    inputs = model.trainer.batches.inputs(np.argmax(lengths, keepdims=True), rows)
    for name in [name for name in inputs if name.startswith("history")]:
        assert inputs[name].shape[1] == 6
        inputs[name] = inputs[name][:, : max(1, entries)] * (entries > 0 or name != "history.mask")
    return inputs


def in_torch(model, inputs):
    with torch.no_grad():
        return model.trainer.scorer(model.trainer.whole_table(), tensors(inputs)).numpy()[:, :, 0]


def test_onnx_equals_torch(model):
    graph = Bundle(model.path, allow_int8=False).graph
    for inputs in (request(model, candidates, entries) for candidates in (1, 7, 500) for entries in (0, 1, 6)):
        np.testing.assert_allclose(graph.heads(inputs)[:, :, 0], in_torch(model, inputs), rtol=0, atol=1e-5)
    assert graph.heads(inputs)[:, :, 0].std() > 1e-3


def test_a_score_depends_on_neither_the_other_candidates_nor_padding(model):
    short, padded = request(model, 40, 2), request(model, 40, 6)
    if "history.mask" in padded:
        padded["history.mask"][:, 2:] = 0
    few = {name: array[:, [9, 3]] if name.startswith("item") else array for name, array in padded.items()}
    np.testing.assert_allclose(in_torch(model, few), in_torch(model, short)[:, [9, 3]], rtol=0, atol=1e-6)


def test_equal_candidates_tie_exactly_wherever_they_stand(model):
    inputs = request(model, 30, 6)
    for graph in (Bundle(model.path).graph, Bundle(model.path, allow_int8=False).graph):
        for k in range(30):
            same = {name: x[:, [k] * (k + 2)] if name.startswith("item") else x for name, x in inputs.items()}
            assert len(np.unique(graph.heads(same))) == 1


def test_it_takes_a_two_stage_step_from_its_checkpoint(model):
    trainer = restore_trainer(trainer_state(model.trainer))
    trainer.use(model.samples)
    split_stages(trainer)
    before, known = trainer.scores(model.split.test), len(trainer.table.vocabulary)
    np.testing.assert_array_equal(before, model.trainer.scores(model.split.test))
    period = Period(model.samples, model.split.later, model.split.later[:0])
    loop = OnlineLoop.after_fit(trainer, model.split.train)
    assert loop.gate(loop.fit(period), InMemoryCandidates()).outcome == "published"
    assert len(trainer.table.vocabulary) > known
    assert np.abs(trainer.scores(model.split.test) - before).max() > 1e-4


def test_it_answers_over_http_for_known_and_unknown_ids(model, served):
    body = {"model": model.path.parent.name, "user_id": "stranger", "candidates": ["never", "a100", "seen"]}
    eventually(lambda: served.http.post("/v1/rank", json=body).json().get("version") == model.version)
    for history in ([], ["a100", "unheard of"]):
        items = served.http.post("/v1/rank", json=body | {"history": history}).json()["items"]
        scores = {item["id"]: item["score"] for item in items}
        assert 0 < scores["never"] == pytest.approx(scores["seen"], abs=1e-7) != scores["a100"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('type = "dien"', "is to read a history, but the events have no column"),
        ('type = "wide_deep"\ncrosses = [["item_id", "itemid"]]', 'did you mean "item_id"'),
        ('type = "absent:Net"', "cannot be imported: No module named 'absent'"),
        ('type = "json:loads"', "not a subclass"),
    ],
)
def test_a_model_that_cannot_apply_is_refused_with_the_reason(tmp_path, settings, message):
    text = '[data]\nevents = "events.csv"\nlabel = "y"\n[features.item]\nitem_id = "category"\n[models.main]\n'
    with pytest.raises(RankdError, match=message):
        fitted(write_files(tmp_path, text + settings, events="item_id,y\n" + "a,1\nb,0\n" * 50))
