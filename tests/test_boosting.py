import subprocess
import sys

import numpy as np
import pytest

from rankd.errors import RankdError
from rankd_training.boosting import LightGbmDataset, boosted_trees
from tests.sites import EVERY_TYPE, write_files, write_site

COMPARE = """
import sys
from pathlib import Path

from rankd_training.config import Config
from rankd_training.jobs.compare import compare

print(sorted((row["type"], row["error"]) for row in compare(Config(Path("rankd.toml")))))
print("torch" in sys.modules, "lightgbm" in sys.modules)
"""


def test_lightgbm_never_shares_a_process_with_torch(tmp_path):
    write_site(tmp_path, requests=200)
    model = '[models.main]\ntype = "gbdt_lr"\ntrees = 3\ndepth = 2\nepochs = 1'
    write_files(tmp_path, EVERY_TYPE.split("[models.main]")[0] + model)
    (tmp_path / "script.py").write_text(COMPARE)
    output = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True)
    assert output.splitlines() == ["[('gbdt_lr', None), ('lightgbm', None)]", "True False"]


def test_a_failure_in_lightgbms_process_gives_its_reason():
    data = LightGbmDataset(data=np.zeros((9, 1), np.float32), label=np.zeros(9), weight=None, categorical_feature=[])
    with pytest.raises(RankdError, match=r"LightGBM failed: .*Unknown objective"):
        boosted_trees({"objective": "nonsense"}, 1, data)
