"""`Detector`: the public scoring API for a checkpoint loaded on a device."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike

from mocodad.checkpoint.calibration import DEFAULT_FALSE_ALARM_RATE
from mocodad.checkpoint.contents import STARTER_PATH, Checkpoint
from mocodad.errors import MocodadError
from mocodad.measures.frame_score import FrameScore, compute_frame_scores
from mocodad.memory import configure_allocator
from mocodad.options import Precision, ReaderOptions, SamplerChoice
from mocodad.poses.clip import Clip
from mocodad.poses.mapping import ensure_confidence, to_coco
from mocodad.poses.readers import read_clips
from mocodad.poses.simulator import simulate
from mocodad.poses.skeleton import Floats, ImageSize, Mask, to_float32
from mocodad.poses.windows import PAST_LENGTH, Batch, Windows, find_windows
from mocodad.scoring.devices import convert_gpu_memory_errors, run_with_cpu_fallback, select_device
from mocodad.scoring.runner import select_runner

_CALIBRATION_WINDOW_COUNT = 200
# The smallest positive score, since scores are rounded to six decimals.
_MIN_THRESHOLD = 1e-6


@dataclass(frozen=True, slots=True, eq=False)
class Explanation:
    """The nearest future (windows, 3, 17, 2) in pixels, and each joint's error (windows, 17).

    `scene_errors` (windows,) is the contribution of the camera's scene model. A window's joint
    errors and its scene error sum to its score.
    """

    future: Floats
    joint_errors: Floats
    scene_errors: Floats

    @property
    def is_scene_cause(self) -> Mask:
        """Whether the scene model accounts for over half of each window's score."""
        is_cause: Mask = self.scene_errors > self.joint_errors.sum(axis=1)
        return is_cause


