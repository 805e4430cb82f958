"""The scene model: per-camera density of people's position, size and direction.

A normalised window has no position and no size, so the motion score cannot detect a person who
walks in the wrong direction or area. Each camera has a Gaussian mixture over five features: the x
and y of the feet and the log of the body height, in image heights, and the body's pace.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat

import numpy as np
from pydantic import BaseModel, Field

from mocodad.compilation import compile_kernel
from mocodad.poses.skeleton import Floats, Indices, Mask
from mocodad.poses.windows import Batch, hash_camera

COMPONENT_COUNT = 8
FEATURE_COUNT = 5
UNKNOWN_CAMERA_INDEX = -1

# The surprisal that doubles a score.
_DOUBLING_SURPRISAL_NATS = 5.5
# Limits the score increase for a camera that has been moved.
_MAX_SURPRISAL_NATS = 8.0


class SceneCamera(BaseModel, frozen=True, allow_inf_nan=False):
    """A camera of the training data.

    If `is_size_declared` is false, `image_height` is the maximum y of any joint in that data.
    """

    name: str
    image_height: float = Field(gt=0)
    is_size_declared: bool


@dataclass(frozen=True, eq=False)
class SceneModel:
    """The mixtures of `cameras`, in the same order.

    Component k's log density at x is `offsets[k] - |(x - means[k]) @ whitening[k]|² / 2`. `offsets`
    are shifted so that the mixture's log density is negative only for unusual features.
    """

    cameras: list[SceneCamera]
    means: Floats
    whitening: Floats
    offsets: Floats

    @classmethod
    def concatenate_models(cls, models: Sequence[SceneModel]) -> SceneModel:
        models = [EMPTY_SCENE_MODEL, *models]
        return cls(
            [camera for model in models for camera in model.cameras],
            np.concatenate([model.means for model in models]),
            np.concatenate([model.whitening for model in models]),
            np.concatenate([model.offsets for model in models]),
        )

    def select_camera(self, index: int) -> SceneModel:
        rows = slice(index, index + 1)
        return SceneModel(
            self.cameras[rows], self.means[rows], self.whitening[rows], self.offsets[rows]
        )

    @cached_property
    def _indices_by_key(self) -> dict[int, int]:
        return {hash_camera(camera.name): index for index, camera in enumerate(self.cameras)}

    @cached_property
    def _image_heights(self) -> Floats:
        """One per camera, then one for `UNKNOWN_CAMERA_INDEX`. Likewise `_is_size_declared`."""
        return np.array([*(camera.image_height for camera in self.cameras), np.nan], np.float32)

    @cached_property
    def _is_size_declared(self) -> Mask:
        return np.array([*(camera.is_size_declared for camera in self.cameras), True])

    def find_camera_indices(self, batch: Batch) -> Indices:
        """Return each window's index in `cameras`, or `UNKNOWN_CAMERA_INDEX`."""
        if not self.cameras:
            return np.full(len(batch), UNKNOWN_CAMERA_INDEX)
        keys = batch.camera_keys.tolist()
        indices = map(self._indices_by_key.get, keys, repeat(UNKNOWN_CAMERA_INDEX))
        return np.fromiter(indices, np.int64, len(keys))

    def get_image_heights(self, batch: Batch, camera_indices: Indices) -> Floats:
        """Return each window's image height in pixels, or NaN if it is unknown.

        A known camera is assumed to have its training resolution, unless it declares a size both in
        the training data and in `batch`.
        """
        declared_heights = batch.sizes[:, 1]
        is_comparable = (declared_heights > 0) & self._is_size_declared[camera_indices]
        return np.where(is_comparable, declared_heights, self._image_heights[camera_indices])

    def compute_factors(self, camera_indices: Indices, features: Floats) -> Floats:
        """Return the score factors, each at least 1, for windows with `features` (windows, 5)."""
        surprisals = _compute_surprisals(
            camera_indices, features, self.means, self.whitening, self.offsets
        )
        # The fourth power suppresses low surprisal, which normal motion can sustain for seconds.
        factors: Floats = (
            1 + (surprisals.clip(0, _MAX_SURPRISAL_NATS) / _DOUBLING_SURPRISAL_NATS) ** 4
        )
        return factors


EMPTY_SCENE_MODEL = SceneModel(
    [],
    np.empty((0, COMPONENT_COUNT, FEATURE_COUNT), np.float32),
    np.empty((0, COMPONENT_COUNT, FEATURE_COUNT, FEATURE_COUNT), np.float32),
    np.empty((0, COMPONENT_COUNT), np.float32),
)


@compile_kernel
def _compute_surprisals(
    camera_indices: Indices, features: Floats, means: Floats, whitening: Floats, offsets: Floats
) -> Floats:
    """Return each window's negative log density, or 0 for `UNKNOWN_CAMERA_INDEX`."""
    surprisals = np.zeros(len(features), np.float32)
    for index, camera in enumerate(camera_indices):
        if camera == UNKNOWN_CAMERA_INDEX:
            continue
        density = 0.0
        for component in range(COMPONENT_COUNT):
            squared_distance = 0.0
            for column in range(FEATURE_COUNT):
                whitened = 0.0
                for row in range(FEATURE_COUNT):
                    deviation = features[index, row] - means[camera, component, row]
                    whitened += deviation * whitening[camera, component, row, column]
                squared_distance += whitened * whitened
            density += math.exp(offsets[camera, component] - squared_distance / 2)
        surprisals[index] = -math.log(density)
    return surprisals
