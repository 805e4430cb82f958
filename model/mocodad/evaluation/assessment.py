"""A detector's metrics on labelled clips, and those of a baseline that uses no network."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from statistics import mode

import numpy as np

from mocodad.checkpoint.calibration import DEFAULT_FALSE_ALARM_RATE
from mocodad.evaluation.incidents import DetectionMetrics, LabelledEvent, compute_detection_metrics
from mocodad.evaluation.metrics import (
    RocMetrics,
    ScoredClips,
    compute_roc_metrics,
    compute_timelines,
)
from mocodad.formatting import format_count, format_names
from mocodad.network.normalisation import Normaliser
from mocodad.poses.fingerprints import matches_fingerprints
from mocodad.poses.skeleton import Doubles, Mask
from mocodad.poses.windows import Windows
from mocodad.scoring.detector import Detector

_WINDOWS_PER_BATCH = 1024


@dataclass(frozen=True, slots=True)
class OperatingPoint:
    """The final-score `threshold` for `calibrated_rate`, and the rates measured at it.

    The field names are JSON keys.
    """

    calibrated_rate: float
    threshold: float
    false_alarm_rate: float
    recall: float

    def __str__(self) -> str:
        return (
            f"The final score's threshold for {self.calibrated_rate:.0%} false alarms, "
            f"{self.threshold:.4f}, flags {self.false_alarm_rate:.1%} of the normal frames that "
            f"have a score, and {self.recall:.1%} of abnormal frames"
        )


def compute_baseline_scores(normaliser: Normaliser, windows: Windows) -> list[float]:
    """Return each window's weighted mean squared distance from the origin after normalisation."""
    scores: list[float] = []
    for start in range(0, len(windows), _WINDOWS_PER_BATCH):
        values, weights = normaliser.normalise_batch(windows[start : start + _WINDOWS_PER_BATCH])
        scores += (values**2 * weights).mean(dim=(1, 2, 3)).tolist()
    return scores


def _group_by_metric(metrics_by_kind: dict[str, RocMetrics]) -> dict[str, dict[str, object]]:
    """Transpose `{score kind: metrics}` to `{metric name: {score kind: value}}`."""
    grouped = {}
    for field in fields(RocMetrics):
        grouped[field.name] = {
            kind: getattr(metrics, field.name) for kind, metrics in metrics_by_kind.items()
        }
    return grouped


@dataclass(frozen=True, eq=False)
class Assessment:
    """For each clip, `labels` has its mask of abnormal frames and `events` its labelled events.

    Timelines and ROC metrics are keyed by score kind: "live", "final" and "smoothed".
    """

    detector: Detector
    scored_clips: ScoredClips
    labels: Sequence[Mask]
    events: Sequence[list[LabelledEvent]]

    @property
    def fps(self) -> float:
        """The most common frame rate among the clips."""
        return mode(windows.clip.fps for windows, _ in self.scored_clips)

    @cached_property
    def timelines(self) -> dict[str, list[Doubles]]:
        return compute_timelines(self.scored_clips, self.labels)

    @cached_property
    def baseline_timelines(self) -> dict[str, list[Doubles]]:
        normaliser = self.detector.checkpoint.normaliser
        baseline_clips = [
            (windows, compute_baseline_scores(normaliser, windows))
            for windows, _ in self.scored_clips
        ]
        return compute_timelines(baseline_clips, self.labels)

    @cached_property
    def roc_metrics(self) -> dict[str, RocMetrics]:
        return {
            kind: compute_roc_metrics(scores, self.labels)
            for kind, scores in self.timelines.items()
        }

    @cached_property
    def baseline_roc_metrics(self) -> dict[str, RocMetrics]:
        return {
            kind: compute_roc_metrics(scores, self.labels)
            for kind, scores in self.baseline_timelines.items()
        }

    @cached_property
    def detection_metrics(self) -> DetectionMetrics:
        return compute_detection_metrics(self.detector, self.scored_clips, self.events)

    @cached_property
    def training_clip_names(self) -> list[str]:
        """The names of the clips that were in the checkpoint's training data."""
        fingerprints = self.detector.checkpoint.fingerprints
        return [
            windows.clip.name
            for windows, _ in self.scored_clips
            if matches_fingerprints(windows.clip, fingerprints)
        ]

    @cached_property
    def operating_point(self) -> OperatingPoint | None:
        """None if the checkpoint is not calibrated."""
        calibration = self.detector.checkpoint.calibration
        if calibration is None:
            return None
        calibrated_rate = max(DEFAULT_FALSE_ALARM_RATE, calibration.min_false_alarm_rate)
        threshold = calibration.threshold(calibrated_rate)
        scores = np.concatenate(self.timelines["final"])
        is_abnormal = np.concatenate(self.labels)
        normal_scores = scores[~is_abnormal & (scores > 0)]
        false_alarm_rate = int((normal_scores > threshold).sum()) / max(len(normal_scores), 1)
        recall = float(np.mean(scores[is_abnormal] > threshold))
        return OperatingPoint(calibrated_rate, threshold, false_alarm_rate, recall)

    @property
    def data_summary(self) -> str:
        is_abnormal = np.concatenate(self.labels)
        return (
            f"{format_count(len(self.labels), 'clip')} at {self.fps:g} fps: "
            f"{len(is_abnormal):,} frames, {is_abnormal.sum():,} abnormal"
        )

    @property
    def training_overlap_warning(self) -> str | None:
        names = self.training_clip_names
        if not names:
            return None
        return (
            f"{len(names):,} of these clips were in the checkpoint's training data, so the "
            f"metrics do not measure accuracy on new footage: {format_names(names)}"
        )

    def format_table(self) -> Iterator[tuple[str, str, str, str, str]]:
        """Yield a header row, then a row of ROC metrics for each score kind and its baseline."""
        yield "", "AUC", "95% interval", "Average precision", "Equal error rate"
        sections = {"": self.roc_metrics, " baseline": self.baseline_roc_metrics}
        for suffix, metrics_by_kind in sections.items():
            for kind, metrics in metrics_by_kind.items():
                interval = metrics.auc_interval
                yield (
                    kind + suffix,
                    f"{metrics.auc:.4f}",
                    "{:.3f} to {:.3f}".format(*interval) if interval else "",
                    f"{metrics.average_precision:.4f}",
                    f"{metrics.equal_error_rate:.4f}",
                )

    def to_dict(self) -> dict[str, object]:
        """Return the document that `evaluate --json` prints."""
        is_abnormal = np.concatenate(self.labels)
        return {
            "model": self.detector.id,
            "sampler": self.detector.sampler,
            "precision": self.detector.precision,
            "fps": self.fps,
            "clips": len(self.labels),
            "frames": len(is_abnormal),
            "abnormal_frames": int(is_abnormal.sum()),
            "trained_on": self.training_clip_names,
            **_group_by_metric(self.roc_metrics),
            "baseline": _group_by_metric(self.baseline_roc_metrics),
            "operating_point": asdict(self.operating_point) if self.operating_point else None,
            "incidents": self.detection_metrics.to_dict(),
        }
