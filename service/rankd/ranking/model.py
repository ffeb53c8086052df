"""One version of a model as a worker serves it."""

from typing import get_args

import numpy as np

from rankd.bundles.bundle import Bundle
from rankd.features.encoder import Encoded, Inputs
from rankd.features.schema import Side
from rankd.features.user_counters import entries_read
from rankd.ranking.items import ItemFetcher
from rankd.store.feature_store import FeatureStore

# One run of the network takes at most this many candidates, which bounds its memory. A request with more is large.
CHUNK = 512


class ServedModel:
    """A bundle, its cache of encoded items, and what each request would otherwise work out from its schema."""

    def __init__(self, name: str, bundle: Bundle, store: FeatureStore, cache_megabytes: float) -> None:
        self.name = name
        self.bundle = bundle
        self.schema = schema = bundle.schema
        self.items = ItemFetcher(schema, bundle.encoder.item, store, cache_megabytes)
        self.history_events = tuple(schema.sequences.values())
        # These say how many entries to read of each type's history: for the user's counters, and for all purposes.
        self.counted_lengths = {event: entries_read(event) for event in schema.user_counters}
        self.stored_lengths = self.counted_lengths | {
            event: max(schema.history_length, self.counted_lengths.get(event, 0)) for event in self.history_events
        }
        self.reads_times = bool(schema.session_gap or schema.user_counters)
        self.field_names: dict[str, set[str]] = {side: {f.name for f in schema.side(side)} for side in get_args(Side)}
        self.reads_profile = bool(self.field_names["user"] - {schema.user_id})
        # Only the request can give these fields their values.
        self.expected_context = [f.name for f in schema.side("context") if f.name != schema.user_id]
        self.expected_per_candidate = [f.name for f in schema.side("candidate") if f.name != schema.item_id]

    def history_inputs(self, histories: list[Encoded], times: list[int] | None) -> Inputs:
        """The network's inputs for one user's histories, each of which holds items [T, …], newest first.

        `times` are those of the first history's entries. An empty history becomes one entry of padding.
        """
        encoder = self.bundle.encoder
        inputs: Inputs = {}
        for group, items in zip(self.schema.sequences, histories, strict=True):
            length = len(items.rows)
            entries = encoder.as_history(items) if length else encoder.history.empty(1)
            mask = np.full((1, length or 1), length > 0)
            inputs |= encoder.history_inputs(group, entries.at(None), mask, np.array([times]) if times else None)
        return inputs
