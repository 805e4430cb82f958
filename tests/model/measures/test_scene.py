from dataclasses import replace

import numpy as np
import pytest

from mocodad.checkpoint.contents import Checkpoint
from mocodad.measures.scene import EMPTY_SCENE_MODEL
from mocodad.poses.windows import find_windows, hash_camera
from mocodad.scoring.detector import Detector
from mocodad.training.run import TrainingRun
from mocodad.training.scenes import fit_scenes
from tests.corridor import IMAGE_SIZE, create_normal_clips, simulate_corridor_clip
from tests.datasets import run_cli, write_stgnf

ANOMALIES = {
    "direction": {"direction": -1},
    "position": {"floor_y": 250},
    "size": {"height": 400},
}


def explain_clip(checkpoint, clip):
    detector, batch = Detector(checkpoint, device="cpu"), find_windows(clip, 25)[:]
    return np.array(detector.score_windows(batch)), detector.explain(batch)


def compute_median_factor(checkpoint, clip):
    scores, _ = explain_clip(checkpoint, clip)
    return np.median(scores / explain_clip(replace(checkpoint, scenes=EMPTY_SCENE_MODEL), clip)[0])


def test_normal_clip_has_unit_scene_factor(corridor_checkpoint):
    factor = compute_median_factor(corridor_checkpoint, simulate_corridor_clip(100))
    assert factor == pytest.approx(1, rel=0.02)


@pytest.mark.parametrize("anomaly", ANOMALIES)
def test_scene_anomaly_is_attributed_to_scene_term(corridor_checkpoint, anomaly):
    scores, explanation = explain_clip(
        corridor_checkpoint, simulate_corridor_clip(100, **ANOMALIES[anomaly])
    )
    assert explanation.is_scene_cause.mean() > 0.9
    assert np.median(scores) > Detector(corridor_checkpoint, device="cpu").threshold
    totals = explanation.joint_errors.sum(axis=1) + explanation.scene_errors
    assert totals == pytest.approx(scores, abs=1e-4)


@pytest.mark.parametrize("camera", ["lobby", "Corridor", None])
def test_unknown_camera_has_no_scene_term(corridor_checkpoint, camera):
    clip = replace(simulate_corridor_clip(100, direction=-1), name="", declared_camera=camera)
    assert not explain_clip(corridor_checkpoint, clip)[1].scene_errors.any()


@pytest.mark.parametrize("direction", [1, -1])
def test_scores_are_invariant_to_declared_resolution(corridor_checkpoint, direction):
    clip = simulate_corridor_clip(100, direction=direction)
    keypoints, size = clip.keypoints * np.float32([3, 3, 1]), tuple(3 * np.array(IMAGE_SIZE))
    expected, _ = explain_clip(corridor_checkpoint, clip)
    for modified_clip in (replace(clip, keypoints=keypoints, size=size), replace(clip, size=None)):
        assert explain_clip(corridor_checkpoint, modified_clip)[0] == pytest.approx(
            expected, rel=0.002
        )


def test_size_declared_after_training_is_ignored(corridor_checkpoint):
    clips = [replace(clip, size=None) for clip in create_normal_clips()]
    checkpoint = replace(corridor_checkpoint, scenes=fit_scenes(clips, 25, 0, TrainingRun()))
    clip = simulate_corridor_clip(100)
    expected, _ = explain_clip(checkpoint, replace(clip, size=None))
    assert explain_clip(checkpoint, clip)[0] == pytest.approx(expected)


def test_fit_scenes_skips_sparse_cameras_and_keeps_existing(corridor_checkpoint):
    clips = [replace(clip, declared_camera="lobby") for clip in create_normal_clips()]
    existing_scenes = corridor_checkpoint.scenes
    for clip_count, expected in ((2, ["corridor"]), (len(clips), ["corridor", "lobby"])):
        scenes = fit_scenes(clips[:clip_count], 25, 0, TrainingRun(), existing_scenes)
        assert [camera.name for camera in scenes.cameras] == expected
        assert np.array_equal(scenes.means[:1], existing_scenes.means)


def test_camera_option_selects_stored_scene(corridor_checkpoint, tmp_path):
    checkpoint_path = tmp_path / "model"
    corridor_checkpoint.save(checkpoint_path)
    assert Checkpoint.load(checkpoint_path).checksum == corridor_checkpoint.checksum
    path = write_stgnf(tmp_path, simulate_corridor_clip(100, direction=-1))

    def score_file(*options):
        result = run_cli("score", path, "--checkpoint", checkpoint_path, *options)
        return float(result.stdout.splitlines()[40].split(",")[2]), result.stderr

    default_score, _ = score_file()
    scene_score, _ = score_file("--camera", "corridor")
    assert scene_score > 2 * default_score
    misspelt_score, warning = score_file("--camera", "coridor")
    assert misspelt_score == default_score
    assert "no scene model of that name, only corridor" in warning


def test_camera_hash_normalises_unicode():
    assert hash_camera("entr\u00e9e") == hash_camera("entre\u0301e") != hash_camera("entree")
