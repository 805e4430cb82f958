"""Trains the starter checkpoint.

python -m scripts.train_starter MOTIONS POSELIFT WALKWAY
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import typer

from mocodad.checkpoint.contents import STARTER_PATH
from mocodad.checkpoint.recipe import RECIPES
from mocodad.cli.terminal import print_status, show_phase_progress
from mocodad.options import DEFAULT_FPS
from mocodad.poses.faults import add_distance_faults, inject_faults
from mocodad.poses.readers import read_clips
from mocodad.poses.simulator import simulate
from mocodad.training.calibration import calibrate_checkpoint
from mocodad.training.pipeline import train_checkpoint
from mocodad.training.run import TrainingRun
from mocodad.training.windows import split_clips
from scripts.simulation.everyday import project_recording, select_everyday_recordings
from scripts.simulation.motions import read_recordings

# The starter has no scene models, since its training cameras are not its users' cameras.
RECIPE = RECIPES["default"].model_copy(update={"steps": 8000, "scenes": False})
# PoseLift's other cameras are reserved for counting false incidents.
TRAINING_CAMERAS = ("01", "02", "03")
SIMULATED_SCENE_COUNT = 10
# The fraction of motion capture clips that get the faults of small, distant people.
DISTANT_FRACTION = 0.6
# Scales the prototypes towards their mean. Actors in a studio move more than people on CCTV do.
PROTOTYPE_SCALE = 0.85
# The tests use low seeds, so their scenes are not in the starter's training set.
FIRST_SEED = 1_000_000


def main(motions: Path, poselift: Path, walkway: Path, output: Path = STARTER_PATH) -> None:
    rng = np.random.default_rng(0)
    poselift_clips = read_clips(poselift, fps=15, axes="yx", split="train")
    recordings = select_everyday_recordings(read_recordings(motions))
    projected_clips = [project_recording(recording, rng) for recording in recordings]
    clips = [
        inject_faults(clip, rng, add_distance_faults) if rng.random() < DISTANT_FRACTION else clip
        for clip in projected_clips
    ]
    clips += [clip for clip in poselift_clips if clip.camera in TRAINING_CAMERAS]
    clips += read_clips(walkway, fps=25, split="train")
    clips += [
        simulate(FIRST_SEED + index, seconds=20).clip for index in range(SIMULATED_SCENE_COUNT)
    ]
    with show_phase_progress() as update_progress:
        run = TrainingRun(on_step=update_progress, on_message=print_status)
        starter = train_checkpoint(clips, RECIPE, fps=DEFAULT_FPS, distil_steps=6000, run=run)
        assert starter.prototypes is not None
        mean_motion = starter.prototypes.mean(dim=0)
        starter = replace(starter, prototypes=mean_motion.lerp(starter.prototypes, PROTOTYPE_SCALE))
        # Without injected faults, simulated poses have less noise than any real estimator's.
        _, held_out_clips, _ = split_clips(clips, DEFAULT_FPS, seed=0)
        calibration_clips = [
            clip if clip in poselift_clips else inject_faults(clip, rng) for clip in held_out_clips
        ]
        calibration = calibrate_checkpoint(starter, calibration_clips, torch.device("cpu"), run)
    assert calibration is not None
    # Incidents under simulated faults do not predict real cameras', so use the 99th percentile.
    calibration = calibration.model_copy(update={"incident_threshold": None})
    # Fine-tuning uses the stored recipe, and must fit scene models.
    recipe = RECIPE.model_copy(update={"scenes": True})
    replace(starter, recipe=recipe, calibration=calibration).save(output)


if __name__ == "__main__":
    typer.run(main)
