"""A variant's network: its training loss, and the sampling of a window's masked poses."""

from itertools import combinations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mocodad.network.autoencoder import Decoder, Encoder
from mocodad.network.denoiser import Denoiser
from mocodad.network.layers import LATENT_WIDTH
from mocodad.network.schedule import build_cosine_schedule
from mocodad.poses.skeleton import JOINT_COUNT
from mocodad.poses.windows import FUTURE_LENGTH, PAST_LENGTH, WINDOW_LENGTH
from mocodad.sampling.diffusion import run_reverse_process
from mocodad.variants.config import Variant
from mocodad.variants.latent import MlpDenoiser, TransformerDenoiser, Vae
from mocodad.variants.simplex import draw_simplex_noise

# For each task, the sets of pose indices that it may mask.
_MASKED_POSES_BY_TASK: dict[str, list[tuple[int, ...]]] = {
    "forecast": [(3, 4, 5)],
    "in-between": [(2, 3, 4)],
    "random-imputation": list(combinations(range(WINDOW_LENGTH), FUTURE_LENGTH)),
}


class VariantNetwork(nn.Module):
    """Submodules are named as in `Network`, so that its weights load wherever the shapes match."""

    def __init__(self, variant: Variant, training_steps: int) -> None:
        super().__init__()
        self.variant = variant
        self.schedule = build_cosine_schedule(variant.diffusion_steps)
        self.encoder = Encoder() if variant.conditioning in ("autoencoder", "e2e") else None
        self.decoder = Decoder() if variant.conditioning == "autoencoder" else None
        self.vae = None if variant.denoiser == "unet" else Vae(training_steps // 2)
        self.denoiser: nn.Module
        if variant.denoiser == "unet":
            frame_count = WINDOW_LENGTH if variant.conditioning == "concat" else FUTURE_LENGTH
            self.denoiser = Denoiser(frame_count)
        else:
            self.denoiser = MlpDenoiser() if variant.denoiser == "mlp" else TransformerDenoiser()
        orders = []
        for masked_indices in _MASKED_POSES_BY_TASK[variant.task]:
            observed_indices = sorted(set(range(WINDOW_LENGTH)) - set(masked_indices))
            orders.append([*observed_indices, *masked_indices])
        self.orders = nn.Buffer(torch.tensor(orders), persistent=False)

    def select_pose_order(self, windows: Tensor) -> Tensor:
        """Return pose indices (batch, 6, 1, 1): each window's observed poses, then its masked ones.

        In training the mask is random. Otherwise it is chosen by a hash of the window's
        coordinates, so that scores are deterministic.
        """
        hashes = (1e4 * windows[:, :, 5:7]).long().sum(dim=(1, 2, 3))
        choices = torch.randint_like(hashes, len(self.orders)) if self.training else hashes
        return self.orders[choices % len(self.orders), :, None, None]

    def draw_noise(self, count: int, generator: torch.Generator | None = None) -> Tensor:
        if self.variant.corruption == "simplex":
            return draw_simplex_noise(count, generator)
        shape = (1, 1, LATENT_WIDTH) if self.vae else (FUTURE_LENGTH, JOINT_COUNT, 2)
        return torch.randn(count, *shape, generator=generator)

    def compute_loss(
        self, windows: Tensor, weights: Tensor, reconstruction_weight: float
    ) -> Tensor:
        order = self.select_pose_order(windows)
        observed, target = windows.take_along_dim(order, dim=1).split(PAST_LENGTH, dim=1)
        reordered_weights = weights.take_along_dim(order, dim=1)
        observed_weights, target_weights = reordered_weights.split(PAST_LENGTH, dim=1)
        condition = self._compute_condition(observed)
        auxiliary_losses = []
        if self.decoder:
            reconstruction_errors = (self.decoder(condition) - observed).square() * observed_weights
            auxiliary_losses.append(reconstruction_weight * reconstruction_errors.mean())
        if self.vae:
            target, vae_loss = self.vae(target, target_weights)
            target_weights = weights.new_ones(1)
            auxiliary_losses.append(vae_loss)
        batch_size = len(windows)
        step = torch.randint(1, self.variant.diffusion_steps, (batch_size,), device=windows.device)
        noise = self.draw_noise(batch_size).to(windows.device)
        noisy = self.schedule.add_noise(target, step, noise)
        predicted_noise = self._predict_noise(noisy, step, condition)
        noise_errors = F.smooth_l1_loss(predicted_noise, noise, reduction="none") * target_weights
        loss: Tensor = sum(auxiliary_losses, noise_errors.mean())
        return loss

    def sample_masked_poses(
        self, observed: Tensor, masked: Tensor, noise: Tensor, clamp: float | None
    ) -> Tensor:
        """Sample masked poses (batch, draws, 3, 17, 2) from `noise` (draws, reverse steps, ...).

        The ground truth `masked` is used only if `variant.start` is set, for a partial corruption.
        """
        batch_size, draw_count = len(observed), len(noise)
        noise = noise.repeat(batch_size, 1, 1, 1, 1)
        if start_step := self.variant.start:
            target = self.vae.encode_poses(masked) if self.vae else masked
            targets = target.repeat_interleave(draw_count, dim=0)
            step = torch.full((1,), start_step, device=noise.device)
            noise[:, 0] = self.schedule.add_noise(targets, step, noise[:, 0])
        condition = self._compute_condition(observed).repeat_interleave(draw_count, dim=0)
        samples = run_reverse_process(self._predict_noise, condition, noise, clamp, self.schedule)
        poses = self.vae.decode_latent(samples) if self.vae else samples
        return torch.unflatten(poses, 0, (batch_size, draw_count))

    def _compute_condition(self, observed: Tensor) -> Tensor:
        """Return the denoiser's condition: `observed` itself, its latent vector, or zeros."""
        if self.variant.conditioning == "concat":
            return observed
        if self.encoder is None:
            return observed.new_zeros(len(observed), LATENT_WIDTH)
        latent: Tensor = self.encoder(observed)
        return latent

    def _predict_noise(self, noisy: Tensor, step: Tensor, condition: Tensor) -> Tensor:
        if self.variant.conditioning == "concat":
            zero_latent = noisy.new_zeros(len(noisy), LATENT_WIDTH)
            windows = torch.cat([condition, noisy], dim=1)
            window_noise: Tensor = self.denoiser(windows, step, zero_latent)
            return window_noise[:, PAST_LENGTH:]
        predicted_noise: Tensor = self.denoiser(noisy, step, condition)
        return predicted_noise
