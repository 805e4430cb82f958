"""Detects that a camera gives frames, but cannot see. The server decides when that has lasted."""

import math
from collections import deque

from mocodad_service.protocol.cameras import ReportedProblem
from mocodad_service.video.frames import Pixels, VideoFrame, has_motion, measure_contrast

_THUMBNAIL_INTERVAL_SECONDS = 1
_MIN_CONTRAST_LEVELS = 8
_MIN_FROZEN_SECONDS = 5
# More than the frames between two key frames.
_MAX_CHECKSUMS = 2000
# Under this, more falls are missed.
_MIN_USEFUL_FPS = 5
_FPS_TOLERANCE = 0.8


class ImageMonitor:
    """Detects a picture that is black, or otherwise uniform, and one that is frozen.

    An encoder also repeats the picture of a still room exactly, but only until its next key frame,
    which has new sensor noise. So a picture is frozen if even a key frame has been seen before.
    """

    def __init__(self) -> None:
        self.problems: list[ReportedProblem] = []
        self._checksums: dict[int, None] = {}  # An ordered set.
        self._thumbnail: Pixels | None = None
        self._thumbnail_time = self._change_time = self._key_frame_time = -math.inf

    def add_frame(self, frame: VideoFrame) -> None:
        checksum = frame.compute_checksum()
        if checksum not in self._checksums:
            self._checksums[checksum], self._change_time = None, frame.time
            if len(self._checksums) > _MAX_CHECKSUMS:
                del self._checksums[next(iter(self._checksums))]
        if frame.av_frame.key_frame:
            self._key_frame_time = frame.time
        if abs(frame.time - self._thumbnail_time) < _THUMBNAIL_INTERVAL_SECONDS:
            return
        thumbnail = frame.to_thumbnail()
        if self._thumbnail is None or has_motion(thumbnail, self._thumbnail):  # As in a loop.
            self._change_time = frame.time
        self._thumbnail, self._thumbnail_time = thumbnail, frame.time
        is_frozen = self._key_frame_time > self._change_time + _MIN_FROZEN_SECONDS
        is_black = measure_contrast(thumbnail) < _MIN_CONTRAST_LEVELS
        self.problems = ["black"] if is_black else ["frozen"] if is_frozen else []


class RateMonitor:
    """Detects that too few frames are analysed, unless the user has set so low a `max_fps`."""

    def __init__(self, max_fps: float) -> None:
        self._min_fps = _FPS_TOLERANCE * min(max_fps, _MIN_USEFUL_FPS)
        self._times = deque[float](maxlen=2 * _MIN_USEFUL_FPS)

    def add_time(self, frame_time: float) -> list[ReportedProblem]:
        self._times.append(frame_time)
        is_slow = (frame_time - self._times[0]) * self._min_fps > len(self._times) - 1
        return ["low_fps"] if is_slow else []
