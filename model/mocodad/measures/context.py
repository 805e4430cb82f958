"""A window's context, which normalisation removes, and the score factors derived from it."""

from typing import NamedTuple, Self

import numpy as np

from mocodad.measures.compiled_motion import compute_body_paces, compute_jitters
from mocodad.measures.motion import MEAN_WEIGHTS
from mocodad.measures.quality import QualityModel
from mocodad.measures.scene import UNKNOWN_CAMERA_INDEX, SceneModel
from mocodad.network.boxes import BoxedWindows
from mocodad.poses.skeleton import Floats, Indices
from mocodad.poses.windows import Batch

# In body heights. Keeps the logarithm finite for a stationary person.
_MIN_JITTER = 1e-4


class WindowMeasures(NamedTuple):
    """What the score factors need from windows that `fit_window_boxes` has normalised.

    Each field is (windows,). The origin and the extent are in pixels.
    """

    origin_x: Floats
    origin_y: Floats
    extents: Floats
    joint_fractions: Floats
    jitters: Floats
    pace_x: Floats
    pace_y: Floats


MEASURE_COUNT = len(WindowMeasures._fields)


def measure_windows(boxed: BoxedWindows) -> WindowMeasures:
    joint_weights = MEAN_WEIGHTS @ boxed.weights
    origins, paces = boxed.origins[:, 0, 0], compute_body_paces(boxed.xy, joint_weights)
    return WindowMeasures(
        origins[:, 0],
        origins[:, 1],
        boxed.extents.ravel(),
        joint_weights.mean(axis=1, dtype=np.float32),
        compute_jitters(boxed.xy, joint_weights),
        paces[:, 0],
        paces[:, 1],
    )


class WindowContext(NamedTuple):
    """Windows' measures, with their cameras.

    `camera_indices` index `SceneModel.cameras`. `image_heights` are in pixels, or NaN if unknown.
    """

    measures: WindowMeasures
    camera_indices: Indices
    image_heights: Floats

    @classmethod
    def from_batch(
        cls, batch: Batch, windows: BoxedWindows | WindowMeasures, scene_model: SceneModel
    ) -> Self:
        measures = measure_windows(windows) if isinstance(windows, BoxedWindows) else windows
        camera_indices = scene_model.find_camera_indices(batch)
        return cls(measures, camera_indices, scene_model.get_image_heights(batch, camera_indices))

    @property
    def log_sizes(self) -> Floats:
        """The log of each body height in image heights."""
        return np.log(self.measures.extents / self.image_heights)

    def measure_quality(self) -> Floats:
        """Return the measures (3, windows) in `QualityModel`'s order: size, joints, jitter."""
        log_jitters = np.log(self.measures.jitters + _MIN_JITTER)
        return np.array([self.log_sizes, self.measures.joint_fractions, log_jitters])

    def compute_scene_features(self) -> Floats:
        """Return (windows, 5): the feet's x and y in image heights, the log size, and the pace."""
        measures, heights = self.measures, self.image_heights
        x, y = measures.origin_x / heights, measures.origin_y / heights
        return np.column_stack([x, y, self.log_sizes, measures.pace_x, measures.pace_y])


class ScoreFactors(NamedTuple):
    """A window's score is its motion error times `quality` times `scene`."""

    quality: Floats
    scene: Floats

    @property
    def total(self) -> Floats:
        return self.quality * self.scene


def compute_score_factors(
    batch: Batch,
    windows: BoxedWindows | WindowMeasures,
    quality_model: QualityModel | None,
    scene_model: SceneModel,
) -> ScoreFactors:
    quality_factors = scene_factors = np.ones(len(batch), np.float32)
    context = WindowContext.from_batch(batch, windows, scene_model)
    if quality_model:
        quality_factors = quality_model.compute_factors(context.measure_quality())
    if (context.camera_indices != UNKNOWN_CAMERA_INDEX).any():
        features = context.compute_scene_features()
        scene_factors = scene_model.compute_factors(context.camera_indices, features)
    return ScoreFactors(quality_factors, scene_factors)
