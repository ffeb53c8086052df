"""The FastAPI application."""

import gc
import multiprocessing
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from rankd.api import events, metrics, records, status
from rankd.api.access import AccessControl
from rankd.api.admission import LargeLane, SmallLane
from rankd.api.body_reader import BodyReader
from rankd.api.connections import IdleConnections
from rankd.api.monitoring import RankingMonitor
from rankd.api.openapi import components, documented
from rankd.api.problems import on_error
from rankd.api.rank import rank, rank_directly
from rankd.clock import Clock
from rankd.errors import RankdError
from rankd.ranking.engine import Engine, Job
from rankd.ranking.messages import Ranking, RankRequest
from rankd.settings import Settings, read_settings

_RANK = "/v1/rank"


class _App(FastAPI):
    """FastAPI with access control in front of every route, and a short way for rank requests."""

    _rank = metrics.MetricsMiddleware(rank_directly, _RANK)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Ranking skips FastAPI's dozen layers, which cost as much as scoring ten candidates."""
        if scope["type"] == "http":
            if refusal := scope["state"]["access"].refusal(scope):
                return await metrics.MetricsMiddleware(refusal, "refused")(scope, receive, send)
            if scope["path"] == _RANK and scope["method"] == "POST":
                return await self._rank(scope, receive, send)
        return await super().__call__(scope, receive, send)

    def openapi(self) -> dict[str, Any]:
        schema = super().openapi()
        schema.setdefault("components", {}).setdefault("schemas", {}).update(components())
        schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        return schema | {"security": [{"key": []}, {}]}


async def _stop_if_orphaned() -> None:
    """Stop a worker whose supervisor was killed. It would keep the port, and nothing would ever restart it."""
    if (parent := multiprocessing.parent_process()) and not parent.is_alive():
        signal.raise_signal(signal.SIGTERM)


def create_app(settings: Settings | None = None, clock: Clock | None = None) -> FastAPI:
    """Build one worker's application. Without settings, it reads them from the environment when it starts."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, Any]]:
        chosen = settings or read_settings()
        engine = Engine(chosen, clock)
        engine.models.on_load = metrics.count_load
        monitor = RankingMonitor(engine)
        connections = IdleConnections(chosen)
        state = {
            "engine": engine,
            "monitor": monitor,
            "connections": connections,
            "access": AccessControl(chosen),
            "body_reader": BodyReader(chosen),
            "small_lane": SmallLane(chosen.queue_ms / 1000),
            "large_lane": LargeLane(chosen.queue_ms / 1000),
        }
        seconds_between: dict[Job, float] = {
            monitor.update_metrics: 0.5,
            monitor.check_store_health: 1,
            monitor.check_journal_fill: 5,
            connections.close_overdue: 0.5,
            _stop_if_orphaned: 0.5,
        }
        gc.freeze()  # Otherwise each full collection would walk every imported module in the middle of a request.
        sys.setswitchinterval(0.0005)  # A thread that loads a model can keep a request waiting for this long.
        try:
            await engine.start(seconds_between)
            yield state
        finally:
            await engine.close()
            await monitor.update_metrics()

    app = _App(title="rankd", version=version("rankd"), lifespan=lifespan, redoc_url=None)
    app.post(_RANK, openapi_extra=documented(Ranking, RankRequest))(rank)
    for module in (events, records, status):
        app.include_router(module.router)
    for kind in (RankdError, HTTPException, Exception):
        app.add_exception_handler(kind, on_error)
    app.add_middleware(metrics.MetricsMiddleware)
    return app
