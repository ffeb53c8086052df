import shutil

import numpy as np
import polars as pl
import pytest
import torch

from rankd import RankdError, Ranker
from rankd_training.config import Config
from rankd_training.evaluate.report import report
from rankd_training.fit.calibration import calibrate, sigmoid
from rankd_training.fit.table import EmbeddingTable
from rankd_training.jobs.load import load
from rankd_training.jobs.train import train
from tests.sites import EVERY_TYPE, fitted, write_files, write_site

FLAT = """
[data]
events = "events.csv"
{data}
[features.item]
item_id = "category"
{more}
[models.main]
hidden = [16]
"""


def trained_on(folder, events, data='label = "clicked"', more=""):
    config = write_files(folder, FLAT.format(data=data, more=more), events=pl.DataFrame(events).write_csv())
    return train(config, force=True, predictions=folder / "scores.parquet")


def scores_of(folder, candidates, **request):
    with Ranker(folder / "models_store", folder / "store.sqlite", precision="float32") as ranker:
        return {item.id: item.score for item in ranker.rank(candidates, **request).items}


@pytest.mark.parametrize("name", ["main", "din"])
def test_a_model_beats_popularity_on_new_items_and_is_calibrated(site, name):
    config = Config(site.config.path)  # the shared models stop halfway, where rounding alone moves the AUC by 0.02
    config.models[name] = config.models[name].model_copy(update={"epochs": 8})
    model = fitted(config, name)
    table = report(model.samples, model.split, model.trainer.heads(model.split.test))
    assert table["unknown_items"]["auc"] > 0.65 > table["popularity"]["auc"]
    assert table["all"]["calibration"] == pytest.approx(1, abs=0.2)


def test_a_seeded_run_repeats(site):
    first, again = site.trained["din"], fitted(site.config, "din")
    assert np.array_equal(first.trainer.scores(first.split.test), again.trainer.scores(again.split.test))


def test_changing_everything_after_a_moment_changes_no_earlier_prediction(tmp_path):
    write_site(tmp_path / "a", requests=600)
    write_files(tmp_path / "a", EVERY_TYPE.replace("enabled = false", 'fields = ["section"]'))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    events = pl.read_csv(tmp_path / "b/events.csv")
    later = events[5700:].with_columns(
        clicked=1 - pl.col("clicked"),
        item_id=pl.col("item_id").reverse() + "x",
        user_id=pl.col("user_id").reverse(),
        retrieval=pl.col("retrieval") * 1e6,
        query=pl.lit("many words that no earlier row has ever had in its query"),
    )
    pl.concat([events[:5700], later]).write_csv(tmp_path / "b/events.csv")
    scores = []
    for folder in (tmp_path / "a", tmp_path / "b"):
        train(Config(folder / "rankd.toml"), force=True, predictions=folder / "scores.parquet")
        scores.append(pl.read_parquet(folder / "scores.parquet")["score"].to_numpy())
    np.testing.assert_allclose(scores[0][:300], scores[1][:300], rtol=0, atol=1e-6)
    assert np.abs(scores[0][300:] - scores[1][300:]).mean() > 0.01


@pytest.mark.parametrize("kind", ["fibinet", "din"])
def test_the_history_alone_can_tell_a_users_taste(tmp_path, kind):
    random = np.random.default_rng(0)
    user, item = np.arange(8000) // 20, random.integers(20, size=8000)
    events = {"user_id": user, "item_id": item, "timestamp": np.arange(8000) * 100, "clicked": user % 2 == item % 2}
    config = FLAT.format(data='label = "clicked"', more="") + f'type = "{kind}"\nepochs = 5'
    result = train(write_files(tmp_path, config, events=pl.DataFrame(events).write_csv()), force=True)
    assert result["test"]["unknown_users"]["auc"] > 0.9


def test_position_is_not_taken_for_quality(tmp_path):
    random = np.random.default_rng(0)
    lucky = random.random(20_000) < 0.5  # the worse item, which is mostly shown on top
    position = np.where(random.random(20_000) < 0.85, ~lucky, lucky).astype(int)
    clicked = random.random(20_000) < sigmoid(0.5 - 2.5 * position - 0.7 * lucky)
    assert clicked[lucky].mean() > clicked[~lucky].mean()
    events = {"item_id": np.where(lucky, "lucky", "good"), "position": position, "clicked": clicked}
    trained_on(tmp_path, events, 'label = "clicked"\nposition = "position"')
    assert list(scores_of(tmp_path, ["lucky", "good"])) == ["good", "lucky"]


def test_an_unknown_item_scores_like_the_average_and_a_late_one_is_caught_up_on(tmp_path):
    random = np.random.default_rng(0)
    item = random.integers(40, size=10_000)
    item[9200::4] = 41
    events = {
        "item_id": item,
        "timestamp": np.arange(10_000),
        "clicked": random.random(10_000) < 0.1 + 0.7 * (item % 2),
    }
    trained_on(tmp_path, events)
    load(Config(tmp_path / "rankd.toml"), str(tmp_path / "store.sqlite"))
    assert list(scores_of(tmp_path, [0, 1, "never"])) == [1, "never", 0]  # decades later
    scores = scores_of(tmp_path, [0, 1, 41, "never", "seen"], timestamp=10_000)
    assert scores[0] + 0.15 < scores["never"] == scores["seen"] < scores[1] - 0.15
    assert scores[41] > scores["never"] + 0.02


