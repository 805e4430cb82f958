"""Counts the events that each ablation detects in real data, with the recogniser disabled.

Each ablation uses the lowest threshold that raises at most `MAX_FALSE_INCIDENTS` false incidents in
the three data sets, found by bisection.
"""

from collections import Counter
from pathlib import Path
from unittest.mock import patch

import typer

from benchmarks.ablation import create_ablations
from benchmarks.detection import REAL_DATASETS, read_labelled_clips
from mocodad.evaluation.incidents import compute_detection_metrics
from mocodad.incidents import session
from mocodad.poses.windows import find_windows
from mocodad.scoring.detector import Detector

MAX_FALSE_INCIDENTS = 8
BISECTION_STEPS = 7


def main(real: Path, checkpoint: Path | None = None) -> None:
    detector = Detector.load(checkpoint)
    labelled_clips = [pair for name in REAL_DATASETS for pair in read_labelled_clips(real / name)]
    clip_windows = [find_windows(clip, detector.fps) for clip, _ in labelled_clips]
    clip_events = [events for _, events in labelled_clips]
    for name, ablated in [("as it is", detector), *create_ablations(detector.checkpoint)]:
        scored_clips = [(windows, ablated.score_windows(windows)) for windows in clip_windows]
        lower_bound, upper_bound = 0.02, 2.0
        best_metrics = None
        for _ in range(BISECTION_STEPS):
            detector.threshold = (lower_bound * upper_bound) ** 0.5
            with patch.object(session, "recognise_actions", lambda *_: None):
                metrics = compute_detection_metrics(detector, scored_clips, clip_events)
            if metrics.false_counts.total() > MAX_FALSE_INCIDENTS:
                lower_bound = detector.threshold
            else:
                upper_bound, best_metrics = detector.threshold, metrics
        assert best_metrics is not None
        detected_counts = Counter(
            outcome.label.kind
            for outcome in best_metrics.outcomes
            if outcome.detection_delay is not None
        )
        print(
            f"{name:<34}{detected_counts['fall']} falls, {detected_counts['fight']} fights, "
            f"{best_metrics.false_counts.total()} false, at {upper_bound:.3f}",
            flush=True,
        )


if __name__ == "__main__":
    typer.run(main)
