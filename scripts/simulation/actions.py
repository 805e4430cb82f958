"""Procedural actions of one person: falls, and actions that resemble a fall or a run.

Each public function takes `seconds` (frames,), relative to the start of the action, and returns a
motion (frames, 17, 3). Distances are in metres, durations in seconds and angles in radians.
"""

from typing import NamedTuple

import numpy as np

from mocodad.poses.simulator import compute_smoothstep
from mocodad.poses.skeleton import JOINT_COUNT, Doubles
from scripts.simulation.body import (
    ANKLES,
    FORWARD,
    HIPS,
    HORIZONTAL,
    JOINT_RADIUS_METRES,
    KNEES,
    LEFT,
    LEFT_ANKLE,
    LEFT_HIP,
    LEFT_SHOULDER,
    RIGHT_HIP,
    RIGHT_SHOULDER,
    SHOULDERS,
    UP,
    apply_yaw,
    blend_motions,
    compute_floor_position,
    compute_midpoint,
    compute_trunk_axes,
    compute_yaw,
    interpolate_bodies,
    move_limb,
    move_onto_surface,
    rotate_about_origin,
    rotate_upper_body,
    to_trunk_coordinates,
)
from scripts.simulation.library import MotionLibrary, choose_weighted
from scripts.simulation.motions import ANKLE_HEIGHT_METRES

_BED_HEIGHT_METRES = 0.5
# Selects the elbows, wrists, knees and ankles. Its shape is (17, 1).
_LIMB_MASK = np.isin(np.arange(JOINT_COUNT), [7, 8, 9, 10, 13, 14, 15, 16])[:, None]
_INITIAL_STATE_PROBABILITIES = {
    "standing": 0.37,
    "walking": 0.3,
    "crouching": 0.13,
    "seated": 0.15,
    "in bed": 0.05,
}
# The initial velocity of a fall is measured over this interval before it.
_VELOCITY_INTERVAL_SECONDS = 0.2


class SimulatedFall(NamedTuple):
    """A fall that starts at 0 seconds and lands at `duration` seconds."""

    motion: Doubles
    duration: float


def _rotate_towards(body: Doubles, direction: Doubles, angle: float) -> Doubles:
    """Rotate `body` about the origin by `angle`, so that `UP` tilts towards `direction` (3,)."""
    rotation_vector = angle * np.cross(UP, direction)
    rotated: Doubles = rotate_about_origin(body[None], rotation_vector[None])[0]
    return rotated


def _sample_floor_sitting_body(library: MotionLibrary, rng: np.random.Generator) -> Doubles:
    """Sample a body that sits on the floor facing `FORWARD`, often propped up on its hands."""
    body = to_trunk_coordinates(library.idle.sample_body(rng))[None]
    body = rotate_upper_body(body, FORWARD, rng.uniform(-0.8, 0.5, 1))
    full_weight = np.ones(1)
    for side, outward in enumerate((LEFT, -LEFT)):
        foot_target = rng.uniform(0.45, 0.95) * FORWARD + rng.uniform(-0.1, 0.45) * outward
        body = move_limb(body, LEFT_HIP + side, foot_target, full_weight, UP + outward / 2)
        hand_target = rng.uniform(0.15, 0.45) * outward + rng.uniform(-0.4, 0.3) * FORWARD
        body = move_limb(body, LEFT_SHOULDER + side, hand_target, full_weight, outward)
    sitting_body: Doubles = body[0]
    return sitting_body


def _sample_lying_body(
    library: MotionLibrary, head_direction: Doubles, rng: np.random.Generator
) -> Doubles:
    """Sample a body on the floor, whose head is roughly in `head_direction` from its hips."""
    if rng.random() < 0.08:
        body = _sample_floor_sitting_body(library, rng)
        return apply_yaw(body, compute_yaw(-head_direction) + rng.normal(0, 0.3))
    if rng.random() < 0.3:
        body = library.on_floor.sample_body(rng)
        _, trunk_up, _ = compute_trunk_axes(body)
        if trunk_up[1] > 0.6:  # The body is sitting up, as after a backward fall.
            return apply_yaw(body, rng.normal(0, 0.5))
        return apply_yaw(body, compute_yaw(head_direction) - compute_yaw(trunk_up))

    sampler = library.crouching if rng.random() < 0.35 else library.standing
    body = to_trunk_coordinates(sampler.sample_body(rng))
    body = body + _LIMB_MASK * rng.normal(0, 0.08, (JOINT_COUNT, 3))
    body = apply_yaw(body, rng.normal(0, 0.6))
    body = _rotate_towards(body, head_direction, rng.uniform(1.25, 1.65))
    vertical_scale = rng.uniform(0.5, 1)
    return body * [1, vertical_scale, 1]


