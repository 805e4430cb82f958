"""The routes for images. A camera sends them only if snapshots are enabled on its machine."""

from typing import Any

from fastapi import APIRouter, Request, Response

from mocodad.incidents.incident import Kind
from mocodad_service.api.incidents import IncidentId
from mocodad_service.protocol.errors import ApiError
from mocodad_service.protocol.names import CameraName
from mocodad_service.runtime import get_runtime

router = APIRouter()

_JPEG_CONTENT: dict[str, Any] = {"content": {"image/jpeg": {"schema": {"type": "string"}}}}
_JPEG_REQUEST_BODY = {"requestBody": {"required": True, **_JPEG_CONTENT}}


async def _read_jpeg(request: Request) -> bytes:
    """Return the request's JPEG body. `AuthMiddleware` has already checked its size."""
    body = await request.body()
    if not body.startswith(b"\xff\xd8\xff"):
        raise ApiError("invalid_request", "expected a JPEG image as the body")
    return body


def _build_jpeg_response(jpeg: bytes | None) -> Response:
    if jpeg is None:
        raise ApiError("not_found", "there is no such image")
    headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
    return Response(jpeg, media_type="image/jpeg", headers=headers)


@router.put("/incidents/{id}/snapshot", status_code=204, openapi_extra=_JPEG_REQUEST_BODY)
async def put_snapshot(request: Request, incident_id: IncidentId, kind: Kind | None = None) -> None:
    """Save an incident's image, which is kept for as long as the incident is.

    `kind` is the incident's kind when the image was taken, and defaults to its current one.
    """
    jpeg, incidents = await _read_jpeg(request), get_runtime(request).store.incidents
    incident = await incidents.get_incident(incident_id)
    if not (incident and await incidents.save_snapshot(incident_id, jpeg, kind or incident.kind)):
        raise ApiError("not_found", "there is no such incident")


@router.get(
    "/incidents/{id}/snapshot",
    response_class=Response,
    responses={200: _JPEG_CONTENT},
    name="snapshot",
)
async def get_snapshot(request: Request, incident_id: IncidentId) -> Response:
    return _build_jpeg_response(
        await get_runtime(request).store.incidents.get_snapshot(incident_id)
    )


@router.put("/cameras/{camera:path}/background", status_code=204, openapi_extra=_JPEG_REQUEST_BODY)
async def put_background(request: Request, camera: CameraName) -> None:
    """Save the background image for the zone editor. It is kept for five minutes."""
    await get_runtime(request).store.cameras.save_background(camera, await _read_jpeg(request))


@router.get(
    "/cameras/{camera:path}/background",
    response_class=Response,
    responses={200: _JPEG_CONTENT},
    name="background",
)
async def get_background(request: Request, camera: CameraName) -> Response:
    return _build_jpeg_response(await get_runtime(request).store.cameras.get_background(camera))
