"""Prepares one camera's frames for the estimator, which a static, empty view skips."""

import numpy as np

from mocodad.poses.clip import NO_POSES
from mocodad.poses.skeleton import Floats
from mocodad_service.video.enhancement import enhance_image
from mocodad_service.video.estimators import Estimator, PoseRequest
from mocodad_service.video.frames import Pixels, VideoFrame, has_motion

MAX_INPUT_SIDE_PIXELS = 1280


class PoseFinder:
    """Each request from `build_request` must be followed by `convert_poses` with its result."""

    def __init__(self, camera: str = "", min_confidence: float | None = None) -> None:
        self._camera, self._min_confidence = camera, min_confidence
        self._requested_frame: VideoFrame | None = None
        self._scale = np.ones(3, np.float32)
        # A thumbnail of the estimator's most recent input, if that input had no poses.
        self._empty_thumbnail: Pixels | None = None

    def build_request(self, frame: VideoFrame) -> PoseRequest | None:
        """Return None if the view was empty, and has not changed."""
        reference = self._empty_thumbnail
        if reference is not None and not has_motion(frame.to_thumbnail(), reference):
            return None
        pixels = enhance_image(frame.to_pixels(MAX_INPUT_SIDE_PIXELS))
        is_first, self._requested_frame = self._requested_frame is None, frame
        self._scale[:2] = np.divide(frame.size, pixels.shape[1::-1])
        return PoseRequest(pixels, self._camera, is_first, self._min_confidence)

    def convert_poses(self, poses: Floats) -> Floats:
        """Return `poses` (people, 17, 3) in the pixel coordinates of their frame's `size`."""
        assert self._requested_frame is not None
        self._empty_thumbnail = None if len(poses) else self._requested_frame.to_thumbnail()
        return poses * self._scale

    def find_poses(self, frame: VideoFrame, estimator: Estimator) -> Floats:
        request = self.build_request(frame)
        return self.convert_poses(*estimator.estimate_poses([request])) if request else NO_POSES
