"""Agreement between the scores of an approximate sampler or precision and the exact scores."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel, Field

MIN_CORRELATION = 0.99
MIN_FIDELITY_WINDOWS = 100


class Fidelity(BaseModel, frozen=True):
    """Agreement of a distilled sampler with the diffusion sampler, on held-out windows."""

    correlation: float = Field(description="The rank correlation of their window scores.")
    windows: int

    @property
    def is_sufficient(self) -> bool:
        return self.correlation >= MIN_CORRELATION and self.windows >= MIN_FIDELITY_WINDOWS


def compute_rank_correlation(first: Sequence[float], second: Sequence[float]) -> float:
    """Return Spearman's correlation, with ties averaged, or 0 for constant or non-finite input."""
    scores = np.array([first, second])
    if not np.isfinite(scores).all() or not np.ptp(scores, axis=1).all():
        return 0
    ranks = [
        sorted_row.searchsorted(row, "left") + sorted_row.searchsorted(row, "right")
        for row, sorted_row in zip(scores, np.sort(scores), strict=True)
    ]
    return float(np.corrcoef(ranks)[0, 1])
