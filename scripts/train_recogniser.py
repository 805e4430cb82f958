"""Trains the recogniser that classifies falls, fights and running.

python -m scripts.train_recogniser MOTIONS POSELIFT
"""

from collections.abc import Sequence
from itertools import batched
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import typer
from rich.progress import track
from torch import Tensor, nn
from torch.nn import functional as F

from mocodad.incidents.recogniser import BUNDLED_WEIGHTS_PATH, POSE_LAYER_COUNT, compute_features
from mocodad.poses.readers import read_clips
from scripts.simulation.examples import ExampleBatch, mirror_examples
from scripts.simulation.library import MotionLibrary
from scripts.simulation.motions import read_recordings
from scripts.simulation.pair_examples import simulate_pair_examples
from scripts.simulation.person_examples import simulate_person_examples
from scripts.simulation.real_examples import extract_negative_examples

# PoseLift's other cameras are held out, to measure the rate of false incidents.
TRAINING_CAMERAS = ("01", "02", "03")
BATCH_SIZE = 512
# Added to each output's log odds, to balance missed and false incidents on the real clips of
# docs/accuracy.md. Choose them again after retraining.
PERSON_OFFSETS = (-0.5, 0.5, 0, 1, 0, 0)
PAIR_OFFSETS = (-1.3, 0.5)


class TrainableRecogniserNetwork(nn.ModuleList):
    """The network of `mocodad.incidents.recogniser` in PyTorch, with dropout."""

    def __init__(self, lag_count: int, feature_count: int, output_count: int) -> None:
        layer_sizes = [
            (feature_count, 96),
            (96, 32),
            (32 * lag_count, 192),
            (192, 96),
            (96, output_count),
        ]
        super().__init__(nn.Linear(*size) for size in layer_sizes)

    def forward(self, features: Tensor) -> Tensor:
        """Map `features` (examples, lags, features) to logits (examples, outputs)."""
        activations = features
        for layer_index, layer in enumerate(self):
            if layer_index == POSE_LAYER_COUNT:
                activations = F.dropout(activations.flatten(1), 0.1, self.training)
            if layer_index > 0:
                activations = activations.relu()
            activations = layer(activations)
        return activations


def _merge_batches(batches: Sequence[ExampleBatch], group_size: int = 1000) -> list[ExampleBatch]:
    """Concatenate every `group_size` consecutive `batches` into one."""
    return [
        ExampleBatch(
            poses=np.concatenate([batch.poses for batch in group]),
            labels=np.concatenate([batch.labels for batch in group]),
        )
        for group in batched(batches, group_size, strict=False)
    ]


def fit_network(
    batches: Sequence[ExampleBatch], step_count: int, rng: np.random.Generator
) -> TrainableRecogniserNetwork:
    """Fit a new network to `batches` and their mirror images. The loss ignores NaN labels."""
    augmented_batches: list[ExampleBatch] = []
    for batch in batches:
        augmented_batches += [batch, mirror_examples(batch, rng)]
    features = torch.cat(
        [torch.from_numpy(compute_features(batch.poses)).bfloat16() for batch in augmented_batches]
    )
    labels = torch.from_numpy(np.concatenate([batch.labels for batch in augmented_batches]))

    example_count, lag_count, feature_count = features.shape
    network = TrainableRecogniserNetwork(lag_count, feature_count, output_count=labels.shape[1])
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.1, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=step_count)
    for _ in track(range(step_count), "Fitting"):
        example_indices = torch.randint(example_count, (BATCH_SIZE,))
        targets = labels[example_indices]
        is_labelled = ~targets.isnan()
        with torch.autocast("cpu", torch.bfloat16):
            logits = network(features[example_indices]).float()
        loss = F.binary_cross_entropy_with_logits(logits[is_labelled], targets[is_labelled])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        scheduler.step()
    return network


def train_network(
    person_count: int,
    library: MotionLibrary,
    real_batches: Sequence[ExampleBatch],
    scene_count: int,
    step_count: int,
    rng: np.random.Generator,
) -> TrainableRecogniserNetwork:
    """Train the network for `person_count` people, which is 1 or 2.

    The data are `scene_count` simulated scenes, and the `real_batches` with that many people.
    """
    simulate_examples = simulate_person_examples if person_count == 1 else simulate_pair_examples
    batches = [simulate_examples(library, rng) for _ in track(range(scene_count), "Simulating")]
    batches += [batch for batch in real_batches if batch.poses.shape[1] == person_count]
    return fit_network(_merge_batches(batches), step_count, rng)


def main(motions: Path, poselift: Path, output: Path = BUNDLED_WEIGHTS_PATH, seed: int = 0) -> None:
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    library = MotionLibrary.from_recordings(read_recordings(motions))
    real_batches: list[ExampleBatch] = []
    for clip in read_clips(poselift, fps=15, axes="yx", split="train"):
        if clip.camera in TRAINING_CAMERAS:
            real_batches.extend(extract_negative_examples(clip))
    person_network = train_network(
        1, library, real_batches, scene_count=156_000, step_count=26_000, rng=rng
    )
    pair_network = train_network(
        2, library, real_batches, scene_count=47_000, step_count=9_000, rng=rng
    )
    for network, offsets in ((person_network, PERSON_OFFSETS), (pair_network, PAIR_OFFSETS)):
        *_, output_bias = network.parameters()
        output_bias.data += torch.tensor(offsets)
    weights = person_network.state_dict(prefix="person.") | pair_network.state_dict(prefix="pair.")
    safetensors.torch.save_file(weights, output)


if __name__ == "__main__":
    typer.run(main)
