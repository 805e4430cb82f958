"""Fights that are already under way, and people who only move together in a crowd.

Each public function is like those of `interactions`, but has no main event at 0 seconds.
"""

import numpy as np

from mocodad.poses.skeleton import Doubles
from scripts.simulation.actions import simulate_fall
from scripts.simulation.body import (
    FORWARD,
    HORIZONTAL,
    LEFT,
    LEFT_ANKLE,
    LEFT_HIP,
    LEFT_SHOULDER,
    RIGHT_SHOULDER,
    SHOULDERS,
    UP,
    apply_yaw,
    apply_yaw_about_hips,
    blend_motions,
    compute_floor_position,
    compute_midpoint,
    move_limb,
    rotate_about_origin,
    rotate_upper_body,
)
from scripts.simulation.interactions import MotionPair
from scripts.simulation.library import MotionLibrary

type Rng = np.random.Generator


def _sample_oscillation(seconds: Doubles, frequency: float, rng: Rng) -> Doubles:
    """Return an irregular curve (frames,) of about unit amplitude, near `frequency` hertz."""
    frequencies = frequency * np.exp(rng.normal(0, 0.45, (3, 1)))
    phases = rng.random((3, 1))
    oscillation: Doubles = np.sin(2 * np.pi * (frequencies * seconds + phases)).sum(axis=0) / 1.5
    return oscillation


def _sample_drift(seconds: Doubles, amplitude: float, frequency: float, rng: Rng) -> Doubles:
    """Return horizontal offsets (frames, 1, 3) in metres."""
    x, z = (_sample_oscillation(seconds, frequency, rng)[:, None, None] for _ in range(2))
    drift: Doubles = amplitude * (x * LEFT + z * FORWARD)
    return drift


def _simulate_struggle(library: MotionLibrary, seconds: Doubles, rng: Rng) -> Doubles:
    """Simulate someone at the origin who stumbles, ducks and twists."""
    sampler = library.striking if rng.random() < 0.7 else library.walking
    motion = sampler.sample_motion(seconds * rng.uniform(0.8, 1.4), rng)
    motion -= compute_floor_position(motion)[:, None]
    crouch_weights = rng.uniform(0, 0.6) * _sample_oscillation(seconds, 0.4, rng).clip(0, 1)
    motion = blend_motions(motion, library.crouching.sample_body(rng), crouch_weights)
    lean_angles = rng.uniform(-0.1, 0.7) + 0.35 * _sample_oscillation(seconds, 0.7, rng)
    motion = rotate_upper_body(motion, apply_yaw(FORWARD, rng.normal(0, 0.5)), lean_angles)
    return apply_yaw_about_hips(motion, 0.4 * _sample_oscillation(seconds, 0.7, rng))


def _add_blows(motion: Doubles, target: Doubles, seconds: Doubles, rng: Rng) -> Doubles:
    """Make each arm either strike at `target` (frames, 3) repeatedly, or hold on to it."""
    for shoulder in (LEFT_SHOULDER, RIGHT_SHOULDER):
        hand_target = target + rng.normal(0, 0.15, 3)
        if rng.random() < 0.6:
            raised_hand = motion[:, shoulder] + rng.normal((0, 0.05, 0), 0.22)
            extension = (0.4 + _sample_oscillation(seconds, 1.3, rng)).clip(0, 1)
            hand_target = raised_hand + extension[:, None] * (hand_target - raised_hand)
        motion = move_limb(motion, shoulder, hand_target, np.ones(len(seconds)))
    return motion


def _move_pair(first: Doubles, second: Doubles, seconds: Doubles, rng: Rng) -> MotionPair:
    """Move and turn both people together, as when one drags the other."""
    yaws = rng.uniform(0.1, 0.9) * _sample_oscillation(seconds, 0.25, rng)
    drift = _sample_drift(seconds, rng.uniform(0.1, 0.6), 0.3, rng)
    first, second = (rotate_about_origin(m, yaws[:, None] * UP) + drift for m in (first, second))
    return first, second


