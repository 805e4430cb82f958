"""Ablates each term of the score, and prints live and final AUC averaged over checkpoints."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import typer
from torch import Tensor

from mocodad.checkpoint.contents import Checkpoint
from mocodad.cli.parameters import AxisOrder, DataSplit
from mocodad.evaluation.labels import read_masks
from mocodad.evaluation.metrics import compute_roc_metrics, compute_timelines
from mocodad.measures.scene import EMPTY_SCENE_MODEL
from mocodad.measures.window_score import MotionScore
from mocodad.options import ReaderOptions
from mocodad.poses.readers import read_sources
from mocodad.poses.readers.sources import find_sources
from mocodad.poses.windows import FUTURE_LENGTH, PAST_LENGTH, Batch, Windows, find_windows
from mocodad.sampling.folding import fold_module
from mocodad.scoring.detector import Detector
from mocodad.scoring.model import ScoringModel

ScoreFunction = Callable[[Batch], list[float]]


def extrapolate_motion(windows: Tensor) -> Tensor:
    """Return a constant-velocity forecast of each joint, as a baseline with no network."""
    past = windows[:, :PAST_LENGTH]
    velocity = (past[:, -1:] - past[:, :1]) / (PAST_LENGTH - 1)
    frame_offsets = torch.arange(FUTURE_LENGTH).view(-1, 1, 1) + (PAST_LENGTH + 1) / 2
    return (past.mean(dim=1, keepdim=True) + frame_offsets * velocity)[:, None]


class AblatedDetector(Detector):
    """Weights the two terms of the motion score. `forecast`, if given, replaces the sampler."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        forecast_weight: float = 1,
        prototype_weight: float = 1,
        forecast: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__(checkpoint, device="cpu")
        model = ScoringModel(
            checkpoint, fold_module(checkpoint.require_standard_network("ablated")), "distilled"
        )
        assert isinstance(model.scoring, MotionScore)
        self._scoring = model.scoring
        self._forecast = forecast or model.sample_futures
        self._term_weights = torch.tensor([forecast_weight, prototype_weight], dtype=torch.float32)

    @torch.inference_mode()
    def score_windows(
        self, windows: Windows | Batch, on_progress: Callable[[int], None] = lambda count: None
    ) -> list[float]:
        scores: list[float] = []
        for start in range(0, len(windows), self.tile_size):
            batch = windows[start : start + self.tile_size]
            boxed_windows = self.checkpoint.normaliser.fit_boxes(batch)
            values, weights = self.checkpoint.normaliser.standardise_windows(boxed_windows)
            terms = torch.stack(
                self._scoring.compute_score_terms(self._forecast(values), values, weights)
            )
            factors = self.checkpoint.compute_score_factors(batch, boxed_windows)
            scores += ((self._term_weights @ terms).numpy() * factors.total).tolist()
        return scores


def corrupt_joints(batch: Batch) -> Batch:
    """Displace 10% of the joints (σ = 20% of the person's height) and lower their confidence."""
    rng = np.random.default_rng(0)
    keypoints = batch.keypoints.copy()
    is_present = keypoints[..., 2:] > 0
    y = np.where(is_present[..., 0], keypoints[..., 1], np.nan)
    height = (np.nanmax(y, axis=(1, 2)) - np.nanmin(y, axis=(1, 2)))[:, None, None, None]
    is_corrupted = is_present & (rng.random(is_present.shape) < 0.1)
    keypoints[..., :2] += is_corrupted * 0.2 * height * rng.normal(size=keypoints[..., :2].shape)
    keypoints[..., 2:] *= np.where(is_corrupted, rng.uniform(0.1, 0.4, is_corrupted.shape), 1)
    return replace(batch, keypoints=keypoints)


def binarise_confidences(batch: Batch) -> Batch:
    keypoints = batch.keypoints.copy()
    keypoints[..., 2] = keypoints[..., 2] > 0
    return replace(batch, keypoints=keypoints)


def mask_legs(batch: Batch) -> Batch:
    keypoints = batch.keypoints.copy()
    keypoints[:, :, 13:] = 0
    return replace(batch, keypoints=keypoints)


def create_ablations(checkpoint: Checkpoint) -> Iterator[tuple[str, Detector]]:
    yield "without the forecast", AblatedDetector(checkpoint, forecast_weight=0)
    yield "with extrapolation as forecast", AblatedDetector(checkpoint, forecast=extrapolate_motion)
    yield "without the prototypes", AblatedDetector(checkpoint, prototype_weight=0)
    yield "without the scene model", Detector(replace(checkpoint, scenes=EMPTY_SCENE_MODEL))
    yield "without the quality model", Detector(replace(checkpoint, quality=None))


def iter_score_functions(checkpoint: Checkpoint) -> Iterator[tuple[str, ScoreFunction]]:
    score_windows = Detector(checkpoint, sampler="distilled").score_windows
    yield "as it is", score_windows
    for name, detector in create_ablations(checkpoint):
        yield name, detector.score_windows
    paper_checkpoint = replace(checkpoint, prototypes=None)
    yield "the paper's score", Detector(paper_checkpoint, sampler="distilled").score_windows
    yield "doubtful joints", lambda batch: score_windows(corrupt_joints(batch))
    yield (
        "doubtful joints, confidence ignored",
        lambda batch: score_windows(binarise_confidences(corrupt_joints(batch))),
    )
    yield "legs hidden", lambda batch: score_windows(mask_legs(batch))


def main(
    data: Path, checkpoints: list[Path], split: DataSplit = "validation", axes: AxisOrder = None
) -> None:
    loaded_checkpoints = [Checkpoint.load(path) for path in checkpoints]
    fps = loaded_checkpoints[0].fps
    sources = find_sources(data, split)
    clips = list(read_sources(sources, ReaderOptions(axes=axes), fps, print))
    labels = read_masks(sources, clips)
    clip_windows = [find_windows(clip, fps) for clip in clips]

    aucs_by_name: dict[str, list[list[float]]] = {}
    for checkpoint in loaded_checkpoints:
        for name, score_batch in iter_score_functions(checkpoint):
            scored_clips = [
                (windows, score_batch(windows[:]) if windows else []) for windows in clip_windows
            ]
            timelines = compute_timelines(scored_clips, labels)
            aucs = [compute_roc_metrics(timelines[kind], labels).auc for kind in ("live", "final")]
            aucs_by_name.setdefault(name, []).append(aucs)
    for name, checkpoint_aucs in aucs_by_name.items():
        live_auc, final_auc = np.mean(checkpoint_aucs, axis=0)
        print(f"{name:<48}live {live_auc:.3f}  final {final_auc:.3f}")


if __name__ == "__main__":
    typer.run(main)
