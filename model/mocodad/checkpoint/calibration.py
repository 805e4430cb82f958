"""Calibration: the score thresholds that normal footage exceeds at known rates."""

from collections.abc import Sequence
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, Field, NonNegativeFloat

from mocodad.errors import MocodadError
from mocodad.measures.frame_score import compute_frame_scores
from mocodad.poses.windows import Windows

CALIBRATION_RATES = (0.5, 0.2, 0.1, 0.05, 0.02, 0.01, 0.005, 0.002, 0.001)
DEFAULT_FALSE_ALARM_RATE = 0.01

# A rate is calibrated only if at least this many held-out frames exceed its threshold.
_MIN_FRAMES_ABOVE_THRESHOLD = 3


class Threshold(BaseModel, frozen=True, allow_inf_nan=False):
    """The scores that a fraction `false_alarm_rate` of normal frames, or of windows, exceeds."""

    false_alarm_rate: float = Field(ge=min(CALIBRATION_RATES), le=max(CALIBRATION_RATES))
    live: NonNegativeFloat
    final: NonNegativeFloat
    window: NonNegativeFloat


class Calibration(BaseModel, frozen=True):
    """Thresholds measured on held-out normal footage."""

    frames: int = Field(description="The number of held-out frames with a live score.")
    thresholds: list[Threshold] = Field(
        min_length=1, description="Sorted by descending false-alarm rate."
    )
    # Omitted from the header when None, so that checkpoints of format 2 keep their model ID.
    incident_threshold: NonNegativeFloat | None = Field(
        None,
        description="The threshold for `unusual`, chosen from incidents in held-out footage.",
        exclude_if=lambda value: value is None,
    )

    @classmethod
    def from_scores(cls, scored_clips: Sequence[tuple[Windows, list[float]]]) -> Self | None:
        """Calibrate on each clip's (windows, scores). Return None if too few frames are scored."""
        live_scores = _collect_frame_scores(scored_clips, is_live=True)
        final_scores = _collect_frame_scores(scored_clips, is_live=False)
        window_scores = [score for _, clip_scores in scored_clips for score in clip_scores]
        thresholds = [
            Threshold(
                false_alarm_rate=rate,
                live=_compute_threshold(live_scores, rate),
                final=_compute_threshold(final_scores, rate),
                window=_compute_threshold(window_scores, rate),
            )
            for rate in CALIBRATION_RATES
            if rate * len(live_scores) >= _MIN_FRAMES_ABOVE_THRESHOLD
        ]
        return cls(frames=len(live_scores), thresholds=thresholds) if thresholds else None

    @property
    def min_false_alarm_rate(self) -> float:
        return self.thresholds[-1].false_alarm_rate

    def threshold(self, rate: float, kind: Literal["live", "final", "window"] = "final") -> float:
        """Return the score that a fraction `rate` of normal scores of this `kind` exceeds."""
        if not self.min_false_alarm_rate <= rate <= CALIBRATION_RATES[0]:
            raise MocodadError(
                f"false-alarm rate {rate:g} is out of range: {self.frames:,} held-out frames "
                f"support rates from {self.min_false_alarm_rate:g} to {CALIBRATION_RATES[0]:g}"
            )
        log_rates = np.log([row.false_alarm_rate for row in self.thresholds])
        scores = [getattr(row, kind) for row in self.thresholds]
        return float(np.interp(-np.log(rate), -log_rates, scores))


def _collect_frame_scores(
    scored_clips: Sequence[tuple[Windows, list[float]]], *, is_live: bool
) -> list[float]:
    return [
        frame.score
        for windows, scores in scored_clips
        for frame in compute_frame_scores(windows, scores, is_live=is_live)
        if frame.score is not None
    ]


def _compute_threshold(scores: list[float], false_alarm_rate: float) -> float:
    return round(float(np.nanquantile(scores, 1 - false_alarm_rate)), 6)
