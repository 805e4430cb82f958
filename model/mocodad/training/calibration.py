"""Calibrates a checkpoint's thresholds on held-out normal clips."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from mocodad.checkpoint.calibration import DEFAULT_FALSE_ALARM_RATE, Calibration
from mocodad.checkpoint.contents import Checkpoint
from mocodad.evaluation.incidents import find_incidents
from mocodad.evaluation.metrics import ScoredClips
from mocodad.incidents.session import ModelSpec
from mocodad.poses.clip import Clip
from mocodad.poses.windows import Windows, find_windows
from mocodad.scoring.detector import Detector
from mocodad.training.run import TrainingRun
from mocodad.training.subsampling import subsample_clips
from mocodad.training.windows import MIN_WINDOWS, count_windows, split_clips

MAX_DIFFUSION_POSES = 3000
"""The pose limit for calibration with the diffusion sampler on a CPU: about one minute."""

_THRESHOLD_COUNT = 10


def calibrate_checkpoint(
    checkpoint: Checkpoint,
    clips: Sequence[Clip],
    device: torch.device,
    run: TrainingRun,
    max_diffusion_poses: int = MAX_DIFFUSION_POSES,
) -> Calibration | None:
    """Compute thresholds on held-out `clips`. Return None if they have too few frames."""
    detector = Detector(checkpoint, device=str(device))
    if detector.is_slow:
        clips = subsample_clips(clips, max_diffusion_poses, seed=0)
    clip_windows = [find_windows(clip, checkpoint.fps) for clip in clips]
    advance_progress = run.start_phase("calibrating", sum(map(len, clip_windows)))
    scored_clips = [
        (windows, detector.score_windows(windows, advance_progress)) for windows in clip_windows
    ]
    calibration = Calibration.from_scores(scored_clips)
    if calibration is None or calibration.min_false_alarm_rate > DEFAULT_FALSE_ALARM_RATE:
        return calibration
    min_threshold = calibration.threshold(DEFAULT_FALSE_ALARM_RATE, "window")
    max_threshold = calibration.threshold(calibration.min_false_alarm_rate, "window")
    threshold = find_incident_threshold(
        scored_clips, checkpoint.fps, min_threshold, max_threshold, run=run
    )
    return calibration.model_copy(update={"incident_threshold": threshold})


def find_incident_threshold(
    scored_clips: ScoredClips,
    fps: float,
    min_threshold: float,
    max_threshold: float,
    *,
    run: TrainingRun,
) -> float:
    """Return the lowest candidate threshold at which no clip raises an `unusual` incident.

    A percentile of window scores does not distinguish isolated outliers, which raise no incident,
    from high scores that last for seconds. `max_threshold` bounds the effect of a real event in
    the clips.
    """
    pending_clips = [(_renumber_frames(windows), scores) for windows, scores in scored_clips]
    thresholds: list[float] = np.linspace(min_threshold, max_threshold, _THRESHOLD_COUNT).tolist()
    for threshold in run.track_progress("finding the threshold", thresholds):
        cameras = [[clip] for clip in pending_clips]
        camera_incidents = find_incidents(ModelSpec("", fps, threshold), cameras)
        pending_clips = [
            clip
            for clip, [incidents] in zip(pending_clips, camera_incidents, strict=True)
            if any(incident.kind == "unusual" for incident in incidents)
        ]
        if not pending_clips:
            break
    return round(threshold, 6)


def _renumber_frames(windows: Windows) -> Windows:
    """Number frames consecutively: dropping frames at a tracker restart can repeat a number."""
    frame_numbers = np.arange(len(windows.clip.frame_numbers))
    return replace(windows, clip=replace(windows.clip, frame_numbers=frame_numbers))


def recalibrate_checkpoint(
    checkpoint: Checkpoint, clips: Sequence[Clip], device: torch.device, run: TrainingRun
) -> Calibration | None:
    """Calibrate on the held-out split of `clips`. For the training clips, that is training's."""
    if sum(count_windows(clips, checkpoint.fps, min_total=0)) < MIN_WINDOWS:
        return None
    _, held_out_clips, _ = split_clips(clips, checkpoint.fps, checkpoint.origin.seed or 0)
    return calibrate_checkpoint(checkpoint, held_out_clips, device, run)
