"""The distilled sampler.

With the noise fixed, the futures are a smooth function of the past, which a small MLP can learn.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Self

from torch import Tensor, nn
from torch.nn import functional as F

from mocodad.network.layers import LATENT_WIDTH
from mocodad.poses.skeleton import JOINT_COUNT
from mocodad.poses.windows import FUTURE_LENGTH, PAST_LENGTH
from mocodad.sampling.kernels import apply_linear

DEFAULT_LAYER_WIDTHS = (PAST_LENGTH * JOINT_COUNT * 2, 128, 128, 128, 31)
FUTURE_VALUE_COUNT = FUTURE_LENGTH * JOINT_COUNT * 2


class DistilledSampler(nn.Module):
    """An MLP trunk that all draws share, and one linear head per draw.

    The input is the flattened past. If `needs_encoder` is true, as in checkpoints of format 2, it
    is the encoder's latent vector.
    """

    def __init__(self, draw_count: int, widths: Sequence[int] = DEFAULT_LAYER_WIDTHS) -> None:
        super().__init__()
        self.needs_encoder = widths[0] == LATENT_WIDTH
        self.trunk = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise(widths))
        self.heads = nn.Linear(widths[-1], draw_count * FUTURE_VALUE_COUNT)

    @classmethod
    def from_state_dict(cls, draw_count: int, state_dict: dict[str, Tensor]) -> Self:
        """Build a sampler from `state_dict`, inferring the layer widths from the tensor shapes."""
        trunk_layer_count = len(state_dict) // 2 - 1
        weights = [state_dict[f"trunk.{index}.weight"] for index in range(trunk_layer_count)]
        has_latent_input = state_dict["trunk.0.weight"].shape[1:] == (LATENT_WIDTH,)
        input_width = LATENT_WIDTH if has_latent_input else DEFAULT_LAYER_WIDTHS[0]
        sampler = cls(draw_count, [input_width, *map(len, weights)])
        sampler.load_state_dict(state_dict)
        return sampler

    def compute_features(self, inputs: Tensor) -> Tensor:
        """Return the trunk's output, which is the input of the heads."""
        *hidden_layers, last_layer = self.trunk
        for layer in hidden_layers:
            inputs = F.silu(layer(inputs))
        features: Tensor = last_layer(inputs)
        return features

    def forward(self, inputs: Tensor) -> Tensor:
        """Predict futures (windows, draws, 3, 17, 2) from `inputs` (windows, input width)."""
        # Windows are the last axis in memory, the fastest layout for `MotionExtractor`.
        futures = apply_linear(self.heads.weight, self.compute_features(inputs))
        futures.add_(self.heads.bias[:, None])
        return futures.view(-1, FUTURE_LENGTH, JOINT_COUNT, 2, len(inputs)).movedim(-1, 0)
