"""Geometric transforms of bodies and motions.

A body is an array (17, 3) of COCO joint positions in metres, with Y up. A motion is one body per
frame, (frames, 17, 3). Angles are in radians, and yaw is rotation about the Y axis.
"""

import numpy as np
from scipy.spatial.transform import Rotation

from mocodad.poses.skeleton import Doubles

LEFT_SHOULDER, RIGHT_SHOULDER = 5, 6
LEFT_WRIST, RIGHT_WRIST = 9, 10
LEFT_HIP, RIGHT_HIP = 11, 12
LEFT_ANKLE, RIGHT_ANKLE = 15, 16
WRISTS_AND_ANKLES = [LEFT_WRIST, RIGHT_WRIST, LEFT_ANKLE, RIGHT_ANKLE]

FACE = slice(0, 5)
SHOULDERS = slice(5, 7)
HIPS = slice(11, 13)
KNEES = slice(13, 15)
ANKLES = slice(15, 17)
UPPER_BODY = slice(0, 11)

# The axes of a body in its own coordinates, in which it faces `FORWARD`.
LEFT = np.array([1.0, 0, 0])
UP = np.array([0.0, 1, 0])
FORWARD = np.array([0.0, 0, 1])

HORIZONTAL = np.array([1.0, 0, 1])
"""Multiplying a point by this projects it onto the floor, Y = 0."""
JOINT_RADIUS_METRES = 0.07


def compute_midpoint(bodies: Doubles, joint_pair: slice) -> Doubles:
    """Return the midpoint (..., 3) of the two joints `joint_pair` of `bodies` (..., 17, 3)."""
    left_joint = bodies[..., joint_pair.start, :]
    right_joint = bodies[..., joint_pair.start + 1, :]
    midpoint: Doubles = (left_joint + right_joint) / 2
    return midpoint


def compute_floor_position(bodies: Doubles) -> Doubles:
    """Return the point (..., 3) of the floor under the hips of `bodies` (..., 17, 3)."""
    position: Doubles = compute_midpoint(bodies, HIPS) * HORIZONTAL
    return position


def normalise_vectors(vectors: Doubles) -> Doubles:
    """Scale `vectors` (..., 3) to unit length. A zero vector stays zero."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    unit_vectors: Doubles = vectors / np.maximum(lengths, 1e-9)
    return unit_vectors


def compute_yaw(direction: Doubles) -> float:
    """Return the yaw of `direction` (3,), which is 0 for `FORWARD` and π/2 for `LEFT`."""
    return float(np.arctan2(direction[0], direction[2]))


def apply_yaw(points: Doubles, yaw: float) -> Doubles:
    """Rotate `points` (..., 3) by `yaw` about the vertical axis through the origin."""
    cos, sin = np.cos(yaw), np.sin(yaw)
    rotated: Doubles = points @ np.array([[cos, 0, -sin], [0, 1, 0], [sin, 0, cos]])
    return rotated


def _compute_left_direction(body: Doubles) -> Doubles:
    """Return the sum (3,) of the right-to-left vectors across the shoulders and the hips."""
    left: Doubles = body[LEFT_SHOULDER] - body[RIGHT_SHOULDER] + body[LEFT_HIP] - body[RIGHT_HIP]
    return left


def align_to_origin(motion: Doubles, frame_index: int = 0) -> Doubles:
    """Move `motion` so that its body at `frame_index` is over the origin and faces `FORWARD`."""
    body = motion[frame_index]
    yaw = np.pi / 2 - compute_yaw(_compute_left_direction(body))
    return apply_yaw(motion - compute_floor_position(body), yaw)


def compute_trunk_axes(body: Doubles) -> Doubles:
    """Return an orthonormal matrix (3, 3) whose rows are the trunk's left, up and forward axes."""
    up = normalise_vectors(compute_midpoint(body, SHOULDERS) - compute_midpoint(body, HIPS))
    left = _compute_left_direction(body)
    left = normalise_vectors(left - up * (left @ up))
    return np.array([left, up, np.cross(left, up)])


def to_trunk_coordinates(body: Doubles) -> Doubles:
    """Return `body` with its hips at the origin and its trunk upright, facing `FORWARD`."""
    return (body - compute_midpoint(body, HIPS)) @ compute_trunk_axes(body).T


def rotate_about_pivots(points: Doubles, pivots: Doubles, rotation_vectors: Doubles) -> Doubles:
    """Rotate `points` (frames, joints, 3). `pivots` and `rotation_vectors` are (frames, 3)."""
    matrices = Rotation.from_rotvec(rotation_vectors).as_matrix()
    offsets = points - pivots[:, None]
    rotated: Doubles = offsets @ matrices.transpose(0, 2, 1) + pivots[:, None]
    return rotated


