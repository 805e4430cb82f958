"""A regression test of the network's outputs that needs no external data.

The expected values come from version 0.1.0, which matched the authors' code within 1e-4.
"""

from pathlib import Path

import pytest
import torch

from benchmarks.baseline import BaselineNetwork
from mocodad.checkpoint.contents import Checkpoint
from mocodad.sampling.diffusion import run_reverse_process
from mocodad.sampling.folding import fold_module

FORMAT_2_PATH = Path(__file__).parents[2] / "released/checkpoint-2.safetensors"
EXPECTED_LATENT = [-2.89338, 0.57552, 0.90754, 0.73404]
EXPECTED_RECONSTRUCTION = [-0.00122, 0.07142, -0.02176, 0.0371]
EXPECTED_FUTURE = [-0.21167, -0.20538, -0.15782, -0.04912, 0.02439, -0.0135]


@pytest.mark.parametrize(
    "convert_network",
    [lambda network: network, fold_module, BaselineNetwork],
    ids=["standard", "folded", "baseline"],
)
@torch.no_grad()
def test_network_implementations_match_known_outputs(convert_network):
    network = convert_network(Checkpoint.load(FORMAT_2_PATH).network)
    latent = network.encoder(torch.arange(102.0).sin().view(1, 3, 17, 2) / 2)
    noise = torch.arange(918.0).square().cos().view(1, 9, 3, 17, 2)
    future = run_reverse_process(network.denoiser, latent, noise, clamp=None)
    actual = latent[0, :4], network.decoder(latent).flatten()[::30], future.flatten()[::20]
    expected = EXPECTED_LATENT + EXPECTED_RECONSTRUCTION + EXPECTED_FUTURE
    assert torch.cat(actual).tolist() == pytest.approx(expected, abs=1e-4)
