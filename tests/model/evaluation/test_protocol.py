import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from mocodad.checkpoint.contents import Checkpoint
from mocodad.checkpoint.recipe import RECIPES
from mocodad.evaluation.protocol import (
    PROTOCOLS,
    _create_augmented_detectors,
    _read_authors_windows,
)
from mocodad.options import ReaderOptions
from mocodad.poses.readers import read_clips
from mocodad.poses.readers.sources import ClipSource, find_sources
from mocodad.poses.windows import find_windows
from mocodad.scoring.detector import Detector
from tests.datasets import run_cli, write_labels, write_stgnf, write_trajectories


@pytest.fixture(scope="module")
def reference(test_data_directory):
    return dict(np.load(test_data_directory / "reference" / "protocol.npz"))


def get_reference_actors(reference, source):
    """Return the authors' (zero-based frame indices, window scores) for each track of `source`."""
    scene_number, clip_number = map(int, source.name.split("-"))
    is_in_clip = (reference["scene"] == scene_number) & (reference["clip"] == clip_number)
    actors = []
    for track in np.unique(reference["track"][is_in_clip]):
        is_in_track = is_in_clip & (reference["track"] == track)
        actors.append((reference["frames"][is_in_track] - 1, reference["score"][is_in_track]))
    return actors


@pytest.mark.parametrize(("name", "expected"), [("hr-stc", 0.765465), ("hr-avenue", 0.693642)])
def test_reference_scores_reproduce_reference_auc(reference, datasets_directory, name, expected):
    sources = find_sources(datasets_directory / "walkway", "test")
    labels = [np.load(source.find_labels()) for source in sources]
    scores = [
        PROTOCOLS[name].compute_frame_scores(
            get_reference_actors(reference, source), np.ones(len(mask), bool)
        )
        for source, mask in zip(sources, labels, strict=True)
    ]
    auc = roc_auc_score(np.concatenate(labels), np.concatenate(scores))
    assert auc == pytest.approx(expected, abs=1e-5)


def test_window_frames_match_reference(reference, datasets_directory):
    for source in find_sources(datasets_directory / "walkway", "test"):
        frames_by_actor, _ = _read_authors_windows(source, ReaderOptions())
        expected = [frames.tolist() for frames, _ in get_reference_actors(reference, source)]
        assert [frames.tolist() for frames in frames_by_actor] == expected


@pytest.mark.parametrize(
    ("name", "frame_count", "expected_count"),
    [("01-0001", 1439, 1229), ("01-0004", 947, 947), ("01-0016", 740, 728)],
)
def test_hr_avenue_excludes_non_human_anomalies(tmp_path, name, frame_count, expected_count):
    source = ClipSource(name, tmp_path, "trajectories", ())
    assert PROTOCOLS["hr-avenue"].build_frame_mask(source, frame_count).sum() == expected_count


def test_augmented_recipe_is_scored_in_five_augmentations(small_checkpoint_path, scene):
    checkpoint, batch = Checkpoint.load(small_checkpoint_path), find_windows(scene.clip, 25)[:2]
    assert len(_create_augmented_detectors(Detector(checkpoint))) == 1
    augmented = replace(checkpoint, recipe=checkpoint.recipe.model_copy(update={"augment": True}))
    detectors = _create_augmented_detectors(Detector(augmented))
    windows = [detector.checkpoint.normalise_batch(batch)[0] for detector in detectors]
    x, y = windows[0].unbind(-1)
    expected = [(-x, y), (-y, x), (y, x), ((x - y) / 2**0.5, (x + y) / 2**0.5)]
    torch.testing.assert_close(windows[1:], [torch.stack(xy, -1) for xy in expected])


