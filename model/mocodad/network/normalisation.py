"""Conversion of keypoints in pixels to the network's normalised inputs."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from mocodad.compilation import compile_kernel
from mocodad.network.boxes import BoxedWindows, fit_frame_boxes, fit_window_boxes
from mocodad.options import Normalisation
from mocodad.poses.skeleton import JOINT_COUNT, Floats, ImageSize
from mocodad.poses.windows import Batch

_SQRT_HALF = 0.5**0.5
AUGMENTATION_MATRICES = torch.tensor(
    [
        [[1, 0], [0, 1]],  # identity
        [[-1, 0], [0, 1]],  # mirrored
        [[0, 1], [-1, 0]],  # rotated 90°
        [[0, 1], [1, 0]],  # rotated 90°, then mirrored
        [[_SQRT_HALF, _SQRT_HALF], [-_SQRT_HALF, _SQRT_HALF]],  # rotated 45°
    ]
)
"""The paper's five augmentations of a normalised window. Each right-multiplies a row (x, y)."""


class NormalisedWindows(NamedTuple):
    """The network's input windows and each value's error weight, both (windows, 6, 17, 2)."""

    windows: Tensor
    weights: Tensor

    def to(self, device: torch.device | str) -> NormalisedWindows:
        return NormalisedWindows(self.windows.to(device), self.weights.to(device))


@dataclass(frozen=True, eq=False)
class Normaliser:
    """Normalises windows by a bounding box, then standardises each coordinate.

    `centre` and `spread` (17, 2) are the median and the 10th-to-90th percentile range of the boxed
    training poses. `default_image_size` applies to cameras that declare no size, and is used only
    if `kind` is "frame".
    """

    kind: Normalisation
    centre: Floats
    spread: Floats
    default_image_size: ImageSize | None = None

    @classmethod
    def from_batch(
        cls, kind: Normalisation, batch: Batch, default_image_size: ImageSize | None = None
    ) -> Self:
        boxed = _fit_boxes(kind, batch, default_image_size)
        valid_xy = np.where(boxed.weights[..., None] > 0, boxed.xy, np.nan)
        columns = (column[~np.isnan(column)] for column in valid_xy.reshape(-1, JOINT_COUNT * 2).T)
        percentiles = [
            np.percentile(column, (10, 50, 90)) if len(column) else (0, 0, 0) for column in columns
        ]
        low, centre, high = np.array(percentiles, np.float32).T.reshape(3, JOINT_COUNT, 2)
        spread = np.where(high - low > 1e-4, high - low, 1)
        return cls(kind, centre.copy(), spread, default_image_size)

    def fit_boxes(self, batch: Batch) -> BoxedWindows:
        return _fit_boxes(self.kind, batch, self.default_image_size)

    def standardise_windows(self, boxed: BoxedWindows) -> NormalisedWindows:
        """Subtract `centre` and divide by `spread`. An unknown (NaN) coordinate becomes 0."""
        windows = np.empty_like(boxed.xy, order="C")
        poses = boxed.xy.reshape(-1, JOINT_COUNT * 2)
        _standardise_poses(
            poses, self.centre.ravel(), self.spread.ravel(), windows.reshape(poses.shape)
        )
        weights = torch.from_numpy(boxed.weights[..., None]).expand(windows.shape)
        return NormalisedWindows(torch.from_numpy(windows), weights)

    def normalise_batch(self, batch: Batch) -> NormalisedWindows:
        return self.standardise_windows(self.fit_boxes(batch))

    def to_pixels(self, windows: Tensor, boxed: BoxedWindows) -> Floats:
        """Convert normalised `windows` (windows, 6, 17, 2) to pixels, by the boxes of `boxed`."""
        xy: Floats = windows.numpy() * self.spread + self.centre
        return boxed.origins + boxed.extents * xy


def _fit_boxes(
    kind: Normalisation, batch: Batch, default_image_size: ImageSize | None
) -> BoxedWindows:
    if kind == "window":
        return fit_window_boxes(batch.keypoints)
    fallback_size = np.array(default_image_size or (math.inf, math.inf), np.float32)
    image_sizes = np.where(batch.sizes > 0, batch.sizes, fallback_size)
    return fit_frame_boxes(batch.keypoints, image_sizes)


@compile_kernel
def _standardise_poses(poses: Floats, centre: Floats, spread: Floats, output: Floats) -> None:
    for pose in range(len(poses)):
        for index in range(len(centre)):
            value = (poses[pose, index] - centre[index]) / spread[index]
            output[pose, index] = np.float32(0) if math.isnan(poses[pose, index]) else value
