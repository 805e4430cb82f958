"""Labelled examples from simulated scenes of two people. `examples.py` has the conventions."""

import numpy as np

from mocodad.poses.geometry import compute_centres_and_heights
from mocodad.poses.skeleton import Doubles, Floats
from scripts.simulation import brawls, interactions
from scripts.simulation.camera import PinholeCamera, apply_random_mirror, sample_body_shape
from scripts.simulation.examples import (
    EXAMPLES_PER_SCENE,
    ExampleBatch,
    Rng,
    add_estimator_faults,
    extract_examples,
    make_labels,
    sample_camera_pan,
    sample_camera_shake,
    sample_frame_times,
    sample_track_mask,
)
from scripts.simulation.fragments import (
    add_crowd_faults,
    add_low_resolution_faults,
    sample_intermittent_mask,
)
from scripts.simulation.library import MotionLibrary, choose_weighted

_FIGHT_WEIGHTS = {
    interactions.simulate_recorded_strike: 0.25,
    interactions.simulate_punch_or_push: 0.5,
    interactions.simulate_kick: 0.25,
}
_BRAWL_WEIGHTS = {brawls.simulate_brawl: 0.75, brawls.simulate_beating: 0.25}
_NON_FIGHT_WEIGHTS = {
    interactions.simulate_handshake: 0.12,
    interactions.simulate_hug: 0.38,
    interactions.simulate_pointing: 0.07,
    interactions.simulate_passing: 0.3,
    brawls.simulate_walking_together: 0.3,
    brawls.simulate_double_detection: 0.08,
    brawls.simulate_helping: 0.03,
}


def _blend_overlapping_poses(poses: Floats, overlap: Doubles, rng: Rng) -> None:
    """Mix the joints of two people's `poses` (2, frames, 17, 3) in place, by `overlap` (frames,).

    Pose estimators confuse the limbs of people who overlap, or detect one of them twice.
    """
    _, frame_count, joint_count, _ = poses.shape
    frame_noise = rng.normal(0, rng.uniform(0, 0.6), (2, frame_count, 1, 1))
    joint_noise = rng.normal(0, rng.uniform(0, 0.4), (2, frame_count, joint_count, 1))
    first_person_weights = np.clip(rng.random() + frame_noise + joint_noise, 0, 1)
    mixed_poses = poses[1] + first_person_weights * (poses[0] - poses[1])
    frame_weights = overlap ** rng.uniform(0.2, 2)
    poses += frame_weights[:, None, None] * (mixed_poses - poses)


def _compute_fight_labels(poses: Floats, seconds: Doubles) -> Doubles:
    """Return labels (frames,) that are 1 shortly after the contact, if the contact was observed.

    No label is 0, because a recorded strike may be one of a series.
    """
    is_near_contact = np.abs(seconds) < 0.4
    is_detected_near_contact = poses[:, is_near_contact, :, 2].any(axis=2)
    is_contact_observed = is_detected_near_contact.mean() > 0.7
    is_after_contact = (seconds > 0.25) & (seconds < 1.1)
    return make_labels(is_positive=is_after_contact & is_contact_observed, is_negative=False)


def simulate_pair_examples(library: MotionLibrary, rng: Rng) -> ExampleBatch:
    """Simulate a random scene of two people. Its two labels are for a strike and a brawl."""
    seconds, tick_frame_indices = sample_frame_times(rng)
    category = choose_weighted({"strike": 0.24, "brawl": 0.1, "peaceful": 0.66}, rng)
    weights = {"strike": _FIGHT_WEIGHTS, "brawl": _BRAWL_WEIGHTS, "peaceful": _NON_FIGHT_WEIGHTS}
    simulate_interaction = choose_weighted(weights[category], rng)
    motions = np.array(simulate_interaction(library, seconds, rng))  # (2, frames, 17, 3)
    motions = rng.permutation(apply_random_mirror(motions, rng))
    camera = PinholeCamera.sample_around(motions[:, len(seconds) // 2].mean(axis=(0, 1)), rng)
    poses = np.array([camera.project_motion(sample_body_shape(motion, rng)) for motion in motions])

    first_centres, first_heights = compute_centres_and_heights(poses[0])
    second_centres, second_heights = compute_centres_and_heights(poses[1])
    body_height = max(np.median([first_heights, second_heights]), 1)  # 0 if out of view.
    pan_offsets, _ = sample_camera_pan(seconds, 0.1, rng)
    is_present = poses[..., 2:] > 0
    poses[..., :2] += (pan_offsets + sample_camera_shake(seconds, rng)) * body_height * is_present

    centre_distances = np.abs(first_centres - second_centres)
    overlap = np.clip(rng.uniform(1.5, 3) - 6 * centre_distances / body_height, 0, 1)
    if rng.random() < 0.6 and poses[..., 2].all():
        _blend_overlapping_poses(poses, overlap, rng)
    for person_index in range(2):
        difficulty = overlap * rng.random() ** 2
        poses[person_index] = add_estimator_faults(poses[person_index], difficulty, rng)
    if rng.random() < 0.2:
        person_index = int(rng.integers(2))
        poses[person_index] *= sample_track_mask(seconds, rng)[:, None, None]
    is_in_crowd = simulate_interaction in (
        interactions.simulate_passing,
        brawls.simulate_walking_together,
        brawls.simulate_double_detection,
    )
    if rng.random() < (0.5 if is_in_crowd else 0.05):
        poses = np.array([add_low_resolution_faults(track, rng) for track in poses])
    if is_in_crowd and rng.random() < 0.5:
        person_index = int(rng.integers(2))
        poses[person_index] = add_crowd_faults(poses[person_index], seconds, rng)
    # Tracks break up in a scuffle or a crowd, and start in the middle of it.
    if category == "brawl" or is_in_crowd or (category == "peaceful" and rng.random() < 0.2):
        start_time = rng.uniform(-1.5, 2) if rng.random() < 0.5 else -np.inf
        for track in poses:
            track[seconds < start_time + rng.exponential(0.2)] = 0
            if rng.random() < 0.3:
                track[~sample_intermittent_mask(len(seconds), rng)] = 0

    labels = np.full((len(seconds), 2), np.nan)
    if category == "strike":
        labels[:, 0] = _compute_fight_labels(poses, seconds)
        end_ticks = rng.integers(3, 12, EXAMPLES_PER_SCENE)
    elif category == "brawl":
        is_pair_detected = poses[..., 2].any(axis=2).all(axis=0)
        observed_seconds = np.cumsum(is_pair_detected * np.gradient(seconds))
        labels[:, 1] = make_labels(is_positive=observed_seconds > 0.5, is_negative=False)
        end_ticks = rng.integers(-10, 41, EXAMPLES_PER_SCENE)
    else:
        labels[:] = 0
        end_ticks = rng.integers(-10, 41, EXAMPLES_PER_SCENE)
    return extract_examples(poses, labels, tick_frame_indices, end_ticks)
