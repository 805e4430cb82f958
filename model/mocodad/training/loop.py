"""The network's training loop."""

import copy
import math
from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor, nn

from mocodad.checkpoint.contents import AnyNetwork
from mocodad.checkpoint.recipe import Recipe
from mocodad.errors import MocodadError
from mocodad.network.normalisation import AUGMENTATION_MATRICES, Normaliser
from mocodad.poses.skeleton import Indices
from mocodad.sampling.graphs import capture_graph
from mocodad.scoring.devices import has_fast_bfloat16
from mocodad.training.distributed import ProcessGroup
from mocodad.training.run import TrainingRun
from mocodad.training.windows import WindowPool

_VALIDATION_COUNT = 10
_MAX_VALIDATION_WINDOWS = 2048
# A run has diverged if its best held-out loss exceeds its initial loss by this factor.
_DIVERGENCE_FACTOR = 10


class Objective(nn.Module):
    """A network's loss as a module, so that `DistributedDataParallel` can wrap it."""

    def __init__(self, network: AnyNetwork, recipe: Recipe) -> None:
        super().__init__()
        self.network, self.reconstruction_weight = network, recipe.reconstruction_weight

    def forward(self, windows: Tensor, weights: Tensor) -> Tensor:
        return self.network.compute_loss(windows, weights, self.reconstruction_weight)


class _BestNetwork(nn.Module):
    """A CPU copy of the `network` with the lowest held-out `loss`. Both are state file keys."""

    def __init__(self, network: AnyNetwork) -> None:
        super().__init__()
        self.network = copy.deepcopy(network).cpu().eval()
        self.loss = nn.Buffer(torch.tensor(math.inf))

    def update_if_better(self, network: AnyNetwork, loss: float) -> bool:
        """Copy the weights of `network` if `loss` is the lowest, and return whether it is."""
        is_better = loss < self.loss.item()
        if is_better:
            self.network.load_state_dict(network.state_dict())
            self.loss.fill_(loss)
        return is_better


