"""Several labels, regression, further histories, down-sampling, and the embedding options."""

import numpy as np
import polars as pl
import pytest

from rankd import RankdError, Ranker
from rankd.bundles.bundle import Bundle
from rankd.clock import HOUR
from rankd.features.formula import Formula
from rankd.settings import Settings
from rankd_training.jobs.load import load
from rankd_training.jobs.replay import replay
from rankd_training.jobs.score import score
from rankd_training.jobs.train import train
from tests.sites import fitted, samples_of, write_files

ROWS = 12_000
BASE = """
[data]
events = "events.csv"
label = "{label}"
{more}
[features.item]
item_id = "category"
[counters]
enabled = false
[models.main]
epochs = 4
batch_size = 128
{model}
"""
SMALL = 'type = "mlp"\nhidden = [16]\n'


def configured(folder, events, more="", model=SMALL, label="clicked", **files):
    text = BASE.format(label=label, more=more, model=model)
    return write_files(folder, text, events=pl.DataFrame(events).write_csv(), **files)


def ranked(folder, candidates, **request):
    with Ranker(folder / "models_store", folder / "store.sqlite", precision="float32") as ranker:
        return ranker.rank(candidates, **request).items


def funnel():
    """Item 0 is clicked most, item 1 is bought most, and item 2 brings the most money."""
    random = np.random.default_rng(0)
    item = random.integers(3, size=ROWS)
    clicked = random.random(ROWS) < np.take([0.6, 0.4, 0.2], item)
    bought = clicked & (random.random(ROWS) < np.take([0.1, 0.7, 0.5], item))
    spent = clicked * random.normal(np.take([100, 200, 900], item), 50)
    return {"item_id": item, "clicked": clicked, "purchase": bought, "spent": spent}


@pytest.mark.parametrize(
    ("after", "model"),
    [("", SMALL), ('after = "click"', SMALL + "keep_negatives = 0.3"), ("", 'type = "lr"\nkeep_negatives = 0.3')],
)
def test_each_head_finds_its_planted_rate_and_the_formula_ranks(tmp_path, after, model):
    more = f'[labels.purchase]\n{after}\n[labels.money]\ncolumn = "spent"\ntype = "regression"\n{after}'
    config = configured(tmp_path, funnel(), more, model + '\nscore = "purchase + click / 100"')
    result = train(config, predictions=tmp_path / "test.csv")
    assert result["test"]["label.purchase"]["auc"] > 0.65
    assert result["test"]["label.money"]["calibration"] == pytest.approx(1, abs=0.2)
    items = ranked(tmp_path, [0, 1, 2])
    assert [item.id for item in items] == [1, 2, 0]
    assert [item.scores["click"] for item in items] == pytest.approx([0.4, 0.2, 0.6], abs=0.05)
    assert [item.scores["purchase"] for item in items] == pytest.approx([0.28, 0.1, 0.06], abs=0.04)
    assert [item.scores["money"] for item in items] == pytest.approx([80, 180, 60], abs=30)
    assert items[0].score == pytest.approx(items[0].scores["purchase"] + items[0].scores["click"] / 100)
    settings = Settings(models=tmp_path / "models_store", precision="float32")
    score(config, settings, tmp_path / "events.csv", tmp_path / "all.csv")
    for file in ("test.csv", "all.csv"):
        row = pl.read_csv(tmp_path / file).filter(item_id=1).row(0, named=True)
        assert (row["score"], row["score_money"]) == pytest.approx((items[0].score, items[0].scores["money"]), rel=1e-5)


@pytest.mark.parametrize("model", [SMALL, 'type = "gbdt_lr"\ntrees = 20'])
def test_a_regression_predicts_in_the_labels_own_units(tmp_path, model):
    random = np.random.default_rng(0)
    item = random.integers(3, size=ROWS)
    events = {"item_id": item, "seconds": random.normal(5000 + 1000 * item, 100), "timestamp": np.arange(ROWS) * 3}
    config = configured(tmp_path, events, '[labels.seconds]\ntype = "regression"', model, "seconds")
    assert train(config)["test"]["all"]["rmse"] < 130
    assert [item.score for item in ranked(tmp_path, [0, 1, 2])] == pytest.approx([7000, 6000, 5000], abs=120)
    assert replay(config, HOUR)["test"]["all"]["rmse"] < 400


def test_a_files_label_is_masked_where_it_is_empty_or_its_window_is_open(tmp_path):
    events = {"item_id": "a", "clicked": [0, 1] * 5, "timestamp": np.arange(10) * 3600, "purchase": [None] + [1] * 9}
    _, _, samples = samples_of(configured(tmp_path, events, '[labels.purchase]\nwindow = "3h"'))
    assert np.isnan(samples.targets[:, 1]).tolist() == [True] + [False] * 6 + [True] * 3
    with pytest.raises(RankdError, match="its window never closes"):
        fitted(configured(tmp_path, events, '[labels.purchase]\nwindow = "7d"'))


def test_replay_learns_a_label_only_once_its_window_has_closed(tmp_path):
    events = pl.DataFrame(funnel()).with_columns(timestamp=1_700_000_000 + pl.int_range(ROWS) * 3)
    config = configured(tmp_path, events, '[labels.purchase]\nwindow = "4h"\nafter = "click"')
    replay(config, HOUR, predictions=tmp_path / "rows.parquet")
    given = pl.col("score_purchase") / pl.col("score_click")
    rows = pl.read_parquet(tmp_path / "rows.parquet").with_columns(
        given=given, hour=(pl.col("timestamp") - 1.7e9) / 3600
    )
    assert rows.filter(pl.col("hour") < 4)["given"].std() < 0.02
    found = rows.filter(pl.col("hour") > 9).group_by("item_id").agg(pl.mean("given")).sort("item_id")["given"]
    assert found[0] + 0.1 < found[2] < found[1]