def _sample_idle_offsets(
    library: MotionLibrary, seconds: Doubles, rng: np.random.Generator
) -> Doubles:
    """Sample small joint offsets (frames, 17, 3) for a resting body. They are 0 until 0 seconds."""
    motion = library.idle.sample_motion(np.append(0, np.maximum(seconds, 0)), rng)
    amplitude = rng.uniform(0, 0.6)
    offsets: Doubles = amplitude * (motion[1:] - motion[0])
    return offsets


def _sample_motion_before_fall(
    library: MotionLibrary,
    initial_state: str,
    fall_direction: Doubles,
    seconds: Doubles,
    rng: np.random.Generator,
) -> Doubles:
    """Sample the motion of `initial_state` at `seconds`, none of which is positive."""
    if initial_state == "in bed":
        body = _sample_lying_body(library, np.cross(UP, fall_direction), rng)
        body = move_onto_surface(body, _BED_HEIGHT_METRES)
        return body + _sample_idle_offsets(library, -seconds, rng)
    samplers = {
        "standing": library.standing,
        "walking": library.walking,
        "crouching": library.crouching,
        "seated": library.seated,
    }
    return samplers[initial_state].sample_motion(seconds, rng)


def _add_arm_bracing(
    motion: Doubles, fall_direction: Doubles, time_fraction: Doubles, rng: np.random.Generator
) -> Doubles:
    """Extend both arms down and along `fall_direction`, furthest where `time_fraction` is 0.5."""
    for shoulder in (LEFT_SHOULDER, RIGHT_SHOULDER):
        target = motion[:, shoulder] + 0.4 * fall_direction - 0.3 * UP + rng.normal(0, 0.25, 3)
        weights = rng.random() * np.sin(np.pi * time_fraction)
        motion = move_limb(motion, shoulder, target, weights)
    return motion


def _simulate_fall_onto_hands_and_knees(
    library: MotionLibrary, start_body: Doubles, progress: Doubles, rng: np.random.Generator
) -> Doubles:
    """Pitch forward onto hands and knees, and then sink part or all of the way to lying prone.

    `progress` (frames,) is 0 at the start and 1 at the end. The hips stay at the origin.
    """
    full_weight = np.ones(1)
    crouching_body = to_trunk_coordinates(library.crouching.sample_body(rng))
    kneeling = _rotate_towards(crouching_body, FORWARD, rng.uniform(1.1, 1.6))[None]
    hip_height = rng.uniform(0.3, 0.45)
    for root_joint, forward_offset, bend_direction in (
        (LEFT_SHOULDER, 0.1, -FORWARD),
        (RIGHT_SHOULDER, 0.1, -FORWARD),
        (LEFT_HIP, -0.45, -UP),
        (RIGHT_HIP, -0.45, -UP),
    ):
        target = kneeling[:, root_joint] * HORIZONTAL + np.array([0, -hip_height, forward_offset])
        kneeling = move_limb(kneeling, root_joint, target, full_weight, bend_direction)

    prone = _rotate_towards(library.idle.sample_body(rng), FORWARD, 1.5)[None]
    prone -= compute_midpoint(prone, HIPS)
    for shoulder in (LEFT_SHOULDER, RIGHT_SHOULDER):
        target = prone[:, shoulder] + rng.normal((0, -0.15, 0.2), 0.15)
        prone = move_limb(prone, shoulder, target, full_weight)

    kneeling_body, prone_body = kneeling[0], prone[0]
    end_body = kneeling_body + rng.uniform(0.4, 1) * (prone_body - kneeling_body)
    landing_progress = 0.65
    pitch_progress = np.clip(progress / landing_progress, 0, 1) ** 1.5
    sink_progress = compute_smoothstep(progress, landing_progress, 1 - landing_progress)
    return np.where(
        (progress < landing_progress)[:, None, None],
        interpolate_bodies(start_body, kneeling_body, pitch_progress),
        interpolate_bodies(kneeling_body, end_body, sink_progress),
    )


