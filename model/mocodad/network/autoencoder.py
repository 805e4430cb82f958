"""The autoencoder whose latent vector conditions the denoiser on the past (Section 3.2)."""

from torch import Tensor, nn

from mocodad.network.layers import FRAME_COUNT, LATENT_WIDTH, Stage, to_poses, to_positions
from mocodad.poses.skeleton import JOINT_COUNT

FEATURE_WIDTH = 32


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = Stage([2, 32, 16, 32, FEATURE_WIDTH], JOINT_COUNT, is_conditioned=False)
        self.bottleneck = nn.Linear(FRAME_COUNT * JOINT_COUNT * FEATURE_WIDTH, LATENT_WIDTH)

    def forward(self, past: Tensor) -> Tensor:
        """Encode `past` (batch, 3, 17, 2) as the latent vector h (batch, 16)."""
        latent: Tensor = self.bottleneck(to_poses(self.layers(to_positions(past))).flatten(1))
        return latent


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bottleneck = nn.Linear(LATENT_WIDTH, FRAME_COUNT * JOINT_COUNT * FEATURE_WIDTH)
        self.layers = Stage([FEATURE_WIDTH, 32, 16, 32, 2], JOINT_COUNT, is_conditioned=False)

    def forward(self, latent: Tensor) -> Tensor:
        """Reconstruct the past (batch, 3, 17, 2) from the latent vector h (batch, 16)."""
        x = self.bottleneck(latent).view(-1, FRAME_COUNT, JOINT_COUNT, FEATURE_WIDTH)
        return to_poses(self.layers(to_positions(x)))
