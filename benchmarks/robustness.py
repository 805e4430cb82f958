"""Measures final AUC and incidents without track IDs, and at other frame rates."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import typer

from benchmarks.perturbations import resample_clip
from mocodad.cli.parameters import DataSplit
from mocodad.evaluation.incidents import compute_detection_metrics, extract_events
from mocodad.evaluation.labels import read_masks
from mocodad.evaluation.metrics import compute_roc_metrics, compute_timelines
from mocodad.options import ReaderOptions
from mocodad.poses.clip import Clip
from mocodad.poses.readers import read_sources
from mocodad.poses.readers.sources import find_sources
from mocodad.poses.skeleton import Mask
from mocodad.poses.windows import find_windows
from mocodad.scoring.detector import Detector

FRAME_RATES = (10, 15, 50)


def resample_with_labels(clip: Clip, labels: Mask, fps: float) -> tuple[Clip, Mask]:
    positions = np.arange(0, len(clip.frame_numbers) - 1, clip.fps / fps)
    return resample_clip(clip, fps), labels[positions.round().astype(int)]


def main(data: Path, checkpoint: Path | None = None, split: DataSplit = "test") -> None:
    detector = Detector.load(checkpoint)
    sources = find_sources(data, split)
    clips = list(read_sources(sources, ReaderOptions(), detector.fps, print))
    labels = read_masks(sources, clips)

    def print_metrics(name: str, clips: Sequence[Clip], labels: Sequence[Mask]) -> None:
        clip_windows = [find_windows(clip, detector.fps) for clip in clips]
        scored_clips = [(windows, detector.score_windows(windows)) for windows in clip_windows]
        timelines = compute_timelines(scored_clips, labels)["final"]
        events = [extract_events(mask) for mask in labels]
        metrics = compute_detection_metrics(detector, scored_clips, events)
        print(f"{name:<14}AUC {compute_roc_metrics(timelines, labels).auc:.3f}. {metrics}")

    print_metrics("as it is", clips, labels)
    retracked_clips = []
    for source in sources:
        detections = source.read_detections(ReaderOptions())
        untracked = replace(detections, ids=[""] * len(detections.ids))
        retracked_clips.append(untracked.to_clip("", ReaderOptions(), detector.fps)[0])
    print_metrics("without IDs", retracked_clips, labels)
    for fps in FRAME_RATES:
        pairs = [
            resample_with_labels(clip, mask, fps) for clip, mask in zip(clips, labels, strict=True)
        ]
        print_metrics(f"at {fps} fps", [clip for clip, _ in pairs], [mask for _, mask in pairs])


if __name__ == "__main__":
    typer.run(main)
