"""The arrange step: choose which candidates are served, and in which order."""

from operator import itemgetter
from typing import Any

from rankd.ranking.candidates import CandidateList, ServedList
from rankd.ranking.inline import check_candidate_sizes


def arrange(candidates: CandidateList) -> CandidateList:
    """Serve the `top_k` highest scores, best first. Ties keep the request's order."""
    order = (-candidates.scores).argsort(kind="stable")[: candidates.request.top_k]
    indices = order.tolist()
    ids = _pick(candidates.ids, indices)
    keys = ids if candidates.keys is candidates.ids else _pick(candidates.keys, indices)
    candidates.served = ServedList(indices, ids, keys, candidates.scores.take(order))
    return candidates


async def arrange_unscored(candidates: CandidateList) -> CandidateList:
    """Serve the first `top_k` distinct candidates in the request's order, since there is no model to score them.

    The list is still logged, so that a first model can learn from it.
    """
    candidates.deduplicate()
    await check_candidate_sizes(candidates)
    top_k = candidates.request.top_k
    ids = candidates.ids[:top_k]
    candidates.served = ServedList(list(range(len(ids))), ids, candidates.keys[:top_k], None)
    return candidates


def _pick(values: list[Any], indices: list[int]) -> list[Any]:
    # itemgetter is the quicker way, and it gives a tuple only for two indices or more.
    return list(itemgetter(*indices)(values)) if len(indices) > 1 else [values[k] for k in indices]
