"""The process that `boosting` starts. It reads a job from its standard input and writes the result to its output."""

import pickle
import sys
from contextlib import redirect_stdout
from typing import Any

import lightgbm


def main() -> None:
    """Train LightGBM, and answer with the predictions if the job has test rows, or else with the trees."""
    job: dict[str, Any] = pickle.load(sys.stdin.buffer)
    with redirect_stdout(sys.stderr):  # standard output carries the result, so LightGBM must not print to it
        validation = [lightgbm.Dataset(**job.pop("validation"))] if "validation" in job else None
        trees = lightgbm.train(job["settings"], lightgbm.Dataset(**job.pop("train")), job["rounds"], validation)
        result = trees.predict(job["test"]) if "test" in job else trees.dump_model()["tree_info"]
    pickle.dump(result, sys.stdout.buffer)


if __name__ == "__main__":
    main()
