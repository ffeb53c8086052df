"""The routes that say what a worker serves and whether it is healthy."""

from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from rankd.api import metrics
from rankd.api.bodies import engine_of, reply
from rankd.api.openapi import documented
from rankd.api.problems import problem
from rankd.features.times import format_time
from rankd.ranking.model import ServedModel
from rankd.registry.traffic_split import ClickRate, read_tally
from rankd.registry.training_status import TrainingStatus, read_training_status

router = APIRouter()


class Model(msgspec.Struct):
    """The version of a model that this worker serves."""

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
    """A version that this worker could not open, and why."""

    name: str
    version: str
    reason: str


class Models(msgspec.Struct):
    """The served and rejected versions, the state of hourly training, and the traffic split with its click rates."""

    models: list[Model]
    rejected: list[Rejected]
    training: dict[str, TrainingStatus]
    split: dict[str, float]
    click_rates: dict[str, ClickRate]


class Health(msgspec.Struct):
    """The worker's status, and what it is working without."""

    status: str
    degraded: list[str]


@router.get("/v1/models", openapi_extra=documented(Models))
async def list_models(request: Request) -> Response:
    """List the versions that this worker serves and those that it rejected, with the state of hourly training."""
    live = engine_of(request).models
    models = [_describe(model, live.versions.pinned(name)) for name, model in sorted(live.served.items())]
    rejected = [Rejected(*key, why.reason) for key, why in live.rejected.items()]
    rates = read_tally(live.versions).rates()
    return reply(Models(models, rejected, read_training_status(live.versions), live.split.shares, rates))


def _describe(model: ServedModel, pinned_version: str | None) -> Model:
    bundle, manifest = model.bundle, model.bundle.manifest
    features: dict[str, dict[str, str]] = {}
    for field in bundle.schema.fields:
        features.setdefault(field.side, {})[field.name] = field.type
    return Model(
        name=model.name,
        version=bundle.version,
        type=manifest.type,
        precision=bundle.precision,
        created_at=format_time(manifest.created_at),
        pinned=pinned_version == bundle.version,
        probabilities=manifest.probabilities,
        labels=[head.name for head in bundle.schema.heads],
        features=features,
        metrics=manifest.metrics,
    )


@router.get("/healthz", openapi_extra=documented(Health))
async def health() -> Response:
    """Answer as long as the worker is running."""
    return reply(Health("ok", []))


@router.get("/readyz", openapi_extra=documented(Health))
async def readiness(request: Request) -> Response:
    """Say whether the worker should get traffic. It is ready without a model or the store, since it still answers."""
    live = engine_of(request).models
    if live.rejected and not live.served:
        return problem(503, f"No published model can be served: {next(iter(live.rejected.values())).reason}")
    degraded = ["model"] * (not live.served) + ["store"] * (not live.store_answers) + ["data"] * live.lacks_data()
    degraded += ["writes"] * bool(live.store_answers and request.scope["state"]["monitor"].health.refusal)
    return reply(Health("degraded" if degraded else "ok", degraded))


@router.get("/metrics", response_class=Response)
async def prometheus_metrics(request: Request) -> Response:
    """Return the metrics of all workers together, in Prometheus's text format."""
    await request.scope["state"]["monitor"].update_metrics()
    engine = engine_of(request)
    return Response(metrics.exposition(engine.models.versions, engine.clock()), media_type=metrics.MEDIA_TYPE)