def simulate_fall(
    library: MotionLibrary, seconds: Doubles, rng: np.random.Generator
) -> SimulatedFall:
    """Simulate a fast fall or a collapse, from one of `_INITIAL_STATE_PROBABILITIES`."""
    fall_direction = apply_yaw(FORWARD, rng.uniform(0, 2 * np.pi))
    initial_state = choose_weighted(_INITIAL_STATE_PROBABILITIES, rng)
    is_from_bed = initial_state == "in bed"

    # Two extra frames are prepended, to measure the body and its velocity at 0 seconds.
    sample_times = np.concatenate([[-_VELOCITY_INTERVAL_SECONDS, 0], np.minimum(seconds, 0)])
    samples = _sample_motion_before_fall(library, initial_state, fall_direction, sample_times, rng)
    earlier_body, start_body, motion_before = samples[0], samples[1], samples[2:]
    hip_displacement = compute_midpoint(start_body, HIPS) - compute_midpoint(earlier_body, HIPS)
    initial_velocity = hip_displacement * HORIZONTAL / _VELOCITY_INTERVAL_SECONDS

    # The posture, with the hips at the origin. `progress` accelerates, unlike `time_fraction`.
    is_collapse = not is_from_bed and rng.random() < 0.15
    duration = rng.uniform(1.4, 2.4) if is_collapse else rng.uniform(0.5, 1.4)
    time_fraction = np.clip(seconds / duration, 0, 1)
    progress = time_fraction ** rng.uniform(1.2, 2.2)
    if is_from_bed:
        end_body = apply_yaw(start_body, rng.normal(0, 0.4))
        motion = interpolate_bodies(start_body, end_body, progress)
    else:
        end_body = _sample_lying_body(library, fall_direction, rng)
        motion = interpolate_bodies(start_body, end_body, progress)
        # The knees buckle: the middle of the fall is blended with a fall from a crouch.
        crouched_fall = interpolate_bodies(library.crouching.sample_body(rng), end_body, progress)
        peak_buckling = rng.uniform(0.5 if is_collapse else 0, 0.9)
        motion = blend_motions(motion, crouched_fall, peak_buckling * np.sin(np.pi * progress))
        motion = _add_arm_bracing(motion, fall_direction, time_fraction, rng)

    if not is_from_bed and not is_collapse and rng.random() < 0.2:  # Replaces the posture above.
        duration += 0.4
        motion = _simulate_fall_onto_hands_and_knees(library, start_body, seconds / duration, rng)
        time_fraction = np.clip(seconds / duration, 0, 1)
        progress = time_fraction
        fall_direction = FORWARD
    motion += _sample_idle_offsets(library, seconds - duration, rng)

    # The translation. The lowest joint descends to the floor while the initial velocity decays.
    initial_surface_height = start_body[:, 1].min() - JOINT_RADIUS_METRES
    surface_heights = initial_surface_height * (1 - progress)
    retained_momentum = rng.uniform(0.3, 1)
    deceleration_curve = time_fraction - time_fraction**2 / 2
    momentum_offsets = initial_velocity * duration * retained_momentum * deceleration_curve[:, None]
    fall_offsets = fall_direction * rng.uniform(0.1, 0.9) * progress[:, None]
    floor_positions = compute_floor_position(start_body) + fall_offsets + momentum_offsets
    motion_after = move_onto_surface(motion, surface_heights) + floor_positions[:, None]

    is_before_fall = (seconds < 0)[:, None, None]
    return SimulatedFall(np.where(is_before_fall, motion_before, motion_after), duration)


