"""The fetch step: read the user, the items and their counters, and encode them for the model.

A warm request makes one round trip to the feature store, for the user. Items and counters come from the worker's
caches. If the store does not answer, the step goes on with what it has, and the reply says that it is degraded.
"""

from contextlib import suppress
from itertools import accumulate, chain, pairwise
from time import perf_counter

from rankd.errors import StoreUnavailable
from rankd.features.encoder import Encoded
from rankd.ranking.candidates import CandidateList
from rankd.ranking.inline import apply_candidate_features, check_candidate_sizes, encode_user, user_values
from rankd.ranking.items import EncodedItems, NonCanonicalKey
from rankd.ranking.live_counters import LiveCounters
from rankd.ranking.model import ServedModel
from rankd.store.feature_store import FeatureStore


async def fetch(
    candidates: CandidateList, model: ServedModel, store: FeatureStore, counters: LiveCounters
) -> CandidateList:
    """Give the list its distinct candidates, and every feature that the model reads."""
    start = perf_counter()
    history_times = await _fetch_user(candidates, model, store)
    user_done = perf_counter()

    found = await _fetch_items(candidates, model)
    candidates.store_failed |= found.failed
    candidates.cache_lookups = len(found.counter_ids)
    candidates.cache_misses = found.misses
    count = len(candidates.keys)
    candidates.items, *history_items = _split(found.encoded, [count, *map(len, candidates.histories)])
    candidates.history_inputs = model.history_inputs(history_items, history_times)

    if candidates.inline:
        await check_candidate_sizes(candidates)
        await apply_candidate_features(candidates, model)
    if model.schema.counters:
        candidates.counters, failed = await counters.states(found.counter_ids[:count])
        candidates.store_failed |= failed
    candidates.fetch_seconds = user_done - start, perf_counter() - user_done
    return candidates


async def _fetch_user(candidates: CandidateList, model: ServedModel, store: FeatureStore) -> list[int] | None:
    """Set the user's features and histories. Return the times of the first history's entries, if the model reads them.

    The request's own history replaces the first stored one. It has no times.
    """
    request, key, inline_history = candidates.request, candidates.user_key, candidates.inline_history
    length = model.schema.history_length
    profile: dict[str, object] = {}
    histories: list[list[str]] = [[] for _ in model.history_events]
    times: list[int] | None = [] if model.schema.session_gap and inline_history is None else None
    reads_stored_history = len(histories) > (0 if inline_history is None else 1)
    if key is not None and (model.reads_profile or reads_stored_history):
        try:
            profile, histories = await store.read_user(key, model.history_events, length, times)
        except StoreUnavailable:
            candidates.store_failed = True
    if histories and inline_history is not None:
        histories[0] = inline_history[:length]
    candidates.histories = histories
    candidates.user_values = user_values(request, key, profile, model)
    candidates.user = encode_user(request, candidates.user_values, model)
    return times


async def _fetch_items(candidates: CandidateList, model: ServedModel) -> EncodedItems:
    """Deduplicate the candidates, and look up their items, followed by those of the user's histories.

    Plain ids are first tried as they were spelled. A cached key is known to be canonical, so a warm request needs no
    check of each id. That is why deduplication is part of this step.
    """
    history_keys = list(chain.from_iterable(candidates.histories))
    if candidates.deduplicate_plain_ids():
        with suppress(NonCanonicalKey):
            return await model.items.get(candidates.keys + history_keys)
    candidates.deduplicate()
    return await model.items.get(candidates.keys + history_keys)


def _split(items: Encoded, lengths: list[int]) -> list[Encoded]:
    if len(lengths) == 1:
        return [items]
    return [items.at(slice(start, end)) for start, end in pairwise(accumulate(lengths, initial=0))]
