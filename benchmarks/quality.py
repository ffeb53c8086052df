"""Print the test metrics of every model in examples/, with default settings and averaged over several seeds."""

import argparse
import shutil
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

from rankd_training.config import Config
from rankd_training.jobs.train import train

EXAMPLES = Path(__file__).parents[1] / "examples"
MEASURES = "auc", "gauc", "request_auc", "log_loss", "calibration"


def cells(results):
    """Format the mean of each metric over the seeds. A metric that does not apply is left blank."""
    return [f"{mean(values):.4f}" if None not in (values := [r[m] for r in results]) else "" for m in MEASURES]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds a folder for each data set, laid out as examples/README.md says")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    print("| data | model |", " | ".join(MEASURES), "| AUC of each seed | int8 AUC cost | seconds |")
    for example in sorted(EXAMPLES.glob("*.toml")):
        if not (source := options.data / example.stem).is_dir():
            continue
        with TemporaryDirectory() as scratch:
            folder = shutil.copytree(source, Path(scratch, "data"))
            config = Config(shutil.copyfile(example, folder / "rankd.toml"))
            for name, settings in dict(config.models).items():
                runs = []
                for seed in range(options.seeds):
                    config.models[name] = settings.model_copy(update={"seed": seed})
                    runs.append(train(config, name=name, force=True, load=False))
                results = [run["test"]["all"] for run in runs]
                row = [example.stem, settings.type, *cells(results), " ".join(f"{r['auc']:.4f}" for r in results)]
                costs = [run["int8"]["auc_cost"] for run in runs if run["int8"]]
                row += [f"{max(costs):.5f}" if costs else "", f"{mean(r['seconds'] for r in runs):.0f}"]
                print("|", " | ".join(row), "|", flush=True)
            print("|", " | ".join([example.stem, "popularity", *cells([runs[0]["test"]["popularity"]])]), "| | | |")


if __name__ == "__main__":
    main()