def simulate_fall_onto_knees(
    library: MotionLibrary, seconds: Doubles, rng: np.random.Generator
) -> SimulatedFall:
    """Simulate a sudden drop from standing onto both knees, with the trunk nearly upright."""
    duration = rng.uniform(0.4, 0.9)
    progress = np.clip(seconds / duration, 0, 1) ** 1.5
    standing = library.idle.sample_motion(np.minimum(seconds, 0), rng)
    # The shins turn about the ankles until they are level, and the body rides on the knees.
    shins = compute_midpoint(standing, KNEES) - compute_midpoint(standing, ANKLES)
    turned_shins = rotate_about_origin(shins[:, None], np.outer(np.pi / 2 * progress, LEFT))
    motion = standing.copy()
    motion[:, : ANKLES.start] += turned_shins - shins[:, None]
    sink_offsets = rng.uniform(0, 0.25) * np.outer(progress, UP + FORWARD)
    motion[:, : KNEES.start] -= sink_offsets[:, None]
    lurch_angles = rng.uniform(0, 0.7) * np.sin(np.pi * np.clip(seconds / duration / 2, 0, 1))
    motion = rotate_upper_body(motion, FORWARD, lurch_angles + rng.uniform(0, 0.4) * progress)
    motion += _sample_idle_offsets(library, seconds - duration, rng)
    return SimulatedFall(motion, duration)


def simulate_sinking(library: MotionLibrary, seconds: Doubles, rng: np.random.Generator) -> Doubles:
    """Simulate a fall that is 2 to 6 times too slow, and is under way or ending at 0 seconds."""
    return simulate_fall(library, seconds / rng.uniform(1.8, 6) + rng.uniform(0, 0.8), rng).motion


def simulate_lying(library: MotionLibrary, seconds: Doubles, rng: np.random.Generator) -> Doubles:
    """Simulate someone who is on the floor throughout, and is still or moves a little."""
    body = _sample_lying_body(library, apply_yaw(FORWARD, rng.uniform(0, 2 * np.pi)), rng)
    return move_onto_surface(body + _sample_idle_offsets(library, seconds + 4, rng))


def simulate_sitting_down(
    library: MotionLibrary, seconds: Doubles, rng: np.random.Generator
) -> Doubles:
    """Simulate sitting down on a chair or a sofa at a random speed, and then leaning back."""
    duration = rng.uniform(0.7, 2)
    progress = compute_smoothstep(seconds, 0, duration)
    standing = library.idle.sample_motion(np.minimum(seconds, 0), rng)
    seated = library.seated.sample_motion(np.maximum(seconds - duration, 0), rng)
    motion = blend_motions(standing, seated - 0.35 * FORWARD, progress)
    forward_angles = rng.uniform(0.1, 0.7) * np.sin(np.pi * progress)
    backward_angles = rng.uniform(0, 0.6) * compute_smoothstep(seconds, 0.8 * duration, 0.8)
    return rotate_upper_body(motion, FORWARD, forward_angles - backward_angles)


def simulate_reclining(
    library: MotionLibrary, seconds: Doubles, rng: np.random.Generator
) -> Doubles:
    """Simulate lying down on a sofa or a bed, from sitting on it. The hips stay on its surface."""
    samples = library.seated.sample_motion(np.append(0, np.minimum(seconds, 0)), rng)
    start_body, motion_before = samples[0], samples[1:]
    if rng.random() < 0.3:  # The person has only just sat down.
        progress = compute_smoothstep(seconds, -rng.uniform(1.5, 3), 1.3)
        standing_body = library.idle.sample_body(rng) + 0.35 * FORWARD
        motion_before = blend_motions(standing_body, motion_before, progress)
    head_direction = apply_yaw(-FORWARD, rng.uniform(-1.8, 1.8))
    straight_body = library.idle.sample_body(rng)
    flexed_body = straight_body + rng.uniform(0, 0.8) * (start_body - straight_body)
    flexed_body += _LIMB_MASK * rng.normal(0, 0.06, (JOINT_COUNT, 3))
    end_body = _rotate_towards(flexed_body, head_direction, rng.uniform(1.0, 1.6))
    progress = compute_smoothstep(seconds, 0, rng.uniform(1, 3.2))
    hip_positions = compute_midpoint(start_body, HIPS) - np.outer(
        progress, rng.uniform(0, 0.3) * FORWARD
    )
    motion = interpolate_bodies(start_body, end_body, progress) + hip_positions[:, None]
    motion_after = motion + _sample_idle_offsets(library, seconds, rng)
    return np.where((seconds < 0)[:, None, None], motion_before, motion_after)


