import json

import numpy as np
import pytest

from rankd_training.evaluate.metrics import auc, auc_interval
from tests.processes import rankd
from tests.sites import write_site

BROKEN = """
from rankd_training.models.network import Network

class Broken(Network):
    def forward(self, fields):
        return 1 / 0
"""


def test_one_models_failure_leaves_the_others_in_the_table_and_the_plot(tmp_path):
    write_site(tmp_path, requests=1500)
    (tmp_path / "mine.py").write_text(BROKEN)
    text = (tmp_path / "rankd.toml").read_text().split("[models.main]")[0]
    (tmp_path / "rankd.toml").write_text(text + '[models.a]\ntype = "mine:Broken"\n[models.b]\ntype = "lr"\nepochs = 2')
    rows = {row["model"]: row for row in json.loads(rankd("compare", "--json", "--plot", "p.svg", cwd=tmp_path).stdout)}
    assert rows["a"]["error"] == "ZeroDivisionError: division by zero"
    ours, trees = rows["b"], rows["LightGBM"]
    assert (ours["rows"], trees["rows"], trees["rela_impr"]) == (1500, 1500, 0)
    assert ours["auc_interval"][0] < ours["auc"] < ours["auc_interval"][1]
    assert ours["rela_impr"] == pytest.approx((ours["auc"] - 0.5) / (trees["auc"] - 0.5) - 1)
    assert ours["latency_ms"] > 0 < ours["bundle_mb"]
    assert ">b</text>" in (tmp_path / "p.svg").read_text()
    assert not (tmp_path / "models_store").exists()


def test_the_interval_is_as_wide_as_fresh_samples_vary_and_copies_do_not_narrow_it():
    random = np.random.default_rng(0)
    labels = (random.random((400, 1000)) < 0.2).astype(int)
    scores = labels + random.normal(size=labels.shape)
    low, high = auc_interval(labels[0], scores[0], np.arange(1000))
    assert high - low == pytest.approx(2 * 1.96 * np.std(list(map(auc, labels, scores, strict=True))), rel=0.15)
    assert auc_interval(*(x.repeat(3) for x in (labels[0], scores[0], np.arange(1000)))) == pytest.approx((low, high))