def test_weights_count(tmp_path):
    events = {"item_id": ["a", "a", "b", "b"] * 1000, "clicked": [1, 0, 1, 0] * 1000, "w": [4, 1, 1, 4] * 1000}
    trained_on(tmp_path, events, 'label = "clicked"\nweight = "w"')
    assert scores_of(tmp_path, ["a", "b"]) == pytest.approx({"a": 0.8, "b": 0.2}, abs=0.06)


def test_a_log_of_clicks_alone_gets_negatives_and_says_so(tmp_path):
    random = np.random.default_rng(0)
    user = random.integers(30, size=3000)
    events = {"user_id": user, "item_id": user % 3 + 3 * random.integers(10, size=3000), "timestamp": np.arange(3000)}
    result = trained_on(tmp_path, events, "", '[features.user]\nuser_id = "category"')
    assert not result["probabilities"]
    assert result["test"]["all"]["request_auc"] > 0.75 > result["test"]["popularity"]["request_auc"]
    assert pl.read_parquet(tmp_path / "scores.parquet")["label"].mean() == pytest.approx(1 / 5, abs=0.01)


def test_a_flat_table_with_gaps_and_outliers_needs_no_ids(tmp_path):
    random = np.random.default_rng(0)
    x = random.normal(size=4000)
    events = pl.DataFrame({"x": np.where(x > 2.5, 1e30, np.where(x < -2.5, np.nan, x)), "c": "k", "clicked": x > 0})
    config = '[data]\nevents = "events.csv"\nlabel = "clicked"\n'
    config += '[features.context]\nc = "category"\n[features.item]\nx = "number"'
    assert train(write_files(tmp_path, config, events=events.write_csv()), force=True)["test"]["all"]["auc"] > 0.97
    assert list(scores_of(tmp_path, [{"id": k, "features": {"x": k}} for k in (-1, 1)])) == [1, -1]


def test_calibration_finds_a_planted_slope_and_offset():
    random = np.random.default_rng(0)
    logits = random.normal(0, 3, 50_000)
    labels = random.random(50_000) < sigmoid(0.5 * logits - 1)
    assert calibrate(logits, labels, np.ones(50_000)) == pytest.approx((0.5, -1), abs=0.03)
    assert calibrate(-logits, labels, np.ones(50_000))[0] > 0


def table_with(ids, counts):
    table = EmbeddingTable(3, [0, 1])
    table.admit(np.array(ids, np.uint64), np.array(counts, float), 1)
    return table


def test_the_penalty_is_once_for_each_distinct_id_over_its_frequency():
    table = table_with([10, 20, 30], [4, 1, 8])
    inputs, index = table.localise({"item.rows": np.array([[[5], [1], [3], [5]]], np.int32)})
    local = torch.cat([torch.zeros(3, 2), table.weights[index]])[inputs["item.rows"].ravel()]
    assert torch.equal(local, torch.stack([table.weights[2], torch.zeros(2), table.weights[0], table.weights[2]]))
    expected = 0.5 * table.weights * torch.tensor([[1 / 4], [0], [1 / 8]])
    table.step(index, torch.zeros(2, 2), 0.01, 0.5)
    torch.testing.assert_close(torch.tensor(table.state()["moments"][:, 0]), 0.1 * expected)  # Adam's first mean


def test_the_tables_step_is_adam_on_the_batchs_rows_alone():
    table = table_with([10, 20], [1, 1])
    row, other = table.weights[1].clone().requires_grad_(), table.weights[0].clone()
    adam = torch.optim.Adam([row], 0.01)
    for gradient in torch.randn(5, 2, generator=torch.Generator().manual_seed(0)):
        row.grad = gradient
        adam.step()
        table.step(torch.tensor([1]), gradient[None], 0.01, 0)
    table.admit(np.array([15], np.uint64), np.ones(1), 1)
    torch.testing.assert_close(table.weights[[0, 2]], torch.stack([other, row.detach()]))


def test_an_id_is_admitted_when_frequent_and_comes_back_clean_after_its_eviction():
    table, ids = EmbeddingTable(3, [0, 1]), np.array([10, 20], np.uint64)
    table.admit(ids, np.array([2.0, 3.0]), 3, period=1)
    assert table.vocabulary.ids.tolist() == [20]
    table.step(torch.tensor([0]), torch.ones(1, 2), 5.0, 0)
    table.admit(ids[:1], np.ones(1), 3, period=2)
    assert (table.evict(1), table.vocabulary.ids.tolist()) == (1, [10])
    table.admit(ids[1:], np.array([3.0]), 3, period=3)
    state = table.state()
    assert (state["counts"][1], state["steps"][1], state["moments"][1].any()) == (3, 0, False)
    assert np.abs(state["weights"][1]).max() < 0.1


def test_a_gpu_is_used_or_its_lack_is_named(tmp_path):
    write_site(tmp_path, requests=300)
    text = (tmp_path / "rankd.toml").read_text()
    config = write_files(tmp_path, text.replace("epochs = 4", 'epochs = 2\ndevice = "cuda"'))
    if torch.cuda.is_available():
        losses = [epoch["loss"] for epoch in fitted(config, models=tmp_path / "models_store").epochs]
        assert torch.cuda.max_memory_allocated() and losses[1] < losses[0]
    else:
        with pytest.raises(RankdError, match=r'device is "cuda", but torch .* finds no GPU'):
            fitted(config)
