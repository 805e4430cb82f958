"""A camera's threshold for unusual motion, which slowly adapts to its scores.

It starts at the checkpoint's threshold, which at most 1 in 100 normal windows exceeded. It
is adjusted after each half hour with people in view and no incident: up by 5% if most scores were
over half the threshold, and otherwise down. It stays between its starting value and twice that.
"""

from dataclasses import dataclass

from mocodad.compilation import compile_helper

_PERIOD_SECONDS = 1800
_STEP_FACTOR = 1.05
_MAX_RISE = 2


@dataclass(slots=True)
class AdaptiveThreshold:
    """A threshold of `base * rise`. The field names are stored with the camera.

    Attributes:
        base: The checkpoint's threshold.
        rise: The learnt factor, from 1 to `_MAX_RISE`.
        seconds: The elapsed time in the current period.
        high: The same time, weighted by the fraction of people with a high score.
    """

    base: float
    rise: float = 1
    seconds: float = 0
    high: float = 0

    @property
    def value(self) -> float:
        return self.base * self.rise


@compile_helper
def is_high_score(threshold: AdaptiveThreshold, score: float) -> bool:
    return score > threshold.base * threshold.rise / 2


@compile_helper
def record_frame(threshold: AdaptiveThreshold, high_fraction: float, seconds: float) -> None:
    """Record a frame of `seconds`, in which `high_fraction` of the people had a high score."""
    threshold.seconds += seconds
    threshold.high += seconds * high_fraction
    if threshold.seconds >= _PERIOD_SECONDS:
        should_increase = threshold.high > threshold.seconds / 2
        rise = threshold.rise * _STEP_FACTOR if should_increase else threshold.rise / _STEP_FACTOR
        threshold.rise = min(max(rise, 1), _MAX_RISE)
        threshold.seconds = threshold.high = 0
