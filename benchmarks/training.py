"""Measures training throughput against the baseline modules, with the same loss and optimiser."""

import time
from typing import cast

import numpy as np
import torch
import typer

from benchmarks.baseline import BaselineNetwork
from benchmarks.timing import measure_median_seconds
from mocodad.checkpoint.recipe import Recipe
from mocodad.network.model import Network
from mocodad.poses.simulator import simulate
from mocodad.scoring.devices import has_fast_bfloat16, select_device
from mocodad.training.pipeline import train_checkpoint
from mocodad.training.run import TrainingRun


def measure_pipeline_throughput(recipe: Recipe, device: torch.device) -> float:
    """Return the windows per second of `mocodad train`, including shuffling and gathering."""
    step_times: list[float] = []
    clips = [simulate(seed=0, seconds=60, people=5).clip]
    run = TrainingRun(on_step=lambda *_: step_times.append(time.perf_counter()))
    train_checkpoint(clips, recipe, fps=25, distil_steps=0, device=device, run=run)
    step_seconds = np.diff(step_times[: recipe.steps])
    return recipe.batch_size / float(np.median(step_seconds))


def measure_baseline_throughput(
    recipe: Recipe, device: torch.device, *, is_bfloat16: bool
) -> float:
    """Return the windows per second of training `BaselineNetwork` on one random batch."""
    network = BaselineNetwork(Network()).to(device)
    optimiser = torch.optim.Adam(network.parameters())
    windows = torch.randn(recipe.batch_size, 6, 17, 2, device=device)

    def run_step() -> float:
        optimiser.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=is_bfloat16):
            weights = torch.ones_like(windows)
            loss = Network.compute_loss(cast(Network, network), windows, weights, 1)
        loss.backward()
        optimiser.step()
        return loss.item()

    return recipe.batch_size / measure_median_seconds(run_step)


def main(device: str = "auto") -> None:
    torch_device = select_device(device)
    has_bfloat16 = has_fast_bfloat16(torch_device)
    print(f"{torch_device}, {'with' if has_bfloat16 else 'without'} fast bfloat16; windows/s")
    for batch_size in (256, 1024):
        recipe = Recipe(batch_size=batch_size, steps=40)
        throughput = measure_pipeline_throughput(recipe, torch_device)
        baseline = measure_baseline_throughput(recipe, torch_device, is_bfloat16=False)
        line = (
            f"batch {batch_size}: mocodad {throughput:,.0f}, "
            f"baseline {baseline:,.0f} ({throughput / baseline:.1f}x)"
        )
        if has_bfloat16:
            baseline = measure_baseline_throughput(recipe, torch_device, is_bfloat16=True)
            line += f", baseline in bfloat16 {baseline:,.0f} ({throughput / baseline:.1f}x)"
        print(line)


if __name__ == "__main__":
    typer.run(main)
