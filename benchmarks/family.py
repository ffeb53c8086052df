"""Compare the model types' test AUC on real data sets.

Each fit is cached in DATA/results, so a run can be stopped and resumed.
"""

import argparse
import hashlib
import os
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from filelock import FileLock

from benchmarks.harness import line
from rankd_training.config import Config
from rankd_training.evaluate.lightgbm_reference import lightgbm_scores
from rankd_training.evaluate.metrics import auc, auc_interval
from rankd_training.fit.epochs import fit
from rankd_training.models import NETWORKS, network_class
from rankd_training.models.network import FieldsConfig, SequenceConfig
from rankd_training.progress import Progress
from rankd_training.samples.data_files import read_log
from rankd_training.samples.dataset import build_samples
from rankd_training.samples.file_source import FileSource
from rankd_training.samples.schemas import model_schema
from rankd_training.samples.splits import split

EXAMPLES = Path(__file__).parents[1] / "examples"
SETS = "frappe", "movielens", "ebnerd"
# These are the published AUCs on Frappe.
PUBLISHED = {"lr": 0.9356, "fm": 0.9671, "ffm": 0.9786, "afm": 0.9697, "nfm": 0.9804, "mlp": 0.9833, "pnn": 0.9841}
PUBLISHED |= {"wide_deep": 0.9841, "deepfm": 0.9842, "dcn_1": 0.9839, "dcn": 0.9845, "xdeepfm": 0.9845}
PUBLISHED |= {"autoint": 0.9831, "main": 0.9832}
READ = '[labels.read]\nafter = "click"\n'


