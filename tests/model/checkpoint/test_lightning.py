"""Tests of checkpoint import: parity with the authors' outputs, and rejection of invalid files."""

import argparse
import os
import pickle

import numpy as np
import pytest
import torch

from benchmarks.baseline import BaselineNetwork
from mocodad.checkpoint.contents import Checkpoint
from mocodad.checkpoint.lightning import import_checkpoint
from mocodad.errors import MocodadError
from mocodad.measures.window_score import PaperScore
from mocodad.network.model import Network
from mocodad.network.schedule import PUBLISHED_SCHEDULE
from mocodad.poses.windows import Batch
from mocodad.sampling.diffusion import DiffusionSampler, run_reverse_process
from mocodad.sampling.folding import fold_module
from tests.datasets import run_cli


@pytest.fixture(scope="module")
def imported_checkpoint(test_data_directory, tmp_path_factory):
    weights_path = test_data_directory / "reference/reference.ckpt"
    scaler_path = test_data_directory / "reference/local_robust.pickle"
    output_path = tmp_path_factory.mktemp("imported") / "model.safetensors"
    result = run_cli("import-checkpoint", weights_path, "--scaler", scaler_path, "-o", output_path)
    assert result.exit_code == 0
    return Checkpoint.load(output_path)


@pytest.fixture(scope="module")
def reference(test_data_directory):
    """The authors' arrays, with the coordinate axis moved last."""
    with np.load(test_data_directory / "reference/network.npz") as arrays:
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return {
        name: tensor.movedim(-3, -1) if tensor.shape[-1] == 17 else tensor
        for name, tensor in tensors.items()
    }


@pytest.fixture
def weights_path(tmp_path):
    """A minimal valid Lightning checkpoint. Import leaves `Network`'s tensor names as is."""
    path = tmp_path / "weights.ckpt"
    torch.save({"state_dict": Network().state_dict(), "hyper_parameters": {}}, path)
    return path


@pytest.fixture
def scaler_path(tmp_path):
    """A minimal valid pickle of a RobustScaler, built without scikit-learn."""
    scaler = argparse.Namespace(center_=np.zeros(34), scale_=np.ones(34))
    # Protocol 3 stores a class as "module\nname", with no length prefix.
    content = pickle.dumps(scaler, protocol=3).replace(
        b"argparse\nNamespace", b"sklearn.preprocessing._data\nRobustScaler"
    )
    path = tmp_path / "scaler.pickle"
    path.write_bytes(content)
    return path


def assert_close(actual, expected):
    torch.testing.assert_close(torch.as_tensor(actual), expected, atol=1e-4, rtol=0)


def test_schedule_and_normalisation_match_reference(imported_checkpoint, reference):
    keypoints = np.pad(reference["pixels"], [(0, 0)] * 3 + [(0, 1)], constant_values=1)
    windows, weights = imported_checkpoint.normalise_batch(Batch.from_camera(keypoints))
    assert_close(windows, reference["normalised"])
    assert weights.all()
    assert imported_checkpoint.normaliser.default_image_size == (1280, 720)
    assert_close(PUBLISHED_SCHEDULE.betas, reference["betas"])


@pytest.mark.parametrize(
    "convert_network",
    [lambda network: network, fold_module, BaselineNetwork],
    ids=["standard", "folded", "baseline"],
)
@torch.no_grad()
def test_network_implementations_match_reference(imported_checkpoint, reference, convert_network):
    network = convert_network(imported_checkpoint.network)
    latent = network.encoder(reference["normalised"][:, :3])
    assert_close(latent, reference["latent"])
    assert_close(network.decoder(latent), reference["reconstruction"])
    noise = network.denoiser(reference["noisy"], reference["step"], latent)
    assert_close(noise, reference["predicted_noise"])
    for draw_index, noise in enumerate(reference["noise"]):
        future = run_reverse_process(
            network.denoiser, latent, noise.expand(16, *noise.shape), clamp=None
        )
        assert_close(future, reference["futures"][:, draw_index])


@torch.no_grad()
def test_batched_sampler_matches_reference(imported_checkpoint, reference):
    sampler = DiffusionSampler(
        fold_module(imported_checkpoint.network.denoiser), reference["noise"], clamp=None
    )
    futures, windows = sampler(reference["latent"]), reference["normalised"]
    assert_close(futures, reference["futures"])
    errors = PaperScore().compute_errors(futures, windows, torch.ones_like(windows))
    assert_close(errors.sum(dim=(2, 3, 4)), reference["errors"])


def test_minimal_files_are_imported(weights_path, scaler_path):
    checkpoint = import_checkpoint(weights_path, scaler_path, fps=25)
    assert checkpoint.origin.source == "imported"


@pytest.mark.parametrize("file_kind", ["checkpoint", "scaler"])
def test_pickled_code_is_not_executed(weights_path, scaler_path, tmp_path, file_kind):
    marker_directory = tmp_path / "executed"

    class MkdirPayload:
        def __reduce__(self):
            return os.mkdir, (str(marker_directory),)

    if file_kind == "checkpoint":
        torch.save(MkdirPayload(), weights_path)
        expected_message = "weights.ckpt is not a Lightning checkpoint"
    else:
        scaler_path.write_bytes(pickle.dumps(MkdirPayload()))
        expected_message = "scaler.pickle is not a RobustScaler.*mkdir is not allowed"
    with pytest.raises(MocodadError, match=expected_message):
        import_checkpoint(weights_path, scaler_path, fps=25)
    assert not marker_directory.exists()


def test_unsupported_hyperparameter_is_rejected(weights_path, scaler_path):
    contents = torch.load(weights_path, weights_only=True)
    contents["hyper_parameters"]["conditioning_indices"] = [3, 4, 5]
    torch.save(contents, weights_path)
    with pytest.raises(MocodadError, match="conditioning_indices"):
        import_checkpoint(weights_path, scaler_path, fps=25)
