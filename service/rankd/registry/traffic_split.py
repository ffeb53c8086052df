"""How requests that name no model are shared among the models, and the click rate that each has had since."""

import math
from collections.abc import Container, Mapping

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from rankd.errors import RankdError
from rankd.registry.versions import ModelRegistry

BUCKETS = 256  # of users. Their sums add up over periods, name nobody, and are independent samples for an interval.
_SPLIT, _RATES = "split.json", "rates.json"


class TrafficSplit(msgspec.Struct):
    shares: dict[str, float] = {}
    since: int = 0

    def choose(self, key: str, served: Container[str]) -> str | None:
        """By weighted rendezvous hashing: when a model's share grows, it keeps all its users."""
        draws = {
            name: -math.log((xxh3_64_intdigest(f"{name}\0{key}".encode()) + 0.5) / 2**64) / share
            for name, share in self.shares.items()
            if name in served and share > 0
        }
        return min(draws, key=draws.__getitem__, default=None)


class ClickRate(msgspec.Struct):
    shown: int
    clicks: int
    rate: float
    interval: tuple[float, float]  # 95%


class ClickTally(msgspec.Struct):
    since: int = 0  # the split's
    until: int = 0
    buckets: dict[str, list[tuple[int, int]]] = {}  # for each model, shown items and clicks

    def rates(self) -> dict[str, ClickRate]:
        found = {}
        for name, buckets in self.buckets.items():
            shown, clicks = np.array(buckets).T
            rate, used = float(clicks.sum() / shown.sum()), np.count_nonzero(shown)
            spread = float(np.linalg.norm(clicks - rate * shown) / shown.sum())
            margin = 1.96 * spread * math.sqrt(used / (used - 1)) if used > 1 else 1
            margin = max(margin, 3 / int(shown.sum()))  # no click yet is not a sure rate of 0
            found[name] = ClickRate(
                int(shown.sum()), int(clicks.sum()), rate, (max(0, rate - margin), min(1, rate + margin))
            )
        return found


def read_split(models: ModelRegistry) -> TrafficSplit:
    return models.read_note(_SPLIT, TrafficSplit) or TrafficSplit()


def write_split(models: ModelRegistry, shares: Mapping[str, float], now: int) -> None:
    """No shares ends the split."""
    for name, share in shares.items():
        if not 0 <= share < math.inf:
            raise RankdError(f'The share of "{name}" is {share}; expected a number of 0 or more.')
        models.resolve(name)
    if shares and not (total := sum(shares.values())):
        raise RankdError("Every share is 0; give one model some traffic.")
    models.write_note(_SPLIT, msgspec.json.encode(TrafficSplit({name: s / total for name, s in shares.items()}, now)))


def read_tally(models: ModelRegistry) -> ClickTally:
    """It starts again when the split changes: the hours before are no fair comparison."""
    tally, since = models.read_note(_RATES, ClickTally), read_split(models).since
    return tally if tally and tally.since == since else ClickTally(since, since)


def write_tally(models: ModelRegistry, tally: ClickTally) -> None:
    models.write_note(_RATES, msgspec.json.encode(tally))
