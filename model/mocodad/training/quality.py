"""Fits the quality model, by quantile regression."""

import numpy as np
from sklearn.linear_model import QuantileRegressor
from torch import Tensor

from mocodad.measures.context import WindowContext
from mocodad.measures.motion import expand_prototypes, find_nearest_distances
from mocodad.measures.quality import QualityModel, QualityTerm
from mocodad.measures.scene import SceneModel
from mocodad.network.normalisation import Normaliser
from mocodad.poses.skeleton import Floats
from mocodad.poses.windows import Batch
from mocodad.training.prototypes import compute_motions, fit_prototypes
from mocodad.training.run import TrainingRun

_QUANTILE = 0.9
# Keeps the coefficients at 0 for a measure that barely varies in training.
_L1_PENALTY = 1e-4
_MIN_ERROR = 1e-6
# With fewer windows per prototype, a window's distance is mostly to itself.
_MIN_CLUSTER_SIZE = 8


def fit_quality(
    normaliser: Normaliser, prototypes: Tensor, scenes: SceneModel, batch: Batch
) -> QualityModel:
    """Regress the log of each window's distance from `prototypes` on its quality measures.

    The forecast error is excluded, so that the model is valid for every sampler.
    """
    boxed = normaliser.fit_boxes(batch)
    measures = WindowContext.from_batch(batch, boxed, scenes).measure_quality()
    motions, joint_weights = compute_motions(normaliser, batch)
    if len(batch) < len(prototypes) * _MIN_CLUSTER_SIZE:
        max_prototypes = max(len(batch) // _MIN_CLUSTER_SIZE, 1)
        prototypes = fit_prototypes(normaliser, batch, max_prototypes, seed=0, run=TrainingRun())
    errors = find_nearest_distances(motions, joint_weights, expand_prototypes(prototypes)).numpy()
    size, joints, jitter = map(_create_initial_term, measures)
    # Interpolating a slower camera's poses lowers their jitter, which must not raise their scores.
    terms = {"size": size, "joints": joints, "jitter": jitter._replace(low=jitter.median)}
    deviations = QualityModel(**terms).compute_deviations(measures)
    features = np.concatenate([deviations, deviations**2]).T
    regressor = QuantileRegressor(quantile=_QUANTILE, alpha=_L1_PENALTY, solver="highs-ipm")
    regressor.fit(features, np.log(errors + _MIN_ERROR))
    coefficients = regressor.coef_.reshape(2, -1).T.round(4).tolist()
    fitted_terms = {
        name: term._replace(linear=linear, quadratic=quadratic)
        for (name, term), (linear, quadratic) in zip(terms.items(), coefficients, strict=True)
    }
    return QualityModel(**fitted_terms)


def _create_initial_term(values: Floats) -> QualityTerm:
    """Return a term with zero coefficients, and the 50th, 1st and 99th percentiles of `values`."""
    valid_values = values[~np.isnan(values)]
    if not len(valid_values):
        return QualityTerm(0, 0, 0)
    percentiles = np.percentile(valid_values.astype(float), (50, 1, 99))
    return QualityTerm(*percentiles.round(4).tolist())