def rotate_about_origin(points: Doubles, rotation_vectors: Doubles) -> Doubles:
    """Rotate `points` (frames, joints, 3) by `rotation_vectors` (frames, 3)."""
    return rotate_about_pivots(points, np.zeros((len(points), 3)), rotation_vectors)


def rotate_upper_body(motion: Doubles, direction: Doubles, angles: Doubles) -> Doubles:
    """Lean the upper body about the hips towards `direction` (3,), by `angles` (frames,)."""
    rotation_vectors = angles[:, None] * np.cross(UP, direction)
    hips = compute_midpoint(motion, HIPS)
    rotated = motion.copy()
    rotated[:, UPPER_BODY] = rotate_about_pivots(motion[:, UPPER_BODY], hips, rotation_vectors)
    return rotated


def apply_yaw_about_hips(motion: Doubles, yaws: Doubles) -> Doubles:
    """Rotate each body by `yaws` (frames,) about the vertical axis through its hips."""
    return rotate_about_pivots(motion, compute_midpoint(motion, HIPS), yaws[:, None] * UP)


def move_limb(
    motion: Doubles,
    root_joint: int,
    target: Doubles,
    weights: Doubles,
    bend_direction: Doubles = -UP,
) -> Doubles:
    """Move a wrist or an ankle towards `target`, by two-bone inverse kinematics.

    `root_joint` is the limb's shoulder or hip. `target` is (3,) or (frames, 3). `weights` (frames,)
    is 0 for the original position and 1 for `target`, which is clamped to the limb's length. The
    elbow or knee bends towards `bend_direction` (3,).
    """
    # In COCO's order, a limb's next joint has an index that is greater by 2.
    middle_joint, end_joint = root_joint + 2, root_joint + 4
    root, middle, end = motion[:, root_joint], motion[:, middle_joint], motion[:, end_joint]
    first_frame_bones = [middle[0] - root[0], end[0] - middle[0]]
    limb_length = np.linalg.norm(first_frame_bones, axis=1).sum()

    blended_target = end + weights[:, None] * (target - end)
    target_offset = blended_target - root
    end_distance = np.minimum(np.linalg.norm(target_offset, axis=1, keepdims=True), limb_length)
    limb_axis = normalise_vectors(target_offset)
    end_offset = end_distance * limb_axis

    original_bend = normalise_vectors(middle - (root + end) / 2)
    blended_bend = original_bend + weights[:, None] * (bend_direction - original_bend)
    axial_component = (blended_bend * limb_axis).sum(axis=1, keepdims=True)
    bend_axis = normalise_vectors(blended_bend - limb_axis * axial_component)
    # Both bones get half of `limb_length`, so the middle joint is the apex of an isosceles
    # triangle. This is twice the triangle's height.
    bend_distance = np.sqrt((limb_length - end_distance) * (limb_length + end_distance))

    moved = motion.copy()
    moved[:, end_joint] = root + end_offset
    moved[:, middle_joint] = root + (end_offset + bend_distance * bend_axis) / 2
    return moved


def blend_motions(start: Doubles, end: Doubles, weights: Doubles) -> Doubles:
    """Interpolate joint positions linearly. `weights` (frames,) is 0 for `start` and 1 for `end`.

    `start` and `end` are each a motion or a single body.
    """
    blended: Doubles = start + weights[:, None, None] * (end - start)
    return blended


def interpolate_bodies(start_body: Doubles, end_body: Doubles, progress: Doubles) -> Doubles:
    """Return a motion from `start_body` to `end_body`, with the hips at the origin.

    `progress` (frames,) runs from 0 to 1. The trunk's rotation is interpolated separately from the
    joints' positions relative to the trunk.
    """
    start_axes, end_axes = compute_trunk_axes(start_body), compute_trunk_axes(end_body)
    rotation_vector = Rotation.from_matrix(end_axes.T @ start_axes).as_rotvec()
    centred_start = start_body - compute_midpoint(start_body, HIPS)
    aligned_end = to_trunk_coordinates(end_body) @ start_axes
    unrotated = blend_motions(centred_start, aligned_end, progress)
    return rotate_about_origin(unrotated, progress[:, None] * rotation_vector)


def move_onto_surface(bodies: Doubles, surface_height: Doubles | float = 0) -> Doubles:
    """Shift each of `bodies` (..., 17, 3) vertically until its lowest joint touches the surface."""
    clearance = bodies[..., 1].min(axis=-1) - JOINT_RADIUS_METRES - surface_height
    shifted: Doubles = bodies - clearance[..., None, None] * UP
    return shifted
