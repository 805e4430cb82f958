"""The routes for cameras, whichever replica they are connected to."""

from typing import Annotated

from fastapi import APIRouter, Header, Query, Request, Response
from pydantic_core import to_json

from mocodad_service.cameras.administration import remove_camera, update_settings
from mocodad_service.protocol.cameras import CameraInfo, CameraSettings
from mocodad_service.protocol.names import CameraName, Name
from mocodad_service.runtime import get_runtime
from mocodad_service.store.camera_transaction import CameraTransaction
from mocodad_service.streaming.live import read_latest_frames

router = APIRouter()


@router.get("/cameras", name="cameras")
async def list_cameras(request: Request) -> list[CameraInfo]:
    """List each camera's state, frame rate, tracks, threshold and settings."""
    return await get_runtime(request).store.cameras.list_cameras()


@router.get("/cameras/{camera:path}/settings", name="settings")
async def get_camera_settings(
    request: Request, response: Response, camera: CameraName
) -> CameraSettings:
    """Return a camera's settings. Send the response's `ETag` as `If-Match` to update them."""
    settings = await get_runtime(request).store.cameras.get_settings(camera)
    response.headers.update({"ETag": settings.etag, "Cache-Control": "no-store"})
    return settings


@router.patch("/cameras/{camera:path}/settings", name="change_settings")
async def update_camera_settings(
    request: Request,
    camera: CameraName,
    changes: CameraSettings,
    if_match: Annotated[str, Header()] = "*",
) -> CameraSettings:
    """Update the fields that are in the body. They take effect within about a second."""
    runtime = get_runtime(request)
    settings = await update_settings(runtime.store, camera, changes, if_match)
    await runtime.cache_settings(camera, settings)
    return settings


@router.put("/cameras/{camera:path}/registration", status_code=204)
async def register_camera(request: Request, camera: CameraName) -> None:
    """Report a camera that has never sent a frame as offline. For any other, this does nothing."""
    await get_runtime(request).store.cameras.modify_camera(
        camera, CameraTransaction.register_camera
    )


@router.delete("/cameras/{camera:path}", status_code=204, name="forget")
async def delete_camera(request: Request, camera: Name) -> None:
    """Remove an offline camera, with its settings and its threshold. Its incidents are kept."""
    runtime = get_runtime(request)
    await remove_camera(runtime.store, camera)
    await runtime.cache_settings(camera, None)


@router.get("/live", name="live")
async def get_live_frames(
    request: Request, camera: Annotated[list[Name], Query(max_length=64)]
) -> Response:
    """Return each `camera`'s latest frame, with each pose's live score and `incident` kind."""
    frames = await read_latest_frames(get_runtime(request).store.sessions, camera)
    return Response(to_json(frames), media_type="application/json")
