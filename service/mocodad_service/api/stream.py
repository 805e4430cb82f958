"""The websocket that a camera streams to."""

from fastapi import APIRouter, WebSocket
from pydantic import ValidationError

from mocodad_service.protocol.errors import ApiError
from mocodad_service.protocol.messages import StreamOptions
from mocodad_service.runtime import get_runtime

router = APIRouter()


@router.websocket("/cameras/{camera:path}/stream", name="stream")
async def serve_stream(websocket: WebSocket, camera: str) -> None:
    runtime = get_runtime(websocket)
    try:
        options = StreamOptions.model_validate({**websocket.query_params, "camera": camera})
    except ValidationError as error:
        raise ApiError.from_validation_errors(error.errors(), ["query"]) from None
    if runtime.shutdown_event.is_set():
        raise ApiError("overloaded", "this replica is stopping")
    await runtime.engine.serve_websocket(websocket, options)
