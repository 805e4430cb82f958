"""The routes for health checks, the model's description and metrics."""

from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.registry import Collector
from pydantic import BaseModel, Field

from mocodad_service.inference.info import ModelInfo
from mocodad_service.runtime import get_runtime

router = APIRouter()


class _CollectedMetrics(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


class Health(BaseModel):
    status: Literal["ok"] = "ok"


class ServedModel(ModelInfo, frozen=True):
    reload_error: str | None = Field(
        description="The error from the last reload (SIGHUP), if it failed."
    )


class Readiness(BaseModel):
    status: Literal["ok", "stopping", "model_unavailable"]
    store: Literal["ok", "unavailable"]


@router.get("/healthz", name="healthz")
async def get_health() -> Health:
    """Return 200 while the process is running."""
    return Health()


@router.get(
    "/readyz", responses={503: {"model": Readiness, "description": "See `status`."}}, name="readyz"
)
async def get_readiness(request: Request, response: Response) -> Readiness:
    """Return whether the model responds. A store outage gives 200, since scoring continues."""
    runtime = get_runtime(request)
    is_store_available = await runtime.store.connection.is_available()
    readiness = Readiness(status="ok", store="ok" if is_store_available else "unavailable")
    if runtime.shutdown_event.is_set() or not runtime.models.is_ready:
        response.status_code = 503
        readiness.status = "stopping" if runtime.shutdown_event.is_set() else "model_unavailable"
    return readiness


@router.get("/model", name="model")
async def get_model(request: Request) -> ServedModel:
    """Describe the model being served."""
    models = get_runtime(request).models
    return ServedModel(**dict(models.current.model), reload_error=models.reload_error)


@router.get("/metrics", response_class=PlainTextResponse, name="metrics")
async def get_metrics(request: Request) -> Response:
    """Return the metrics in Prometheus's text format."""
    runtime = get_runtime(request)
    families = await runtime.pool.collect_metrics(list(runtime.metrics.registry.collect()))
    return Response(generate_latest(_CollectedMetrics(families)), media_type=CONTENT_TYPE_LATEST)
