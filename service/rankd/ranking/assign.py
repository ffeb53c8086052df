"""The assign step: identify the request and its user, and choose the model that answers it."""

import os

from rankd.features.schema import MAX_HISTORY
from rankd.ranking.candidates import CandidateList
from rankd.ranking.live_models import LiveModels
from rankd.ranking.messages import RankRequest
from rankd.validation import Id, keys_at, optional_key_at


def assign(request: RankRequest, received_at: int, models: LiveModels) -> CandidateList:
    """Start the candidate list with the model that the request names, or else the A/B test's, or else the default.

    An A/B test splits traffic by user, and by request for a visitor without an id. The request keeps its model to the
    end, even if a new version is swapped in meanwhile.
    """
    user_key = optional_key_at("user_id", request.user_id)
    request_id = os.urandom(16).hex() if request.request_id is None else request.request_id
    request_key = optional_key_at("request_id", request_id)
    model = models.get(request.model, user_key or str(request_id))
    return CandidateList(
        request=request,
        request_id=request_id,
        request_key=request_key,
        user_key=user_key,
        inline_history=None if request.history is None else _newest_first(request.history),
        received_at=received_at,
        now=received_at if request.timestamp is None else request.timestamp,
        model=model,
        store_failed=not models.store_answers,
        store_lacks_data=models.lacks_data(model),
    )


def _newest_first(history: list[Id]) -> list[str]:
    """The keys of a history that was sent oldest first. No model reads more than the latest MAX_HISTORY."""
    return keys_at("history", history, max(0, len(history) - MAX_HISTORY))[::-1]
