"""A news site: readers with tastes that drift, and articles that appear, age and go."""

from pathlib import Path

import numpy as np
import polars as pl

from rankd.clock import DAY, HOUR
from rankd_training.data.timeline import Times

SECTIONS = {
    "sport": "final goal derby coach league transfer",
    "politics": "vote minister bill election coalition budget",
    "business": "market shares profit merger bank prices",
    "science": "study planet gene climate fossil vaccine",
    "culture": "film novel album festival stage museum",
    "travel": "island rail hotel hiking coast weekend",
}
_SHOWN = 10
_LIFE = 2 * DAY

CONFIG = """\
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

[features.item]
item_id = "category"
section = "category"
topics = { type = "tags", separator = "|" }
title = "text"
published = "time"

[history]
length = 20
fields = ["item_id", "section"]

[models.main]
type = "fibinet"
hidden = [128, 64]
epochs = 4

[models.din]
type = "din"
epochs = 4
"""


def simulate(
    folder: Path, end: int, *, requests: int = 6000, users: int = 400, articles: int = 600, seed: int = 0
) -> None:
    """Write two weeks up to `end` as events.csv, items.csv and users.csv, with a rankd.toml for them."""
    random, names, start = np.random.default_rng(seed), list(SECTIONS), end - 14 * DAY
    age = random.integers(16, 80, users)
    joined = np.sort(np.where(random.random(users) < 0.7, start, random.integers(start, end, users)))
    first_tastes, last_tastes = random.normal(size=(2, users, len(names)))
    first_tastes[:, 1] += (age - 48) / 30  # older readers like politics

    published = np.linspace(start - _LIFE, end, articles).astype(np.int64)
    section, quality = random.integers(len(names), size=articles), random.normal(0, 0.4, articles)
    words = [random.choice(SECTIONS[names[s]].split(), 3, replace=False).tolist() for s in section]
    exclusive = random.random(articles) < 0.2

    time = np.sort(random.integers(start, end, requests))
    user = (random.random(requests) * joined.searchsorted(time, "right")).astype(int)
    phone = random.random(requests) < 0.6
    live = zip(published.searchsorted(time - _LIFE), published.searchsorted(time, "right"), strict=True)
    shown = np.array(
        [random.choice(np.arange(min(first, last - _SHOWN), last), _SHOWN, replace=False) for first, last in live]
    )
    drift = 0.4 * ((time - start) / (end - start))[:, None]
    taste = np.take_along_axis((1 - drift) * first_tastes[user] + drift * last_tastes[user], section[shown], axis=1)
    hours_old = (time[:, None] - published[shown]) / HOUR
    logit = -1.2 + 1.3 * taste + quality[shown] + 0.8 * exclusive[shown] - hours_old / 30 - 0.08 * np.arange(_SHOWN)
    logit += 0.7 * (phone[:, None] & (section[shown] == 0))  # sport is read on phones

    folder.mkdir(parents=True, exist_ok=True)
    events = {
        "request_id": _ids("r", np.arange(requests).repeat(_SHOWN)),
        "timestamp": _dates(time.repeat(_SHOWN)),
        "user_id": _ids("u", user.repeat(_SHOWN)),
        "item_id": _ids("a", shown.ravel()),
        "position": np.tile(np.arange(_SHOWN), requests),
        "device": np.where(phone, "phone", "desktop").repeat(_SHOWN),
        "clicked": (random.logistic(size=logit.shape) < logit).ravel().astype(np.int8),
    }
    items = {
        "item_id": _ids("a", np.arange(articles)),
        "section": np.array(names)[section],
        "topics": ["|".join(three[: 1 + k % 2]) for k, three in enumerate(words)],
        "title": [
            "Exclusive: " * int(e) + " ".join(three).capitalize() for e, three in zip(exclusive, words, strict=True)
        ],
        "published": _dates(published),
    }
    for name, table in {
        "events": events,
        "items": items,
        "users": {"user_id": _ids("u", np.arange(users)), "age": age},
    }.items():
        pl.DataFrame(table).write_csv(folder / f"{name}.csv")
    (folder / "rankd.toml").write_text(CONFIG)


def _ids(prefix: str, numbers: Times) -> pl.Series:
    return prefix + pl.Series(numbers).cast(pl.String)


def _dates(millis: Times) -> pl.Series:
    return pl.Series(millis).cast(pl.Datetime("ms")).dt.to_string("%Y-%m-%dT%H:%M:%SZ")
