"""A user's own live counters: what they were shown and did lately, overall, with each candidate, and with its like.

The state is the newest entries of the user's histories, one history for each counted event type. So it has a fixed
limit, lies in the user's shard and goes when they are deleted. Serving and training each find those entries with their
own driver of histories, and both compute the features here.

The shape letters are B for requests, N for a request's candidates, and T for the entries of all types together.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankd.clock import DAY, HOUR, MINUTE
from rankd.features.schema import IMPRESSION, MAX_IMPRESSION_AGE, MAX_IMPRESSIONS, Schema

INPUTS = USER_INPUT, ITEM_INPUT = "user.activity", "item.affinity"  # Both are all zeros for a user without events.
MAX_TAGS = 4  # Only so many of an item's first tags are matched, since each pair of them costs a comparison.
_MAX_OTHER_EVENTS = 50  # of each type but impressions
_DECAY_PER_MINUTE = -np.log(2, dtype=np.float32) * MINUTE / np.array([10 * MINUTE, HOUR, DAY], np.float32)
_NEVER = 2**62
_LOG_MAX_AGE = np.log1p(30 * DAY / MINUTE, dtype=np.float32)  # An older event is no more recent than none at all.


class Items(NamedTuple):
    """Some items, as far as they are compared with others."""

    ids: NDArray[Any]  # [B, n]: any numbers that are equal for the same item
    values: Sequence[NDArray[np.int32]]  # for each affinity field, its embedding rows as [B, n, at most MAX_TAGS]


class UserEvents(NamedTuple):
    """The entries of users' histories. Each type has its own columns, with the newest entry first."""

    items: Items
    times: NDArray[Any]  # [B, T]: the senders' timestamps
    mask: NDArray[np.bool_]  # [B, T]: false for padding
    widths: Sequence[int]  # how many columns each of the schema's `user_counters` has, which may be 0


def entries_read(event_type: str) -> int:
    """Return how many of the newest entries of this type's history are counted."""
    return MAX_IMPRESSIONS if event_type == IMPRESSION else _MAX_OTHER_EVENTS


def input_widths(schema: Schema) -> tuple[int, int]:
    """Return how many numbers the network reads about the user, and about each candidate."""
    types = len(schema.user_counters)
    return types * (3 + len(_DECAY_PER_MINUTE)), types * (3 + len(schema.affinity_fields))


def user_counter_inputs(schema: Schema, events: UserEvents, candidates: Items, now: Any) -> dict[str, NDArray[Any]]:
    """Return the network's inputs for the users [B, 1, ·] and their candidates [B, N, ·]. `now` is a scalar or [B, 1].

    For each event type, the user has counts with several half-lives, the recency of the last event, a count within the
    shared window, and a rate. A candidate has the user's count of events on it, that count with a short half-life, the
    recency of the last such event, and for each affinity field, how much the user does with items of the same value.
    """
    spans = [slice(start, end) for start, end in pairwise(accumulate(events.widths, initial=0))]
    if schema.user_counters[0] == IMPRESSION:
        expired = (np.arange(events.mask.shape[1]) < events.widths[0]) & (events.times < now - MAX_IMPRESSION_AGE)
        events = events._replace(mask=events.mask & ~expired)
    ages = np.maximum(now - events.times, 0).astype(np.float32) / np.float32(MINUTE)
    recency = events.mask * np.maximum(1 - np.log1p(ages) / _LOG_MAX_AGE, 0)
    decayed = events.mask[:, None] * np.exp(np.maximum(ages[:, None] * _DECAY_PER_MINUTE[:, None], -60))  # [B, 3, T]
    in_window = _in_shared_window(schema, events, spans)

    totals = _count_by_type(in_window[:, None], spans)
    activity = [
        _log_count(np.stack([decayed[..., span].sum(2) for span in spans], 2)),
        np.stack([recency[:, None, span].max(2, initial=0) for span in spans], 2),
        _log_count(totals),
        _log_lift(schema, totals, schema.click_rate),
    ]
    affinity = [_on_the_same_item(events, candidates, decayed[:, 1], recency)]
    if candidates.values:
        alike = _count_by_type(_share_a_value(candidates, events.items, in_window, schema.reserved_rows), spans)
        own_rates = (totals + 1) / (totals[..., :1] + 1 / max(schema.click_rate, 1e-6))
        affinity.append(_log_lift(schema, alike, own_rates[:, None]))
    requests, count = candidates.ids.shape
    return {
        USER_INPUT: np.concatenate(activity, 1).reshape(requests, 1, -1),
        ITEM_INPUT: np.concatenate(affinity, 2).reshape(requests, count, -1),
    }


