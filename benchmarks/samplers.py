"""Compares the detector's throughput with the baseline modules run one sample at a time."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import typer

from benchmarks.baseline import BaselineNetwork
from benchmarks.timing import measure_median_seconds
from mocodad.checkpoint.contents import STARTER_PATH, Checkpoint
from mocodad.cli.terminal import report_errors
from mocodad.memory import configure_allocator
from mocodad.options import Precision
from mocodad.poses.simulator import simulate
from mocodad.poses.windows import PAST_LENGTH, Batch, find_windows
from mocodad.sampling.diffusion import run_reverse_process
from mocodad.sampling.fidelity import compute_rank_correlation
from mocodad.scoring.detector import Detector
from mocodad.scoring.devices import has_fast_bfloat16, has_triton_support, select_device


@torch.inference_mode()
def score_sequentially(
    network: BaselineNetwork, checkpoint: Checkpoint, device: torch.device, batch: Batch
) -> list[float]:
    windows, weights = checkpoint.normalise_batch(batch, device)
    latent = network.encoder(windows[:, :PAST_LENGTH])
    clamp = checkpoint.recipe.clamp or None
    futures = [
        run_reverse_process(network.denoiser, latent, noise.expand(len(batch), *noise.shape), clamp)
        for noise in checkpoint.noise.to(device)
    ]
    score_module = checkpoint.build_score_module().to(device)
    scores: list[float] = score_module(torch.stack(futures, 1), windows, weights).tolist()
    return scores


@report_errors
def main(checkpoint: Path = STARTER_PATH, device: str = "auto") -> None:
    model = Checkpoint.load(checkpoint)
    torch_device = select_device(device)
    windows = find_windows(simulate(seed=0, seconds=60, people=10).clip, model.fps)[:]
    create_detector = partial(Detector, model, device=device)
    network = BaselineNetwork(copy.deepcopy(model.require_standard_network("timed")))
    score_baseline = partial(score_sequentially, network.to(torch_device), model, torch_device)

    def measure_throughput(
        name: str, score_batch: Callable[[Batch], object], batch_size: int, min_runs: int = 3
    ) -> float:
        """Print a table row, and return the windows per second."""
        batch = windows[np.arange(batch_size) % len(windows)]
        seconds = measure_median_seconds(partial(score_batch, batch), min_runs)
        throughput = batch_size / seconds
        print(f"{name:<28}{batch_size:>8}{throughput:>12,.1f}{seconds * 1000:>12,.2f}", flush=True)
        return throughput

    print(f"{torch_device}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    print(f"{'':<28}{'batch':>8}{'windows/s':>12}{'ms':>12}")
    is_cpu = torch_device.type == "cpu"
    configure_allocator()
    baseline_unbatched = measure_throughput("plain", score_baseline, 1)
    batch_sizes = (64, 256, 512) if is_cpu else (256, 2048, 8192)
    baseline_batched = max(
        measure_throughput("plain", score_baseline, size, min_runs=1) for size in batch_sizes
    )

    precisions: list[Precision] = ["float32"]
    if has_fast_bfloat16(torch_device):
        precisions.append("bfloat16")
    if has_triton_support(torch_device):
        precisions.append("float16")
    test_batch, float32_scores = windows[:: 300 if is_cpu else 5], list[float]()
    for precision in precisions:
        detector = create_detector(sampler="diffusion", precision=precision)
        unbatched, _, batched = (
            measure_throughput(f"diffusion, {precision}", detector.score_windows, size)
            for size in (1, 16, batch_sizes[1])
        )
        scores = detector.score_windows(test_batch)
        float32_scores = float32_scores or scores
        print(
            f"  {batched / baseline_batched:.1f}x the plain modules at their best, "
            f"{unbatched / baseline_unbatched:.0f}x for one, rank correlation with float32 "
            f"{compute_rank_correlation(scores, float32_scores):.6f}"
        )

    torch.set_num_threads(1 if is_cpu else torch.get_num_threads())
    name = f"distilled, {torch.get_num_threads()} threads"
    detector = create_detector(sampler="distilled")
    max_batch_size = 8192 if is_cpu else 2**17
    unbatched, *_, batched = (
        measure_throughput(name, detector.score_windows, size)
        for size in (1, 16, 2048, max_batch_size)
    )
    print(
        f"  {batched / baseline_batched:,.0f}x the plain modules at their best, "
        f"{unbatched / baseline_unbatched:,.0f}x for one"
    )


if __name__ == "__main__":
    typer.run(main)
