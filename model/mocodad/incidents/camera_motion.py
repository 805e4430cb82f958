"""Detects camera motion from the poses of the people in view."""

import math

import numpy as np

from mocodad.compilation import compile_helper
from mocodad.incidents.history import ClipHistory
from mocodad.incidents.recogniser import load_bundled_recogniser
from mocodad.poses.clip import Clip
from mocodad.poses.skeleton import Doubles

MOVING_LOG_ODDS = 3.5
"""The log odds above which the `camera_moving` warning is sent.

Above 0, evidence already stops accumulating for every kind of incident except a fall.
"""

# The prior odds of camera motion in the recogniser's training examples.
_PRIOR_ODDS = 0.1
PRIOR_LOG_ODDS = math.log(_PRIOR_ODDS)
_CHECK_INTERVAL_SECONDS = 0.5
# The number of pose histories per recogniser call.
_BATCH_SIZE = 512


@compile_helper
def compute_motion_evidence[T: (float, Doubles)](probability: T) -> T:
    """Return what a person's `Actions.camera_motion` adds to `PRIOR_LOG_ODDS`.

    People count as independent evidence, so their log likelihood ratios add up.
    """
    clipped = np.minimum(np.maximum(probability, 0.01), 0.99)
    log_ratio: T = np.log(clipped / (1 - clipped) / _PRIOR_ODDS)
    return log_ratio


def estimate_camera_motion_seconds(clip: Clip) -> float:
    """Estimate for how many seconds of `clip` the camera is moving."""
    if not len(clip.frame_indices) or clip.times[-1] - clip.times[0] < _CHECK_INTERVAL_SECONDS:
        return 0
    is_check_frame = np.diff(clip.times // _CHECK_INTERVAL_SECONDS, prepend=np.inf) > 0
    checked_poses = np.flatnonzero(is_check_frame[clip.frame_indices])
    history, log_odds = ClipHistory(clip), np.full(len(clip.times), PRIOR_LOG_ODDS)
    for start in range(0, len(checked_poses), _BATCH_SIZE):
        poses = checked_poses[start : start + _BATCH_SIZE]
        frames = clip.frame_indices[poses]
        histories = history.gather_poses(clip.track_indices[poses], frames)
        actions = load_bundled_recogniser().classify_actions(histories)
        np.add.at(log_odds, frames, compute_motion_evidence(actions["camera_motion"]))
    return _CHECK_INTERVAL_SECONDS * int((log_odds > MOVING_LOG_ODDS).sum())
