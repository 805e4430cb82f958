"""The routes for incidents, and for sending a test alert."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from mocodad.errors import MocodadError
from mocodad.poses.skeleton import make_image_size
from mocodad_service.alerts.dispatcher import Dispatcher
from mocodad_service.alerts.events import SEND_TIMEOUT_SECONDS, DeliveryError, Event
from mocodad_service.alerts.sender import send_with_timeout
from mocodad_service.incidents.explanation import explain_incident
from mocodad_service.incidents.review import apply_review
from mocodad_service.incidents.spreadsheet import iter_csv_chunks
from mocodad_service.protocol.errors import ApiError
from mocodad_service.protocol.incidents import (
    Incident,
    IncidentDetail,
    IncidentFilter,
    Overview,
    Review,
)
from mocodad_service.runtime import Runtime, get_runtime

router = APIRouter()

IncidentId = Annotated[str, Path(alias="id")]


class Delivery(BaseModel):
    receiver: str
    error: str | None


def _make_not_found_error() -> ApiError:
    return ApiError("not_found", "there is no such incident, or it is past its retention")


@router.get(
    "/incidents",
    name="incidents",
    response_model=list[Incident],
    responses={200: {"content": {"text/csv": {}}}},
)
async def list_incidents(
    request: Request, response: Response, incident_filter: Annotated[IncidentFilter, Query()]
) -> list[Incident] | Response:
    """List the incidents that began at or after `since` and before `until`, newest first.

    If there are more, the `Link` header names the next page.
    """
    repository = get_runtime(request).store.incidents
    if incident_filter.format == "csv":
        return await _stream_csv(iter_csv_chunks(repository, incident_filter))
    incidents, cursor = await repository.list_page(incident_filter)
    if cursor:
        next_page_url = request.url.include_query_params(cursor=cursor)
        response.headers["Link"] = f'<?{next_page_url.query}>; rel="next"'
    return incidents


async def _stream_csv(chunks: AsyncIterator[str]) -> Response:
    first_chunk = await anext(chunks)  # A store outage is then an error response.

    async def iter_chunks() -> AsyncIterator[str]:
        yield first_chunk
        async for chunk in chunks:
            yield chunk

    headers = {"Content-Disposition": 'attachment; filename="incidents.csv"'}
    return StreamingResponse(iter_chunks(), media_type="text/csv", headers=headers)


@router.get("/incidents/overview", name="overview")
async def get_overview(request: Request) -> Overview:
    """Return what awaits an operator, the cameras with incidents, and a `revision` to poll."""
    return await get_runtime(request).store.incidents.get_overview()


@router.get("/incidents/{id}", name="incident")
async def get_incident(
    request: Request, incident_id: IncidentId, replay: bool = True
) -> IncidentDetail:
    """Return an incident. `replay` adds its poses, the expected poses and each joint's share."""
    runtime = get_runtime(request)
    detail = await _load_incident_detail(runtime, incident_id, with_replay=replay)
    return detail.model_copy(
        update={"has_snapshot": await runtime.store.incidents.has_snapshot(incident_id)}
    )


async def _load_incident_detail(
    runtime: Runtime, incident_id: str, *, with_replay: bool
) -> IncidentDetail:
    if not with_replay and (incident := await runtime.store.incidents.get_incident(incident_id)):
        return IncidentDetail(**dict(incident), joints=[], replay=[])
    stored = await runtime.store.incidents.get_with_replay(incident_id)
    if stored is None:
        raise _make_not_found_error()
    incident, replay_frames = stored
    status = await runtime.store.cameras.get_status(incident.camera)
    image_size = make_image_size(status.width, status.height)
    try:
        async with runtime.explanation_lock:
            with runtime.models.acquire_model() as client:
                return await explain_incident(incident, replay_frames, image_size, client)
    except MocodadError:
        return IncidentDetail(**dict(incident), joints=[], replay=replay_frames)


@router.patch("/incidents/{id}")
async def review_incident(request: Request, incident_id: IncidentId, review: Review) -> Incident:
    """Acknowledge an incident, or give it a verdict.

    After the verdict `normal`, similar motion on that camera raises no incident, except for falls.
    """
    runtime = get_runtime(request)
    if (incident := await apply_review(runtime.store, incident_id, review)) is None:
        raise _make_not_found_error()
    return incident


@router.post("/alerts/test", name="test_alert")
async def send_test_alert(request: Request) -> list[Delivery]:
    """Send a test event to each receiver, once, and return each delivery's result."""
    runtime = get_runtime(request)
    event = Event.create_server_event("test", runtime.settings.site)

    async def try_delivery(dispatcher: Dispatcher) -> Delivery:
        name = dispatcher.receiver.name
        try:
            await send_with_timeout(dispatcher.receiver, event, set(), SEND_TIMEOUT_SECONDS)
        except DeliveryError as error:
            return Delivery(receiver=name, error=str(error))
        dispatcher.sender.has_lost_alert = False
        return Delivery(receiver=name, error=None)

    return await asyncio.gather(*map(try_delivery, runtime.dispatchers))
