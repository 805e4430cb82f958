"""Procedural actions of two people: fights, and interactions that resemble a fight.

Each public function takes `seconds` (frames,), relative to the moment of contact, and returns two
motions (frames, 17, 3). The first person is near the origin and faces `FORWARD`, towards the
second. Distances are in metres, durations in seconds and angles in radians.
"""

import numpy as np

from mocodad.poses.simulator import compute_smoothstep
from mocodad.poses.skeleton import Doubles
from scripts.simulation.body import (
    ANKLES,
    FORWARD,
    HORIZONTAL,
    LEFT,
    LEFT_HIP,
    LEFT_SHOULDER,
    RIGHT_HIP,
    RIGHT_SHOULDER,
    SHOULDERS,
    UP,
    WRISTS_AND_ANKLES,
    apply_yaw,
    apply_yaw_about_hips,
    blend_motions,
    compute_floor_position,
    compute_midpoint,
    compute_yaw,
    move_limb,
    rotate_upper_body,
)
from scripts.simulation.library import MIN_STRIKE_HEIGHT_METRES, MotionLibrary, choose_weighted

type MotionPair = tuple[Doubles, Doubles]

_MIN_STRIKE_RETREAT_METRES = 0.05
_MIN_PUSH_RETREAT_METRES = 0.5


def _compute_pulse(seconds: Doubles, rise: float, hold: float, decay: float) -> Doubles:
    """Return a smooth pulse (frames,) from 0 to 1 and back, which reaches 1 at 0 seconds.

    `rise`, `hold` and `decay` are the durations of its three phases.
    """
    return compute_smoothstep(seconds, -rise, rise) - compute_smoothstep(seconds, hold, decay)


def _simulate_arrival(
    library: MotionLibrary, seconds: Doubles, rng: np.random.Generator
) -> Doubles:
    """Simulate standing at the origin, either throughout or after a walk that ends near 0 s."""
    if rng.random() < 0.5:
        return library.idle.sample_motion(seconds, rng)
    stop_time = rng.uniform(-0.8, 0.2)
    stopping = library.stopping.sample_motion(np.minimum(seconds - stop_time, 0.3), rng)
    standing = library.idle.sample_motion(seconds, rng)
    return blend_motions(stopping, standing, compute_smoothstep(seconds, stop_time, 0.8))


def _simulate_approach(
    library: MotionLibrary, seconds: Doubles, rng: np.random.Generator
) -> Doubles:
    """Simulate standing, and then taking a few steps that end at the origin at 0 seconds."""
    duration = rng.uniform(0.5, 1.8)
    playback_speed = rng.uniform(0.7, 1.2)
    walking = library.walking.sample_motion(np.clip(seconds, -duration, 0) * playback_speed, rng)
    standing = library.idle.sample_motion(seconds, rng) + compute_floor_position(walking)[:, None]
    fade_in = compute_smoothstep(seconds, -duration - 0.2, 0.5)
    fade_out = compute_smoothstep(seconds, -0.2, 0.5)
    return blend_motions(standing, walking, fade_in - fade_out)


def _move_opposite(motion: Doubles, distance: float, rng: np.random.Generator) -> Doubles:
    """Move `motion` by `distance` along `FORWARD`, rotated to face roughly towards the origin."""
    moved: Doubles = apply_yaw(motion, np.pi + rng.normal(0, 0.35)) + distance * FORWARD
    return moved


