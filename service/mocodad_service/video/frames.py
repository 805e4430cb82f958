"""A decoded video frame, and its conversion to an upright image with square pixels."""

import zlib
from dataclasses import dataclass

import av
import numpy as np
from av.video.reformatter import Colorspace, VideoReformatter
from numpy.typing import NDArray

from mocodad.poses.skeleton import ImageSize
from mocodad_service.video.errors import convert_ffmpeg_errors

type Pixels = NDArray[np.uint8]

THUMBNAIL_SIDE_PIXELS = 160
# FFmpeg converts RGB (0), an unspecified matrix (2), and the usual matrices. Cameras also tag
# video with others, by mistake.
_CONVERTIBLE_MATRICES = {0, 2, 6, *Colorspace}
# Motion is at least `_MIN_CHANGED_PIXELS` that change by over `_MAX_NOISE_LEVELS`, out of 255.
_MIN_CHANGED_PIXELS = 3
_MAX_NOISE_LEVELS = 12
_CHECKSUM_STRIDE = 4


@dataclass(frozen=True, slots=True, eq=False)
class VideoFrame:
    """`number` counts the source's frames from 0, and `time` is in seconds.

    `size` is the frame's size once it has been turned anticlockwise by `quarter_turns`.
    """

    av_frame: av.VideoFrame
    number: int
    time: float
    size: ImageSize
    quarter_turns: int

    def to_pixels(self, max_side: int, pixel_format: str = "bgr24") -> Pixels:
        """Return the frame as an upright array, scaled down to at most `max_side` on a side."""
        scale = min(max_side / max(self.size), 1)
        stored_size = self.size[::-1] if self.quarter_turns % 2 else self.size
        width, height = (max(round(scale * side), 1) for side in stored_size)
        matrix = None if self.av_frame.colorspace in _CONVERTIBLE_MATRICES else Colorspace.ITU709
        # `av_frame.reformat` shares one scaler, which two threads must not use at once.
        with convert_ffmpeg_errors():
            scaled = VideoReformatter().reformat(
                self.av_frame,
                width,
                height,
                pixel_format,
                src_colorspace=matrix,
                interpolation="AREA",
            )
        return np.ascontiguousarray(np.rot90(scaled.to_ndarray(), self.quarter_turns), np.uint8)

    def to_thumbnail(self) -> Pixels:
        return self.to_pixels(THUMBNAIL_SIDE_PIXELS, "gray")

    def compute_checksum(self) -> int:
        """Sample the first plane without averaging, which would remove the noise."""
        plane = self.av_frame.planes[0]
        rows = np.frombuffer(plane, np.uint8).reshape(plane.height, -1)
        return zlib.crc32(rows[::_CHECKSUM_STRIDE, : plane.width : _CHECKSUM_STRIDE].tobytes())


def measure_contrast(thumbnail: Pixels) -> float:
    """Return the range of grey levels, without outliers such as an on-screen clock."""
    low, high = np.percentile(thumbnail, [2, 98])
    return float(high - low)


def has_motion(thumbnail: Pixels, reference: Pixels) -> bool:
    """The threshold follows the contrast, so that motion in a dim picture counts too."""
    if thumbnail.shape != reference.shape:
        return True
    max_noise = _MAX_NOISE_LEVELS * min(max(measure_contrast(reference) / 128, 0.25), 1)
    differences = np.abs(thumbnail.astype(np.int16) - reference)
    return bool(np.count_nonzero(differences > max_noise) >= _MIN_CHANGED_PIXELS)
