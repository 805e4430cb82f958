"""The network's graph convolution and joint resampling layers.

Activations are (positions, batch, channels), where a position is one joint in one frame. Mixing
positions and mixing channels are then each one matrix product, with no transposes between them.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn

from mocodad.poses.skeleton import JOINT_COUNT

FRAME_COUNT = 3
LATENT_WIDTH = 16


def to_positions(poses: Tensor) -> Tensor:
    """Convert (batch, frames, joints, channels) to (positions, batch, channels)."""
    return poses.flatten(1, 2).transpose(0, 1).contiguous()


def to_poses(x: Tensor) -> Tensor:
    """Convert (positions, batch, channels) to (batch, frames, joints, channels)."""
    return torch.unflatten(x.transpose(0, 1), 1, (-1, JOINT_COUNT))


def _create_uniform_parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(nn.init.uniform_(torch.empty(shape), -1, 1) / shape[1] ** 0.5)


class Projection(nn.Module):
    """A 1×1 convolution and batch norm, over the channels of (rows, channels)."""

    def __init__(self, input_width: int, output_width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(input_width, output_width)
        self.norm = nn.BatchNorm1d(output_width)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.norm(self.linear(x))
        return y

    def as_linear(self) -> tuple[Tensor, Tensor]:
        """Return the equivalent linear layer's weight and bias, with the batch norm folded in."""
        weight, bias, norm = self.linear.weight, self.linear.bias, self.norm
        assert norm.running_mean is not None
        assert norm.running_var is not None
        gain = norm.weight * (norm.running_var + norm.eps).rsqrt()
        return gain[:, None] * weight, gain * (bias - norm.running_mean) + norm.bias


class Resampler(Projection):
    """A projection over the joints of each frame, from `input_joints` to `output_joints`."""

    def __init__(self, input_joints: int, output_joints: int, frame_count: int) -> None:
        super().__init__(input_joints, output_joints)
        self.frame_count = frame_count

    def forward(self, x: Tensor) -> Tensor:
        _, batch_size, channel_count = x.shape
        frames = x.view(self.frame_count, -1, batch_size * channel_count)
        joints = torch.baddbmm(
            self.linear.bias[:, None], self.linear.weight.expand(self.frame_count, -1, -1), frames
        )
        y: Tensor = self.norm(joints)
        return y.view(-1, batch_size, channel_count)


class GraphLayer(nn.Module):
    """A space-time separable graph convolution (STS-GCN), with a residual connection.

    `over_time` and `over_joints` are the temporal and spatial adjacency matrices, `slope` is the
    PReLU slope, and `shift` projects the condition to a per-channel bias.
    """

    def __init__(
        self,
        input_channels: int,
        output_channels: int,
        joint_count: int,
        frame_count: int,
        *,
        is_conditioned: bool,
    ) -> None:
        super().__init__()
        self.over_time = _create_uniform_parameter(joint_count, frame_count, frame_count)
        self.over_joints = _create_uniform_parameter(frame_count, joint_count, joint_count)
        self.is_widening = output_channels > input_channels
        self.main = Projection(input_channels, output_channels)
        self.residual = (
            Projection(input_channels, output_channels)
            if input_channels != output_channels
            else None
        )
        self.slope = nn.Parameter(torch.tensor([0.25]))
        self.shift = nn.Linear(LATENT_WIDTH, output_channels) if is_conditioned else None

    def compute_mixing_matrix(self) -> Tensor:
        """Compose `over_time` and `over_joints` as a matrix (output positions, input positions)."""
        composed = torch.einsum("vtq,qvw->qwtv", self.over_time, self.over_joints)
        return composed.flatten(2).flatten(0, 1)

    def as_linear(self) -> tuple[Tensor, Tensor | None, Tensor]:
        """Return the folded main weight, residual weight (None for identity) and summed bias."""
        weight, bias = self.main.as_linear()
        if self.residual is None:
            return weight, None, bias
        residual_weight, residual_bias = self.residual.as_linear()
        return weight, residual_weight, bias + residual_bias

    def forward(self, x: Tensor, condition: Tensor | None = None) -> Tensor:
        """Apply the layer to `x`. `condition` (batch, 16) has already passed the shared SiLU."""
        rows = x.flatten(0, 1)
        y = self.main((self.compute_mixing_matrix() @ x.flatten(1)).view(rows.shape))
        y = y + (rows if self.residual is None else self.residual(rows))
        # Equivalent to `F.prelu`, whose backward pass is several times slower on a CPU.
        output = torch.lerp(y.relu(), y, self.slope.to(y.dtype)).view(*x.shape[:2], -1)
        return output if self.shift is None else output + self.shift(condition)


class Stage(nn.ModuleList):
    """A sequence of graph layers, one for each consecutive pair of `channel_counts`."""

    def __init__(
        self,
        channel_counts: list[int],
        joint_count: int,
        frame_count: int = FRAME_COUNT,
        *,
        is_conditioned: bool,
    ) -> None:
        super().__init__(
            GraphLayer(*channel_pair, joint_count, frame_count, is_conditioned=is_conditioned)
            for channel_pair in pairwise(channel_counts)
        )

    def forward(self, x: Tensor, condition: Tensor | None = None) -> Tensor:
        for layer in self:
            x = layer(x, condition)
        return x
