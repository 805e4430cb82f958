"""Labelled examples from simulated scenes of one person. `examples.py` has the conventions."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mocodad.incidents.history import LAGS, SAMPLE_RATE
from mocodad.poses.faults import truncate_at_border
from mocodad.poses.geometry import compute_centres_and_heights
from mocodad.poses.simulator import compute_smoothstep, simulate_person
from mocodad.poses.skeleton import Doubles, Floats, Mask
from scripts.simulation import actions
from scripts.simulation.body import HIPS, SHOULDERS, compute_midpoint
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
)
from scripts.simulation.library import MotionLibrary, choose_weighted, compute_heights, is_on_floor

type ActionSimulator = Callable[[MotionLibrary, Doubles, Rng], Doubles]
type SceneKind = str | ActionSimulator
"""A function from `actions`, "fall", "stick figure", or an activity of `_sample_activity`."""
# The duration of a fall in `simulate_person`.
_STICK_FIGURE_FALL_SECONDS = 0.7

_SCENE_WEIGHTS: dict[SceneKind, float] = {
    "fall": 61,
    "stick figure": 5,
    "everyday": 20,
    "walking": 64,
    "crouching": 10,
    "seated": 6.5,
    "energetic": 5,
    "striking": 2,
    "running": 22,
    actions.simulate_sitting_down: 7,
    actions.simulate_reclining: 10,
    actions.simulate_sinking: 20,
    actions.simulate_lying: 12,
    actions.simulate_shoe_tying: 7,
    actions.simulate_squat: 8,
    actions.simulate_push_ups: 2,
    actions.simulate_wheelchair: 3,
    actions.simulate_ride: 2,
    actions.simulate_false_detection: 4,
}
_FALL_WEIGHTS = {actions.simulate_fall: 0.91, actions.simulate_fall_onto_knees: 0.09}
_BENDING_SCENES = (
    "crouching",
    actions.simulate_sitting_down,
    actions.simulate_reclining,
    actions.simulate_shoe_tying,
    actions.simulate_squat,
)
# The probability that a scene of each kind is of a distant person in a crowd. The default is 0.1.
_CROWD_PROBABILITIES: dict[SceneKind, float] = {
    "walking": 0.65,
    "everyday": 0.4,
    "seated": 0.3,
    actions.simulate_ride: 0.5,
    actions.simulate_false_detection: 0.5,
}


class _FallProgress(NamedTuple):
    """A fall that starts at 0 seconds and lands at `duration` seconds.

    `drop_fractions` (frames,) is the completed fraction of the shoulders' descent.
    """

    duration: float
    drop_fractions: Doubles


class _PersonScene(NamedTuple):
    """One person's poses (frames, 17, 3), before estimator faults, and their labels (frames,).

    `has_motion` (frames,) is false before a recording starts and after it ends.
    """

    poses: Floats
    has_motion: Mask
    down_labels: Doubles
    running_labels: Doubles
    reclining_labels: Doubles
    bending_labels: Doubles
    shoulder_heights: Doubles
    fall: _FallProgress | None


def _compute_fall_labels(
    seconds: Doubles, fall: _FallProgress, is_detected: Mask, difficulty: Doubles
) -> Doubles:
    """Return the labels (frames,) of a fall.

    A label is 1 from when most of the descent has been observed until 1.2 seconds after landing.
    The threshold is lower in frames without a detection, since a track may be lost in the descent.
    No label is 1 if the track starts late, or if `difficulty` (frames,) is high in the descent.
    """
    observed_drops = np.where(is_detected & (seconds > 0), fall.drop_fractions, 0)
    max_observed_drops = np.maximum.accumulate(observed_drops)
    is_drop_large = max_observed_drops > np.where(is_detected, 0.8, 0.45)
    is_drop_small = max_observed_drops < np.where(is_detected, 0.3, 0.12)

    first_detection_time = seconds[is_detected].min(initial=np.inf)
    is_start_observed = first_detection_time < 0.1 * fall.duration
    is_first_detected_after_landing = first_detection_time > fall.duration
    is_recent = seconds < min(fall.duration + 1.2, 2.8)
    labels = make_labels(
        is_positive=is_drop_large & is_start_observed & is_recent,
        is_negative=is_drop_small | is_first_detected_after_landing,
    )

    is_descending = (seconds > 0) & (seconds < 0.7 * fall.duration)
    if difficulty[is_descending].mean() > 0.35:
        labels[labels == 1] = np.nan
    return labels


def _compute_down_labels(motion: Doubles, scene_kind: SceneKind) -> Doubles:
    """Return labels (frames,) that are 1 for a person on the floor, and 0 for an upright one."""
    if scene_kind in (actions.simulate_false_detection, actions.simulate_push_ups):
        return np.full(len(motion), np.nan)
    hip_heights = compute_heights(motion, HIPS)
    shoulder_heights = compute_heights(motion, SHOULDERS)
    is_upright = (
        (shoulder_heights > 0.85) & (hip_heights > 0.38) & (shoulder_heights > hip_heights + 0.2)
    )
    return make_labels(is_positive=is_on_floor(motion), is_negative=is_upright)


def _compute_running_labels(motion: Doubles, seconds: Doubles, scene_kind: SceneKind) -> Doubles:
    """Return labels (frames,) from the hips' horizontal speed in m/s over the last 0.5 seconds."""
    if scene_kind in (actions.simulate_ride, actions.simulate_false_detection):
        return np.zeros(len(seconds))
    # For the first frame the index is -1, so its speed is invalid. No example ends at that frame.
    earlier_indices = np.minimum(seconds.searchsorted(seconds - 0.5), np.arange(len(seconds)) - 1)
    hips_xz = compute_midpoint(motion, HIPS)[:, ::2]
    distances = np.linalg.norm(hips_xz - hips_xz[earlier_indices], axis=1)
    speeds = distances / (seconds - seconds[earlier_indices])
    if scene_kind == "running":
        return make_labels(is_positive=speeds > 1.6, is_negative=speeds < 1)
    return make_labels(is_positive=False, is_negative=speeds < 2.4)


