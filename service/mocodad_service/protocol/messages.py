"""The schemas of `/score` requests and responses, and of stream messages."""

from typing import Annotated, Any, Self

from msgspec import Raw
from pydantic import (
    BaseModel,
    Field,
    GetPydanticSchema,
    PlainValidator,
    TypeAdapter,
    WithJsonSchema,
    field_validator,
    model_validator,
)
from pydantic_core.core_schema import any_schema
from typing_extensions import TypedDict

from mocodad.incidents.incident import Kind, TrackedIncident
from mocodad.measures.frame_score import FrameScore
from mocodad.options import MAX_FRAME_NUMBER, MAX_TIME_SECONDS
from mocodad.poses.mapping import MAX_JOINTS, JointRows
from mocodad.poses.messages import CameraDeclaration
from mocodad.poses.skeleton import JOINT_COUNT
from mocodad.poses.tracking import NO_ID, normalise_track_id
from mocodad.poses.windows import WINDOW_LENGTH
from mocodad_service.protocol.cameras import ReportedProblem
from mocodad_service.protocol.limits import MAX_POSES_PER_FRAME, MAX_POSES_PER_REQUEST
from mocodad_service.protocol.names import CameraName, Name, require_printable


def validate_track_id(value: object) -> str:
    # Fast path: a small non-negative integer, the common case, needs no further checks.
    if type(value) is int and 0 <= value <= MAX_FRAME_NUMBER:
        return str(value)
    name = normalise_track_id(value)
    return name and require_printable(name)


TrackId = Annotated[
    str, PlainValidator(validate_track_id), WithJsonSchema({"type": ["string", "integer", "null"]})
]
FrameNumber = Annotated[int, Field(ge=0, le=MAX_FRAME_NUMBER)]
Joint = Annotated[list[float | None], Field(min_length=2, max_length=3, fail_fast=True)]
Pose = Annotated[
    list[Joint | None],
    Field(
        min_length=JOINT_COUNT,
        max_length=MAX_JOINTS,
        fail_fast=True,
        description="The 17 COCO joints, or another known skeleton's, as [x, y] or "
        "[x, y, confidence], in pixels. "
        "A missing joint is null or [0, 0].",
    ),
]
POSE_ADAPTER: TypeAdapter[JointRows] = TypeAdapter(Pose, config={"strict": True})

# `parsing.py` keeps each pose as raw JSON, and parses it after validation.
_PoseText = Annotated[
    Raw,
    GetPydanticSchema(
        lambda *_: any_schema(), lambda _, handler: handler(POSE_ADAPTER.core_schema)
    ),
]


class Entry(TypedDict):
    """One track's poses in consecutive frames. A short gap to the track's next entry is bridged."""

    track_id: Annotated[TrackId, Field(NO_ID)]
    start_frame: FrameNumber
    keypoints: Annotated[list[_PoseText], Field(min_length=1, max_length=MAX_POSES_PER_REQUEST)]


class ScoreRequest(CameraDeclaration, frozen=True, strict=True, extra="forbid"):
    windows: list[Entry] = Field(max_length=MAX_POSES_PER_REQUEST // WINDOW_LENGTH, fail_fast=True)
    camera: CameraName | None = Field(None, description="Selects that camera's scene model.")
    incidents: bool = Field(False, description="Also return the incidents in these poses.")

    @model_validator(mode="after")
    def _validate_pose_count(self) -> Self:
        pose_count = sum(len(entry["keypoints"]) for entry in self.windows)
        if pose_count > MAX_POSES_PER_REQUEST:
            raise ValueError(
                f"windows: expected at most {MAX_POSES_PER_REQUEST:,} poses in total, "
                f"got {pose_count:,}"
            )
        return self


class ScoredWindow(BaseModel):
    track_id: str
    start_frame: int
    end_frame: int
    score: float | None = Field(description="Null if the model failed on this window.")


class ScoredFrame(BaseModel):
    frame: int
    score: float | None = Field(description="The frame's score. Null if no track has one.")
    actors: dict[str, float] = Field(description="Each track's score.")


class ScoredIncident(BaseModel):
    """An incident as a stream would raise it, at a camera's default settings."""

    kind: Kind
    track_id: str
    start_frame: int
    peak_frame: int
    end_frame: int
    peak_score: float
    confidence: float | None = Field(description="From 0 to 1. Null for `unusual`.")
    onset_seen: bool = Field(description="False if the person was found on the floor.")

    @classmethod
    def from_tracked(cls, incident: TrackedIncident) -> Self:
        return cls(
            kind=incident.kind,
            track_id=incident.track,
            start_frame=incident.start.number,
            peak_frame=incident.peak.number,
            end_frame=incident.end.number,
            peak_score=incident.peak_score,
            confidence=incident.confidence,
            onset_seen=incident.onset_seen,
        )


class ScoreResponse(BaseModel):
    model: str
    windows: list[ScoredWindow]
    frames: list[ScoredFrame]
    incidents: list[ScoredIncident] = Field([], description="Only if the request asks for them.")
    warnings: list[str] = Field(description="`untracked_poses`, `repeated_id`, `camera_moving`.")


def serialize_frame_score(frame: FrameScore) -> dict[str, Any]:
    """Return a `ScoredFrame` as a dict, which is several times faster to build than the model."""
    return {"frame": frame.frame, "score": frame.score, "actors": frame.actors}


class StreamOptions(CameraDeclaration, frozen=True, extra="forbid"):
    camera: CameraName
    session: Name | None = None
    associate: bool = False


class TrackedPose(TypedDict):
    track_id: Annotated[TrackId, Field(NO_ID)]
    keypoints: _PoseText


class StreamMessage(BaseModel, strict=True, extra="forbid"):
    """A frame, or a flush."""

    seq: FrameNumber | None = None
    flush: bool = False
    frame: FrameNumber | None = None
    time: float | None = Field(None, description="In seconds.")
    poses: list[TrackedPose] | None = Field(None, max_length=MAX_POSES_PER_FRAME, fail_fast=True)
    problems: list[ReportedProblem] = Field([], max_length=3, description="Those of this frame.")

    @field_validator("time")
    @classmethod
    def _validate_time(cls, time: float | None) -> float | None:
        if time is not None and not abs(time) <= MAX_TIME_SECONDS:
            raise ValueError(
                f"expected seconds within ±{MAX_TIME_SECONDS:.0e}, not milliseconds, got {time}"
            )
        return time

    @model_validator(mode="after")
    def _validate_message_type(self) -> Self:
        for name, value in (("frame", self.frame), ("poses", self.poses)):
            if self.flush and value is not None:
                raise ValueError(f"{name}: not allowed with flush=true: send the flush separately")
            if not self.flush and value is None:
                raise ValueError(f'{name}: required, except in {{"flush": true}}')
        return self
