"""Data-parallel fitting. torchrun runs this file too, as a script that trains and saves its process's weights."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rankd.registry.remote import open_registry
from rankd_training.config import Config
from rankd_training.fit.data_parallel import process_group
from tests.processes import ROOT, environment, free_port
from tests.sites import EVERY_TYPE, fitted, write_files, write_site

# Dropout and batch statistics differ between processes, and so this network has neither.
PLAIN = (
    EVERY_TYPE.split("[models.main]")[0] + '[models.main]\ntype = "fm"\nhistory = "sum"\nepochs = 1\nbatch_size = 200\n'
)


def torchrun(folder, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    env = environment() | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))
    command += [f"--master-port={free_port()}", *arguments]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def weights(config):
    trainer = fitted(config).trainer
    return {"table": trainer.table.weights} | {name: p.detach() for name, p in trainer.second.named_parameters()}


def test_two_processes_end_with_the_weights_of_one(tmp_path):
    write_site(tmp_path, requests=400)
    alone = weights(write_files(tmp_path, PLAIN))
    torchrun(tmp_path, __file__)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, alone, rtol=0, atol=1e-3)  # Adam magnifies the rounding of sums


def test_two_processes_publish_one_model_as_good_as_one_process(site, tmp_path):
    write_site(tmp_path)
    epochs = json.loads(torchrun(tmp_path, "-m", "rankd", "train", "--model=din", "--json"))["epochs"]
    together, alone = (max(epoch["validation_auc"] for epoch in run) for run in (epochs, site.trained["din"].epochs))
    assert together == pytest.approx(alone, abs=0.015)
    assert len(open_registry(tmp_path / "models_store").versions("din")) == 1


if __name__ == "__main__":
    with process_group():
        torch.save(weights(Config(Path("rankd.toml"))), f"{os.environ['RANK']}.pt")
