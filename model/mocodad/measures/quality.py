"""The quality model: how a normal window's error depends on the quality of its keypoints.

A pose estimator's errors are larger, in body heights, for a small person, and a window's error is a
sum over the visible joints. The model is a regression of the error's 90th percentile.
"""

from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from mocodad.poses.skeleton import Floats


class QualityTerm(NamedTuple):
    """One measure's effect on the log of the error: `linear * d + quadratic * d²`.

    d is the measure, clipped to the range from `low` to `high`, minus its `median` in training. It
    is 0 where the measure is unknown.
    """

    median: float
    low: float
    high: float
    linear: float = 0
    quadratic: float = 0


class QualityModel(BaseModel, frozen=True, allow_inf_nan=False):
    """One `QualityTerm` for each of three measures.

    `size` is the log of the body height in image heights, `joints` is the fraction of visible
    joints, and `jitter` is the log of their distance from a smooth trajectory.
    """

    size: QualityTerm
    joints: QualityTerm
    jitter: QualityTerm

    @property
    def _term_fields(self) -> Floats:
        """The terms as an array (5 fields, 3 terms, 1)."""
        return np.array([self.size, self.joints, self.jitter], np.float32).T[..., None]

    def compute_deviations(self, measures: Floats) -> Floats:
        """Return each term's d (see `QualityTerm`) for `measures` (3, windows)."""
        median, low, high = self._term_fields[:3]
        deviations: Floats = np.minimum(np.maximum(measures, low), high) - median
        deviations[np.isnan(measures)] = 0
        return deviations

    def compute_factors(self, measures: Floats) -> Floats:
        """Return the factors that rescale the windows' errors to the median quality."""
        linear, quadratic = self._term_fields[3:]
        deviations = self.compute_deviations(measures)
        factors: Floats = np.exp(-(deviations * (linear + quadratic * deviations)).sum(axis=0))
        return factors