def _in_shared_window(schema: Schema, events: UserEvents, spans: list[slice]) -> NDArray[np.bool_]:
    """Mark the entries from the time that the impressions and the clicks both cover, as [B, T].

    Either history may have lost its older entries, and a rate of all that are left would compare different spans.
    """
    if schema.user_counters[0] != IMPRESSION:
        return events.mask
    shown, clicked = spans[:2]
    start = events.times[:, shown].min(1, keepdims=True, initial=_NEVER, where=events.mask[:, shown])
    if clicked.stop - clicked.start == _MAX_OTHER_EVENTS:
        oldest = slice(clicked.stop - 1, clicked.stop)
        start = np.where(events.mask[:, oldest], np.maximum(start, events.times[:, oldest]), start)
    inside: NDArray[np.bool_] = events.mask & (events.times >= start)
    return inside


def _on_the_same_item(
    events: UserEvents, candidates: Items, decayed: NDArray[np.float32], recency: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Return the logs of the plain and decayed counts on each candidate, and the last recency, as [B, N, 3, types]."""
    is_same = (candidates.ids[:, :, None] == events.items.ids[:, None]) & events.mask[:, None]
    request, candidate, entry = np.unravel_index(np.flatnonzero(is_same), is_same.shape)
    places = request, candidate, np.arange(len(events.widths)).repeat(events.widths)[entry]
    found = np.zeros((*candidates.ids.shape, 3, len(events.widths)), np.float32)
    np.add.at(found[:, :, 0], places, np.float32(1))
    np.add.at(found[:, :, 1], places, decayed[request, entry])
    np.log1p(found, out=found)
    np.maximum.at(found[:, :, 2], places, recency[request, entry])
    return found


def _share_a_value(
    candidates: Items, entries: Items, counted: NDArray[np.bool_], first_known_row: int
) -> NDArray[np.bool_]:
    """Tell which candidates and `counted` entries have a known value in common, as [B, N, fields, T]."""
    shared = np.zeros((len(candidates.values), *candidates.ids.shape, counted.shape[1]), np.bool_)
    for in_field, ours, theirs in zip(shared, candidates.values, entries.values, strict=True):
        for k in range(theirs.shape[2]):
            column = theirs[:, :, k]
            known = np.where(counted & (column >= first_known_row), column, np.int32(-1))[:, None]
            for j in range(ours.shape[2]):
                in_field |= ours[:, :, j, None] == known
    return shared.transpose(1, 2, 0, 3)


def _count_by_type(marked: NDArray[np.bool_], spans: list[slice]) -> NDArray[np.float32]:
    """Count each type's marked entries, from […, T] to […, types]. No type has over 255, and bytes add up quickest."""
    counts = [marked.view(np.uint8)[..., span].sum(-1, dtype=np.uint8) for span in spans]
    return np.stack(counts, -1, dtype=np.float32)


def _log_count(counts: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.log1p(counts) / np.float32(3)


def _log_lift(schema: Schema, counts: NDArray[np.float32], rates: Any) -> NDArray[np.float32]:
    """Turn counts […, types] into the log of each type's count over what its rate for an impression would give.

    The prior is worth one event. The impressions themselves, and all types where there are none, keep a plain count.
    """
    if schema.user_counters[0] != IMPRESSION:
        return _log_count(counts)
    lifts: NDArray[np.float32] = np.log((counts + 1) / (counts[..., :1] * rates + 1), dtype=np.float32)
    lifts[..., 0] = _log_count(counts[..., 0])
    return lifts
