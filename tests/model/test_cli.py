import csv
import json
import subprocess
import sys

import numpy as np
import pytest

from mocodad.checkpoint.contents import Checkpoint
from tests.datasets import (
    make_clip,
    make_frame,
    run_cli,
    write_labels,
    write_stgnf,
    write_trajectories,
)


def write_paper_layout(root, scene):
    for split in ("training", "testing"):
        write_trajectories(root / split / "trajectories/01-0001", scene.clip)
    write_labels(root / "testing/test_frame_mask", scene)


def write_stgnf_layout(root, scene):
    for split in ("train", "test"):
        write_stgnf(root / "pose" / split, scene.clip)
    write_labels(root / "gt/test_frame_mask", scene)


@pytest.mark.parametrize("write_layout", [write_paper_layout, write_stgnf_layout])
@pytest.mark.slow
def test_train_score_and_evaluate_read_layout(write_layout, tmp_path, scene, small_checkpoint_path):
    write_layout(tmp_path, scene)
    checkpoint_path = tmp_path / "model.safetensors"
    result = run_cli(
        "train", tmp_path, "-o", checkpoint_path, "--steps", 2, "--distil-steps", 0, "--fps", 30
    )
    assert result.exit_code == 0
    checkpoint = Checkpoint.load(checkpoint_path)
    assert (checkpoint.fps, checkpoint.recipe.steps) == (30, 2)

    rows = run_cli("score", tmp_path, "--checkpoint", small_checkpoint_path).stdout.splitlines()
    assert rows[0].startswith("clip,frame,score")
    assert len(rows) == 1 + 200

    result = run_cli("evaluate", tmp_path, "--checkpoint", small_checkpoint_path, "--json")
    auc = json.loads(result.stdout)["auc"]
    assert auc.keys() == {"live", "final", "smoothed"}
    assert min(auc.values()) > 0.8


def test_score_csv_escapes_formulas(tmp_path, small_checkpoint_path):
    path = write_stgnf(tmp_path, make_clip(make_frame(n, ("@a",)) for n in range(6)), "=1+1")
    run_cli("score", path, "--checkpoint", small_checkpoint_path, "-o", tmp_path / "out.csv")
    row = next(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert (row["clip"], row["top_track"]) == ("'=1+1", "'@a")


@pytest.mark.parametrize(
    ("labels", "expected_message"),
    [
        (None, "has no labels"),
        ([0, 1], "only 2 labels"),
        ([0] * 200, "both normal and abnormal"),
        ([7], "0 or 1"),
    ],
)
def test_invalid_mask_is_rejected(tmp_path, scene, labels, expected_message):
    write_stgnf_layout(tmp_path, scene)
    mask_path = tmp_path / "gt/test_frame_mask/01_0001.npy"
    mask_path.unlink()
    if labels:
        np.save(mask_path, labels)
    result = run_cli("evaluate", tmp_path)
    assert result.exit_code == 1
    assert expected_message in result.stderr


@pytest.mark.parametrize(
    ("args", "expected_message"),
    [
        (["score", "nonexistent"], "no such file"),
        (["score", "."], "found no poses"),
        (["score", ".", "--checkpoint", "nonexistent"], "cannot read the checkpoint"),
        (["score", ".", "--width", "640"], "both width and height"),
        (
            ["score", ".", "--sampler", "distilled", "--precision", "bfloat16"],
            "--sampler diffusion",
        ),
        (["train", ".", "-o", "model", "--recipe", "best"], "no recipe"),
        (["import-checkpoint", "nonexistent", "--scaler", "x", "-o", "model"], "nonexistent"),
    ],
)
def test_user_error_prints_one_line(args, expected_message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = run_cli(*args)
    [line] = result.stderr.splitlines()
    assert (result.exit_code, result.stdout) == (1, "")
    assert expected_message in line


def test_output_path_equal_to_input_is_rejected(tmp_path, scene):
    path = write_stgnf(tmp_path, scene.clip)
    original_content = path.read_bytes()
    assert run_cli("score", "-o", path, path).exit_code == 2
    assert path.read_bytes() == original_content


def test_help_lists_option_choices():
    assert "validation" in run_cli("score", "--help").stdout


def test_cli_import_defers_heavy_dependencies():
    code = "import sys, mocodad_service.cli; print({'torch', 'numpy', 'fastapi'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
