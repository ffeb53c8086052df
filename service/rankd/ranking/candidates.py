"""A request's candidates: each once, under the store's keys."""

from contextlib import suppress
from typing import Any, NamedTuple

from rankd.features.ids import record_key
from rankd.ranking.items import Items, ItemSource, OtherSpelling
from rankd.ranking.messages import Features, Id, key_at


class Candidates(NamedTuple):
    ids: list[Id]  # as they were sent
    keys: list[str]
    inline: list[tuple[int, int, Features]]  # index here, position in the request, features


async def look_up(sent: list[Any], source: ItemSource, history: list[str]) -> tuple[Candidates, Items]:
    """The candidates, and their items followed by the history's. Plain ids are first tried as they are spelled."""
    if (types := set(map(type, sent))) == {str} or types == {int}:
        ids = list(dict.fromkeys(sent))
        keys = ids if types == {str} else list(map(str, ids))
        with suppress(OtherSpelling):
            return Candidates(ids, keys, []), await source.get(keys + history)
    candidates = distinct(sent)
    return candidates, await source.get(candidates.keys + history)


def distinct(sent: list[Any]) -> Candidates:
    found: dict[str, Id] = {}
    inline = []
    for position, candidate in enumerate(sent):
        is_object = isinstance(candidate, dict)
        id, features = (candidate["id"], candidate.get("features")) if is_object else (candidate, None)
        try:
            key = record_key(id)
        except ValueError:
            key = None
        if key is None:
            key = key_at(f"candidates[{position}]{'.id' * is_object}", id)  # raises
        if key not in found:
            if features:
                inline.append((len(found), position, features))
            found[key] = id
    return Candidates(list(found.values()), list(found), inline)
