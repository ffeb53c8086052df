"""The FastAPI application."""

import gc
import logging
import multiprocessing
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from importlib.metadata import version
from time import perf_counter
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from rankd.api import events, metrics, records, status
from rankd.api.access import Access
from rankd.api.admission import Admission
from rankd.api.bodies import Intake, components, documented, engine_of, reply
from rankd.api.logs import Sparing, log
from rankd.api.problems import on_error
from rankd.api.watch import Watch
from rankd.clock import Clock
from rankd.errors import Overloaded, RankdError
from rankd.ranking.engine import Engine
from rankd.ranking.messages import Ranking, RankRequest, validated
from rankd.settings import Settings, read_settings

_RANK = "/v1/rank"
_SLOW = 0.25  # seconds
_sparing = Sparing()


class _Outline(msgspec.Struct):
    candidates: list[msgspec.Raw]


async def rank(request: Request) -> Response:
    """Score the candidates for a user, best first."""
    engine, state = engine_of(request), request.scope["state"]
    data, arrival = await state["intake"].content(request), perf_counter()
    await state["admission"].enter()
    state["watch"].waits.append(perf_counter() - arrival)
    if len(data) > 2 * engine.settings.max_candidates:  # counting is far quicker than validating
        with suppress(msgspec.MsgspecError, RecursionError, UnicodeError):
            engine.check_size(len(msgspec.json.decode(data, type=_Outline).candidates))
    body = validated(RankRequest.model_validate_json, data)
    state["request_id"] = body.request_id
    access: Access = state["access"]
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


async def _rank_directly(scope: Scope, receive: Receive, send: Send) -> None:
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


class _App(FastAPI):
    _rank = metrics.Measured(_rank_directly, _RANK)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Ranking skips FastAPI's dozen layers, which cost as much as scoring ten candidates."""
        if scope["type"] == "http":
            if refusal := scope["state"]["access"].refusal(scope):
                return await metrics.Measured(refusal, "refused")(scope, receive, send)
            if scope["path"] == _RANK and scope["method"] == "POST":
                return await self._rank(scope, receive, send)
        return await super().__call__(scope, receive, send)

    def openapi(self) -> dict[str, Any]:
        schema = super().openapi()
        schema.setdefault("components", {}).setdefault("schemas", {}).update(components())
        schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        return schema | {"security": [{"key": []}, {}]}


async def _stop_if_orphaned() -> None:
    """A worker whose supervisor was killed would keep the port, and nothing would restart it."""
    if (parent := multiprocessing.parent_process()) and not parent.is_alive():
        signal.raise_signal(signal.SIGTERM)


def create_app(settings: Settings | None = None, clock: Clock | None = None) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, Any]]:
        engine = Engine(chosen := settings or read_settings(), clock)
        engine.models.on_load, watch, intake = metrics.count_load, Watch(engine), Intake(chosen)
        guards = {"access": Access(chosen), "admission": Admission(chosen.queue_ms / 1000)}
        gc.freeze()  # or each full collection would walk every imported module in the middle of a request
        sys.setswitchinterval(0.0005)  # for so long, loading a model can keep a request from the interpreter
        try:
            await engine.start(
                {watch.count: 0.5, watch.look_at_journal: 5, intake.end_slow_ones: 0.2, _stop_if_orphaned: 0.5}
            )
            yield {"engine": engine, "watch": watch, "intake": intake, **guards}
        finally:
            await engine.close()
            await watch.count()

    app = _App(title="rankd", version=version("rankd"), lifespan=lifespan, redoc_url=None)
    app.post(_RANK, openapi_extra=documented(Ranking, RankRequest))(rank)
    for module in (events, records, status):
        app.include_router(module.router)
    for kind in (RankdError, HTTPException, Exception):
        app.add_exception_handler(kind, on_error)
    app.add_middleware(metrics.Measured)
    return app