def _sample_down_up_progress(
    seconds: Doubles, descent_duration: float, mean_hold_duration: float, rng: np.random.Generator
) -> Doubles:
    """Return a curve (frames,) that rises from 0 to 1, holds, and returns to 0 in 1 second."""
    ascent_start = descent_duration + rng.exponential(mean_hold_duration)
    descent = compute_smoothstep(seconds, 0, descent_duration)
    return descent - compute_smoothstep(seconds, ascent_start, 1)


def simulate_shoe_tying(
    library: MotionLibrary, seconds: Doubles, rng: np.random.Generator
) -> Doubles:
    """Simulate bending or crouching until the hands reach a foot, or an object on the floor."""
    sampler = library.seated if rng.random() < 0.25 else library.idle
    start_body = sampler.sample_body(rng)
    crouch_weight = rng.random()
    end_body = start_body + crouch_weight * (library.crouching.sample_body(rng) - start_body)
    _, trunk_up, _ = compute_trunk_axes(end_body)
    trunk_tilt = np.arccos(trunk_up[1])
    extra_tilt = max(rng.uniform(0.9, 1.7) - trunk_tilt, 0)
    end_body = rotate_upper_body(end_body[None], FORWARD, np.array([extra_tilt]))[0]

    duration = rng.uniform(0.7, 2)
    progress = _sample_down_up_progress(seconds, duration, mean_hold_duration=2, rng=rng)
    motion = move_onto_surface(interpolate_bodies(start_body, end_body, progress))
    motion -= (motion[:, ANKLES].mean(axis=1) * HORIZONTAL)[:, None]  # The feet stay at the origin.
    for shoulder in (LEFT_SHOULDER, RIGHT_SHOULDER):
        target = motion[:, LEFT_ANKLE] + rng.uniform(0.1, 0.4) * FORWARD
        motion = move_limb(motion, shoulder, target, progress)
    return motion + _sample_idle_offsets(library, seconds + 3, rng)


def simulate_squat(library: MotionLibrary, seconds: Doubles, rng: np.random.Generator) -> Doubles:
    """Simulate squatting or kneeling on one knee, as at a low shelf, and later standing up."""
    duration = rng.uniform(0.6, 1.8)
    progress = _sample_down_up_progress(seconds, duration, mean_hold_duration=2.5, rng=rng)
    standing = library.idle.sample_motion(seconds, rng)
    hip_offset = rng.uniform(0.35, 0.62) * UP + rng.uniform(0, 0.25) * FORWARD
    motion = standing - progress[:, None, None] * hip_offset
    motion = rotate_upper_body(motion, FORWARD, rng.uniform(0.1, 1) * progress)

    kneeling_side = rng.integers(5)  # 0 is left and 1 is right. Other values mean no kneeling.
    leg_weights = np.minimum(20 * progress, 1)
    for side in (0, 1):
        shoulder, hip, ankle = LEFT_SHOULDER + side, LEFT_HIP + side, LEFT_ANKLE + side
        step_back = 0.5 if side == kneeling_side else 0.0
        foot_target = standing[:, ankle] - step_back * progress[:, None] * FORWARD
        motion = move_limb(motion, hip, foot_target, leg_weights, bend_direction=FORWARD)
        hand_target = motion[:, shoulder] + rng.normal((0, -0.3, 0.35), 0.15)
        motion = move_limb(motion, shoulder, hand_target, rng.random() * progress)
    return motion


