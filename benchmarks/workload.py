"""The reference workload: 12 user and context fields, 8 item fields, 100,000 items, 10,000 users with 50 clicks each.

Labels follow hidden weights of the values and of one user × item pair, so that the networks have something to learn
and int8 has an AUC to lose.
"""

import json

import numpy as np
import polars as pl
import redis

USERS, ITEMS, VALUES, HISTORY = 10_000, 100_000, 10_000, 50
PROFILE, CONTEXT, ITEM = [f"u{i}" for i in range(10)], ["u10", "u11"], ["cat"] + [f"a{i}" for i in range(6)]
REQUESTS, SHOWN = 25_000, 20

MODELS = """
[history]
length = 50
fields = ["item_id", "cat"]

[counters]
enabled = false

[models.fibinet]
type = "fibinet"
history = "none"
epochs = 2

[models.din]
type = "din"
epochs = 2
"""


def named(prefix, numbers):
    return prefix + pl.Series(np.ravel(numbers)).cast(pl.String)


def write_files(folder):
    """Events, items, users, past clicks, and configs without counters, as the baseline is, and with them."""
    random = np.random.default_rng(0)
    profiles, items = random.integers(1, VALUES + 1, (USERS, 10)), random.integers(1, VALUES + 1, (ITEMS + 1, 7))
    user, context = random.integers(USERS, size=REQUESTS), random.integers(1, VALUES + 1, (REQUESTS, 2))
    shown = random.integers(1, ITEMS + 1, (REQUESTS, SHOWN))
    effect, taste = random.normal(size=(2, VALUES + 1))
    logit = effect[items[shown, :3]].sum(axis=2) * 0.6 + effect[profiles[user, :1]] * 0.5 - 1.5
    logit += taste[profiles[user, 1:2]] * taste[items[shown, 0]]
    tables = {
        "users": {"user_id": named("user", np.arange(USERS))} | columns(PROFILE, profiles),
        "items": {"item_id": named("item", np.arange(1, ITEMS + 1))} | columns(ITEM, items[1:]),
        "past": {
            "user_id": named("user", np.arange(USERS).repeat(HISTORY)),
            "item_id": named("item", random.integers(1, ITEMS + 1, USERS * HISTORY)),
            "timestamp": 1_700_000_000 + np.tile(np.arange(HISTORY), USERS),
        },
        "events": {
            "request_id": np.arange(REQUESTS).repeat(SHOWN),
            "timestamp": 1_700_001_000 + np.arange(REQUESTS).repeat(SHOWN),
            "user_id": named("user", user.repeat(SHOWN)),
            "item_id": named("item", shown),
            "clicked": (random.logistic(size=logit.shape) < logit).ravel(),
        }
        | columns(CONTEXT, context.repeat(SHOWN, axis=0)),
    }
    for name, table in tables.items():
        pl.DataFrame(table).write_parquet(folder / f"{name}.parquet")
    config = '[data]\nhistory = "past.parquet"\nlabel = "clicked"\n'
    config += "".join(f'{name} = "{name}.parquet"\n' for name in ("events", "items", "users"))
    for side, names in {"user": PROFILE, "context": CONTEXT, "item": ["item_id", *ITEM]}.items():
        config += f"\n[features.{side}]\n" + "".join(f'{name} = "category"\n' for name in names)
    (folder / "rankd.toml").write_text(config + MODELS)
    (folder / "counting.toml").write_text(config + MODELS.replace("enabled = false", "enabled = true"))


def columns(names, values):
    return {name: named("v", values[:, k]) for k, name in enumerate(names)}


def fill_baseline(folder, url):
    """The same profiles and past clicks, under the baseline's keys."""
    with redis.from_url(url) as client, client.pipeline(transaction=False) as pipe:
        for row in pl.read_parquet(folder / "users.parquet").iter_rows(named=True):
            pipe.hset(f"profile:{row.pop('user_id')}", mapping=row)
        for user, items in pl.read_parquet(folder / "past.parquet").group_by("user_id").agg("item_id").iter_rows():
            pipe.rpush(f"history:{user}", *items)
        pipe.execute()


def write_bodies(path, candidates, count, *, model):
    """Random users, contexts and candidates; the same ones for the baseline, whose `model` is None."""
    random = np.random.default_rng(candidates)
    with path.open("w") as file:
        for _ in range(count):
            user = f"user{random.integers(USERS)}"
            context = {name: f"v{random.integers(1, VALUES + 1)}" for name in CONTEXT}
            items = [f"item{i + 1}" for i in random.choice(ITEMS, candidates, replace=False)]
            body = {"user_id": user, "candidates": items, "model": model} if model else {"user": user, "items": items}
            file.write(json.dumps(body | {"context": context}) + "\n")


def write_events(path, bodies, items):
    """Bodies of 100 events each: impressions of `items` items, and after every fifth a click."""
    random = np.random.default_rng(items)
    with path.open("w") as file:
        for body in range(bodies):
            events = []
            for k in range(84):
                about = {"user_id": f"user{random.integers(USERS)}", "request_id": f"{items}-{body}-{k}"}
                shown = [f"item{i + 1}" for i in random.integers(ITEMS, size=items).tolist()]
                events.append(about | {"type": "impression", "item_ids": shown})
                events += [about | {"type": "click", "item_id": shown[0]}] * (k % 5 == 4)
            file.write(json.dumps({"events": events}) + "\n")