class Detector:
    """Scores windows and clips. `id` is a hash of the checkpoint, sampler and precision."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        device: str = "auto",
        sampler: SamplerChoice = "auto",
        precision: Precision = "auto",
    ) -> None:
        configure_allocator()
        self.checkpoint = checkpoint
        self.fps = checkpoint.fps
        create_runner = partial(select_runner, checkpoint, sampler, precision)
        self._runner = runner = run_with_cpu_fallback(device, create_runner, select_device(device))
        self.device, self.sampler, self.precision = runner.device, runner.sampler, runner.precision
        self.tile_size, self.batch_size = runner.tile_size, runner.batch_size
        identity = f"{checkpoint.checksum} {self.sampler} {self.precision}"
        self.id = hashlib.sha256(identity.encode()).hexdigest()[:16]

    @classmethod
    def load(
        cls,
        path: Path | str | None = None,
        *,
        device: str = "auto",
        sampler: SamplerChoice = "auto",
        precision: Precision = "auto",
    ) -> Self:
        """Load the checkpoint at `path`, or the starter checkpoint if `path` is None."""
        checkpoint = Checkpoint.load(Path(path or STARTER_PATH))
        return cls(checkpoint, device=device, sampler=sampler, precision=precision)

    @property
    def is_slow(self) -> bool:
        """Whether the diffusion sampler runs on a CPU, which is hundreds of times slower."""
        return (self.device.type, self.sampler) == ("cpu", "diffusion")

    def score_clip(self, clip: Clip) -> list[FrameScore]:
        """Return the final score of each frame of `clip`."""
        windows = find_windows(clip, self.fps)
        return compute_frame_scores(windows, self.score_windows(windows))

    def score_file(self, path: Path | str, **reader_options: Any) -> dict[str, list[FrameScore]]:
        """Return the final scores of each clip in the file or directory `path`, by clip name.

        `reader_options` are passed to `read_clips`.
        """
        clips = read_clips(path, default_fps=self.fps, **reader_options)
        return {clip.name: self.score_clip(clip) for clip in clips}

    def score_poses(
        self,
        keypoints: ArrayLike,
        *,
        fps: float | None = None,
        size: ImageSize | None = None,
        skeleton: str | None = None,
        camera: str | None = None,
    ) -> list[FrameScore]:
        """Return the final frame scores of `keypoints` (frames, people, joints, 2 or 3).

        For one person, the people axis may be omitted. A person's track ID is their index on that
        axis. Zeros or NaN mark an absent person. `camera` selects a scene model.
        """
        poses = to_float32(keypoints)
        if poses.ndim not in (3, 4) or poses.shape[-1] not in (2, 3):
            raise MocodadError(
                f"keypoints has shape {poses.shape}: expected (frames, people, joints, 2 or 3)"
            )
        poses_by_person = np.moveaxis(poses, 1, 0) if poses.ndim == 4 else poses[None]
        frame_numbers = np.arange(len(poses))
        fps = ReaderOptions(fps).fps or self.fps
        tracks = [
            (str(index), frame_numbers, to_coco(ensure_confidence(person_poses), skeleton))
            for index, person_poses in enumerate(poses_by_person)
        ]
        clip = Clip.from_tracks("", tracks, frame_numbers, fps, size)
        return self.score_clip(replace(clip, declared_camera=camera))

    @convert_gpu_memory_errors()
    def score_windows(
        self, windows: Windows | Batch, on_progress: Callable[[int], None] = lambda count: None
    ) -> list[float]:
        """Return each window's score rounded to six decimals, or NaN if the sampler diverged."""
        tiles = [np.empty(0, np.float32)]
        for tile in self._runner.score_tiles(windows):
            tiles.append(tile)
            on_progress(len(tile))
        scores = np.concatenate(tiles, dtype=float)
        rounded: list[float] = np.where(np.isfinite(scores), scores, np.nan).round(6).tolist()
        return rounded

    @cached_property
    def threshold(self) -> float:
        """The initial window score threshold for `unusual` incidents, which each camera adapts.

        If the checkpoint's calibration does not provide it, it is estimated on simulated walking.
        """
        calibration = self.checkpoint.calibration
        if calibration and calibration.incident_threshold:
            return calibration.incident_threshold
        if calibration and calibration.min_false_alarm_rate <= DEFAULT_FALSE_ALARM_RATE:
            return max(calibration.threshold(DEFAULT_FALSE_ALARM_RATE, "window"), _MIN_THRESHOLD)
        from mocodad.poses.faults import inject_faults  # SciPy is slow to import.

        clip = inject_faults(simulate(0, 30, fps=self.fps).clip, np.random.default_rng(0))
        windows = find_windows(clip, self.fps)
        scores = self.score_windows(windows[:: 1 + len(windows) // _CALIBRATION_WINDOW_COUNT])
        finite_scores = [score for score in scores if math.isfinite(score)] or [0]
        quantile = float(np.quantile(finite_scores, 1 - DEFAULT_FALSE_ALARM_RATE))
        return max(quantile, _MIN_THRESHOLD)

    def warm_up(self) -> None:
        """Run each padded batch size once, so that later batches have no first-call latency."""
        self._runner.warm_up()

    @convert_gpu_memory_errors()
    @torch.inference_mode()
    def explain(self, batch: Batch) -> Explanation:
        """Return each window's nearest predicted future, and its score by joint and scene."""
        normaliser = self.checkpoint.normaliser
        boxed = normaliser.fit_boxes(batch)
        inputs = normaliser.standardise_windows(boxed).to(self.device)
        predicted, errors = self._runner.model.explain_windows(*inputs)
        factors = self.checkpoint.compute_score_factors(batch, boxed)
        joint_errors = errors.cpu().numpy() * factors.quality[:, None]
        scene_errors = joint_errors.sum(axis=1) * (factors.scene - 1)
        future = normaliser.to_pixels(predicted.cpu(), boxed)[:, PAST_LENGTH:]
        return Explanation(future, joint_errors, scene_errors)
