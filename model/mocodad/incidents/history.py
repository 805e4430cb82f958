"""The recogniser's input: the last three seconds of a person's poses, at its sample rate.

A sample is taken at the first frame of each tick, which is 1 / `SAMPLE_RATE` seconds long. Below
`SAMPLE_RATE` frames per second, one sample covers several ticks.
"""

import numpy as np

from mocodad.compilation import compile_helper
from mocodad.poses.clip import Clip
from mocodad.poses.skeleton import Doubles, Floats, Indices
from mocodad.poses.timing import TIME_TOLERANCE_SECONDS

SAMPLE_RATE = 10
"""Samples per second."""
LAGS = np.array([0, 1, 2, 3, 4, 5, 6, 8, 10, 12, 15, 18, 22, 26, 30])
"""The offsets of the recogniser's input samples, in ticks before the newest sample."""
FIRST_BODY_JOINT = 5
BODY_JOINTS = slice(FIRST_BODY_JOINT, None)
"""The twelve joints below the head, which every pose estimator provides."""
BODY_JOINT_COUNT = 12


@compile_helper
def compute_tick[T: (float, Doubles)](time: T) -> T:
    tick: T = np.floor((time + TIME_TOLERANCE_SECONDS) * SAMPLE_RATE)
    return tick


class ClipHistory:
    """The samples of a whole clip. `sample_frames` are the indices of the sampled frames."""

    def __init__(self, clip: Clip) -> None:
        self._clip = clip
        self._ticks, self.sample_frames = np.unique(compute_tick(clip.times), return_index=True)
        # Each pose's (track, frame) as one integer. Poses are sorted by this key.
        self._pose_keys = clip.track_indices * len(clip.times) + clip.frame_indices

    def gather_poses(self, track_indices: Indices, frame_indices: Indices) -> Floats:
        """Return each track's poses (tracks, lags, 12, 3) at its frame, with zeros where absent."""
        lag_ticks = compute_tick(self._clip.times[frame_indices, None]) - LAGS
        samples = self._ticks.searchsorted(lag_ticks, side="right") - 1
        keys = track_indices[:, None] * len(self._clip.times) + self.sample_frames[samples]
        poses = self._pose_keys.searchsorted(keys).clip(max=len(self._pose_keys) - 1)
        histories = self._clip.keypoints[poses, BODY_JOINTS]
        histories[(samples < 0) | (self._pose_keys[poses] != keys)] = 0
        return histories
