"""The baseline: the network as the paper describes it, in einsums and 1×1 convolutions.

It applies a `Network`'s weights to tensors laid out as (batch, channels, frames, joints).
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mocodad.network.autoencoder import FEATURE_WIDTH
from mocodad.network.denoiser import embed_step
from mocodad.network.layers import FRAME_COUNT, GraphLayer, Projection, Stage
from mocodad.network.model import Network


def _apply_projection(projection: Projection, x: Tensor) -> Tensor:
    linear, norm = projection.linear, projection.norm
    y = F.conv2d(x, linear.weight[:, :, None, None], linear.bias)
    statistics = norm.running_mean, norm.running_var
    return F.batch_norm(y, *statistics, norm.weight, norm.bias, norm.training)


def _resample_joints(projection: Projection, x: Tensor) -> Tensor:
    joints_first = x.transpose(1, 3).contiguous()
    return _apply_projection(projection, joints_first).transpose(1, 3).contiguous()


def _run_stage(stage: Stage, x: Tensor, condition: Tensor | None = None) -> Tensor:
    for layer in stage:
        assert isinstance(layer, GraphLayer)
        y = torch.einsum("bctv,vtq->bcqv", x, layer.over_time).contiguous()
        y = torch.einsum("bctv,tvw->bctw", y, layer.over_joints).contiguous()
        residual = x if layer.residual is None else _apply_projection(layer.residual, x)
        x = F.prelu(_apply_projection(layer.main, y) + residual, layer.slope)
        if layer.shift is not None:
            x = x + layer.shift(condition)[:, :, None, None]
    return x


def _to_channels_first(poses: Tensor) -> Tensor:
    return poses.movedim(-1, 1).contiguous()


class BaselineNetwork(nn.Module):
    """A drop-in replacement for `Network`: its methods are named after that class's submodules."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def encoder(self, past: Tensor) -> Tensor:
        encoder = self.network.encoder
        features = _run_stage(encoder.layers, _to_channels_first(past))
        latent: Tensor = encoder.bottleneck(features.movedim(1, -1).flatten(1))
        return latent

    def decoder(self, latent: Tensor) -> Tensor:
        decoder = self.network.decoder
        features = decoder.bottleneck(latent).view(len(latent), FRAME_COUNT, -1, FEATURE_WIDTH)
        return _run_stage(decoder.layers, _to_channels_first(features)).movedim(1, -1)

    def denoiser(self, noisy: Tensor, step: Tensor, latent: Tensor) -> Tensor:
        unet = self.network.denoiser
        condition = F.silu(latent + embed_step(step))
        x = _run_stage(unet.entry, _to_channels_first(noisy), condition)
        skip_17 = _run_stage(unet.down_17, x, condition)
        skip_12 = _run_stage(unet.down_12, _resample_joints(unet.shrink_to_12, skip_17), condition)
        x = _run_stage(unet.bottom, _resample_joints(unet.shrink_to_10, skip_12), condition)
        x = _run_stage(unet.up_12, _resample_joints(unet.grow_to_12, x) + skip_12, condition)
        x = _run_stage(unet.up_17, _resample_joints(unet.grow_to_17, x) + skip_17, condition)
        return noisy + x.movedim(1, -1)