def _simulate_stagger(
    library: MotionLibrary,
    seconds: Doubles,
    distance: float,
    rng: np.random.Generator,
    min_retreat: float = _MIN_STRIKE_RETREAT_METRES,
) -> Doubles:
    """Simulate the second person, who is struck near 0 seconds at `distance` from the origin.

    They recoil, raise their arms and step back by at least `min_retreat`.
    """
    since_impact = seconds - rng.uniform(-0.2, 0.1)
    duration = rng.uniform(0.5, 1.3)
    total_retreat = min_retreat + 1.3 * rng.random() ** 1.5
    time_fraction = np.clip(since_impact / duration, 0, 1)
    retreat_distances = total_retreat * (1 - (1 - time_fraction) ** 2)

    # The recorded steps are made in place, and `retreat_distances` supplies the translation.
    step_times = np.clip(since_impact, 0, duration) * rng.uniform(1, 1.8)
    stepping = library.stepping_back.sample_motion(step_times, rng)
    stepping -= compute_floor_position(stepping)[:, None]
    step_weights = min(2 * total_retreat, 1) * compute_smoothstep(since_impact, 0, 0.25)
    motion = blend_motions(_simulate_arrival(library, seconds + 0.7, rng), stepping, step_weights)
    motion -= retreat_distances[:, None, None] * FORWARD

    recoil = _compute_pulse(
        since_impact - 0.3, rise=0.3, hold=rng.uniform(0, 0.5), decay=rng.uniform(0.4, 1)
    )
    lean_direction = FORWARD if rng.random() < 0.35 else apply_yaw(-FORWARD, rng.normal(0, 0.7))
    lean_angles = rng.uniform(0.25, 0.9) * recoil / (1 + 2 * total_retreat)
    motion = rotate_upper_body(motion, lean_direction, lean_angles)
    for shoulder in (LEFT_SHOULDER, RIGHT_SHOULDER):
        guard_target = motion[:, shoulder] + [0, -0.15, 0.3] + rng.normal(0, 0.2, 3)
        motion = move_limb(motion, shoulder, guard_target, rng.random() * recoil)
    yaws = rng.normal(0, 0.9) * compute_smoothstep(since_impact, 0, 0.5)
    return _move_opposite(apply_yaw_about_hips(motion, yaws), distance, rng)


def _add_lunge(
    motion: Doubles, weights: Doubles, length: float, rng: np.random.Generator
) -> Doubles:
    """Move the body forward by `length` × `weights` (frames,) and lean in, with one foot's step."""
    ankles = motion[:, ANKLES]
    forward_offsets = length * weights[:, None] * FORWARD
    hip_drops = 0.15 * length * weights
    motion = motion + forward_offsets[:, None] - hip_drops[:, None, None] * UP
    stepping_side = rng.integers(2)
    leg_weights = np.minimum(4 * weights, 1)
    for side, hip in enumerate((LEFT_HIP, RIGHT_HIP)):
        step_scale = 1.8 if side == stepping_side else 0.2
        foot_target = ankles[:, side] + forward_offsets * step_scale
        motion = move_limb(motion, hip, foot_target, leg_weights, bend_direction=FORWARD)
    return rotate_upper_body(motion, FORWARD, rng.uniform(0, 0.4) * weights)


def _add_departure(
    library: MotionLibrary, motion: Doubles, seconds: Doubles, rng: np.random.Generator
) -> Doubles:
    """With probability 0.75, add a few backward steps and a turn to `motion`, from 0 `seconds`."""
    if rng.random() < 0.25:
        return motion
    duration = rng.uniform(0.5, 1.8)
    step_times = np.clip(seconds, 0, duration) * rng.uniform(0.6, 1.3)
    stepping = library.stepping_back.sample_motion(step_times, rng)
    motion = motion + compute_floor_position(stepping)[:, None]
    fade_in = compute_smoothstep(seconds, -0.1, 0.5)
    fade_out = compute_smoothstep(seconds, duration - 0.2, 0.5)
    motion = blend_motions(motion, stepping, fade_in - fade_out)
    final_yaw = rng.normal(0, 0.6)
    turn_start = rng.uniform(0, 1)
    return apply_yaw_about_hips(motion, final_yaw * compute_smoothstep(seconds, turn_start, 0.8))


def simulate_recorded_strike(
    library: MotionLibrary, seconds: Doubles, rng: np.random.Generator
) -> MotionPair:
    """Aim a recorded punch or kick at the second person, who staggers or strikes back."""
    playback_speed = rng.uniform(0.65, 1.1)
    samples = library.striking.sample_motion(np.append(0, seconds * playback_speed), rng)
    contact_body, attacker = samples[0], samples[1:]

    # The contact point is the raised wrist or ankle that is horizontally furthest from the hips.
    extremities = contact_body[WRISTS_AND_ANKLES]
    is_raised = extremities[:, 1] > MIN_STRIKE_HEIGHT_METRES
    extensions = np.linalg.norm(extremities * HORIZONTAL, axis=1) * is_raised
    contact_point = extremities[extensions.argmax()]
    distance = float(np.linalg.norm(contact_point * HORIZONTAL)) + rng.uniform(0.05, 0.45)
    attacker = apply_yaw(attacker, -compute_yaw(contact_point))

    if rng.random() < 0.25:
        counterstrike = library.striking.sample_motion(seconds - rng.uniform(-1, 1), rng)
        return attacker, _move_opposite(counterstrike, distance, rng)
    return attacker, _simulate_stagger(library, seconds, distance, rng)


