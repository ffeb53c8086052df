"""A request's candidates: each once, under the store's keys."""

from collections.abc import Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any, NamedTuple

from rankd.features.ids import record_keys
from rankd.ranking.items import EncodedItems, ItemSource, OtherSpelling
from rankd.ranking.messages import Features, Id, key_at


class Candidates(NamedTuple):
    ids: list[Id]  # as they were sent
    keys: list[str]
    inline: dict[int, Features]  # by index here
    positions: Sequence[int] = ()  # of each in the request; needed only with inline features

    def inline_names(self) -> set[str]:
        return set().union(*self.inline.values())

    def given(self, name: str) -> tuple[list[int], list[Any]]:
        """The indices of those that bring this feature, and their values."""
        try:
            return list(self.inline), list(map(itemgetter(name), self.inline.values()))
        except KeyError:
            indices = [k for k, features in self.inline.items() if name in features]
            return indices, [self.inline[k][name] for k in indices]


async def look_up(sent: list[Any], source: ItemSource, history: list[str]) -> tuple[Candidates, EncodedItems]:
    """The candidates, and their items followed by the history's. Plain ids are first tried as they are spelled."""
    if (types := set(map(type, sent))) == {str} or types == {int}:
        ids = list(dict.fromkeys(sent))
        keys = ids if types == {str} else list(map(str, ids))
        with suppress(OtherSpelling):
            return Candidates(ids, keys, {}), await source.get(keys + history)
    candidates = distinct(sent)
    return candidates, await source.get(candidates.keys + history)


def distinct(sent: list[Any]) -> Candidates:
    ids = [candidate["id"] if type(candidate) is dict else candidate for candidate in sent]
    keys = record_keys(ids) or [
        key_at(f"candidates[{k}]{'.id' * (id is not sent[k])}", id)
        for k, id in enumerate(ids)  # raises
    ]
    first = dict(zip(reversed(keys), range(len(keys) - 1, -1, -1), strict=True))
    positions = sorted(first.values())
    objects = ((k, sent[p]) for k, p in enumerate(positions) if ids[p] is not sent[p])
    inline = {k: features for k, candidate in objects if (features := candidate.get("features"))}
    return Candidates([ids[p] for p in positions], [keys[p] for p in positions], inline, positions)
