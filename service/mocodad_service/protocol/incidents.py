"""The incident record, and the API's queries and replies about incidents."""

from datetime import UTC, datetime
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, Field

from mocodad.incidents.incident import EndReason, Kind, Position
from mocodad_service.protocol.limits import MAX_NOTE_LENGTH
from mocodad_service.protocol.names import Name

type Verdict = Literal["normal", "abnormal"]

_UtcByDefault = Annotated[
    datetime, AfterValidator(lambda time: time.replace(tzinfo=time.tzinfo or UTC))
]


def to_utc(unix_seconds: float) -> datetime:
    return datetime.fromtimestamp(round(unix_seconds, 3), UTC)


class Incident(BaseModel):
    """An incident's summary. `end_frame` and `end_time` are null while it is open."""

    id: str
    camera: str
    track_id: str
    kind: Kind = "unusual"
    zone: str | None = Field(None, description="The named zone where it was raised as this kind.")
    confidence: float | None = Field(
        None, description="From 0 to 1: the highest probability of `kind`. Null for `unusual`."
    )
    onset_seen: bool = Field(
        True, description="False for a fall in which the person was found on the floor."
    )
    state: Literal["open", "ended"]
    end_reason: EndReason | None = None
    start_frame: int
    peak_frame: int
    end_frame: int | None
    start_time: datetime
    peak_time: datetime
    end_time: datetime | None
    peak_score: float
    threshold: float
    model: str
    muted: bool
    verdict: Verdict | None = None
    acknowledged_at: datetime | None = None
    acknowledged_by: str | None = None
    note: str | None = None
    escalated_at: datetime | None = None

    # The fields below are stored, and are not part of the API.
    last_frame: int = Field(exclude=True)
    """The last abnormal frame so far, which becomes `end_frame`."""
    last_time: datetime = Field(exclude=True)
    position: Position | None = Field(None, exclude=True)
    is_final: bool = Field(False, exclude=True)
    """The camera's owner has ended it. The owner may reopen one that anything else has ended."""
    reopen_count: int = Field(0, exclude=True)
    notified_at_ms: int = Field(0, exclude=True)
    """The Unix time at which its reminder interval began. With 0, it gets no reminders."""
    interval_counts: tuple[int, int] = Field((0, 0), exclude=True)
    """The reminder intervals that have passed: in all, and since it ended."""
    raised_at_ms: int = Field(0, exclude=True)
    """The Unix time from which its escalation is timed. With 0, it is not escalated."""

    @property
    def is_urgent(self) -> bool:
        return self.kind in ("fall", "fight")

    @property
    def needs_response(self) -> bool:
        has_response = self.acknowledged_at or self.verdict == "normal"
        return self.kind == "fall" and not (self.muted or has_response)

    def as_open(self) -> Self:
        end_fields = {"end_reason": None, "end_frame": None, "end_time": None}
        return self.model_copy(update={"state": "open", **end_fields})

    def as_ended(self, reason: EndReason | None) -> Self:
        end_fields = {"end_frame": self.last_frame, "end_time": self.last_time}
        return self.model_copy(update={"state": "ended", "end_reason": reason, **end_fields})


class ReplayFrame(BaseModel):
    frame: int
    time: float = Field(description="Frame time, in seconds.")
    score: float | None
    keypoints: list[list[float]]
    other_keypoints: list[list[float]] | None = Field(
        None, description="The second person of a fight, in the frames in which they are seen."
    )
    expected: list[list[float]] | None = Field(
        None, description="Where the served model's nearest future has each joint in this frame."
    )


class JointShare(BaseModel):
    joint: str
    share: float


class IncidentDetail(Incident):
    has_snapshot: bool = False
    joints: list[JointShare] = Field(
        description="Each joint's share of the score's motion part, largest first."
    )
    scene_share: float | None = Field(
        None, description="The share of the score that is due to the camera's scene model."
    )
    cause: Literal["motion", "scene"] | None = Field(
        None, description="For `unusual` only: `scene` if `scene_share` is over a half."
    )
    replay: list[ReplayFrame] = Field(
        description="The person's poses, beginning before the incident."
    )


class IncidentFilter(BaseModel, extra="forbid"):
    camera: Name | None = None
    kind: list[Kind] = Field([], description="Only incidents of these kinds.")
    verdict: Literal["normal", "abnormal", "unreviewed"] | None = None
    acknowledged: bool | None = None
    unanswered: bool | None = Field(
        None, description="A fall that is not acknowledged, muted or marked as normal."
    )
    format: Literal["json", "csv"] = Field("json", description="CSV has every page.")
    since: _UtcByDefault | None = None
    until: _UtcByDefault | None = None
    limit: int = Field(100, ge=1, le=1000)
    cursor: str | None = Field(None, pattern=r"^[0-9]{13}:[0-9a-f]{20}$")

    def matches_incident(self, incident: Incident) -> bool:
        """Apply the conditions on the incident's state. The store's indexes apply the others."""
        return (
            (not self.kind or incident.kind in self.kind)
            and self.verdict in (None, incident.verdict or "unreviewed")
            and self.acknowledged in (None, incident.acknowledged_at is not None)
            and self.unanswered in (None, incident.needs_response)
        )


class Overview(BaseModel):
    unreviewed: int = Field(description="The number of incidents that have no verdict.")
    unanswered: int = Field(description="The number of falls that need an acknowledgement.")
    cameras: list[str] = Field(description="Cameras with incidents, including removed cameras.")
    revision: int = Field(description="Changes whenever an incident or its review does.")


class Review(BaseModel, extra="forbid", strict=True):
    """An operator's review of an incident. Only the fields that are given change."""

    verdict: Verdict | None = Field(None, description="Null clears the verdict.")
    acknowledged: bool = Field(False, description="Someone is responding, so reminders stop.")
    acknowledged_by: Name | None = Field(None, description="Who is responding. Phones are told.")
    note: str | None = Field(None, max_length=MAX_NOTE_LENGTH, description="Null clears the note.")