def _compute_reclining_labels(motion: Doubles, scene_kind: SceneKind) -> Doubles:
    """Return labels (frames,) that are 1 once a reclining person's trunk is nearly level."""
    if scene_kind != actions.simulate_reclining:
        return np.zeros(len(motion))
    trunk_heights = compute_heights(motion, SHOULDERS) - compute_heights(motion, HIPS)
    return make_labels(is_positive=trunk_heights < 0.25, is_negative=trunk_heights > 0.42)


def _compute_bending_labels(shoulder_heights: Doubles, scene_kind: SceneKind) -> Doubles:
    """Return labels (frames,) that are 1 while a person is lowered on purpose."""
    drops = shoulder_heights.max() - shoulder_heights
    if scene_kind in _BENDING_SCENES:
        return make_labels(is_positive=drops > 0.15, is_negative=drops < 0.03)
    is_unlabelled = scene_kind in ("everyday", "seated", "energetic")
    return make_labels(is_positive=False, is_negative=(drops < 0.1) | (not is_unlabelled))


def _compute_sinking_labels(scene: _PersonScene, seconds: Doubles, is_detected: Mask) -> Doubles:
    """Return fall labels (frames,): 1 on the floor, if the history shows most of a slow descent."""
    ages = seconds[:, None] - seconds
    is_in_history = is_detected & (ages >= 0) & (ages <= LAGS[-2] / SAMPLE_RATE)
    drops = (is_in_history * scene.shoulder_heights).max(axis=1) - scene.shoulder_heights
    is_down = is_detected & (scene.down_labels == 1)
    return make_labels(is_down & (drops > 0.55), (scene.down_labels == 0) | (drops < 0.1))