def result(data, kind, more="", label=None, **settings):
    """Fit one model type to one data set, or load that fit from the cache. `more` is added to the config's text.

    The result has the test rows' `labels` and `heads` [rows, H], each row's user, and in `seen` the number of training
    rows that had its item.
    """
    text = (EXAMPLES / f"{data}.toml").read_text().split("[models.")[0] + more
    text = text.replace('"clicked"', f'"{label}"') if label else text
    network = None if kind == "lightgbm" else network_class(kind)
    if data == "ebnerd" and network:  # it has five times the rows, and its history of bare ids adds nothing
        settings = {"epochs": 4} | settings
        settings |= {"history": "sum"} if issubclass(network.Config, FieldsConfig) else {}
    model = network and network.Config(type=kind, **settings)
    key = hashlib.sha256(f"{text}{model and model.model_dump_json()}".encode()).hexdigest()[:12]
    path = DATA / "results" / f"{data}.{kind}.{key}.npz"
    path.parent.mkdir(exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            file = DATA / data / f".{key}.toml"
            file.write_text(text)
            config = Config(file)
            file.unlink()
            np.savez(path, **fitted(config, model))
    return SimpleNamespace(**np.load(path))


def cpu_seconds():
    """Return the CPU time of this process and its children, since LightGBM runs in a child."""
    return sum(os.times()[:4])


def fitted(config, model):
    """Fit a network, or LightGBM if `model` is None, and return the arrays that `result` caches."""
    log = read_log(config)
    config.models["main"] = model
    schema = model_schema(config, model and "main", log.events.roles.columns)
    samples = build_samples(FileSource(log), schema, 0)
    parts = split(samples)
    start = cpu_seconds()
    if model:
        trainer, epochs = fit(samples, parts, schema, model, Progress(quiet=True))
        table = trainer.table
        found = {"heads": trainer.heads(parts.test), "epochs": len(epochs), "full": table.weights.nbytes}
        found["narrow"] = 4 * int((table.depths < table.widths).sum() + len(table.widths))
    else:
        found = {"heads": lightgbm_scores(samples, parts, schema)[:, None]}
    rows, items = samples.rows_of(parts.test), samples.column("item")
    seen = np.bincount(items[samples.rows_of(parts.train)], minlength=items.max() + 1)[items[rows]]
    about = {"labels": samples.targets[rows], "users": samples.column("user")[rows], "seen": seen}
    return found | about | {"seconds": cpu_seconds() - start}


def cell(run, base=None, head=0, base_head=None, rows=slice(None)):
    """Format a fit's AUC, or its gain over `base` on the same rows, with half the width of the 95% interval."""
    other = base and base.heads[rows, head if base_head is None else base_head]
    low, high = auc_interval(run.labels[rows, head], run.heads[rows, head], run.users[rows], other)
    return f"{(low + high) / 2:{'+' * bool(base)}.4f} ± {(high - low) / 2:.4f}"


def family(sets):
    """Print the AUC of every model type on every data set."""
    line("type", *sets)
    for kind in ["lightgbm", *NETWORKS]:
        timed = kind in NETWORKS and issubclass(NETWORKS[kind].Config, SequenceConfig)
        line(kind, *("" if timed and data == "frappe" else cell(result(data, kind)) for data in sets))


def duet(sets):
    """Print duet's gain over our FiBiNET and over Torch-RecHub's."""
    line("test AUC", *sets)
    line("duet", *(cell(result(data, "duet")) for data in sets))
    for name, kind in {
        "Torch-RecHub's FiBiNet": "benchmarks.baseline.rechub_fibinet:FiBiNet",
        "fibinet": "fibinet",
    }.items():
        line(name, *(cell(result(data, kind)) for data in sets))
        line("duet's gain", *(cell(result(data, "duet"), result(data, kind)) for data in sets))


def published(_):
    """Print our AUCs on Frappe beside the published ones."""
    line("model", "AUC", "published", "difference")
    for name, settings in tomllib.loads((EXAMPLES / "frappe.toml").read_text())["models"].items():
        run = result("frappe", settings.pop("type"), **settings)
        found = auc(run.labels[:, 0], run.heads[:, 0])
        line(name, cell(run), *([PUBLISHED[name], f"{found - PUBLISHED[name]:+.4f}"] if name in PUBLISHED else []))


def cross(sets):
    """Print the gain of each feature-cross variant over the variant that it is claimed to beat."""
    claims = [(("user_item", "inner"), ("none", "inner")), (("triangle", "inner"), ("all", "inner"))]
    claims += [(("user_item", "inner"), ("triangle", "inner"))]
    products = "bilinear", "tensor", "field_aware", "elementwise", "elementwise_tensor"
    claims += [(("user_item", product), ("user_item", "inner")) for product in products]
    line("variant", "over", *sets, *["ebnerd, read"] * ("ebnerd" in sets))
    for claim in claims:
        cells = []
        for data in sets:
            runs = [result(data, "cross", READ * (data == "ebnerd"), pairs=a, product=b) for a, b in claim]
            cells += [cell(*runs, head) for head in range(runs[0].heads.shape[1])]
        line(*map(", ".join, claim), *cells)


def heads(_):
    """Print the gain of one model with two heads over two separate models."""
    line("EB-NeRD, DeepFM", "clicked", "read")
    alone = result("ebnerd", "deepfm"), result("ebnerd", "deepfm", label="read")
    line("two models", *map(cell, alone))
    for name, more in {"two heads, as a product": READ, "two heads": "[labels.read]\n"}.items():
        run = result("ebnerd", "deepfm", more)
        line(name, *(cell(run, alone[k], k, 0) for k in range(2)))


def embeddings(sets):
    """Print the effect of mixed-width embeddings and of Res-embedding."""
    line("DeepFM", "MB", "MB, narrow", "gain")
    for data in sets:
        full = result(data, "deepfm")
        narrow = result(data, "deepfm", embedding_mb=float(full.full) / 2e6)
        line(data, f"{full.full / 1e6:.3f}", f"{narrow.narrow / 1e6:.3f}", cell(narrow, full))
    line("Res-embedding on movielens", "all items", "1 to 20 training rows", "new items")
    for kind in ("din", "deepfm") * ("movielens" in sets):
        plain, centred = result("movielens", kind), result("movielens", kind, res_embedding=("genres", "year"))
        slices = slice(None), (plain.seen > 0) & (plain.seen <= 20), plain.seen == 0
        line(kind, *(f"{cell(centred, plain, rows=rows)} on {len(plain.seen[rows]):,}" for rows in slices))


if __name__ == "__main__":
    tables = {table.__name__: table for table in (family, duet, published, cross, heads, embeddings)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds a folder for each data set, laid out as examples/README.md says")
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    options = parser.parse_args()
    DATA = options.data
    for name in options.tables:
        tables[name](options.sets)
        print()
