"""Compares the distilled and bfloat16 samplers with float32 diffusion, on labelled data."""

from pathlib import Path

import typer

from mocodad.cli.parameters import AxisOrder, Fps
from mocodad.evaluation.labels import read_masks
from mocodad.evaluation.metrics import compute_roc_metrics, compute_timelines
from mocodad.options import ReaderOptions
from mocodad.poses.readers import read_sources
from mocodad.poses.readers.sources import find_sources
from mocodad.poses.windows import find_windows
from mocodad.sampling.fidelity import compute_rank_correlation
from mocodad.scoring.detector import Detector
from mocodad.scoring.devices import has_fast_bfloat16


def main(
    data: Path,
    checkpoint: Path | None = None,
    fps: Fps = None,
    axes: AxisOrder = None,
    reduced: bool = True,
) -> None:
    reference = Detector.load(checkpoint, sampler="diffusion", precision="float32")
    detectors = [reference, Detector(reference.checkpoint, sampler="distilled")]
    if reduced and has_fast_bfloat16(reference.device):
        detectors.append(Detector(reference.checkpoint, sampler="diffusion", precision="bfloat16"))
    sources = find_sources(data, "test")
    clips = list(read_sources(sources, ReaderOptions(axes=axes), fps or reference.fps, print))
    labels = read_masks(sources, clips)
    clip_windows = [find_windows(clip, reference.fps) for clip in clips]

    reference_scores: list[float] = []
    for detector in detectors:
        scored_clips = [(windows, detector.score_windows(windows)) for windows in clip_windows]
        scores = [score for _, clip_scores in scored_clips for score in clip_scores]
        if detector is reference:
            reference_scores = scores
        auc_summary = ", ".join(
            f"{kind} {compute_roc_metrics(timelines, labels).auc:.4f}"
            for kind, timelines in compute_timelines(scored_clips, labels).items()
        )
        print(
            f"{detector.sampler}, {detector.precision}: {len(scores):,} windows, rank correlation "
            f"{compute_rank_correlation(reference_scores, scores):.4f}, AUC {auc_summary}",
            flush=True,
        )


if __name__ == "__main__":
    typer.run(main)
