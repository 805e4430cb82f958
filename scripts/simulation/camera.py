"""Projects motions through random pinhole cameras, and randomises body proportions."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.spatial.transform import Rotation

from mocodad.poses.skeleton import JOINT_COUNT, Doubles, Floats
from scripts.simulation.body import FACE, HIPS, HORIZONTAL, SHOULDERS, UP

IMAGE_CENTRE_PIXELS = 5000
"""The x and y of the image's centre. It is far from (0, 0), which encodes a missing joint."""

# The index of each joint's counterpart on the other side of the body.
_MIRRORED_JOINTS = [0, *(joint + (1 if joint % 2 else -1) for joint in range(1, JOINT_COUNT))]
_FOCAL_LENGTH_PIXELS = 1000
_NEAR_PLANE_METRES = 1.0


def sample_body_shape(motion: Doubles, rng: np.random.Generator) -> Doubles:
    """Return `motion` with a random body size, and random joint offsets.

    The offsets model the differences between pose estimators, which are largest at the hips and
    the face.
    """
    girth_scale = rng.uniform(0.9, 1.12)
    height_scale = rng.uniform(0.88, 1.1)
    scaled: Doubles = motion * height_scale * np.array([girth_scale, 1, girth_scale])
    shoulder_centres = scaled[:, SHOULDERS].mean(axis=1, keepdims=True)
    hip_centres = scaled[:, HIPS].mean(axis=1, keepdims=True)
    trunk_vectors = shoulder_centres - hip_centres
    # Each group is scaled about its centre, and shifted by a fraction of the trunk vector.
    for joints, scale_range, shift_range in (
        (FACE, (0.8, 1.3), (-0.15, 0.05)),
        (SHOULDERS, (0.85, 1.15), (-0.05, 0.08)),
        (HIPS, (0.9, 1.5), (-0.1, 0.15)),
    ):
        group_centres = scaled[:, joints].mean(axis=1, keepdims=True)
        scaled[:, joints] += (rng.uniform(*scale_range) - 1) * (scaled[:, joints] - group_centres)
        scaled[:, joints] += rng.uniform(*shift_range) * trunk_vectors
    return scaled + rng.normal(0, 0.012, (JOINT_COUNT, 3))


def apply_random_mirror(motion: Doubles, rng: np.random.Generator) -> Doubles:
    """With probability 0.5, negate X in `motion` (..., 17, 3) and swap left and right joints."""
    if rng.random() >= 0.5:
        return motion
    mirrored: Doubles = motion[..., _MIRRORED_JOINTS, :] * np.array([-1, 1, 1])
    return mirrored


@dataclass(frozen=True, slots=True, eq=False)
class PinholeCamera:
    """A pinhole camera at `position` (3,), which looks along its own negative Z axis.

    The columns of `rotation` (3, 3) are the camera's axes in world coordinates.
    """

    position: Doubles
    rotation: Doubles

    @classmethod
    def sample_around(cls, target: Doubles, rng: np.random.Generator) -> Self:
        """Sample a camera that is aimed near the point 1 metre above the floor at `target` (3,).

        It is 2.2 to 16 metres from that point, at an elevation of 0 to 60 degrees.
        """
        distance = np.exp(rng.uniform(np.log(2.2), np.log(16)))
        elevation = np.radians(rng.triangular(0, 15, 60))
        azimuth = rng.uniform(0, 2 * np.pi)
        offset = Rotation.from_euler("xy", [-elevation, azimuth]).apply([0, 0, distance])
        position = target * HORIZONTAL + UP + offset
        # The aim is perturbed, because a wide lens makes people off the image's centre seem tilted.
        roll = rng.normal(0, 0.08)
        pitch = rng.uniform(-0.2, 0.2) - elevation
        yaw = azimuth + rng.uniform(-0.6, 0.6)
        return cls(position, Rotation.from_euler("zxy", [roll, pitch, yaw]).as_matrix())

    def project_motion(self, motion: Doubles) -> Floats:
        """Return poses (frames, 17, 3): x and y in pixels, and a confidence of 1.

        A joint that is not beyond `_NEAR_PLANE_METRES` is missing: (0, 0, 0).
        """
        camera_points = (motion - self.position) @ self.rotation
        depth = -camera_points[..., 2:]
        scaled_xy = _FOCAL_LENGTH_PIXELS * camera_points[..., :2] * [1, -1]  # Image y points down.
        xy = IMAGE_CENTRE_PIXELS + scaled_xy / np.maximum(depth, _NEAR_PLANE_METRES)
        is_visible = depth > _NEAR_PLANE_METRES
        poses = np.concatenate([xy, np.ones_like(depth)], axis=-1) * is_visible
        return np.asarray(poses, np.float32)
