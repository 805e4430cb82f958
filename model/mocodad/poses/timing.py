"""Checks frame times: detects pauses, restarts and faulty camera clocks."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, overload

from mocodad.compilation import compile_helper
from mocodad.errors import MocodadError
from mocodad.poses.skeleton import Doubles, FrameTimestamp, Mask

MAX_GAP_SECONDS = 0.55
"""The maximum interval between poses of a continuous track: one frame at 2 fps, plus jitter."""
TIME_TOLERANCE_SECONDS = 1e-4
"""Two times within this many seconds count as equal."""

# A clock that advances by less than this is stuck. This also bounds a stream's buffer.
_MIN_INTERVAL_SECONDS = 5 * TIME_TOLERANCE_SECONDS
# At 100 fps or under, frames are at least this many milliseconds apart. Times that advance by this
# much per frame are therefore interpreted as milliseconds.
_MIN_INTERVAL_MILLISECONDS = 10

type TimeFault = Literal["time_stuck", "time_in_milliseconds", "frames_too_far_apart"]


class DuplicateFrameError(MocodadError):
    pass


@overload
def is_pause(seconds: float) -> bool: ...
@overload
def is_pause(seconds: Doubles) -> Mask: ...
@compile_helper
def is_pause(seconds: Doubles | float) -> Mask | bool:
    """Return whether each interval in `seconds` is too long for a track to continue across it."""
    return seconds > MAX_GAP_SECONDS


def classify_pauses(seconds: float, frame_step: float) -> TimeFault:
    """Return the likely cause of repeated pauses, each of `seconds` and `frame_step` frames."""
    if seconds >= _MIN_INTERVAL_MILLISECONDS * frame_step:
        return "time_in_milliseconds"
    return "frames_too_far_apart"


class FrameTiming(NamedTuple):
    time: float
    is_restarted: bool = False
    fault: TimeFault | None = None


@dataclass(slots=True)
class FrameClock:
    """Assigns a time to each of a camera's frames, correcting for a stuck clock.

    The field names are stored in session snapshots. `last` is the previous frame's number and
    corrected time, `stated` is the time that the camera reported for it, and `paused` is whether it
    followed a pause.
    """

    last: FrameTimestamp | None = None
    stated: float | None = None
    paused: bool = False

    def advance_frame(self, number: int, reported_time: float, fps: float) -> FrameTiming:
        """Return the timing of the next frame, whose frame number is `number`.

        If `reported_time` has not advanced, the time is extrapolated from frame numbers at `fps`.
        """
        previous, time = self.last, reported_time
        if previous is None:
            self.last, self.stated = FrameTimestamp(number, time), reported_time
            return FrameTiming(time)
        if number == previous.number:
            raise DuplicateFrameError(f"frame {number} has the same number as the previous frame")

        fault: TimeFault | None = None
        frame_step = number - previous.number
        is_stuck = (
            self.stated is not None and abs(reported_time - self.stated) < _MIN_INTERVAL_SECONDS
        )
        if frame_step > 0 and is_stuck:
            time, fault = previous.time + frame_step / fps, "time_stuck"
        interval = time - previous.time
        is_paused = frame_step > 0 and is_pause(interval)
        if is_paused and self.paused:
            fault = classify_pauses(interval, frame_step)
        self.last, self.stated, self.paused = FrameTimestamp(number, time), reported_time, is_paused
        is_restarted = is_paused or frame_step < 0 or interval < _MIN_INTERVAL_SECONDS
        return FrameTiming(time, is_restarted, fault)