def simulate_punch_or_push(
    library: MotionLibrary, seconds: Doubles, rng: np.random.Generator
) -> MotionPair:
    """Simulate a wind-up, and then a punch at the head or a two-handed push at the chest."""
    distance = rng.uniform(0.6, 1.25)
    strike_duration = rng.uniform(0.2, 0.7)
    strike = _compute_pulse(
        seconds, rise=strike_duration, hold=rng.uniform(0, 0.4), decay=rng.uniform(0.3, 0.9)
    )
    attacker = _simulate_arrival(library, seconds + 0.3, rng)
    if rng.random() < 0.5:
        attacker = _simulate_approach(library, seconds + rng.uniform(0, 0.3), rng)
    # Half of the lunge remains after the strike.
    residual_lunge = compute_smoothstep(seconds, -strike_duration, strike_duration) / 2
    attacker = _add_lunge(attacker, np.maximum(strike, residual_lunge), distance - 0.6, rng)

    wind_up = _compute_pulse(
        seconds + strike_duration, rise=rng.uniform(0.3, 0.7), hold=strike_duration, decay=0.6
    )
    is_push = rng.random() < 0.4
    punching_shoulder = LEFT_SHOULDER + int(rng.integers(2))
    if is_push:
        shoulders = [LEFT_SHOULDER, RIGHT_SHOULDER]
        height_range = (1.1, 1.45)
        min_retreat = _MIN_PUSH_RETREAT_METRES
    else:
        shoulders = [punching_shoulder]
        height_range = (1.3, 1.65)
        min_retreat = _MIN_STRIKE_RETREAT_METRES
        # The punching shoulder rotates back in the wind-up, and forward in the strike.
        strike_yaws = rng.uniform(0, 1.5) * strike
        wind_up_yaws = rng.uniform(0, 1.2) * wind_up * (1 - strike)
        yaw_sign = 1 if punching_shoulder == RIGHT_SHOULDER else -1
        attacker = apply_yaw_about_hips(attacker, yaw_sign * (strike_yaws - wind_up_yaws))

    for shoulder in shoulders:
        wind_up_target = attacker[:, shoulder] + [0, -0.15, 0.1] + rng.normal(0, 0.15, 3)
        attacker = move_limb(attacker, shoulder, wind_up_target, wind_up)
        height = rng.uniform(*height_range)
        strike_target = attacker[:, shoulder] * LEFT + height * UP + (distance + 0.1) * FORWARD
        attacker = move_limb(attacker, shoulder, strike_target, strike)
    return attacker, _simulate_stagger(library, seconds, distance, rng, min_retreat)


def simulate_kick(library: MotionLibrary, seconds: Doubles, rng: np.random.Generator) -> MotionPair:
    """Simulate a front or side kick at the second person, who staggers."""
    distance = rng.uniform(0.9, 1.5)
    strike = _compute_pulse(
        seconds, rise=rng.uniform(0.3, 0.6), hold=rng.uniform(0, 0.15), decay=rng.uniform(0.3, 0.7)
    )
    foot_target = distance * FORWARD + rng.uniform(0.35, 1.3) * UP
    kicking_hip = LEFT_HIP + int(rng.integers(2))
    yaw_sign = 1 if kicking_hip == RIGHT_HIP else -1
    yaws = rng.uniform(0, 1.7) * compute_smoothstep(seconds, -0.7, 0.6)
    attacker = _simulate_arrival(library, seconds + 0.4, rng)
    attacker = apply_yaw_about_hips(attacker, yaw_sign * yaws)
    attacker = move_limb(attacker, kicking_hip, foot_target, strike, bend_direction=UP)
    for shoulder in (LEFT_SHOULDER, RIGHT_SHOULDER):
        balance_target = attacker[:, shoulder] + [0, -0.3, 0] + rng.normal(0, 0.25, 3)
        attacker = move_limb(attacker, shoulder, balance_target, rng.random() * strike)
    attacker = rotate_upper_body(attacker, -FORWARD, rng.uniform(0, 0.9) * strike)
    return attacker, _simulate_stagger(library, seconds, distance, rng)


