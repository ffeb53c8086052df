"""Synthetic data and requests for the speed benchmarks.

The reference workload has 12 user and context fields, 8 item fields, 100,000 items and 10,000 users. Labels depend on
hidden weights of some field values and of one user × item cross, so that the networks have something to learn and int8
quantisation has an AUC to lose.
"""

import json
from dataclasses import dataclass

import numpy as np
import polars as pl
import redis

VALUES = 10_000  # distinct values of each field
SHOWN = 20  # items in each logged request
CONTEXTS = 2  # the number of user fields that come with the request
MODELS = {name: {"type": name, "history": "none"} for name in ("fibinet", "duet", "deepfm", "wide_deep")}
MODELS["autoint"] = {"type": "autoint", "history": "none", "head_width": 8}  # the width that Torch-RecHub uses
MODELS |= {"dcn": {"type": "dcn", "history": "none"}, "dcn_1": {"type": "dcn", "history": "none", "version": 1}}
MODELS |= {name: {"type": name} for name in ("din", "dien", "dsin")}


def named(prefix, numbers):
    """Turn numbers into ids such as "user7"."""
    return prefix + pl.Series(np.ravel(numbers)).cast(pl.String)


def columns(names, values):
    return {name: named("v", values[:, k]) for k, name in enumerate(names)}


@dataclass(frozen=True)
class Workload:
    """The sizes of a synthetic site. Its data and requests are the same in every run."""

    user_fields: int = 12
    item_fields: int = 8
    history: int = 50
    users: int = 10_000
    items: int = 100_000
    requests: int = 25_000  # the number of requests in the log, each with SHOWN rows

    @property
    def profile(self):
        return [f"u{k}" for k in range(self.user_fields - CONTEXTS)]

    @property
    def context(self):
        return [f"u{k}" for k in range(self.user_fields - CONTEXTS, self.user_fields)]

    @property
    def attributes(self):
        return ["cat", *(f"a{k}" for k in range(self.item_fields - 2))]

    def write_files(self, folder, requests_a_file=250_000):
        """Write the events, items, users, past clicks and configs."""
        random = np.random.default_rng(0)
        profiles = random.integers(1, VALUES + 1, (self.users, len(self.profile)), np.int16)
        items = random.integers(1, VALUES + 1, (self.items + 1, len(self.attributes)), np.int16)
        effect, taste = random.normal(size=(2, VALUES + 1))

        def write(name, table):
            pl.DataFrame(table).write_parquet(folder / f"{name}.parquet")

        (folder / "events").mkdir(parents=True, exist_ok=True)
        write("users", {"user_id": named("user", np.arange(self.users))} | columns(self.profile, profiles))
        write("items", {"item_id": named("item", np.arange(1, self.items + 1))} | columns(self.attributes, items[1:]))
        past = {"user_id": named("user", np.arange(self.users).repeat(self.history))}
        past["item_id"] = named("item", random.integers(1, self.items + 1, self.users * self.history))
        write("past", past | {"timestamp": 1_700_000_000 + np.tile(np.arange(self.history), self.users)})
        for first in range(0, self.requests, requests_a_file):
            number = np.arange(first, min(self.requests, first + requests_a_file))
            user = random.integers(self.users, size=len(number))
            context = random.integers(1, VALUES + 1, (len(number), CONTEXTS))
            shown = random.integers(1, self.items + 1, (len(number), SHOWN))
            logit = effect[items[shown, :3]].sum(axis=2) * 0.6 + effect[profiles[user, :1]] * 0.5 - 1.5
            logit += taste[profiles[user, -1:]] * taste[items[shown, 0]]
            events = {"request_id": number.repeat(SHOWN), "timestamp": 1_700_001_000 + number.repeat(SHOWN)}
            events |= {"user_id": named("user", user.repeat(SHOWN)), "item_id": named("item", shown)}
            events["clicked"] = (random.logistic(size=logit.shape) < logit).ravel()
            write(f"events/{first:010}", events | columns(self.context, context.repeat(SHOWN, axis=0)))
        self.write_configs(folder)

    def write_configs(self, folder):
        """Write rankd.toml, which like the peers has no counters, and counting.toml, which has them."""
        text = '[data]\nlabel = "clicked"\nevents = "events"\nitems = "items.parquet"\nusers = "users.parquet"\n'
        text += 'history = "past.parquet"\n'
        sides = {"user": self.profile, "context": self.context, "item": ["item_id", *self.attributes]}
        for side, names in sides.items():
            text += f"\n[features.{side}]\n" + "".join(f'{name} = "category"\n' for name in names)
        text += f'\n[history]\nlength = {self.history or 50}\nfields = ["item_id", "cat"]\n'
        for name, settings in MODELS.items():
            text += f"\n[models.{name}]\nepochs = 1\n" + "".join(
                f"{k} = {json.dumps(v)}\n" for k, v in settings.items()
            )
        (folder / "rankd.toml").write_text(f"{text}\n[counters]\nenabled = false\n")
        (folder / "counting.toml").write_text(text)

    def requests_for(self, candidates, count, skew=None):
        """Yield ranking requests. Users and items are drawn uniformly, or from a Zipf law with the exponent `skew`."""
        random = np.random.default_rng(candidates)

        def drawn(population, size):
            if skew is None:
                return random.choice(population, size, replace=False)
            found = {}
            while len(found) < size:
                ranks = (1 + random.random(size) * (population ** (1 - skew) - 1)) ** (1 / (1 - skew))
                # The multiplication scatters the popular ids over the whole population.
                found |= dict.fromkeys((ranks.astype(np.int64) * 7_368_787 % population).tolist())
            return list(found)[:size]

        for _ in range(count):
            context = {name: f"v{random.integers(1, VALUES + 1)}" for name in self.context}
            items = [f"item{k + 1}" for k in drawn(self.items, candidates)]
            yield {"user_id": f"user{drawn(self.users, 1)[0]}", "context": context, "candidates": items}

    def with_features(self, request):
        """Return the request with every item feature inline."""
        random = np.random.default_rng(int(request["user_id"][4:]))
        values = random.integers(1, VALUES + 1, (len(request["candidates"]), len(self.attributes))).tolist()
        features = ({name: f"v{v}" for name, v in zip(self.attributes, row, strict=True)} for row in values)
        candidates = [{"id": id, "features": own} for id, own in zip(request["candidates"], features, strict=True)]
        return request | {"candidates": candidates}

    def events(self, bodies, items):
        """Yield bodies of 100 events each: impressions of `items` items, and a click after every fifth."""
        random = np.random.default_rng(items)
        for body in range(bodies):
            events = []
            for k in range(84):
                about = {"user_id": f"user{random.integers(self.users)}", "request_id": f"{items}-{body}-{k}"}
                shown = [f"item{i + 1}" for i in random.integers(self.items, size=items).tolist()]
                events.append(about | {"type": "impression", "item_ids": shown})
                events += [about | {"type": "click", "item_id": shown[0]}] * (k % 5 == 4)
            yield {"events": events}


REFERENCE = Workload()


def fill_baseline(folder, url):
    """Store the workload's profiles and past clicks in Redis under the baseline service's keys."""
    with redis.from_url(url) as client, client.pipeline(transaction=False) as pipe:
        for row in pl.read_parquet(folder / "users.parquet").iter_rows(named=True):
            pipe.hset(f"profile:{row.pop('user_id')}", mapping=row)
        for user, items in pl.read_parquet(folder / "past.parquet").group_by("user_id").agg("item_id").iter_rows():
            pipe.rpush(f"history:{user}", *items)
        pipe.execute()