def test_hr_ubnormal_applies_human_masks(tmp_path, scene):
    write_trajectories(tmp_path / "testing/trajectories/01-0001", scene.clip)
    write_labels(tmp_path / "testing/test_frame_mask", scene)

    def evaluate_auc(protocol_name):
        result = run_cli("evaluate", tmp_path, "--protocol", protocol_name, "--json")
        return json.loads(result.stdout)["protocol"]["auc"]

    assert "hr_bool_masks" in run_cli("evaluate", tmp_path, "--protocol", "hr-ubnormal").stderr
    mask_directory = tmp_path / "hr_bool_masks/testing/test_frame_mask"
    mask_directory.mkdir(parents=True)
    assert evaluate_auc("hr-ubnormal") == evaluate_auc("ubnormal")
    np.save(mask_directory / "1_1.npy", np.arange(200) % 3 > 0)
    assert evaluate_auc("hr-ubnormal") != evaluate_auc("ubnormal")


def evaluate_protocol(directory, checkpoint_path):
    result = run_cli(
        "evaluate", directory, "--protocol", "hr-stc", "--checkpoint", checkpoint_path, "--json"
    )
    return json.loads(result.stdout)


@pytest.mark.parametrize(("recipe", "is_scored"), [("default", False), ("paper", True)])
def test_only_paper_recipe_scores_unusable_poses(
    small_checkpoint_path, scene, tmp_path, recipe, is_scored
):
    checkpoint = Checkpoint.load(small_checkpoint_path)
    if recipe == "paper":
        checkpoint = replace(
            checkpoint,
            recipe=RECIPES["paper"].model_copy(update={"augment": False, "clamp": 5.0}),
            normaliser=replace(checkpoint.normaliser, kind="frame"),
            prototypes=None,
            quality=None,
        )
    checkpoint_path = tmp_path / "model"
    checkpoint.save(checkpoint_path)
    directory = write_trajectories(tmp_path / "testing/trajectories/01-0001", scene.clip)
    write_labels(tmp_path / "testing/test_frame_mask", scene)
    auc = evaluate_protocol(tmp_path, checkpoint_path)["protocol"]["auc"]

    partial_poses = np.zeros((100, 35))
    partial_poses[:, 0] = np.arange(1, 101)
    partial_poses[:, 1:7] = np.random.default_rng(0).uniform(100, 300, (100, 6))
    np.savetxt(directory / "99.csv", partial_poses, "%g", ",")
    assert (evaluate_protocol(tmp_path, checkpoint_path)["protocol"]["auc"] != auc) == is_scored


def test_auc_is_independent_of_first_frame_number(small_checkpoint_path, scene, tmp_path):
    """The second clip has no pose in its first frames, so only the first shows the numbering."""
    late_clip = scene.clip.filter_poses(scene.clip.frame_indices >= 10)
    results = []
    for first_frame in (0, 1):
        split_directory = tmp_path / f"from-{first_frame}" / "testing"
        for name, clip in (("01_0001", scene.clip), ("01_0002", late_clip)):
            write_trajectories(split_directory / "trajectories" / name, clip, first_frame)
            write_labels(split_directory / "test_frame_mask", scene, name)
        for path in (split_directory.parent, split_directory / "trajectories" / "01_0002"):
            assert read_clips(path)[-1].frame_numbers[0] == first_frame
        metrics = evaluate_protocol(split_directory.parent, small_checkpoint_path)
        results.append((metrics["protocol"]["auc"], metrics["auc"]["final"]))
    assert results[0] == pytest.approx(results[1], abs=1e-6)


def test_stgnf_layout_gives_same_auc_as_trajectories(small_checkpoint_path, scene, tmp_path):
    write_trajectories(tmp_path / "paper/testing/trajectories/01_0001", scene.clip)
    write_labels(tmp_path / "paper/testing/test_frame_mask", scene)
    write_stgnf(tmp_path / "stgnf/pose/test", scene.clip)
    write_labels(tmp_path / "stgnf/gt/test_frame_mask", scene)
    paper_auc, stgnf_auc = (
        evaluate_protocol(tmp_path / layout, small_checkpoint_path)["protocol"]["auc"]
        for layout in ("paper", "stgnf")
    )
    assert stgnf_auc == pytest.approx(paper_auc, abs=0.01)
