"""The FastAPI application."""

import gc
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from importlib.metadata import version
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from rankd.api import events, metrics, records, status
from rankd.api.bodies import components, content, documented, engine_of, reply
from rankd.api.problems import on_error
from rankd.clock import Clock
from rankd.errors import RankdError
from rankd.ranking.engine import Engine
from rankd.ranking.messages import Ranking, RankRequest, validated
from rankd.settings import Settings, read_settings

_RANK = "/v1/rank"


class _Outline(msgspec.Struct):
    candidates: list[msgspec.Raw]


async def rank(request: Request) -> Response:
    """Score the candidates for a user, best first."""
    engine, data = engine_of(request), await content(request)
    if len(data) > 2 * engine.settings.max_candidates:  # counting is far quicker than validating
        with suppress(msgspec.MsgspecError, RecursionError, UnicodeError):
            engine.check_size(len(msgspec.json.decode(data, type=_Outline).candidates))
    body = validated(RankRequest.model_validate_json, data)
    ranking = await engine.rank(body)
    metrics.count_ranking(ranking, len(body.candidates))
    return reply(ranking)


async def _rank_directly(scope: Scope, receive: Receive, send: Send) -> None:
    request = Request(scope, receive)
    try:
        response = await rank(request)
    except Exception as error:
        response = await on_error(request, error)
        if not isinstance(error, RankdError):
            logging.getLogger("rankd").exception("%s failed.", _RANK)
    await response(scope, receive, send)


class _App(FastAPI):
    _rank = metrics.Measured(_rank_directly, _RANK)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Ranking skips FastAPI's dozen layers, which cost as much as scoring ten candidates."""
        if scope.get("path") == _RANK and scope.get("method") == "POST":
            return await self._rank(scope, receive, send)
        return await super().__call__(scope, receive, send)

    def openapi(self) -> dict[str, Any]:
        schema = super().openapi()
        schema.setdefault("components", {}).setdefault("schemas", {}).update(components())
        return schema


def create_app(settings: Settings | None = None, clock: Clock | None = None) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, Engine]]:
        engine = Engine(settings or read_settings(), clock)
        engine.models.on_load = metrics.count_load
        gc.freeze()  # or each full collection would walk every imported module in the middle of a request
        try:
            await engine.start()
            yield {"engine": engine}
        finally:
            await engine.close()

    app = _App(title="rankd", version=version("rankd"), lifespan=lifespan, redoc_url=None)
    app.post(_RANK, openapi_extra=documented(Ranking, RankRequest))(rank)
    for module in (events, records, status):
        app.include_router(module.router)
    for kind in (RankdError, HTTPException, Exception):
        app.add_exception_handler(kind, on_error)
    app.add_middleware(metrics.Measured)
    return app
