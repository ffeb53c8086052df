"""POST /v1/rank: admit the request, validate it, and hand it to the steps in `ranking/pipeline.py`."""

import logging
from contextlib import suppress
from functools import partial
from time import perf_counter

import msgspec
from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from rankd.api import metrics
from rankd.api.access import AccessControl
from rankd.api.bodies import LARGE, UNREADABLE, Outline, engine_of, reply, validate
from rankd.api.logs import RateLimitedLog, log
from rankd.api.problems import on_error
from rankd.errors import Overloaded, RankdError
from rankd.ranking.engine import Engine
from rankd.ranking.inline import check_inline
from rankd.ranking.messages import Ranking, RankRequest
from rankd.ranking.model import CHUNK

_SLOW = 0.25  # A ranking that takes more seconds than this is logged.
_limited_log = RateLimitedLog()


class _UnparsedCandidates(msgspec.Struct):
    """Just enough of a body to count its candidates."""

    candidates: list[msgspec.Raw]


_split_candidates = msgspec.json.Decoder(_UnparsedCandidates).decode


async def rank(request: Request) -> Response:
    """Score the candidates for a user, best first."""
    state = request.scope["state"]
    data = await state["body_reader"].read(request)
    lane = state["large_lane" if _is_large(data, state["engine"]) else "small_lane"]
    response: Response = await lane.run(partial(_answer, request, data, perf_counter()))
    return response


def _is_large(data: bytearray, engine: Engine) -> bool:
    """Say whether the request belongs in the lane for large ones.

    This is all the work that a shed request costs, so it counts commas and candidates instead of validating them.
    """
    if len(data) > LARGE:
        return True
    most = min(CHUNK, engine.settings.max_candidates)
    if len(data) > 2 * most and data.count(b",") >= most:
        with suppress(*UNREADABLE):
            engine.check_size(count := len(_split_candidates(data).candidates))
            return count > CHUNK
    return False


def _check_outline(engine: Engine, outline: Outline) -> None:
    """Refuse a large body that the engine would refuse, before time is spent on validating it.

    JSON may be padded with spaces, so only sizes far over the engine's limits are refused here.
    """
    for name, value in outline.items():
        if name in ("user", "context") and isinstance(value, msgspec.Raw) and len(value) > 4 * LARGE:
            check_inline(name, len(value))
        elif name == "candidates" and isinstance(value, list):
            engine.check_size(len(value))
            for k, candidate in enumerate(value):
                if len(candidate) > 4 * LARGE:
                    check_inline(f"candidates[{k}].features", len(candidate))


async def _answer(request: Request, data: bytearray, arrival: float) -> Response:
    engine, state = engine_of(request), request.scope["state"]
    state["monitor"].queue_waits.append(perf_counter() - arrival)
    body = await validate(RankRequest, data, partial(_check_outline, engine))
    state["request_id"] = body.request_id
    access: AccessControl = state["access"]
    if body.explain and (refusal := access.refusal(request.scope, "admin")):  # It shows a user's data.
        return refusal
    ranking = await engine.rank(body)
    metrics.count_ranking(ranking, len(body.candidates))
    _log(engine, ranking, len(body.candidates), perf_counter() - arrival)
    return reply(ranking)


def _log(engine: Engine, ranking: Ranking, candidates: int, seconds: float) -> None:
    """Write a log line for a slow or degraded ranking, or for every ranking if the settings ask for that."""
    if not (seconds > _SLOW or "store" in ranking.degraded or engine.settings.log_rankings):
        return
    about = {name: getattr(ranking, name) for name in ("request_id", "model", "version", "degraded")}
    about |= {"candidates": candidates, "ms": round(seconds * 1000, 1)}
    if engine.settings.log_rankings:
        log.info("Ranked.", extra={"about": about})
    else:
        message = "A ranking was slow." if seconds > _SLOW else "A ranking was degraded."
        _limited_log.log(logging.WARNING, message, **about)


async def rank_directly(scope: Scope, receive: Receive, send: Send) -> None:
    """Serve the route as a bare ASGI application, without FastAPI's routing and middleware."""
    request = Request(scope, receive)
    try:
        response = await rank(request)
    except Exception as error:
        response = await on_error(request, error)
        if isinstance(error, Overloaded):
            metrics.SHED.inc()
            _limited_log.log(logging.WARNING, "Requests are being shed.", reason=str(error))
        elif not isinstance(error, RankdError):
            _limited_log.log(logging.ERROR, "A ranking failed.", error, request_id=scope["state"].get("request_id"))
    await response(scope, receive, send)
