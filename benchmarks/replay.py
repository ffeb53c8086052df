"""An ablation of the hourly loop: measure what each ingredient adds on EB-NeRD's second week, over several seeds."""

import argparse
import json
import os
import shutil
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

from rankd.clock import HOUR, MINUTE
from rankd.features.times import parse_time
from rankd_training.config import Config
from rankd_training.jobs.replay import replay

SECOND_WEEK = parse_time("2023-05-25T07:00:00Z")
RECIPES = {
    "defaults": {},
    "duet": {"type": "duet"},
    "duet without the user's counters": {"type": "duet", "without": ["user-counters"]},
    "without the user's counters": {"without": ["user-counters"]},
    "without counters": {"without": ["counters"]},
    "30-minute label window": {"window": 30 * MINUTE},
    "without two stages": {"without": ["two-stages"]},
    "without history": {"without": ["history"]},
    "without counters or two stages": {"without": ["counters", "two-stages"]},
    "without counters, two stages or id dropout": {"without": ["counters", "two-stages", "id-dropout"]},
    "without counters, first week only": {"without": ["counters"], "learn_until": SECOND_WEEK},
}


def run(path, recipe, seed):
    """Replay the log with one recipe and one seed, and return the test metrics."""
    options = dict(RECIPES[recipe])
    config = Config(path, path.read_text().replace('"fibinet"', json.dumps(options.pop("type", "fibinet"))))
    config.data = config.data.model_copy(update={"label_window": options.pop("window", config.data.label_window)})
    result = replay(config, HOUR, seed=seed, report_from=SECOND_WEEK, **options)
    found = result["test"]["all"] | {"new": result["test"]["new_items"]["calibration"], "seconds": result["seconds"]}
    print(json.dumps({"recipe": recipe, "seed": seed, "periods": result["periods"], **found}), flush=True)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds the folder ebnerd, laid out as examples/README.md says")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--processes", type=int, default=os.cpu_count(), help="parallel runs, with one thread each")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with TemporaryDirectory() as scratch, ProcessPoolExecutor(options.processes, get_context("spawn")) as pool:
        folder = shutil.copytree(options.data / "ebnerd", Path(scratch, "data"))
        path = shutil.copyfile(Path(__file__).parents[1] / "examples/ebnerd.toml", folder / "rankd.toml")
        jobs = {name: [pool.submit(run, path, name, seed) for seed in range(options.seeds)] for name in options.recipes}
        results = {name: [job.result() for job in runs] for name, runs in jobs.items()}
    print("| recipe | request AUC | its range | log loss | new-item calibration | seconds |")
    for name, runs in results.items():
        aucs, loss, new, seconds = ([r[key] for r in runs] for key in ("request_auc", "log_loss", "new", "seconds"))
        cells = f"{mean(aucs):.4f} | {min(aucs):.4f} to {max(aucs):.4f} | {mean(loss):.4f} | {mean(new):.2f}"
        print(f"| {name} | {cells} | {mean(seconds):.0f} |")


if __name__ == "__main__":
    main()
