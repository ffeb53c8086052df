"""The reply step: turn the served list into the caller's answer."""

from rankd.ranking.candidates import CandidateList
from rankd.ranking.inline import inline_by_side
from rankd.ranking.messages import Ranking, Scored
from rankd.ranking.model import ServedModel


def reply(candidates: CandidateList) -> Ranking:
    """Build the answer, with the features of the request that did not match the model's."""
    model = candidates.model
    return Ranking(
        request_id=candidates.request_id,
        model=model.name if model else None,
        version=model.bundle.version if model else None,
        degraded=candidates.degraded,
        ignored=_ignored_features(candidates, model) if model else [],
        missing=_missing_features(candidates, model) if model else [],
        items=_scored_items(candidates, model),
        explain=candidates.explanation,
    )


def _scored_items(candidates: CandidateList, model: ServedModel | None) -> list[Scored]:
    served = candidates.served
    if model is None or served.scores is None:
        return [Scored(id, None) for id in served.ids]
    items = list(map(Scored, served.ids, served.scores.tolist(), strict=True))
    if names := model.bundle.formula.reported_heads:
        for item, heads in zip(items, candidates.heads[served.indices].tolist(), strict=True):
            item.scores = dict(zip(names, heads, strict=True))
    if candidates.item_explanations:
        for item, explanation in zip(items, candidates.item_explanations, strict=True):
            item.explain = explanation
    return items


def _ignored_features(candidates: CandidateList, model: ServedModel) -> list[str]:
    """The inline features that the model does not read on the side where they were sent."""
    ignored: set[str] = set()
    if candidates.inline:
        ignored = (
            ignored.union(*candidates.inline.values()) - model.field_names["item"] - model.field_names["candidate"]
        )
    for side, features in inline_by_side(candidates.request).items():
        ignored.update(features.keys() - model.field_names[side])
    return sorted(ignored)


def _missing_features(candidates: CandidateList, model: ServedModel) -> list[str]:
    """The context fields that the request lacks, and the candidate fields that any of its candidates lacks."""
    context = candidates.request.context or {}
    missing = [name for name in model.expected_context if name not in context]
    for name in model.expected_per_candidate:
        indices, _ = candidates.inline_values(name)
        if len(indices) < len(candidates.keys):
            missing.append(name)
    return missing
