"""The COCO-17 skeleton, and the basic types of poses."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mocodad.errors import MocodadError

type Floats = NDArray[np.float32]
type Doubles = NDArray[np.float64]
type Indices = NDArray[np.int64]
# x + iy. NumPy is several times faster without a trailing axis of size 2.
type Points = NDArray[np.complex64]
type Mask = NDArray[np.bool_]
type ImageSize = tuple[int, int]

JOINT_COUNT = 17
POSE_DTYPE = np.dtype((np.float32, (JOINT_COUNT, 3)))
JOINT_NAMES = (
    "nose",
    *(
        f"{side}_{part}"
        for part in ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
        for side in ("left", "right")
    ),
)
BONES = (
    *[(0, 1), (0, 2), (1, 3), (2, 4)],  # face
    *[(5, 6), (5, 11), (6, 12), (11, 12)],  # trunk
    *[(5, 7), (7, 9), (6, 8), (8, 10)],  # arms
    *[(11, 13), (13, 15), (12, 14), (14, 16)],  # legs
)
MIN_JOINTS = 5
MIN_CONFIDENCE = 0.05
UNRELIABLE_CONFIDENCE_RATIO = 0.5
"""A joint whose confidence is below this fraction of its pose's mean is unreliable."""
FULL_CONFIDENCE = 0.65
"""The confidence at which a joint has full weight. Real jitter does not decrease above it."""

# A person who stands facing the camera: x and y in body heights, from the point between the feet.
STANDING_POSE: Floats = np.array(
    [
        *[(0.0, -0.92), (0.02, -0.94), (-0.02, -0.94), (0.04, -0.93), (-0.04, -0.93)],  # face
        *[(0.11, -0.82), (-0.11, -0.82)],  # shoulders
        *[(0.13, -0.64), (-0.13, -0.64)],  # elbows
        *[(0.13, -0.49), (-0.13, -0.49)],  # wrists
        *[(0.06, -0.52), (-0.06, -0.52)],  # hips
        *[(0.05, -0.28), (-0.05, -0.28)],  # knees
        *[(0.04, -0.04), (-0.04, -0.04)],  # ankles
    ],
    dtype=np.float32,
)


class FrameTimestamp(NamedTuple):
    number: int
    time: float


class PoseError(MocodadError):
    """The pose at `index` in an array of poses is invalid."""

    def __init__(self, index: int, message: str) -> None:
        super().__init__(message)
        self.index = index


def make_image_size(width: int | None, height: int | None) -> ImageSize | None:
    if width is None and height is None:
        return None
    if width is None or height is None:
        raise MocodadError(f"expected both width and height, or neither, got {width=}, {height=}")
    return width, height


def as_points(xy: Floats) -> Points:
    return np.ascontiguousarray(xy).view(np.complex64)[..., 0]


@np.errstate(over="ignore")
def to_float32(numbers: ArrayLike | list[float | None]) -> Floats:
    """Convert to float32. None becomes NaN and overflow infinity, which `clean_poses` handles."""
    return np.asarray(numbers, dtype=np.float32)
