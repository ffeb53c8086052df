"""POST /v1/rank."""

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
from rankd.ranking.messages import RankRequest
from rankd.ranking.model import CHUNK

_SLOW = 0.25  # seconds
_sparing = RateLimitedLog()


class _Candidates(msgspec.Struct):
    candidates: list[msgspec.Raw]


_candidates = msgspec.json.Decoder(_Candidates).decode


async def rank(request: Request) -> Response:
    """Score the candidates for a user, best first."""
    state = request.scope["state"]
    data = await state["intake"].content(request)
    lane = state["large_lane" if _is_large(data, state["engine"]) else "small_lane"]
    response: Response = await lane.run(partial(_answer, request, data, perf_counter()))
    return response


def _is_large(data: bytearray, engine: Engine) -> bool:
    """This is all the work that a refused request gets, and counting is far quicker than validating."""
    if len(data) > LARGE:
        return True
    most = min(CHUNK, engine.settings.max_candidates)
    if len(data) > 2 * most and data.count(b",") >= most:
        with suppress(*UNREADABLE):
            engine.check_size(count := len(_candidates(data).candidates))
            return count > CHUNK
    return False


def _check_outline(engine: Engine, outline: Outline) -> None:
    """Refuse what the engine would, before it is validated. JSON may be written with spaces, so there is a margin."""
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
    state["watch"].waits.append(perf_counter() - arrival)
    body = await validate(RankRequest, data, partial(_check_outline, engine))
    state["request_id"] = body.request_id
    access: AccessControl = state["access"]
    if body.explain and (refusal := access.refusal(request.scope, "admin")):  # it shows a user's data
        return refusal
    ranking = await engine.rank(body)
    metrics.count_ranking(ranking, len(body.candidates))
    if (seconds := perf_counter() - arrival) > _SLOW or "store" in ranking.degraded or engine.settings.log_rankings:
        about = {name: getattr(ranking, name) for name in ("request_id", "model", "version", "degraded")}
        about |= {"candidates": len(body.candidates), "ms": round(seconds * 1000, 1)}
        if engine.settings.log_rankings:
            log.info("Ranked.", extra={"about": about})
        else:
            _sparing.log(
                logging.WARNING, "A ranking was slow." if seconds > _SLOW else "A ranking was degraded.", **about
            )
    return reply(ranking)


async def rank_directly(scope: Scope, receive: Receive, send: Send) -> None:
    """The route as a bare ASGI application."""
    request = Request(scope, receive)
    try:
        response = await rank(request)
    except Exception as error:
        response = await on_error(request, error)
        if isinstance(error, Overloaded):
            metrics.SHED.inc()
            _sparing.log(logging.WARNING, "Requests are being shed.", reason=str(error))
        elif not isinstance(error, RankdError):
            _sparing.log(logging.ERROR, "A ranking failed.", error, request_id=scope["state"].get("request_id"))
    await response(scope, receive, send)
