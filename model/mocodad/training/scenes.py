"""Fits the scene model: a Gaussian mixture for each camera that has enough normal windows."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture

from mocodad.measures.context import WindowContext
from mocodad.measures.scene import COMPONENT_COUNT, EMPTY_SCENE_MODEL, SceneCamera, SceneModel
from mocodad.network.boxes import fit_window_boxes
from mocodad.poses.clip import Clip
from mocodad.poses.skeleton import Floats
from mocodad.poses.windows import Batch
from mocodad.training.run import TrainingRun
from mocodad.training.windows import WindowPool

MIN_SCENE_WINDOWS = 1500
"""About one minute of one person."""

_MAX_WINDOWS = 6000
_FOLD_COUNT = 3
# The fraction of held-out normal windows whose scene term is 0.
_INLIER_FRACTION = 0.9
# The minimum standard deviation of a component along each feature.
_MIN_DEVIATIONS = np.array([0.15, 0.087, 0.058, 0.0124, 0.0124], np.float32)


def fit_scenes(
    clips: Sequence[Clip],
    fps: float,
    seed: int,
    run: TrainingRun,
    prior_scenes: SceneModel = EMPTY_SCENE_MODEL,
) -> SceneModel:
    """Fit each camera that has `MIN_SCENE_WINDOWS` in `clips`. Keep the rest of `prior_scenes`."""
    clips_by_camera = defaultdict(list)
    for clip in clips:
        if clip.camera:
            clips_by_camera[clip.camera].append(clip)
    models_by_camera = {
        camera.name: prior_scenes.select_camera(index)
        for index, camera in enumerate(prior_scenes.cameras)
    }
    for name, camera_clips in run.track_progress("fitting scenes", sorted(clips_by_camera.items())):
        pool = WindowPool(camera_clips, fps)
        if len(pool) >= MIN_SCENE_WINDOWS:
            models_by_camera[name] = _fit_camera(name, pool.sample_windows(_MAX_WINDOWS), seed)
    return SceneModel.concatenate_models(list(models_by_camera.values()))


def _fit_camera(name: str, batch: Batch, seed: int) -> SceneModel:
    """Fit the scene model of camera `name`. `batch` must be in chronological order."""
    boxed = fit_window_boxes(batch.keypoints)
    is_size_declared = bool(batch.sizes.all())
    height = batch.sizes[-1, 1] if is_size_declared else batch.keypoints[..., 1].max(initial=1)
    camera = SceneCamera(name=name, image_height=float(height), is_size_declared=is_size_declared)
    context = WindowContext.from_batch(batch, boxed, replace(EMPTY_SCENE_MODEL, cameras=[camera]))
    features = context.compute_scene_features() / _MIN_DEVIATIONS

    mixture = _fit_mixture(features, seed)
    whitening = mixture.precisions_cholesky_
    log_determinants = np.log(whitening.diagonal(axis1=1, axis2=2)).sum(axis=1)
    log_normalisers = log_determinants - features.shape[1] / 2 * np.log(2 * np.pi)
    offsets = np.log(mixture.weights_) + log_normalisers - _estimate_density_cutoff(features, seed)
    arrays = mixture.means_ * _MIN_DEVIATIONS, whitening / _MIN_DEVIATIONS[:, None], offsets
    return SceneModel([camera], *(array[None].astype(np.float32) for array in arrays))


def _fit_mixture(features: Floats, seed: int) -> GaussianMixture:
    mixture = GaussianMixture(COMPONENT_COUNT, reg_covar=1, random_state=seed)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return mixture.fit(features.astype(float))


def _estimate_density_cutoff(features: Floats, seed: int) -> float:
    """Return the cross-validated log density that `_INLIER_FRACTION` of the windows exceed.

    Each fold is one time interval. The cutoff is therefore low, and the scene term rarely
    positive, for a camera whose distribution changes between intervals.
    """
    fold_indices = np.arange(len(features)) * _FOLD_COUNT // len(features)
    log_densities = []
    for fold_index in range(_FOLD_COUNT):
        is_held_out = fold_indices == fold_index
        mixture = _fit_mixture(features[~is_held_out], seed)
        log_densities.append(mixture.score_samples(features[is_held_out]))
    return float(np.quantile(np.concatenate(log_densities), 1 - _INLIER_FRACTION))
