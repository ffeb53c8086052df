import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from rankd_training.evaluate.metrics import auc, log_loss, measure


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(1, 9)), max_size=40))
def test_auc_and_log_loss_agree_with_scikit_learn(rows):
    labels, scores = np.array([(0, 5), (1, 5), *rows]).T
    assert auc(labels, scores / 10) == pytest.approx(metrics.roc_auc_score(labels, scores))
    assert log_loss(labels, scores / 10) == pytest.approx(metrics.log_loss(labels, scores / 10))


def test_a_worked_example():
    rows = pl.DataFrame(
        [
            (1, 1, 1, 0.9),
            (1, 1, 0, 0.1),
            (2, 2, 1, 0.2),
            (2, 2, 0, 0.4),
            (2, 3, 1, 0.6),
            (2, 3, 0, 0.4),
            (3, 4, 0, 0.4),
        ],
        ["user", "request", "label", "score"],
        orient="row",
    )
    found = measure(rows, requests=True)
    assert found["gauc"] == pytest.approx((2 * 1 + 4 * 0.5) / 6)  # user 3 has one class only
    assert found["request_auc"] == pytest.approx(2 / 3)
    assert found["calibration"] == pytest.approx(3.0 / 3)


def test_what_the_rows_cannot_tell_is_none():
    rows = pl.DataFrame({"user": [1], "request": [1], "label": [0], "score": [0.5]})
    assert {measure(part, requests=True)[name] for part in (rows, rows[:0]) for name in ("auc", "calibration")} == {
        None
    }


def test_ndcg_and_rmse_agree_with_scikit_learn_and_mrr_with_a_worked_example():
    labels, scores = (
        np.array([[0, 2, 1], [1, 0, 0], [0, 0, 0]]),
        np.array([[0.9, 0.5, 0.1], [0.8, 0.2, 0.3], [1, 2, 3]]),
    )
    rows = pl.DataFrame({"label": labels.ravel(), "score": scores.ravel(), "request": np.arange(9) // 3, "user": 0})
    found = measure(rows, requests=True, regression=True)
    assert found["ndcg"] == pytest.approx(metrics.ndcg_score(labels[:2], scores[:2]))
    assert found["rmse"] == pytest.approx(metrics.root_mean_squared_error(labels.ravel(), scores.ravel()))
    assert (found["mrr"], found["auc"]) == ((1 / 2 + 1) / 2, None)
