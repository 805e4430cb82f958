"""Measures the engine's load, and decides how many cameras it admits."""

import math
import time
from collections import deque
from typing import NamedTuple

# New cameras are rejected above this load, because tick durations grow quickly near saturation.
MAX_LOAD = 0.5
_AVERAGING_WINDOW_SECONDS = 0.5
# The engine is behind if a tick's median camera has waited this long.
_MAX_WAIT_SECONDS = 0.2
# An engine that is behind keeps this fraction of the cameras that it could just sustain.
_TARGET_UTILISATION = 0.7
# The factor by which `camera_limit` then grows in each averaging window of low load.
_LIMIT_GROWTH_FACTOR = 1.1


class TickSample(NamedTuple):
    """A completed tick. `wait_seconds` and `video_seconds` are those of its median camera."""

    duration: float
    wait_seconds: float
    video_seconds: float
    total_video_seconds: float


class LoadMonitor:
    """Computes the load: the mean utilisation of recent ticks, weighted by their duration.

    A tick's utilisation is its duration, divided by the seconds of video that it processed for its
    median camera. At 1, cameras lag behind real time. A file that is sent as fast as it is scored
    keeps the replica busy, but its ticks have a low utilisation.

    Cameras that connect at once have no load yet, so too many may be admitted. The engine then
    falls behind, and its throughput shows its capacity, from which `camera_limit` is set.
    """

    def __init__(self) -> None:
        self.camera_limit = math.inf
        self._samples: deque[tuple[float, TickSample]] = deque()
        self._last_camera_count = 0
        self._behind_since: float | None = None
        self._video_seconds_behind = self._limit_time = 0.0

    def record_tick(self, tick: TickSample, camera_count: int) -> bool:
        """Record a tick, with `camera_count` connected. Return whether it set `camera_limit`."""
        now, self._last_camera_count = time.monotonic(), camera_count
        if tick.duration > 0 and tick.video_seconds > 0:
            self._samples.append((now, tick))
            while self._samples[0][0] < now - _AVERAGING_WINDOW_SECONDS:
                self._samples.popleft()
        self._video_seconds_behind += tick.total_video_seconds
        if tick.wait_seconds < _MAX_WAIT_SECONDS:
            self._behind_since = None
        elif self._behind_since is None:  # The first late tick may follow a stall, so is left out.
            self._behind_since, self._video_seconds_behind = now, 0
        elif now > self._behind_since + _AVERAGING_WINDOW_SECONDS:
            sustained_count = self._video_seconds_behind / (now - self._behind_since)
            self.camera_limit = max(_TARGET_UTILISATION * sustained_count, 1)
            self._behind_since, self._limit_time = None, now
            return True
        return False

    def increase_limit(self, camera_count: int, *, is_busy: bool) -> None:
        """Raise `camera_limit` if the load is low, and remove it once half the cameras left."""
        if camera_count < self.camera_limit / 2:
            self.camera_limit = math.inf
        elif time.monotonic() > self._limit_time + _AVERAGING_WINDOW_SECONDS:
            self._limit_time = time.monotonic()
            if self.compute_load(is_busy=is_busy) <= MAX_LOAD:
                self.camera_limit *= _LIMIT_GROWTH_FACTOR

    def compute_load(self, *, is_busy: bool) -> float:
        """Return the load, from 0 to 1.

        If `is_busy`, samples do not expire, so a long tick in progress is not counted as idle time.
        """
        min_end_time = time.monotonic() - _AVERAGING_WINDOW_SECONDS
        ticks = [tick for end_time, tick in self._samples if is_busy or end_time >= min_end_time]
        weighted_sum = sum(
            tick.duration * min(tick.duration / tick.video_seconds, 1) for tick in ticks
        )
        return weighted_sum / max(sum(tick.duration for tick in ticks), _AVERAGING_WINDOW_SECONDS)

    def is_overloaded(self, camera_count: int, *, is_busy: bool) -> bool:
        """Return whether to reject a new camera. The load is ignored if cameras have just left."""
        return camera_count + 1 > self.camera_limit or (
            camera_count >= self._last_camera_count
            and self.compute_load(is_busy=is_busy) > MAX_LOAD
        )
