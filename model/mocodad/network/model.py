"""The complete trainable network and its loss."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mocodad.network.autoencoder import Decoder, Encoder
from mocodad.network.denoiser import Denoiser
from mocodad.network.schedule import DIFFUSION_STEP_COUNT, PUBLISHED_SCHEDULE
from mocodad.poses.windows import PAST_LENGTH


class Network(nn.Module):
    """MoCoDAD with its autoencoder conditioning: 142,294 parameters."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = Encoder()
        self.decoder = Decoder()
        self.denoiser = Denoiser()

    def compute_loss(
        self, windows: Tensor, weights: Tensor, reconstruction_weight: float
    ) -> Tensor:
        """Compute Eq. 5 for normalised `windows` and their `weights`, both (batch, 6, 17, 2)."""
        past, future = windows[:, :PAST_LENGTH], windows[:, PAST_LENGTH:]
        past_weights, future_weights = weights[:, :PAST_LENGTH], weights[:, PAST_LENGTH:]
        step = torch.randint(1, DIFFUSION_STEP_COUNT, (len(windows),), device=windows.device)
        noise = torch.randn_like(future)
        latent = self.encoder(past)
        noisy = PUBLISHED_SCHEDULE.add_noise(future, step, noise)
        predicted_noise = self.denoiser(noisy, step, latent)
        noise_errors = F.smooth_l1_loss(predicted_noise, noise, reduction="none") * future_weights
        reconstruction_errors = (self.decoder(latent) - past).square() * past_weights
        loss: Tensor = noise_errors.mean() + reconstruction_weight * reconstruction_errors.mean()
        return loss
