"""Measures the time per video frame of decoding and of pose estimation."""

import time
from itertools import islice
from pathlib import Path

from mocodad.options import DEFAULT_FPS
from mocodad_service.video.enhancement import enhance_image
from mocodad_service.video.errors import SourceError
from mocodad_service.video.estimators import Estimator, PoseRequest
from mocodad_service.video.finder import MAX_INPUT_SIDE_PIXELS
from mocodad_service.video.sources import open_video

_MAX_TIMED_FRAMES = 200
# At this rate or above, recall for falls and fights equals that at the full frame rate.
_TARGET_FPS = 10


def measure_video_cost(path: Path, estimator: Estimator) -> str:
    """Time decoding and estimation on the video at `path`, and return a report for the user."""
    estimation_seconds = 0.0
    frame_count = 0
    with open_video(str(path.absolute()), fps=DEFAULT_FPS) as video:
        frames = video.iter_frames()
        first_frame = next(frames, None)
        if first_frame is not None:  # An untimed warm-up.
            estimator.estimate_poses([PoseRequest(first_frame.to_pixels(MAX_INPUT_SIDE_PIXELS))])
        start_time = time.perf_counter()
        for frame in islice(frames, _MAX_TIMED_FRAMES):
            pixels = frame.to_pixels(MAX_INPUT_SIDE_PIXELS)
            estimation_start_time = time.perf_counter()
            estimator.estimate_poses([PoseRequest(enhance_image(pixels))])
            estimation_seconds = estimation_seconds + time.perf_counter() - estimation_start_time
            frame_count += 1
        decoding_seconds = time.perf_counter() - start_time - estimation_seconds
    if not (first_frame and frame_count):
        raise SourceError(f"expected at least 2 decodable frames, got {1 if first_frame else 0}")
    camera_count = frame_count / (video.fps * decoding_seconds + _TARGET_FPS * estimation_seconds)
    decoding_ms = 1000 * decoding_seconds / frame_count
    estimation_ms = 1000 * estimation_seconds / frame_count
    width, height = first_frame.size
    return (
        f"A frame of {width} by {height} takes {decoding_ms:.1f} ms to decode, and "
        f"{estimation_ms:.1f} ms to find its poses.\n"
        f"That is {camera_count:.1f} such cameras at {_TARGET_FPS} frames a second, with people in "
        "view of all at once."
    )
