"""Running LightGBM in a process of its own.

torch and LightGBM each load an OpenMP runtime, and on macOS two of them in one process crash (pytorch issue 191933).
multiprocessing would not keep them apart, because it imports the caller's main module, which may import torch.
"""

import pickle
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from rankd.errors import RankdError

_REPEATABLE = {"deterministic": True, "force_row_wise": True, "verbose": -1}


class LightGbmDataset(TypedDict):
    """The arguments of `lightgbm.Dataset`."""

    data: NDArray[np.float32]
    label: NDArray[Any]
    weight: NDArray[Any] | None
    categorical_feature: list[int]


def boosted_trees(settings: dict[str, Any], rounds: int, train: LightGbmDataset) -> list[dict[str, Any]]:
    """Train a model and return its trees, in the form of LightGBM's `dump_model`."""
    return list(_run(settings=settings | _REPEATABLE, rounds=rounds, train=train))


def boosted_scores(
    settings: dict[str, Any],
    rounds: int,
    train: LightGbmDataset,
    validation: LightGbmDataset,
    test: NDArray[np.float32],
) -> NDArray[np.float32]:
    """Train a model and return its predictions for the test rows."""
    scores = _run(settings=settings | _REPEATABLE, rounds=rounds, train=train, validation=validation, test=test)
    return np.asarray(scores, np.float32)


def _run(**job: Any) -> Any:
    """Send the job to a new process and return its result. If it fails, the error gives the last line of its log."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("boosting_process.py"))]
    pipe = subprocess.PIPE
    with TemporaryFile() as log, subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log) as process:
        assert process.stdin and process.stdout
        try:
            with suppress(BrokenPipeError), process.stdin:  # if it has stopped already, its log says why
                pickle.dump(job, process.stdin)
            answer = process.stdout.read()
        except BaseException:
            process.kill()
            raise
        if status := process.wait():
            log.seek(0)
            last_line = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            killed = f"it was ended by signal {-status}; it may have run out of memory."
            raise RankdError(f"LightGBM failed: {killed if status < 0 else last_line}")
    return pickle.loads(answer)