def _simulate_stick_figure_scene(seconds: Doubles, rng: Rng) -> _PersonScene:
    """Simulate a person with `mocodad.poses.simulator`, so its falls and runs are recognised."""
    action = rng.choice(np.array([None, "runs", "falls"]))
    is_fall, is_run = action == "falls", action == "runs"
    poses = simulate_person(rng, seconds - seconds[0], action, -seconds[0])
    fall = None
    if is_fall:
        tilt_angles = 1.5 * compute_smoothstep(seconds, 0, _STICK_FIGURE_FALL_SECONDS)
        fall = _FallProgress(_STICK_FIGURE_FALL_SECONDS, 1 - np.cos(tilt_angles))
    zero_labels = np.zeros(len(seconds))
    return _PersonScene(
        poses,
        has_motion=np.ones(len(seconds), bool),
        down_labels=make_labels(seconds > 0.6, seconds < 0.2) if is_fall else zero_labels,
        running_labels=make_labels(seconds > 0.5, seconds < 0.1) if is_run else zero_labels,
        reclining_labels=zero_labels,
        bending_labels=zero_labels,
        shoulder_heights=zero_labels,
        fall=fall,
    )


def _sample_activity(library: MotionLibrary, activity: str, seconds: Doubles, rng: Rng) -> Doubles:
    """Sample a recorded motion (frames, 17, 3) of `activity`."""
    samplers = {
        "everyday": library.everyday,
        "walking": library.walking,
        "crouching": library.crouching,
        "seated": library.seated,
        "energetic": library.energetic,
        "striking": library.striking,
        "running": library.running,
    }
    return samplers[activity].sample_motion(seconds, rng)


def _measure_fall(fall: actions.SimulatedFall, seconds: Doubles) -> _FallProgress:
    shoulder_heights = compute_heights(fall.motion, SHOULDERS)
    start_height, end_height = np.interp([0, fall.duration], seconds, shoulder_heights)
    total_drop = max(start_height - end_height, 0.3)
    return _FallProgress(fall.duration, (start_height - shoulder_heights) / total_drop)


