"""The fetch step: read the user, the items and their counters, and encode them for the model.

A warm request makes one round trip to the feature store, for the user. Items and counters come from the worker's
caches. If the store does not answer, the step goes on with what it has, and the reply says that it is degraded.
"""

from contextlib import suppress
from itertools import accumulate, chain, pairwise
from time import perf_counter

import numpy as np

from rankd.errors import StoreUnavailable
from rankd.features.encoder import Encoded
from rankd.features.user_counters import UserEvents
from rankd.ranking.candidates import CandidateList
from rankd.ranking.inline import apply_candidate_features, check_candidate_sizes, encode_user, user_values
from rankd.ranking.items import EncodedItems, NonCanonicalKey
from rankd.ranking.live_counters import LiveCounters
from rankd.ranking.model import ServedModel
from rankd.store.feature_store import FeatureStore, UserFeatures

_NO_USER = UserFeatures({}, {}, {})


async def fetch(
    candidates: CandidateList, model: ServedModel, store: FeatureStore, counters: LiveCounters
) -> CandidateList:
    """Give the list its distinct candidates, and every feature that the model reads."""
    start = perf_counter()
    user = await _fetch_user(candidates, model, store)
    counted = [user.histories.get(event, [])[:length] for event, length in model.counted_lengths.items()]
    user_done = perf_counter()

    found = await _fetch_items(candidates, model, list(chain(*candidates.histories, *counted)))
    candidates.store_failed |= found.failed
    candidates.cache_lookups = len(found.counter_ids)
    candidates.cache_misses = found.misses
    count = len(candidates.keys)
    candidates.items, *history_items = _split(found.encoded, [count, *map(len, candidates.histories)])
    candidates.history_inputs = model.history_inputs(history_items, _session_times(candidates, model, user))

    if candidates.inline:
        await check_candidate_sizes(candidates)
        await apply_candidate_features(candidates, model)
    if model.schema.counters:
        candidates.counter_ids = found.counter_ids[:count]
        candidates.counters, failed = await counters.states(candidates.counter_ids)
        candidates.store_failed |= failed
    if counted:
        candidates.user_events = _user_events(model, user, found, list(map(len, counted)))
    candidates.fetch_seconds = user_done - start, perf_counter() - user_done
    return candidates


async def _fetch_user(candidates: CandidateList, model: ServedModel, store: FeatureStore) -> UserFeatures:
    """Set the user's features and histories, and return what the store holds of the user.

    The request's own history replaces the first stored one, except in the user's counters.
    """
    request, key, inline_history = candidates.request, candidates.user_key, candidates.inline_history
    length = model.schema.history_length
    user = _NO_USER
    reads_stored_history = model.counted_lengths or len(model.history_events) > (inline_history is not None)
    if key is not None and (model.reads_profile or reads_stored_history):
        try:
            user = await store.read_user(key, model.stored_lengths, timed=model.reads_times)
        except StoreUnavailable:
            candidates.store_failed = True
    candidates.histories = [user.histories.get(event, [])[:length] for event in model.history_events]
    if candidates.histories and inline_history is not None:
        candidates.histories[0] = inline_history[:length]
    candidates.user_values = user_values(request, key, user.profile, model)
    candidates.user = encode_user(request, candidates.user_values, model)
    return user


async def _fetch_items(candidates: CandidateList, model: ServedModel, history_keys: list[str]) -> EncodedItems:
    """Deduplicate the candidates, and look up their items, followed by those of the user's histories.

    Plain ids are first tried as they were spelled. A cached key is known to be canonical, so a warm request needs no
    check of each id. That is why deduplication is part of this step.
    """
    if candidates.deduplicate_plain_ids():
        with suppress(NonCanonicalKey):
            return await model.items.get(candidates.keys + history_keys)
    candidates.deduplicate()
    return await model.items.get(candidates.keys + history_keys)


def _session_times(candidates: CandidateList, model: ServedModel, user: UserFeatures) -> list[int] | None:
    """Return the times of the first history's entries, if the model cuts it into sessions. An inline one has none."""
    if not model.schema.session_gap or candidates.inline_history is not None:
        return None
    return user.times.get(model.history_events[0], [])[: model.schema.history_length]


def _user_events(model: ServedModel, user: UserFeatures, found: EncodedItems, widths: list[int]) -> UserEvents:
    """Collect the entries that the user's counters count. Their items are the last of those that were looked up."""
    lengths = model.counted_lengths.items()
    times = np.array([list(chain.from_iterable(user.times.get(event, [])[:n] for event, n in lengths))], np.int64)
    last = None, slice(len(found.counter_ids) - times.size, None)
    items = model.bundle.encoder.comparable(found.counter_ids[:, 0][last], found.encoded.rows[last])
    return UserEvents(items, times, np.ones(times.shape, np.bool_), widths)


def _split(items: Encoded, lengths: list[int]) -> list[Encoded]:
    if lengths == [len(items.rows)]:
        return [items]
    return [items.at(slice(start, end)) for start, end in pairwise(accumulate(lengths, initial=0))]