def simulate_push_ups(
    library: MotionLibrary, seconds: Doubles, rng: np.random.Generator
) -> Doubles:
    """Simulate crouching, extending to a plank, and doing push-ups from 2 seconds on."""
    standing_body = library.idle.sample_body(rng)
    crouching_body = library.crouching.sample_body(rng)
    plank_body = _rotate_towards(standing_body, FORWARD, 1.2)
    motion = np.where(
        (seconds < 0)[:, None, None],
        interpolate_bodies(standing_body, crouching_body, compute_smoothstep(seconds, -3.5, 1.5)),
        interpolate_bodies(crouching_body, plank_body, compute_smoothstep(seconds, 0, 2)),
    )

    angular_frequency = rng.uniform(2.5, 5)
    dip_depths = (1 - np.cos(np.maximum(seconds - 2, 0) * angular_frequency)) / 2
    motion = rotate_about_origin(motion, 0.25 * dip_depths[:, None] * LEFT)
    motion -= motion[:, ANKLES].mean(axis=1, keepdims=True) - ANKLE_HEIGHT_METRES * UP

    hand_midpoints = compute_midpoint(motion, SHOULDERS) * HORIZONTAL + 0.05 * UP
    arm_weights = compute_smoothstep(seconds, -0.5, 1)
    for shoulder, x_offset in ((LEFT_SHOULDER, 0.25), (RIGHT_SHOULDER, -0.25)):
        lateral_offset = np.array([x_offset, 0, 0])
        target = hand_midpoints + lateral_offset
        motion = move_limb(motion, shoulder, target, arm_weights, bend_direction=lateral_offset)
    return motion


def simulate_wheelchair(
    library: MotionLibrary, seconds: Doubles, rng: np.random.Generator
) -> Doubles:
    """Simulate a seated person who moves forward, throughout or from rest, and may push wheels."""
    motion = library.seated.sample_body(rng) + _sample_idle_offsets(library, seconds + 3, rng)
    if rng.random() < 0.6:
        angular_frequency = rng.uniform(4, 8)
        stroke_offsets = 0.2 * np.sin(seconds * angular_frequency)[:, None] * FORWARD
        full_weights = np.ones(len(motion))
        for shoulder, x_offset in ((LEFT_SHOULDER, 0.3), (RIGHT_SHOULDER, -0.3)):
            wheel_rim = compute_midpoint(motion, HIPS) + np.array([x_offset, 0.05, 0])
            target = wheel_rim + stroke_offsets
            motion = move_limb(motion, shoulder, target, full_weights, bend_direction=-FORWARD)

    max_speed = rng.uniform(0.3, 1.8)
    start_time = rng.uniform(-8, 1)
    acceleration_duration = rng.uniform(1, 2)
    speeds = max_speed * compute_smoothstep(seconds, start_time, acceleration_duration)
    distances = np.cumsum(speeds * np.diff(seconds, prepend=seconds[0]))
    translated: Doubles = motion + (distances - distances.mean())[:, None, None] * FORWARD
    return translated


def simulate_ride(library: MotionLibrary, seconds: Doubles, rng: np.random.Generator) -> Doubles:
    """Simulate standing at a constant velocity, as on a scooter or a moving walkway."""
    speed = rng.uniform(0.4, 4)
    direction = apply_yaw(FORWARD, rng.normal(0, 0.7))
    motion = library.idle.sample_body(rng) + _sample_idle_offsets(library, seconds + 3, rng)
    translated: Doubles = motion + speed * seconds[:, None, None] * direction
    return translated


def simulate_false_detection(
    library: MotionLibrary, seconds: Doubles, rng: np.random.Generator
) -> Doubles:
    """Simulate an object that is detected as a person, such as a coat.

    The motion is one distorted body, or two that alternate at random.
    """
    samplers = library.everyday, library.seated, library.on_floor
    bodies = np.array([samplers[rng.integers(len(samplers))].sample_body(rng) for _ in range(2)])
    noise_scale = rng.uniform(0, 0.2)
    noise = rng.normal(0, noise_scale, bodies.shape)
    axis_scales = rng.uniform(0.5, 1.2, 3)
    bodies = (bodies + noise) * axis_scales
    bodies[1] += bodies[0].mean(axis=0) - bodies[1].mean(axis=0)  # Both get the same centroid.
    is_switch = rng.random(len(seconds)) < rng.choice([0, 0.05, 0.3])
    body_indices = is_switch.cumsum() % 2
    motion: Doubles = bodies[body_indices]
    return motion
