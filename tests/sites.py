"""Small data sets for the tests."""

import json
from types import SimpleNamespace

import numpy as np
import polars as pl

from rankd.registry.versions import ModelRegistry
from rankd_training.config import Config
from rankd_training.demo.simulator import NewsSite
from rankd_training.export.bundle import write_bundle
from rankd_training.fit.epochs import fit
from rankd_training.progress import Progress
from rankd_training.samples.data_files import read_log
from rankd_training.samples.dataset import build_samples
from rankd_training.samples.file_source import FileSource
from rankd_training.samples.schemas import model_schema
from rankd_training.samples.splits import split

END = 1_700_000_000_000

EVERY_TYPE = """
[data]
events = "events.csv"
items = "items.csv"
users = "users.csv"
label = "clicked"
position = "position"

[features.user]
user_id = "category"
age = "number"

[features.context]
device = "category"
query = { type = "text", share = "title" }

[features.item]
item_id = "category"
section = "category"
topics = { type = "tags", separator = "|" }
title = "text"
published = "time"
picture = "vector"
words = { type = "number", dense = true }

[features.candidate]
retrieval = "number"

[counters]
enabled = false

[history]
length = 6
fields = ["item_id", "topics", "section"]

[models.main]
type = "fibinet"
hidden = [128, 128]
epochs = 4

[models.din]
type = "din"
epochs = 4
"""


def write_site(folder, requests=2500):
    """The simulated news site with a field of every type on every side, some values missing."""
    NewsSite(END, users=80, articles=200).write(folder, requests)
    random = np.random.default_rng(0)
    items, events = pl.read_csv(folder / "items.csv"), pl.read_csv(folder / "events.csv")
    pictures = [None if k % 7 == 0 else json.dumps(random.normal(size=3).tolist()) for k in range(len(items))]
    words = [None if k % 9 == 0 else int(random.pareto(1) * 300) for k in range(len(items))]
    items.with_columns(picture=pl.Series(pictures), words=pl.Series(words)).write_csv(folder / "items.csv")
    queries = random.choice(["", "derby final", "足球比赛", "vote budget election"], requests).repeat(10)
    events = events.with_columns(query=queries, retrieval=random.normal(size=len(events)).round(3))
    events.write_csv(folder / "events.csv")
    (folder / "rankd.toml").write_text(EVERY_TYPE)


def write_files(folder, config, **files):
    """`events="…"` writes events.csv."""
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / f"{name}.csv").write_text(text)
    (folder / "rankd.toml").write_text(config)
    return Config(folder / "rankd.toml")


def samples_of(config, name="main"):
    log = read_log(config)
    schema = model_schema(config, name, log.events.roles.columns)
    return log, schema, build_samples(FileSource(log), schema, config.negatives.count)


def fitted(config, name="main", models=None):
    """A model before any catching up, with its torch side at hand; published if `models` is given."""
    log, schema, samples = samples_of(config, name)
    parts = split(samples)
    trainer, epochs = fit(samples, parts, schema, config.models[name], Progress(quiet=True))
    result = SimpleNamespace(log=log, samples=samples, split=parts, trainer=trainer, epochs=epochs)
    if models:
        result.version, result.manifest = publish(trainer, parts.validation, ModelRegistry(models), name)
        result.path = models / name / result.version
    return result


def publish(trainer, groups, store, name):
    facts = {"created_at": END, "probabilities": True, "metrics": {"test": {"all": {"auc": None}}}}
    with store.draft(name) as draft:
        manifest = write_bundle(trainer, groups, draft, facts).manifest
        return store.publish(draft), manifest
