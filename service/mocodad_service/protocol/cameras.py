"""The API's schemas for a camera's status and settings."""

import hashlib
import re
from datetime import UTC, datetime
from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, AwareDatetime, BaseModel, Field

from mocodad.incidents.incident import Kind
from mocodad.incidents.rules import Kinds, Rules

# A number is read as a Unix time. One that was meant as a duration falls before this date, and is
# rejected.
_MIN_MUTED_UNTIL = datetime(1980, 1, 1, tzinfo=UTC)


type ReportedProblem = Literal["black", "frozen", "low_fps"]
type Problem = Literal["black", "frozen", "low_fps", "not_upright"]
type Day = Literal["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
_DAYS: tuple[Day, ...] = get_args(Day.__value__)
_TIME_OF_DAY_PATTERN = "^([01][0-9]|2[0-3]):[0-5][0-9]$"


def _validate_time_of_day(text: str) -> str:
    if not re.fullmatch(_TIME_OF_DAY_PATTERN, text):
        raise ValueError(f"expected a time from 00:00 to 23:59, such as 07:30, got {text!r:.20}")
    return text


_TimeOfDay = Annotated[
    str,
    AfterValidator(_validate_time_of_day),
    Field(json_schema_extra={"pattern": _TIME_OF_DAY_PATTERN}),
]


class Period(BaseModel, frozen=True, extra="forbid"):
    """A weekly period that starts on each of `days`.

    If `end` is not later than `start`, the period ends on the next day.
    """

    kinds: Kinds = Field(min_length=1)
    days: list[Day] = Field(list(_DAYS), min_length=1, max_length=len(_DAYS))
    start: _TimeOfDay
    end: _TimeOfDay

    def contains_time(self, local_time: datetime) -> bool:
        time_of_day, weekday = f"{local_time:%H:%M}", local_time.weekday()
        has_started = _DAYS[weekday] in self.days and self.start <= time_of_day
        if self.start < self.end:
            return has_started and time_of_day < self.end
        return has_started or (_DAYS[weekday - 1] in self.days and time_of_day < self.end)


class CameraSettings(Rules, frozen=True):
    schedule: list[Period] = Field(
        [],
        max_length=28,
        description="A kind that any period names is raised only in its periods, by local time.",
    )
    muted_until: AwareDatetime | None = Field(
        None,
        gt=_MIN_MUTED_UNTIL,
        description="Incidents that begin before then are stored, and not delivered.",
    )

    @property
    def is_muted(self) -> bool:
        return self.muted_until is not None and datetime.now(UTC) < self.muted_until

    @property
    def etag(self) -> str:
        """An HTTP entity tag, which changes whenever the settings do."""
        return f'"{hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:16]}"'

    def apply_schedule(self, local_time: datetime) -> Self:
        """Return these settings with only the `kinds` that `schedule` enables at `local_time`."""
        if not self.schedule:
            return self
        scheduled_kinds = {kind for period in self.schedule for kind in period.kinds}
        active_periods = [period for period in self.schedule if period.contains_time(local_time)]
        active_kinds = {kind for period in active_periods for kind in period.kinds}
        disabled_kinds = scheduled_kinds - active_kinds
        enabled_kinds = [kind for kind in self.kinds if kind not in disabled_kinds]
        return self.model_copy(update={"kinds": enabled_kinds})


class CameraStatus(BaseModel):
    """The status that the replica which owns a camera reports, about once a second."""

    fps: float | None = Field(None, description="Frames a second, as measured in frame time.")
    tracks: int = 0
    threshold: float | None = Field(
        None, description="A track whose live score is over this is unusual."
    )
    threshold_rise: float = Field(
        1, description="The factor by which the camera has raised its threshold."
    )
    problems: list[Problem] = Field([], description="Why it cannot see, although it is online.")
    width: int | None = None
    height: int | None = None
    extent: tuple[int, int] | None = Field(
        None, description="The maximum x and y at which it has detected people, in pixels."
    )


class CameraInfo(CameraStatus):
    camera: str
    state: Literal["online", "offline"]
    last_seen: datetime | None
    open_incidents: int
    open_kinds: list[Kind] = Field(
        description="The kinds of the open incidents that are not muted."
    )
    settings: CameraSettings
