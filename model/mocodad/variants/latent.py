"""Diffusion in a latent space (Section 5.5). A latent pose is (batch, 1, 1, 16)."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mocodad.network.autoencoder import Decoder, Encoder
from mocodad.network.denoiser import embed_step
from mocodad.network.layers import LATENT_WIDTH

_KL_WEIGHT = 1e-3


class Vae(nn.Module):
    """A variational autoencoder whose loss is zero after `training_steps` training batches."""

    def __init__(self, training_steps: int) -> None:
        super().__init__()
        self.encoder, self.decoder = Encoder(), Decoder()
        self.log_variance = nn.Linear(LATENT_WIDTH, LATENT_WIDTH)
        self.steps_left = nn.Buffer(torch.tensor(training_steps))

    def encode_poses(self, poses: Tensor) -> Tensor:
        mean: Tensor = self.encoder(poses)
        return mean.view(-1, 1, 1, LATENT_WIDTH)

    def decode_latent(self, latent: Tensor) -> Tensor:
        poses: Tensor = self.decoder(latent.flatten(1))
        return poses

    def forward(self, poses: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the latent poses, detached from the autograd graph, and the VAE loss."""
        mean = self.encode_poses(poses)
        log_variance = self.log_variance(mean).clamp(max=10)
        sample = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        kl_divergence = (mean.square() + log_variance.exp() - 1 - log_variance).mean() / 2
        reconstruction_loss = ((self.decode_latent(sample) - poses).square() * weights).mean()
        loss = reconstruction_loss + _KL_WEIGHT * kl_divergence
        if self.training:
            loss = loss * (self.steps_left > 0)
            self.steps_left.sub_(1)
        return mean.detach().float(), loss


class MlpDenoiser(nn.Module):
    """Latent-MoCoDAD's denoiser: layers of width 16, 8 and 16, each shifted by the condition."""

    def __init__(self) -> None:
        super().__init__()
        widths = (LATENT_WIDTH, 16, 8, LATENT_WIDTH)
        self.blocks = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise(widths))
        self.shifts = nn.ModuleList(nn.Linear(LATENT_WIDTH, width) for width in widths[1:])

    def forward(self, noisy: Tensor, step: Tensor, latent: Tensor) -> Tensor:
        x, condition = noisy.flatten(1), latent + embed_step(step)
        for index, (block, shift) in enumerate(zip(self.blocks, self.shifts, strict=True)):
            x = block(F.relu(x) if index else x) + shift(condition)
        return noisy + x.view_as(noisy)


class TransformerDenoiser(nn.Module):
    """An MLD-style denoiser with three tokens: the noisy latent, the step and the past's latent.

    `places`, a checkpoint key, is the learned positional embedding (3, `width`) of those tokens.
    """

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.entry, self.exit = nn.Linear(LATENT_WIDTH, width), nn.Linear(width, LATENT_WIDTH)
        self.places = nn.Parameter(0.02 * torch.randn(3, width))
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0, batch_first=True)
                for _ in range(3)
            )
        )

    def forward(self, noisy: Tensor, step: Tensor, latent: Tensor) -> Tensor:
        tokens = torch.stack(
            [noisy.flatten(1), embed_step(step).expand_as(latent), latent.float()], dim=1
        )
        x: Tensor = self.exit(self.layers(self.entry(tokens) + self.places)[:, 0])
        return noisy + x.view_as(noisy)