def test_a_second_history_tells_what_clicks_cannot_and_is_served_as_trained(tmp_path):
    random = np.random.default_rng(0)
    user, item = np.arange(6000) // 20, random.integers(10, size=6000)
    events = {"user_id": user, "item_id": item, "timestamp": 1_700_000_000 + np.arange(6000) * 100}
    events |= {"clicked": random.random(6000) < 0.5, "cart": user % 2 == item % 2}
    config = configured(tmp_path, events, '[labels.cart]\n[history]\nlength = 5\nevents = ["click", "cart"]')
    result = train(config)
    assert result["test"]["label.cart"]["auc"] > 0.9
    load(config, str(tmp_path / "store.sqlite"))
    (tmp_path / "rows.csv").write_text("user_id,item_id\n7,3\n7,4\n")
    score(
        config,
        Settings(models=tmp_path / "models_store", precision="float32"),
        tmp_path / "rows.csv",
        tmp_path / "out.csv",
    )
    served = [item.scores["cart"] for item in sorted(ranked(tmp_path, [3, 4], user_id=7), key=lambda item: item.id)]
    assert served == pytest.approx(pl.read_csv(tmp_path / "out.csv")["score_cart"].to_list(), abs=1e-5)
    assert served[0] > 0.7 > 0.3 > served[1]


def test_res_embedding_gives_a_new_item_its_centre(tmp_path):
    events = {"item_id": np.arange(400) % 40, "kind": np.arange(400) % 2, "clicked": np.arange(400) % 2}
    text = BASE.format(label="clicked", more="", model=SMALL + 'res_embedding = ["kind"]')
    config = write_files(
        tmp_path, text.replace("[counters]", 'kind = "category"\n[counters]'), events=pl.DataFrame(events).write_csv()
    )
    trainer = fitted(config).trainer
    table, embedding, unknown = trainer.whole_table(), trainer.scorer.embedding, 1
    rows = trainer.batches.inputs(np.array([0]), np.array([[0, 1]]))["item.rows"]
    rows[:, :, 0] = unknown
    found = embedding(table, {"item.rows": table.new_tensor(rows).int()}).item[0, :, 0].detach()
    expected = table[rows[0, :, 1]] @ embedding.centres.matrices[0].detach() + table[unknown]
    np.testing.assert_allclose(found, expected, atol=1e-6)
    assert (found[0] - found[1]).abs().max() > 0.01


@pytest.mark.parametrize("model", [SMALL, 'type = "ffm"\n'])
def test_narrow_rows_fit_the_budget_and_score_as_in_torch(tmp_path, model):
    random = np.random.default_rng(0)
    item = random.zipf(1.2, 4000) % 2000
    events = {"item_id": item, "clicked": item % 2}
    trained = fitted(
        configured(tmp_path, events, model=model + "embedding_mb = 0.02"), models=tmp_path / "models_store"
    )
    stored = sum(np.load(trained.path / name).nbytes for name in ("embeddings.npy", "row_starts.npy"))
    assert 0.01e6 < stored <= 0.02e6 < trained.trainer.whole_table().nbytes / 2
    table = trained.trainer.table
    assert table.widths[table.counts.argmax()] == trained.trainer.config.dim > table.widths[table.counts.argmin()]
    found = trained.trainer.batches.heads(trained.split.test, Bundle(trained.path).graph.heads)
    np.testing.assert_allclose(found, trained.trainer.heads(trained.split.test), atol=1e-5)
    with pytest.raises(RankdError, match=r"values need 0\.00\d+ MB"):
        fitted(configured(tmp_path, events, model=model + "embedding_mb = 0.001"))


def test_a_formula_follows_arithmetic_and_stays_finite():
    heads = np.array([[0.25, 4.0], [0.0, -1.0]], np.float32)
    assert Formula("-a + max(b, 1) ** 0.5 / 2", "ab")(heads).tolist() == [0.75, 0.5]
    first, last = Formula("sqrt(b) / a", "ab")(heads)
    assert (first, last) == (8, np.finfo(np.float32).min)


@pytest.mark.parametrize(
    ("more", "model", "message"),
    [
        ("[labels.purchase]", 'score = "purchas"', 'no label "purchas"; did you mean "purchase"'),
        ("", "score = \"open('x')\"", "cannot be in a formula"),
        ("", 'score = "click *"', "invalid syntax"),
        ("[labels.refund]", "", 'no column "refund"'),
        ("[labels.impression]", "", "expected an event type"),
        ('[labels.clicked]\nwindow = "1h"', "", "is the main label"),
        ("", 'res_embedding = ["genre"]', 'res_embedding has "genre"'),
    ],
)
def test_a_task_that_cannot_be_is_refused_with_the_reason(tmp_path, more, model, message):
    with pytest.raises(RankdError, match=message):
        fitted(configured(tmp_path, funnel(), more, model))


def test_an_outage_of_a_late_label_is_not_learned(tmp_path):
    events = pl.DataFrame(funnel()).with_columns(timestamp=1_700_000_000 + pl.int_range(ROWS) * 3)
    events = events.with_columns(pl.col("purchase") & (pl.int_range(ROWS) < 4000))
    replay(
        configured(tmp_path, events, '[labels.purchase]\nwindow = "1h"'), HOUR, predictions=tmp_path / "rows.parquet"
    )
    assert pl.read_parquet(tmp_path / "rows.parquet").filter(item_id=1)["score_purchase"][-1] > 0.1
