import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from mocodad import Detector
from mocodad.checkpoint.contents import STARTER_PATH, Checkpoint
from mocodad.errors import MocodadError
from mocodad.poses.faults import inject_faults
from mocodad.poses.windows import find_windows

FORMAT_2_PATH = Path(__file__).parents[2] / "released" / "checkpoint-2.safetensors"


def test_load_and_save_round_trips_bytes(starter, tmp_path):
    starter.save(tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == STARTER_PATH.read_bytes()


@pytest.mark.skipif(os.name == "nt", reason="needs file modes")
def test_saved_file_has_default_mode(starter, tmp_path):
    starter.save(tmp_path / "model")
    (tmp_path / "other").touch()
    assert (tmp_path / "model").stat().st_mode == (tmp_path / "other").stat().st_mode


def test_failed_save_preserves_existing_file(starter, tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError("no space")

    (tmp_path / "model").write_text("old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="no space"):
        starter.save(tmp_path / "model")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


CORRUPTIONS_BY_MESSAGE = {
    "checksum": lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
    "truncated": lambda data: data[:-100],
    "not a mocodad checkpoint": lambda _: safetensors.torch.save({"weight": torch.ones(1)}),
    "upgrade mocodad": lambda data: data.replace(rb"\"format\": 3", rb"\"format\": 9"),
    "is corrupt": lambda data: data.replace(rb"\"fps\": 25", rb"\"fps\": 15"),
}


@pytest.mark.parametrize("expected_message", CORRUPTIONS_BY_MESSAGE)
def test_invalid_file_error_names_cause(tmp_path, expected_message):
    (tmp_path / "model").write_bytes(
        CORRUPTIONS_BY_MESSAGE[expected_message](STARTER_PATH.read_bytes())
    )
    with pytest.raises(MocodadError, match=expected_message):
        Checkpoint.load(tmp_path / "model")


def test_wrong_tensor_shape_is_rejected(starter, tmp_path):
    replace(starter, noise=starter.noise[:, :4]).save(tmp_path / "model")
    with pytest.raises(MocodadError, match="tensors"):
        Checkpoint.load(tmp_path / "model")


def test_format_2_checkpoint_round_trips_and_keeps_model_id(tmp_path):
    checkpoint = Checkpoint.load(FORMAT_2_PATH)
    checkpoint.save(tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == FORMAT_2_PATH.read_bytes().replace(
        rb"\"format\": 2", rb"\"format\": 3"
    )
    assert Detector(checkpoint, device="cpu").id == "1f55894ee21a7d12"


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        ("distilled", [0.029072, 1.324697, 0.021637, 0.029795, 0.039864, 0.027364, 0.660476]),
        ("diffusion", [0.027873, 1.342862, 0.021599, 0.028979, 0.039596, 0.027987, 0.665046]),
    ],
)
def test_format_2_checkpoint_keeps_scores(scene, sampler, expected):
    """`expected` was computed by the last release that wrote format 2."""
    batch = find_windows(inject_faults(scene.clip, np.random.default_rng(0)), 25)[::80]
    scores = Detector.load(FORMAT_2_PATH, device="cpu", sampler=sampler).score_windows(batch)
    assert scores == pytest.approx(expected, abs=1e-5)