def _create_minibatch_loader(
    pool: WindowPool, normaliser: Normaliser, recipe: Recipe, seed: int, group: ProcessGroup
) -> Callable[[int], tuple[int, Tensor, Tensor]]:
    """Return a function that maps a step to its epoch and this process's windows and weights.

    With augmentation, an epoch makes one pass over `pool` for each of `AUGMENTATION_MATRICES`, so
    that every window is used with every augmentation.
    """
    passes_per_epoch = len(AUGMENTATION_MATRICES) if recipe.augment else 1
    batch_size = min(recipe.batch_size, len(pool))
    min_batch_size = 2 * group.size
    if batch_size < min_batch_size:
        raise MocodadError(
            f"batch_size={batch_size} is too small for {group.size} processes: "
            f"expected at least {min_batch_size}"
        )

    @lru_cache(maxsize=1)
    def get_permutation(pass_index: int) -> Indices:
        return np.random.default_rng([seed, pass_index]).permutation(len(pool))

    def load_minibatch(step: int) -> tuple[int, Tensor, Tensor]:
        pass_index, batch_index = divmod(step, len(pool) // batch_size)
        start = batch_index * batch_size
        indices = get_permutation(pass_index)[start + group.rank : start + batch_size : group.size]
        windows, weights = normaliser.normalise_batch(pool[indices])
        if recipe.augment:
            matrix_indices = torch.from_numpy(indices + pass_index) % passes_per_epoch
            windows = windows @ AUGMENTATION_MATRICES[matrix_indices, None]
        return pass_index // passes_per_epoch, windows, weights

    return load_minibatch


def _compute_learning_rate(recipe: Recipe, step: int, epoch: int) -> float:
    if recipe.decay == "epoch":
        return recipe.learning_rate * 0.99**epoch
    progress = step / recipe.steps
    warm_up_factor = min(1, (step + 1) / (0.03 * recipe.steps))
    return recipe.learning_rate * warm_up_factor * (1 + math.cos(math.pi * progress)) / 2


def _select_dtype(device: torch.device) -> torch.dtype:
    if has_fast_bfloat16(device):
        return torch.bfloat16
    return torch.float16 if device.type == "cuda" else torch.float32


@torch.no_grad()
def _compute_held_out_loss(objective: Objective, inputs: list[Tensor]) -> float:
    torch.manual_seed(0)  # Every validation uses the same noise.
    loss = float(objective.eval()(*inputs))
    objective.train()
    return loss


def _capture_step(
    run_backward: Callable[[Tensor, Tensor], Tensor], windows: Tensor, weights: Tensor
) -> Callable[[Tensor, Tensor], Tensor]:
    """Return `run_backward` as a CUDA graph, whose input buffers are `windows` and `weights`."""
    stream = torch.cuda.Stream(windows.device)
    graph, loss = capture_graph(partial(run_backward, windows, weights), stream)

    def replay_graph(new_windows: Tensor, new_weights: Tensor) -> Tensor:
        windows.copy_(new_windows)
        weights.copy_(new_weights)
        graph.replay()
        return loss

    return replay_graph


def fit_network(
    network: AnyNetwork,
    normaliser: Normaliser,
    train_pool: WindowPool,
    held_out_pool: WindowPool,
    recipe: Recipe,
    *,
    seed: int,
    device: torch.device,
    run: TrainingRun,
    group: ProcessGroup,
) -> AnyNetwork:
    """Train `network`. In the main process, return the CPU copy with the lowest held-out loss."""
    best = _BestNetwork(network)
    objective = Objective(network, recipe).to(device).train()
    parallel_objective = group.wrap_module(objective)
    optimiser = torch.optim.Adam(network.parameters(), fused=True)
    dtype = _select_dtype(device)
    scaler = torch.GradScaler(device.type, enabled=dtype == torch.float16)
    load_minibatch = _create_minibatch_loader(train_pool, normaliser, recipe, seed, group)

    held_out_batch = held_out_pool.sample_windows(_MAX_VALIDATION_WINDOWS)
    held_out_inputs = [tensor.to(device) for tensor in normaliser.normalise_batch(held_out_batch)]
    validation_steps = {
        math.ceil(recipe.steps * (index + 1) / _VALIDATION_COUNT)
        for index in range(_VALIDATION_COUNT)
    }
    initial_loss = _compute_held_out_loss(objective, held_out_inputs)
    max_loss = _DIVERGENCE_FACTOR * max(initial_loss, 1)

    def run_backward(windows: Tensor, weights: Tensor) -> Tensor:
        optimiser.zero_grad()
        with torch.autocast(
            device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False
        ):
            loss: Tensor = parallel_objective(windows.to(device), weights.to(device))
        scaler.scale(loss).backward()
        return loss.detach()

    compute_gradients: Callable[[Tensor, Tensor], Tensor] = run_backward
    # Variants draw noise or branch on the host, and several processes synchronise there.
    if device.type == "cuda" and group.size == 1 and not recipe.variant:
        inputs = load_minibatch(0)[1:]
        compute_gradients = _capture_step(
            run_backward, *(tensor.to(device).contiguous() for tensor in inputs)
        )

    components = network, optimiser, scaler, best
    for step in run.iter_steps("training", recipe.steps, seed, *components, group=group):
        epoch, windows, weights = load_minibatch(step)
        optimiser.param_groups[0]["lr"] = _compute_learning_rate(recipe, step, epoch)
        loss = compute_gradients(windows, weights)
        scaler.step(optimiser)
        scaler.update()
        latest_loss = loss.item()
        if group.is_main and step + 1 in validation_steps:
            latest_loss = _compute_held_out_loss(objective, held_out_inputs)
            is_best = best.update_if_better(network, latest_loss)
            suffix = ", the best so far" if is_best else ""
            run.log_message(
                f"Step {step + 1:,} of {recipe.steps:,}: held-out loss {latest_loss:.4f}{suffix}"
            )
        if not math.isfinite(latest_loss):
            raise MocodadError(
                f"training diverged at step {step + 1}: the loss is {latest_loss}. "
                f"Set learning_rate below {recipe.learning_rate:g}"
            )
    if group.is_main and best.loss > max_loss:
        raise MocodadError(
            f"training diverged: the best held-out loss {best.loss:.3g} exceeds {max_loss:.3g}. "
            f"Set learning_rate below {recipe.learning_rate:g}"
        )
    return best.network
