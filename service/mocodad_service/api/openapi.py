"""Extends the OpenAPI document that FastAPI generates."""

from functools import cache
from typing import Annotated, Any, get_args

from fastapi import FastAPI
from pydantic import BaseModel, Field, WithJsonSchema
from pydantic.json_schema import models_json_schema

from mocodad.poses.simulator import simulate
from mocodad.poses.windows import WINDOW_LENGTH
from mocodad_service.api.auth import UNAUTHENTICATED_PATHS
from mocodad_service.protocol.errors import ErrorCode
from mocodad_service.protocol.messages import ScoreRequest, ScoreResponse

DESCRIPTION = """
Scores how abnormally tracked people move. Higher is more abnormal.

Cameras stream to the websocket `/cameras/{camera}/stream?fps=25`. Each message gets one reply, in
order:

    {"frame": 125, "poses": [{"track_id": 7, "keypoints": POSE}]}
    → {"frame": 125, "score": 0.03, "actors": {"7": 0.03}, "final": [...], "incidents": [], ...}
    {"flush": true}
    → {"final": [...]}
"""


# `Code`, `Problem`, `Fault` and `Refused` are the published schema names of an error response.
type Code = Annotated[
    str, WithJsonSchema({"enum": list(get_args(ErrorCode.__value__)), "type": "string"})
]


class Problem(BaseModel):
    code: Code
    message: str


class Fault(BaseModel):
    loc: list[str | int]
    msg: str
    type: str


class Refused(BaseModel):
    error: Problem
    detail: list[Fault] = Field([], description="One error for each invalid field.")


_EXTRA_MODELS: list[type[BaseModel]] = [ScoreRequest, ScoreResponse, Refused]
_ERROR_DESCRIPTIONS = {
    "422": "A field is malformed.",
    "4XX": "The request is rejected. `error.code` gives the reason.",
    "503": "The server is overloaded or stopping, or its store is unavailable. See `Retry-After`.",
}


def _build_json_content(model: type[BaseModel], **extra_fields: Any) -> dict[str, Any]:
    schema = {"$ref": f"#/components/schemas/{model.__name__}"}
    return {"content": {"application/json": {"schema": schema, **extra_fields}}}


def _build_example(track_id: int, *, is_running: bool) -> dict[str, Any]:
    # The simulator's first scene with this seed ends in a run.
    clip = simulate(seed=1, seconds=4, people=1, abnormal=is_running).clip
    poses = clip.keypoints[-WINDOW_LENGTH:].astype(float).round(1).tolist()
    return {"value": {"windows": [{"track_id": track_id, "start_frame": 120, "keypoints": poses}]}}


def _build_score_operation() -> dict[str, Any]:
    examples = {
        "walking": _build_example(7, is_running=False),
        "running": _build_example(8, is_running=True),
    }
    return {
        "operationId": "score",
        "summary": "Score",
        "description": "Score every window in some tracks from one camera, and their frames.",
        "requestBody": {"required": True, **_build_json_content(ScoreRequest, examples=examples)},
        "responses": {
            "200": {"description": "The scores.", **_build_json_content(ScoreResponse)},
        },
    }


def extend_schema(app: FastAPI, *, requires_token: bool) -> None:
    """Add `/score`, the error responses and the bearer token, which may be optional."""
    generate_base_schema = app.openapi

    @cache
    def generate_schema() -> dict[str, Any]:
        spec = generate_base_schema()
        _, schemas = models_json_schema(
            [(model, "validation") for model in _EXTRA_MODELS],
            ref_template="#/components/schemas/{model}",
        )
        spec["components"]["schemas"] |= schemas["$defs"]
        spec["paths"] = {"/score": {"post": _build_score_operation()}, **spec["paths"]}
        error_responses = {
            status_code: {"description": description, **_build_json_content(Refused)}
            for status_code, description in _ERROR_DESCRIPTIONS.items()
        }
        for path, methods in spec["paths"].items():
            for operation in methods.values():
                if path in UNAUTHENTICATED_PATHS:
                    operation["security"] = []
                else:
                    operation["responses"] |= error_responses
        for unused_name in ("HTTPValidationError", "ValidationError"):
            del spec["components"]["schemas"][unused_name]
        spec["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        spec["security"] = [{"token": []}] if requires_token else [{"token": []}, {}]
        return spec

    app.openapi = generate_schema  # type: ignore[method-assign]
