"""The FastAPI application."""

import gc
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from rankd.api import events, metrics, records, status
from rankd.api.bodies import components, documented, engine_of, read, reply
from rankd.api.problems import on_error
from rankd.clock import Clock, system_clock
from rankd.errors import RankdError
from rankd.ranking.engine import Engine
from rankd.ranking.messages import Ranking, RankRequest
from rankd.settings import Settings, read_settings


async def rank(request: Request) -> Response:
    """Score the candidates for a user, best first."""
    body = await read(request, RankRequest)
    ranking = await engine_of(request).rank(body)
    metrics.count_ranking(ranking, len(body.candidates))
    return reply(ranking)


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        schema = super().openapi()
        schema.setdefault("components", {}).setdefault("schemas", {}).update(components())
        return schema


def create_app(settings: Settings | None = None, clock: Clock = system_clock) -> FastAPI:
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
    app.post("/v1/rank", openapi_extra=documented(Ranking, RankRequest))(rank)
    for module in (events, records, status):
        app.include_router(module.router)
    app.add_exception_handler(RankdError, on_error)
    app.add_exception_handler(HTTPException, on_error)
    app.add_middleware(metrics.Measured)
    return app
