"""Frame-level ROC metrics, over the concatenated frames of all clips."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.ndimage import gaussian_filter1d
from sklearn.metrics import auc, average_precision_score, roc_curve

from mocodad.measures.frame_score import compute_frame_scores
from mocodad.poses.skeleton import Doubles, Mask
from mocodad.poses.windows import Windows

type ScoredClips = Sequence[tuple[Windows, list[float]]]
"""Each clip's windows, and their scores."""

_SMOOTHING_SIGMA_SECONDS = 0.4
"""The standard deviation of the two-sided Gaussian filter that produces smoothed scores."""

_BOOTSTRAP_RESAMPLE_COUNT = 2000
_QUANTILE_BIN_COUNT = 2000


@dataclass(frozen=True, slots=True)
class RocMetrics:
    """`auc_interval` is a 95% bootstrap interval over clips, or None if there is only one clip.

    The field names are JSON keys.
    """

    auc: float
    auc_interval: tuple[float, float] | None
    average_precision: float
    equal_error_rate: float


def _compute_timeline(
    windows: Windows, window_scores: list[float], length: int, *, is_live: bool
) -> Doubles:
    frames = compute_frame_scores(windows, window_scores, is_live=is_live)
    scores = [frame.score or 0.0 for frame in frames]
    return np.pad(scores, (0, length - len(scores)))


def compute_timelines(
    scored_clips: ScoredClips, labels: Sequence[Mask]
) -> dict[str, list[Doubles]]:
    """Return each clip's live, final and smoothed scores, one per label. Unscored frames get 0."""
    live, final, smoothed = [], [], []
    for (windows, window_scores), mask in zip(scored_clips, labels, strict=True):
        live.append(_compute_timeline(windows, window_scores, len(mask), is_live=True))
        final.append(_compute_timeline(windows, window_scores, len(mask), is_live=False))
        sigma_frames = _SMOOTHING_SIGMA_SECONDS / windows.clip.frame_interval
        smoothed.append(gaussian_filter1d(final[-1], sigma_frames))
    return {"live": live, "final": final, "smoothed": smoothed}


def compute_roc_metrics(scores: Sequence[Doubles], labels: Sequence[Mask]) -> RocMetrics:
    all_labels, all_scores = np.concatenate(labels), np.concatenate(scores)
    false_alarm_rates, recalls, _ = roc_curve(all_labels, all_scores)
    return RocMetrics(
        auc=float(auc(false_alarm_rates, recalls)),
        auc_interval=_compute_auc_interval(scores, labels),
        average_precision=float(average_precision_score(all_labels, all_scores)),
        equal_error_rate=float(np.interp(1, false_alarm_rates + recalls, false_alarm_rates)),
    )


def _compute_auc_interval(
    scores: Sequence[Doubles], labels: Sequence[Mask]
) -> tuple[float, float] | None:
    """Bootstrap the AUC over whole clips, since adjacent frames are not independent.

    Each clip is reduced to a histogram over quantile bins, so the cost of a resample does not
    depend on the number of frames.
    """
    clip_count = len(scores)
    if clip_count < 2:
        return None
    edges = np.unique(np.quantile(np.concatenate(scores), np.linspace(0, 1, _QUANTILE_BIN_COUNT)))
    normal_histograms, abnormal_histograms = [], []
    for clip_scores, mask in zip(scores, labels, strict=True):
        bin_indices = edges.searchsorted(clip_scores)
        is_abnormal = mask.astype(bool)
        normal_histograms.append(np.bincount(bin_indices[~is_abnormal], minlength=len(edges)))
        abnormal_histograms.append(np.bincount(bin_indices[is_abnormal], minlength=len(edges)))

    # (resamples, clips): how many times each resample draws each clip.
    draw_counts = np.random.default_rng(0).multinomial(
        clip_count, np.full(clip_count, 1 / clip_count), _BOOTSTRAP_RESAMPLE_COUNT
    )
    # (resamples, bins)
    normal_counts = draw_counts.astype(float) @ normal_histograms
    abnormal_counts = draw_counts.astype(float) @ abnormal_histograms
    # The Mann-Whitney U statistic, in which a pair in the same bin counts as a half.
    normal_counts_below = normal_counts.cumsum(axis=1) - normal_counts / 2
    u_statistics = (abnormal_counts * normal_counts_below).sum(axis=1)
    pair_counts = normal_counts.sum(axis=1) * abnormal_counts.sum(axis=1)
    has_pairs = pair_counts > 0
    low, high = np.percentile(u_statistics[has_pairs] / pair_counts[has_pairs], (2.5, 97.5))
    return float(low), float(high)