def _simulate_projected_scene(
    library: MotionLibrary, scene_kind: SceneKind, seconds: Doubles, rng: Rng
) -> _PersonScene:
    """Simulate a 3D motion of `scene_kind`, label it, and project it through a random camera."""
    playback_times = seconds * rng.uniform(0.8, 1.15)
    has_motion = np.ones(len(seconds), bool)
    fall = None
    if scene_kind == "fall":  # Its labels depend on its duration, so it uses unscaled times.
        simulated_fall = choose_weighted(_FALL_WEIGHTS, rng)(library, seconds, rng)
        motion = simulated_fall.motion
        fall = _measure_fall(simulated_fall, seconds)
    elif isinstance(scene_kind, str):
        motion = _sample_activity(library, scene_kind, playback_times, rng)
        has_motion &= np.gradient(motion, axis=0).any(axis=(1, 2))
    else:
        motion = scene_kind(library, playback_times, rng)
    down_labels = _compute_down_labels(motion, scene_kind)
    running_labels = _compute_running_labels(motion, seconds, scene_kind)
    reclining_labels = _compute_reclining_labels(motion, scene_kind)
    shoulder_heights = compute_heights(motion, SHOULDERS)
    bending_labels = _compute_bending_labels(shoulder_heights, scene_kind)

    motion = sample_body_shape(apply_random_mirror(motion, rng), rng)
    camera = PinholeCamera.sample_around(motion[len(motion) // 2].mean(axis=0), rng)
    poses = camera.project_motion(motion)
    return _PersonScene(
        poses,
        has_motion,
        down_labels,
        running_labels,
        reclining_labels,
        bending_labels,
        shoulder_heights,
        fall,
    )


def _sample_occlusion(seconds: Doubles, rng: Rng) -> tuple[Doubles, Mask]:
    """Sample a partial occlusion, which ends the track with probability 0.5.

    Return its difficulty (frames,) for the pose estimator, and the frames that remain tracked.
    """
    start_time = rng.uniform(-2, 2)
    duration = rng.exponential(1.5)
    fade_in = compute_smoothstep(seconds, start_time, rng.uniform(0.1, 1))
    fade_out = compute_smoothstep(seconds, start_time + 1 + duration, 0.3)
    difficulty = (fade_in - fade_out) * rng.uniform(0.3, 1)
    is_track_kept = rng.random() < 0.5
    return difficulty, (seconds < start_time + 0.4 + duration) | is_track_kept


def simulate_person_examples(library: MotionLibrary, rng: Rng) -> ExampleBatch:
    """Simulate a random scene of one person. Labels are in the order of `Actions`."""
    seconds, tick_frame_indices = sample_frame_times(rng)
    scene_kind = choose_weighted(_SCENE_WEIGHTS, rng)
    is_tracked = sample_track_mask(seconds, rng)
    if scene_kind == "stick figure":
        scene = _simulate_stick_figure_scene(seconds, rng)
    else:
        scene = _simulate_projected_scene(library, scene_kind, seconds, rng)
    poses, fall = scene.poses, scene.fall
    is_tracked &= scene.has_motion
    if fall is not None and rng.random() < 0.25:  # Pose estimators lose people as they land.
        is_tracked &= seconds < fall.duration * rng.uniform(0.55, 1.3)

    pan_probability = 0.5 if scene_kind == "walking" else 0.2
    pan_offsets, camera_motion_labels = sample_camera_pan(seconds, pan_probability, rng)
    _, body_heights = compute_centres_and_heights(poses)
    is_present = poses[..., 2:] > 0
    camera_offsets = pan_offsets + sample_camera_shake(seconds, rng)
    poses[..., :2] += camera_offsets * np.median(body_heights) * is_present

    # Pose estimators are less accurate for people who are lying down, occluded or truncated.
    lying_difficulty = rng.random()
    is_lying_difficult = rng.random() < 0.5
    difficulty = np.nan_to_num(scene.down_labels, nan=0.3) * lying_difficulty * is_lying_difficult
    occlusion_probability = 0.35 if fall is None else 0.1
    if rng.random() < occlusion_probability:
        occlusion_difficulty, is_still_tracked = _sample_occlusion(seconds, rng)
        difficulty = np.maximum(difficulty, occlusion_difficulty)
        is_tracked &= is_still_tracked
    truncation_probability = 0.5 if scene_kind in ("walking", "everyday") else 0.1
    if rng.random() < truncation_probability:
        crossing_index = int(seconds.searchsorted(rng.uniform(-0.5, 1.5)))
        poses, truncated_fractions = truncate_at_border(poses, crossing_index, rng)
        difficulty = np.maximum(difficulty, truncated_fractions**2 * rng.random())
    poses = add_estimator_faults(poses, difficulty, rng) * is_tracked[:, None, None]
    is_fragmented = False
    if rng.random() < _CROWD_PROBABILITIES.get(scene_kind, 0.1):
        if rng.random() < 0.75:
            poses = add_low_resolution_faults(poses, rng)
        if is_fragmented := scene_kind in _CROWD_PROBABILITIES:
            poses = add_crowd_faults(poses, seconds, rng)

    is_detected = poses[..., 2].max(axis=1) > 0
    if fall is not None:
        fall_labels = _compute_fall_labels(seconds, fall, is_detected, difficulty)
    elif scene_kind == actions.simulate_sinking:
        fall_labels = _compute_sinking_labels(scene, seconds, is_detected)
    else:
        fall_labels = np.zeros(len(seconds))
    if is_fragmented:
        camera_motion_labels[camera_motion_labels == 1] = np.nan
    reclining_labels = scene.reclining_labels.copy()
    if not is_detected[seconds < 0.3].any():  # Without its start, reclining looks like lying.
        reclining_labels[reclining_labels == 1] = np.nan
    labels = np.column_stack(
        [
            fall_labels,
            np.where(is_detected, scene.down_labels, np.nan),
            np.where(is_detected, scene.running_labels, np.nan),
            np.where(is_detected, camera_motion_labels, np.nan),
            np.where(is_detected, reclining_labels, np.nan),
            np.where(is_detected, scene.bending_labels, np.nan),
        ]
    )
    end_ticks = rng.integers(-10, 31, EXAMPLES_PER_SCENE)
    return extract_examples(poses[None], labels, tick_frame_indices, end_ticks)
