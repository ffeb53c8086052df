"""A/B tests between models: how requests that name no model are split, and each model's click rate under the split."""

import math
from collections.abc import Container, Mapping

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from rankd.errors import RankdError
from rankd.registry.versions import ModelRegistry

# Users are hashed into this many buckets, and clicks are counted by bucket. Such sums add up over periods, identify
# nobody, and are independent samples for a confidence interval.
BUCKETS = 256
_SPLIT_FILE = "split.json"
_TALLY_FILE = "rates.json"


class TrafficSplit(msgspec.Struct):
    """Each model's share of the requests that name no model, and the time at which these shares were set."""

    shares: dict[str, float] = {}
    since: int = 0

    def choose(self, key: str, served: Container[str]) -> str | None:
        """Assign a user or a request to one of the served models, or to None if none of them has a share.

        This is weighted rendezvous hashing, so a model whose share grows keeps all the users that it had.
        """
        draws = {
            name: -math.log((xxh3_64_intdigest(f"{name}\0{key}".encode()) + 0.5) / 2**64) / share
            for name, share in self.shares.items()
            if name in served and share > 0
        }
        return min(draws, key=draws.__getitem__, default=None)


class ClickRate(msgspec.Struct):
    """One model's shown items, clicks and click rate, with the rate's 95% confidence interval."""

    shown: int
    clicks: int
    rate: float
    interval: tuple[float, float]


class ClickTally(msgspec.Struct):
    """The counts from which click rates are computed. The trainer adds to them after each period."""

    since: int = 0  # when the split was set
    until: int = 0  # the time up to which events have been counted
    buckets: dict[str, list[tuple[int, int]]] = {}  # for each model, the shown items and clicks of each bucket

    def rates(self) -> dict[str, ClickRate]:
        return {name: _click_rate(buckets) for name, buckets in self.buckets.items()}


def _click_rate(buckets: list[tuple[int, int]]) -> ClickRate:
    """Estimate the rate with a cluster-robust standard error, in which each bucket of users is one sample."""
    shown, clicks = np.array(buckets).T
    total_shown, total_clicks = int(shown.sum()), int(clicks.sum())
    rate = float(clicks.sum() / shown.sum())
    samples = np.count_nonzero(shown)
    standard_error = float(np.linalg.norm(clicks - rate * shown) / total_shown)
    margin = 1.96 * standard_error * math.sqrt(samples / (samples - 1)) if samples > 1 else 1
    margin = max(margin, 3 / total_shown)  # the rule of three: having no click yet does not prove a rate of 0
    return ClickRate(total_shown, total_clicks, rate, (max(0, rate - margin), min(1, rate + margin)))


def read_split(models: ModelRegistry) -> TrafficSplit:
    return models.read_metadata(_SPLIT_FILE, TrafficSplit) or TrafficSplit()


def write_split(models: ModelRegistry, shares: Mapping[str, float], now: int) -> None:
    """Check the shares, scale them to a sum of 1, and publish them. An empty mapping ends the split."""
    for name, share in shares.items():
        if not 0 <= share < math.inf:
            raise RankdError(f'The share of "{name}" is {share}; expected a number of 0 or more.')
        models.resolve(name)
    total = sum(shares.values())
    if shares and not total:
        raise RankdError("Every share is 0; give one model some traffic.")
    split = TrafficSplit({name: share / total for name, share in shares.items()}, now)
    models.write_metadata(_SPLIT_FILE, msgspec.json.encode(split))


def read_tally(models: ModelRegistry) -> ClickTally:
    """Return the current split's tally. A new split starts an empty one, since earlier hours are no fair comparison."""
    tally, since = models.read_metadata(_TALLY_FILE, ClickTally), read_split(models).since
    return tally if tally and tally.since == since else ClickTally(since, since)


def write_tally(models: ModelRegistry, tally: ClickTally) -> None:
    models.write_metadata(_TALLY_FILE, msgspec.json.encode(tally))
