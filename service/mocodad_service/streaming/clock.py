"""Converts a camera's frame times to UTC."""

from dataclasses import dataclass

# A frame time in this range, the years 2001 to 2096, is interpreted as a Unix time.
_MIN_UNIX_TIME, _MAX_UNIX_TIME = 1e9, 4e9
_MAX_ORIGIN_STEP_SECONDS = 0.5


def is_unix_time(frame_time: float) -> bool:
    return _MIN_UNIX_TIME < frame_time < _MAX_UNIX_TIME


@dataclass(slots=True)
class CameraClock:
    """Estimates `origin`, the Unix time at which a camera's frame time was 0.

    No frame arrives before it is captured, so the frame with the lowest latency gives the best
    estimate, and a backlog that arrives in a burst keeps its true times. If a camera is slower than
    it declares, `origin` increases, but no faster than real time.

    `ticked` is the Unix time of the last `update_origin` call. Both field names are stored.
    """

    origin: float | None = None
    ticked: float = 0

    def update_origin(self, frame_time: float, now: float, clock_step: float = 0) -> float:
        """`clock_step` is by how much the server's clock has been set since the last call."""
        max_origin = now - frame_time
        if is_unix_time(frame_time):
            self.origin = 0
        elif self.origin is None:
            self.origin = max_origin
        else:
            max_step = min(abs(now - clock_step - self.ticked), _MAX_ORIGIN_STEP_SECONDS)
            self.origin = min(max_origin, self.origin + clock_step + max_step)
        self.ticked = now
        return self.origin
