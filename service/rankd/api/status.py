"""What is being served, and whether the worker is well."""

from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from rankd.api import metrics
from rankd.api.bodies import documented, engine_of, reply
from rankd.api.problems import problem
from rankd.features.times import format_time
from rankd.registry.traffic_split import ClickRate, read_tally
from rankd.registry.training_status import TrainingStatus, read_training

router = APIRouter()


class Model(msgspec.Struct):
    name: str
    version: str
    type: str
    precision: str
    created_at: str
    pinned: bool
    probabilities: bool
    labels: list[str]
    features: dict[str, dict[str, str]]
    metrics: dict[str, Any]


class Rejected(msgspec.Struct):
    name: str
    version: str
    reason: str


class Models(msgspec.Struct):
    models: list[Model]
    rejected: list[Rejected]
    training: dict[str, TrainingStatus]
    split: dict[str, float]
    click_rates: dict[str, ClickRate]


class Health(msgspec.Struct):
    status: str
    degraded: list[str]


@router.get("/v1/models", openapi_extra=documented(Models))
async def list_models(request: Request) -> Response:
    """The versions that this worker serves, those that it refused, and how the hourly training stands."""
    live, models = engine_of(request).models, []
    for name, model in sorted(live.served.items()):
        bundle, manifest = model.bundle, model.bundle.manifest
        features: dict[str, dict[str, str]] = {}
        for field in model.schema.fields:
            features.setdefault(field.side, {})[field.name] = field.type
        facts = manifest.type, bundle.precision, format_time(manifest.created_at)
        pinned = live.versions.pinned(name) == bundle.version
        labels, real = [head.name for head in model.schema.heads], manifest.probabilities
        models.append(Model(name, bundle.version, *facts, pinned, real, labels, features, manifest.metrics))
    rejected = [Rejected(*key, why.reason) for key, why in live.rejected.items()]
    rates = read_tally(live.versions).rates()
    return reply(Models(models, rejected, read_training(live.versions), live.split.shares, rates))


@router.get("/healthz", openapi_extra=documented(Health))
async def health() -> Response:
    """The worker is running."""
    return reply(Health("ok", []))


@router.get("/readyz", openapi_extra=documented(Health))
async def readiness(request: Request) -> Response:
    """The worker should get traffic. Without a model yet, or without the store, it still answers, so it is ready."""
    live = engine_of(request).models
    if live.rejected and not live.served:
        return problem(503, f"No published model can be served: {next(iter(live.rejected.values())).reason}")
    degraded = ["model"] * (not live.served) + ["store"] * (not live.store_answers) + ["data"] * live.lacks_data()
    degraded += ["writes"] * bool(live.store_answers and request.scope["state"]["watch"].health.refusal)
    return reply(Health("degraded" if degraded else "ok", degraded))


@router.get("/metrics", response_class=Response)
async def prometheus_metrics(request: Request) -> Response:
    """All workers' metrics together, in Prometheus's text format."""
    await request.scope["state"]["watch"].count()
    engine = engine_of(request)
    return Response(metrics.exposition(engine.models.versions, engine.clock()), media_type=metrics.MEDIA_TYPE)
