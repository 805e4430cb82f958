"""Import of the authors' Lightning checkpoint and scaler, without executing code from either."""

import argparse
import pickle
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mocodad.checkpoint.contents import Checkpoint
from mocodad.checkpoint.recipe import RECIPES, Origin
from mocodad.errors import MocodadError
from mocodad.network.autoencoder import FEATURE_WIDTH
from mocodad.network.model import Network
from mocodad.network.normalisation import Normaliser
from mocodad.network.schedule import DIFFUSION_STEP_COUNT
from mocodad.poses.skeleton import JOINT_COUNT, Floats, ImageSize
from mocodad.poses.windows import WINDOW_LENGTH
from mocodad.sampling.diffusion import draw_noise

# Maps substrings of the authors' tensor names to those of `Network`.
_TENSOR_NAME_MAP = {
    "condition_encoder.encoder.model_layers": "encoder.layers",
    "condition_encoder.decoder.model_layers": "decoder.layers",
    "condition_encoder.btlnk": "encoder.bottleneck",
    "condition_encoder.rev_btlnk": "decoder.bottleneck",
    "model.st_gcnnsp1a": "denoiser.entry",
    "model.st_gcnnsd1": "denoiser.down_17",
    "model.down1": "denoiser.shrink_to_12",
    "model.st_gcnnsd2": "denoiser.down_12",
    "model.down2": "denoiser.shrink_to_10",
    "model.st_gcnnsd3": "denoiser.bottom",
    "model.up3": "denoiser.grow_to_12",
    "model.st_gcnnsu4": "denoiser.up_12",
    "model.up2": "denoiser.grow_to_17",
    "model.st_gcnnsu3": "denoiser.up_17",
    "gcn.T": "over_time",
    "gcn.A": "over_joints",
    "tcn.0": "main.linear",
    "tcn.1": "main.norm",
    "residual.0": "residual.linear",
    "residual.1": "residual.norm",
    "block.0": "linear",
    "block.1": "norm",
    "prelu.weight": "slope",
    "emb_layer.1": "shift",
}
# The hyperparameters that change the meaning of the weights, with the published model's values.
_PUBLISHED_HYPERPARAMETERS = {
    "conditioning_strategy": "inject",
    "conditioning_architecture": "AE",
    "conditioning_indices": [0, 1, 2],
    "normalization_strategy": "robust",
    "noise_steps": DIFFUSION_STEP_COUNT,
    "seg_len": WINDOW_LENGTH,
    "hip_center": False,
}


class _ScalerStub:
    """A stub for scikit-learn's RobustScaler, which only receives the unpickled attributes."""

    center_: Any
    scale_: Any


class _ScalerUnpickler(pickle.Unpickler):
    """A restricted unpickler that allows only NumPy arrays and `_ScalerStub`."""

    def find_class(self, module: str, name: str) -> Any:
        match module.split("."), name:
            case ["sklearn", "preprocessing", _], "RobustScaler":
                return _ScalerStub
            case ["numpy"], "ndarray" | "dtype":
                return getattr(np, name)
            case ["numpy", "core" | "_core", "multiarray"], "_reconstruct":
                return np.empty(0).__reduce__()[0]
        raise pickle.UnpicklingError(f"global {module}.{name} is not allowed")


def _read_scaler(path: Path) -> tuple[Floats, Floats]:
    with path.open("rb") as file:
        try:
            scaler = _ScalerUnpickler(file).load()
            statistics = np.array([scaler.center_, scaler.scale_], np.float32)
            centre, spread = statistics.reshape(2, JOINT_COUNT, 2)
        except Exception as error:  # A corrupt pickle can raise any exception.
            raise MocodadError(
                f"{path} is not a RobustScaler for {JOINT_COUNT} joints: {error}"
            ) from None
    if not (np.isfinite(np.stack([centre, spread])).all() and (spread > 0).all()):
        raise MocodadError(f"{path} has invalid values: expected finite center_ and scale_ > 0")
    return centre, spread


def _read_lightning_checkpoint(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    with (
        path.open("rb") as file,
        torch.serialization.safe_globals([argparse.Namespace]),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            contents = torch.load(file, map_location="cpu", weights_only=True)
            hyperparameters = dict(contents.get("hyper_parameters", {}))
            if isinstance(hyperparameters.get("args"), argparse.Namespace):
                hyperparameters = vars(hyperparameters["args"])
            return dict(contents["state_dict"]), hyperparameters
        except Exception:  # A corrupt pickle can raise any exception.
            raise MocodadError(
                f"{path} is not a Lightning checkpoint with only tensors and hyperparameters"
            ) from None


def _convert_state_dict(source_state_dict: dict[str, Tensor]) -> Network:
    name_pattern = re.compile("|".join(map(re.escape, _TENSOR_NAME_MAP)))
    state_dict = {}
    for source_name, tensor in source_state_dict.items():
        name = name_pattern.sub(lambda match: _TENSOR_NAME_MAP[match[0]], source_name)
        # A 4-D tensor is the weight of a 1×1 convolution, which becomes a linear layer.
        state_dict[name] = tensor.flatten(1) if tensor.ndim == 4 else tensor
    # The authors flatten features as (channel, position), and `Network` as (position, channel).
    for name, axis in (
        ("encoder.bottleneck.weight", 1),
        ("decoder.bottleneck.weight", 0),
        ("decoder.bottleneck.bias", 0),
    ):
        features = state_dict[name].unflatten(axis, (FEATURE_WIDTH, -1))
        state_dict[name] = features.transpose(axis, axis + 1).flatten(axis, axis + 1)
    network = Network().eval()
    network.load_state_dict(state_dict)
    return network


def import_checkpoint(
    weights_path: Path, scaler_path: Path, *, fps: float, image_size: ImageSize | None = None
) -> Checkpoint:
    """Convert the authors' model for `fps`. `image_size` defaults to the stored `vid_res`."""
    tensors, hyperparameters = _read_lightning_checkpoint(weights_path)
    for name, expected in _PUBLISHED_HYPERPARAMETERS.items():
        if hyperparameters.get(name, expected) != expected:
            raise MocodadError(
                f"{weights_path} has {name} = {hyperparameters[name]!r}, "
                f"expected {expected!r}: only the published model can be imported"
            )
    try:
        network = _convert_state_dict(tensors)
        if image_size is None and "vid_res" in hyperparameters:
            width, height = map(int, hyperparameters["vid_res"])
            image_size = width, height
    except KeyError, RuntimeError, AttributeError, TypeError, ValueError:
        raise MocodadError(
            f"{weights_path} does not contain the published MoCoDAD network"
        ) from None
    normaliser = Normaliser("frame", *_read_scaler(scaler_path), image_size)
    origin = Origin(source="imported")
    return Checkpoint(network, normaliser, draw_noise(0), RECIPES["paper"], fps, origin)
