"""The candidate list: all that is known about one rank request, which each step of the pipeline adds to."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankd.features.counters import Ids, States, as_of
from rankd.features.encoder import Encoded, Inputs
from rankd.features.ids import first_occurrences, record_keys
from rankd.features.user_counters import UserEvents, user_counter_inputs
from rankd.ranking.messages import Explanation, ItemExplanation, RankRequest
from rankd.ranking.model import ServedModel
from rankd.validation import Features, Id, key_at


class ServedList(NamedTuple):
    """The candidates that a ranking returns, best first."""

    indices: list[int]  # into the CandidateList
    ids: list[Id]
    keys: list[str]
    scores: NDArray[np.float32] | None  # None if there is no model


@dataclass(slots=True, eq=False, repr=False)
class CandidateList:
    """One request's N distinct candidates, and what they share.

    The candidates are held as columns, not as an object each, so that a step does no Python work for each of them.
    A field with `init=False` does not exist until its step has run.
    """

    # `assign` sets these.
    request: RankRequest
    request_id: str | int  # as the reply gives it
    request_key: str | None  # as the journal holds it
    user_key: str | None  # None for a visitor without an id
    inline_history: list[str] | None  # the request's own history as keys, newest first
    received_at: int
    now: int  # the moment at which ages and counters are taken
    model: ServedModel | None  # None while no model has been published
    store_failed: bool  # the store is known to be down, or a read for this request failed
    store_lacks_data: bool  # the store was never given the users and items that the model learned from

    # `fetch` sets these, with an entry for each candidate.
    ids: list[Id] = field(init=False)  # as they were sent
    keys: list[str] = field(init=False)  # as the store spells them
    inline: dict[int, Features] = field(init=False)  # the features that were sent with a candidate, by its index
    positions: Sequence[int] = ()  # in the request, to name a bad inline feature; empty if only plain ids were sent
    items: Encoded = field(init=False)  # [N, …]
    counter_ids: Ids = field(init=False)  # [N, counters], if the model reads any; the first identifies the item
    counters: States | None = None  # [N, counters, WIDTH], likewise

    # `fetch` sets these too, once for the request.
    user_values: Features = field(init=False)  # the raw values of the user and context fields
    user: Encoded = field(init=False)  # [1, 1, …]
    histories: list[list[str]] = field(init=False)  # item keys for each of the model's event types, newest first
    history_inputs: Inputs = field(init=False)
    user_events: UserEvents | None = None  # what the user's own counters count, if the model reads them
    cache_lookups: int = 0
    cache_misses: int = 0
    fetch_seconds: tuple[float, float] = field(init=False)  # spent on the user, and on the items

    # `score` sets these, with an entry for each candidate.
    heads: NDArray[np.float32] = field(init=False)  # [N, H]
    scores: NDArray[np.float32] = field(init=False)  # [N]

    # `arrange` sets this.
    served: ServedList = field(init=False)

    # `explain` sets these, if the request asks for it.
    explanation: Explanation | None = None
    item_explanations: Sequence[ItemExplanation] = ()  # in the order of `served`

    @property
    def degraded(self) -> list[str]:
        """What this ranking had to do without, as the reply and the journal name it."""
        if self.model is None:
            return ["model"]
        lacking = []
        if self.store_failed:
            lacking.append("store")
        if self.store_lacks_data:
            lacking.append("data")
        return lacking

    def deduplicate(self) -> None:
        """Take the candidates from the request, keeping the first of those that share a key, such as 42 and "42"."""
        sent: list[Any] = self.request.candidates
        ids = [candidate["id"] if type(candidate) is dict else candidate for candidate in sent]
        keys = record_keys(ids)
        if keys is None:  # one of them is bad, and this raises the error that names it
            keys = [key_at(f"candidates[{k}]{'' if id is sent[k] else '.id'}", id) for k, id in enumerate(ids)]
        self.positions = first_occurrences(keys)
        self.ids = [ids[position] for position in self.positions]
        self.keys = [keys[position] for position in self.positions]
        self.inline = {
            index: features
            for index, position in enumerate(self.positions)
            if ids[position] is not sent[position] and (features := sent[position].get("features"))
        }

    def deduplicate_plain_ids(self) -> bool:
        """A quick `deduplicate` for a list of only strings or only integers. It returns False for any other list.

        It takes each id to be spelled as its key, so the caller must check that they are.
        """
        sent: list[Any] = self.request.candidates
        types = set(map(type, sent))
        if types != {str} and types != {int}:
            return False
        ids = list(dict.fromkeys(sent))
        self.ids = ids
        self.keys = ids if types == {str} else list(map(str, ids))
        self.inline = {}
        return True

    def inline_values(self, name: str) -> tuple[list[int], list[Any]]:
        """The indices of the candidates that were sent with this feature, and their values for it."""
        try:  # usually all of them have it
            return list(self.inline), list(map(itemgetter(name), self.inline.values()))
        except KeyError:
            indices = [k for k, features in self.inline.items() if name in features]
            return indices, [self.inline[k][name] for k in indices]

    def network_inputs(self, model: ServedModel, chosen: slice | list[int]) -> Inputs:
        """The inputs that score the chosen candidates, from what `fetch` has found."""
        encoder = model.bundle.encoder
        items = self.items.at((None, chosen))
        inputs = encoder.inputs(self.user, items, self.now) | self.history_inputs
        if self.user_events:
            candidates = encoder.comparable(self.counter_ids[None, chosen, 0], items.rows)
            inputs |= user_counter_inputs(model.schema, self.user_events, candidates, self.now)
        if self.counters is not None:
            inputs |= encoder.counter_inputs(as_of(self.counters[None, chosen], self.now))
        return inputs
