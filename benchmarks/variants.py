"""Trains each of the paper's variants with the same small budget, and prints its final AUC."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch
import typer

from mocodad.checkpoint.contents import Checkpoint
from mocodad.checkpoint.recipe import RECIPES
from mocodad.cli.parameters import DataSplit
from mocodad.evaluation.labels import read_masks
from mocodad.evaluation.metrics import compute_roc_metrics, compute_timelines
from mocodad.options import DEFAULT_FPS, ReaderOptions
from mocodad.poses.readers import read_clips, read_sources
from mocodad.poses.readers.sources import find_sources
from mocodad.poses.skeleton import Mask
from mocodad.poses.windows import Batch, Windows, find_windows
from mocodad.sampling.folding import fold_module
from mocodad.scoring.detector import Detector
from mocodad.training.pipeline import train_checkpoint
from mocodad.variants.config import VARIANTS, Aggregate
from mocodad.variants.model import VariantModel, aggregate_errors
from mocodad.variants.network import VariantNetwork

# The paper's optimiser settings barely reduce the loss in so few steps, so every variant uses the
# default recipe's. The clamp keeps an undertrained model's draws from diverging, which would
# dominate the comparison.
RECIPE_OVERRIDES = {
    "batch_size": 256,
    "learning_rate": 5e-3,
    "decay": "cosine",
    "augment": False,
    "clamp": 5.0,
}
AGGREGATES: list[Aggregate] = [
    "min",
    0.25,
    "median",
    "mean",
    0.75,
    "max",
    "diversity",
    "multimodality",
]
FUTURE_COUNTS = (2, 10, 50)
PREDICTION_BATCH_SIZE = 8


def subsample_windows(windows: Windows, stride: int) -> Windows:
    return replace(windows, indices=windows.indices.select_windows(slice(None, None, stride)))


def compute_final_auc(
    clip_windows: Sequence[Windows], scores: list[float], labels: Sequence[Mask]
) -> float:
    """Return the AUC of the final frame scores. `scores` covers all `clip_windows`, in order."""
    score_iterator = iter(scores)
    scored_clips = [
        (windows, list(islice(score_iterator, len(windows)))) for windows in clip_windows
    ]
    return compute_roc_metrics(compute_timelines(scored_clips, labels)["final"], labels).auc


@torch.inference_mode()
def predict_futures(checkpoint: Checkpoint, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the errors (windows, 50) of 50 predicted futures per window, and those futures."""
    network = fold_module(checkpoint.network)
    assert isinstance(network, VariantNetwork)
    network.variant = VARIANTS["steps-10"]
    model = VariantModel(network, checkpoint.recipe.clamp, seed=0)
    errors, futures = [], []
    for start in range(0, len(batch), PREDICTION_BATCH_SIZE):
        inputs = checkpoint.normalise_batch(batch[start : start + PREDICTION_BATCH_SIZE])
        predictions, windows, weights = model.predict_masked_poses(*inputs)
        coordinate_errors = model.score_module.compute_errors(predictions, windows, weights)
        errors.append(coordinate_errors.sum(dim=(2, 3, 4)))
        futures.append(predictions)
    return torch.cat(errors), torch.cat(futures)


def main(
    data: Path, steps: int = 400, futures: int = 10, every: int = 3, split: DataSplit = "validation"
) -> None:
    """Score each variant with `futures` futures per window, at a stride of `every` windows."""
    train_clips, sources = read_clips(data, split="train"), find_sources(data, split)
    clips = list(read_sources(sources, ReaderOptions(), DEFAULT_FPS, print))
    labels = read_masks(sources, clips)
    clip_windows = [subsample_windows(find_windows(clip, DEFAULT_FPS), every) for clip in clips]
    batch = Batch.concatenate_batches([windows[:] for windows in clip_windows])

    checkpoints = {}
    for name, variant in VARIANTS.items():
        if variant.aggregate == "min":
            reduced_variant = variant.model_copy(update={"futures": futures})
            overrides = RECIPE_OVERRIDES | {"steps": steps, "variant": reduced_variant}
            recipe = RECIPES[name].model_copy(update=overrides)
            checkpoints[name] = train_checkpoint(train_clips, recipe, fps=DEFAULT_FPS)
            scores = Detector(checkpoints[name], device="cpu").score_windows(batch)
            print(f"{name:<20}{compute_final_auc(clip_windows, scores, labels):.3f}", flush=True)

    errors, predictions = predict_futures(checkpoints["steps-10"], batch)
    print(f"\n{'futures':<14}" + "".join(f"{count:>7}" for count in FUTURE_COUNTS))
    for aggregate in AGGREGATES:
        row = f"{aggregate:<14}"
        for count in FUTURE_COUNTS:
            scores = aggregate_errors(aggregate, errors[:, :count], predictions[:, :count]).tolist()
            row += f"{compute_final_auc(clip_windows, scores, labels):>7.3f}"
        print(row)


if __name__ == "__main__":
    typer.run(main)
