"""Measure training rows a second, from files to a fitted model, for rankd and two model zoos on one core."""

import json
import sys
from pathlib import Path
from statistics import median
from time import perf_counter

from benchmarks import harness
from benchmarks.harness import HERE, line
from benchmarks.workload import REFERENCE

ZOOS = "Torch-RecHub", "FuxiCTR"


def fit_here(folder, model, epochs, bfloat16):
    """Time the same steps as the zoos take: read, join, encode, and then train and validate in each epoch."""
    import torch._dynamo  # noqa: F401  (an optimiser's first step imports it, and no import is timed)

    from rankd_training.config import Config
    from rankd_training.evaluate.metrics import auc
    from rankd_training.fit.epochs import fit
    from rankd_training.progress import Progress
    from rankd_training.samples.data_files import read_log
    from rankd_training.samples.dataset import build_samples
    from rankd_training.samples.file_source import FileSource
    from rankd_training.samples.schemas import model_schema
    from rankd_training.samples.splits import split

    start = perf_counter()
    config = Config(folder / "rankd.toml")
    settings = config.models[model].model_copy(update={"epochs": epochs, "bfloat16": bfloat16})
    schema = model_schema(config, model)
    samples = build_samples(FileSource(read_log(config)), schema, 0)
    parts = split(samples)
    trainer, done = fit(samples, parts, schema, settings, Progress(quiet=True))
    rate = int(samples.sizes[parts.train].sum()) * len(done) / (perf_counter() - start)
    return {"rows/s": rate, "auc": auc(samples.labels[samples.rows_of(parts.test)], trainer.scores(parts.test))}


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--models", nargs="+", default=["fibinet", "din"])
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    folder = harness.workload_folder(REFERENCE, options.folder)
    line("model", "trainer", "rows/s", "over the faster zoo", "test AUC")
    for model in options.models:
        zoo = [sys.executable, HERE / "baseline/zoos.py", folder]
        own = [sys.executable, "-m", "benchmarks.training", folder]
        commands = {ZOOS[0]: [*zoo, ZOOS[0]], "rankd": [*own, "null"], ZOOS[1]: [*zoo, ZOOS[1]]}
        commands["rankd, float32"] = [*own, "false"]
        rounds = [
            {name: json.loads(harness.run(*command, model, options.epochs)[0]) for name, command in commands.items()}
            for _ in range(options.rounds)
        ]
        rates = {name: median(found[name]["rows/s"] for found in rounds) for name in commands}
        for name, rate in rates.items():
            line(
                model, name, f"{rate:,.0f}", f"{rate / max(map(rates.get, ZOOS)):.2f}", f"{rounds[0][name]['auc']:.4f}"
            )


if __name__ == "__main__":
    # `main` runs each of rankd's fits in a new process, with the arguments FOLDER BFLOAT16 MODEL EPOCHS.
    if sys.argv[2:3] in (["null"], ["false"]):
        print(json.dumps(fit_here(Path(sys.argv[1]), sys.argv[3], int(sys.argv[4]), json.loads(sys.argv[2]))))
    else:
        main()
