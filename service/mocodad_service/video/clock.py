"""Converts a video's own times to the Unix times at which its frames were captured."""

import math
from dataclasses import dataclass

# More than a camera's clock drifts, and too little to change the speed of any motion.
_MAX_SLEW_FRACTION = 0.001
# A larger difference from the arrival time means that this machine's clock has been set.
_MAX_ERROR_SECONDS = 15


@dataclass(slots=True)
class CaptureClock:
    """Keeps the intervals between frames, and follows this machine's clock over the long run."""

    _origin: float = math.inf
    _video_time: float = 0

    def convert_time(self, video_time: float, arrival_time: float) -> float:
        error = arrival_time - video_time - self._origin
        if abs(error) > _MAX_ERROR_SECONDS:
            self._origin = arrival_time - video_time
        else:
            max_slew = _MAX_SLEW_FRACTION * (video_time - self._video_time)
            self._origin += min(max(error, -max_slew), max_slew)
        self._video_time = video_time
        return self._origin + video_time
