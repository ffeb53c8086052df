import json

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from rankd.errors import RankdError
from rankd_training.jobs.evaluate import evaluate
from tests.loops import FILES, export
from tests.processes import rankd
from tests.sites import write_files


@pytest.fixture
def events():
    """The test rows are the last 400. A random ranker has scored nine rows in ten."""
    events = export(400)
    noise = np.random.default_rng(1).random(len(events))
    return events.with_columns(pl.when(pl.int_range(pl.len()) % 10 > 0).then(pl.Series(noise)).alias("Old Score"))


def test_both_rankers_are_measured_on_the_test_rows_that_have_a_score(tmp_path, events):
    write_files(tmp_path, FILES, events=events.sample(fraction=1, shuffle=True, seed=0).write_csv())
    result = json.loads(rankd("evaluate", "--scores", "old_score", "--json", cwd=tmp_path).stdout)
    labels, scores = events.tail(400).drop_nulls().select("clicked", "Old Score")
    assert (result["rankd"]["rows"], result["logged"]["rows"], result["rows_without_score"]) == (360, 360, 40)
    assert result["logged"]["auc"] == pytest.approx(roc_auc_score(labels, scores))
    assert result["logged"]["log_loss"] == pytest.approx(log_loss(labels, scores))
    low, high = result["auc_gain_interval"]
    assert 0 < low < result["rankd"]["auc"] - result["logged"]["auc"] < high
    assert sorted(path.name for path in tmp_path.iterdir()) == ["events.csv", "rankd.toml"]


def test_scores_that_are_no_probabilities_are_judged_by_their_order_alone(tmp_path, events):
    config = write_files(tmp_path, FILES, events=events.with_columns(oracle=pl.col("clicked") * 7 - 3).write_csv())
    logged = evaluate(config, "oracle")["logged"]
    assert (logged["auc"], logged["log_loss"], logged["calibration"]) == (1, None, None)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ("old_scoer", 'no column "old_scoer"'),
        ("user_id", "line 2: user_id is .* expected a number"),
        ("blank", "None of the 400 test rows"),
    ],
)
def test_a_column_without_scores_is_refused_with_the_reason(tmp_path, events, column, message):
    config = write_files(tmp_path, FILES, events=events.with_columns(blank=pl.lit(None, pl.String)).write_csv())
    with pytest.raises(RankdError, match=message):
        evaluate(config, column)