def simulate_brawl(library: MotionLibrary, seconds: Doubles, rng: Rng) -> MotionPair:
    """Simulate two people who exchange blows, or grapple."""
    seconds = seconds * rng.uniform(0.65, 1.2)
    half_distance = rng.uniform(0.2, 0.8)
    first = _simulate_struggle(library, seconds, rng) - half_distance * FORWARD
    second = apply_yaw(_simulate_struggle(library, seconds, rng), np.pi) + half_distance * FORWARD
    first += _sample_drift(seconds, 0.12, 0.8, rng)
    second += _sample_drift(seconds, 0.12, 0.8, rng)
    if rng.random() < 0.85:
        first = _add_blows(first, compute_midpoint(second, SHOULDERS), seconds, rng)
    if rng.random() < 0.5:
        second = _add_blows(second, compute_midpoint(first, SHOULDERS), seconds, rng)
    return _move_pair(first, second, seconds, rng)


def simulate_beating(library: MotionLibrary, seconds: Doubles, rng: Rng) -> MotionPair:
    """Simulate blows and kicks at someone who crouches, sits or lies on the floor."""
    sampler = (library.crouching, library.seated, library.on_floor)[rng.integers(3)]
    victim = apply_yaw(sampler.sample_motion(seconds, rng), rng.uniform(0, 2 * np.pi))
    victim += rng.uniform(0.5, 1) * FORWARD - compute_floor_position(victim)[:, None]
    victim += _sample_drift(seconds, 0.07, 1, rng)
    target = compute_midpoint(victim, SHOULDERS)
    attacker = _simulate_struggle(library, seconds, rng) + _sample_drift(seconds, 0.15, 0.7, rng)
    if rng.random() < 0.5:
        return _add_blows(attacker, target, seconds, rng), victim
    side = int(rng.integers(2))
    kick_weights = (0.2 + _sample_oscillation(seconds, 1, rng)).clip(0, 1)
    foot_target = target * HORIZONTAL + attacker[:, LEFT_ANKLE + side] * UP + 0.4 * UP
    return move_limb(attacker, LEFT_HIP + side, foot_target, kick_weights, UP), victim


def _add_carrying(motion: Doubles, rng: Rng) -> Doubles:
    """Hold one or both hands in a random fixed position, as for an umbrella or a phone."""
    for shoulder in rng.choice([LEFT_SHOULDER, RIGHT_SHOULDER], rng.integers(3)).tolist():
        target = motion[:, shoulder] + rng.normal((0, 0, 0.28), (0.2, 0.2, 0.15))
        motion = move_limb(motion, shoulder, target, np.ones(len(motion)))
    return motion


def simulate_walking_together(library: MotionLibrary, seconds: Doubles, rng: Rng) -> MotionPair:
    """Simulate two people who walk or run together, or past each other, and may carry things."""
    sampler = library.walking if rng.random() < 0.85 else library.running
    first, second = (sampler.sample_motion(seconds * rng.uniform(0.9, 1.4), rng) for _ in range(2))
    first, second = _add_carrying(first, rng), _add_carrying(second, rng)
    if rng.random() < 0.7:
        second += (compute_floor_position(first) - compute_floor_position(second))[:, None]
    elif rng.random() < 0.7:
        second = apply_yaw(second, np.pi)
    offset = apply_yaw(FORWARD, rng.uniform(0, 2 * np.pi)) * rng.uniform(0.4, 1.5)
    return first, second + offset + _sample_drift(seconds, 0.1, 0.15, rng)


def simulate_double_detection(library: MotionLibrary, seconds: Doubles, rng: Rng) -> MotionPair:
    """Simulate one person, who may fall, and whom the estimator detects twice."""
    if rng.random() < 0.5:
        motion = simulate_fall(library, seconds - rng.uniform(-1, 2), rng).motion
    else:
        motion = library.everyday.sample_motion(seconds, rng)
    return motion, motion + rng.normal(0, 0.06, motion.shape[1:])


def simulate_helping(library: MotionLibrary, seconds: Doubles, rng: Rng) -> MotionPair:
    """Simulate someone who bends over and holds a person who sits or lies on the floor."""
    sampler = library.seated if rng.random() < 0.5 else library.on_floor
    patient = apply_yaw(sampler.sample_motion(seconds / 2, rng), rng.uniform(0, 2 * np.pi))
    patient += rng.uniform(0.5, 1) * FORWARD - compute_floor_position(patient)[:, None]
    carer = library.crouching.sample_motion(seconds, rng)
    for shoulder in (LEFT_SHOULDER, RIGHT_SHOULDER):
        target = compute_midpoint(patient, SHOULDERS) + rng.normal(0, 0.15, 3)
        weights = (0.6 + _sample_oscillation(seconds, 0.2, rng)).clip(0, 1)
        carer = move_limb(carer, shoulder, target, weights)
    return carer, patient