def simulate_handshake(
    library: MotionLibrary, seconds: Doubles, rng: np.random.Generator
) -> MotionPair:
    """Simulate a handshake, a handover or a high five."""
    distance = rng.uniform(0.65, 1.3)
    hold_duration = rng.uniform(0.3, 2.5)
    shake_amplitude = rng.uniform(0, 0.06)
    angular_frequency = rng.uniform(10, 20)
    is_high_five = rng.random() >= 0.85
    mean_height = rng.uniform(1.5, 1.8) if is_high_five else rng.uniform(0.9, 1.2)
    hand_heights = mean_height + shake_amplitude * np.sin(seconds * angular_frequency)
    hand_target = distance / 2 * FORWARD + hand_heights[:, None] * UP
    motions = []
    for _ in range(2):
        weights = _compute_pulse(
            seconds, rise=rng.uniform(0.4, 1), hold=hold_duration, decay=rng.uniform(0.4, 0.9)
        )
        motion = _simulate_arrival(library, seconds, rng)
        motion = _add_departure(library, motion, seconds - hold_duration, rng)
        motion = rotate_upper_body(motion, FORWARD, rng.uniform(0, 0.35) * weights)
        motions.append(move_limb(motion, RIGHT_SHOULDER, hand_target, weights))
    return motions[0], apply_yaw(motions[1], np.pi) + distance * FORWARD


def simulate_hug(library: MotionLibrary, seconds: Doubles, rng: np.random.Generator) -> MotionPair:
    """Simulate two people who approach with their arms out, hold each other, and step back."""
    approach_duration = rng.uniform(0.5, 1.3)
    hold_duration = rng.uniform(0.5, 2)
    release_duration = rng.uniform(0.5, 1.4)
    lean_weights = _compute_pulse(seconds, approach_duration, hold_duration, release_duration)
    motions = []
    for _ in range(2):
        simulate_entry = _simulate_approach if rng.random() < 0.7 else _simulate_arrival
        motion = simulate_entry(library, seconds, rng)
        motion = _add_departure(library, motion, seconds - hold_duration, rng)
        motion = rotate_upper_body(motion, FORWARD, rng.uniform(0, 0.3) * lean_weights)
        arm_lead_time = rng.uniform(0, 0.6)
        arm_weights = _compute_pulse(
            seconds + arm_lead_time,
            rise=rng.uniform(0.3, 0.9),
            hold=hold_duration + arm_lead_time,
            decay=release_duration,
        )
        for shoulder, outward in ((LEFT_SHOULDER, LEFT), (RIGHT_SHOULDER, -LEFT)):
            partner_back = compute_midpoint(motion, SHOULDERS) + 0.5 * FORWARD
            target = partner_back + rng.uniform(-0.35, 0.2) * UP + rng.uniform(0, 0.5) * outward
            motion = move_limb(motion, shoulder, target, arm_weights, bend_direction=outward)
        motions.append(motion)
    return motions[0], _move_opposite(motions[1], rng.uniform(0.2, 0.5), rng)


def simulate_pointing(
    library: MotionLibrary, seconds: Doubles, rng: np.random.Generator
) -> MotionPair:
    """Simulate pointing at the second person or touching their shoulder. They do not react."""
    distance = rng.uniform(0.6, 2)
    weights = _compute_pulse(
        seconds, rise=rng.uniform(0.3, 0.9), hold=rng.uniform(0.3, 2), decay=0.7
    )
    direction = apply_yaw(FORWARD, rng.normal(0, 0.3))
    target = distance * direction + rng.uniform(1.2, 1.7) * UP
    first = _simulate_arrival(library, seconds, rng)
    shoulder = LEFT_SHOULDER + int(rng.integers(2))
    first = move_limb(first, shoulder, target, weights)
    second = _simulate_arrival(library, seconds + 0.5, rng)
    return first, _move_opposite(second, distance, rng)


def simulate_passing(
    library: MotionLibrary, seconds: Doubles, rng: np.random.Generator
) -> MotionPair:
    """Simulate two people with independent motions, who are 0.5 to 1.6 m apart at 0 seconds."""
    sampler_probabilities = {
        library.everyday: 0.4,
        library.walking: 0.35,
        library.crouching: 0.1,
        library.energetic: 0.08,
        library.running: 0.07,
    }
    first = choose_weighted(sampler_probabilities, rng).sample_motion(seconds, rng)
    second = choose_weighted(sampler_probabilities, rng).sample_motion(seconds, rng)
    yaw = float(rng.choice([0, np.pi, rng.uniform(0, 2 * np.pi)]))
    distance = rng.uniform(0.5, 1.6)
    direction = apply_yaw(FORWARD, rng.uniform(0, 7))
    return first, apply_yaw(second, yaw) + distance * direction
