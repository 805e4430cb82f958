import pytest
import torch

from mocodad.sampling.diffusion import DiffusionSampler, draw_noise, run_reverse_process
from mocodad.sampling.folding import fold_module
from mocodad.scoring.model import build_model


@torch.no_grad()
def test_folded_batch_matches_sequential_draws(starter):
    latent, noise = torch.randn(5, 16, generator=torch.Generator().manual_seed(0)), draw_noise(1, 3)
    denoiser = starter.network.denoiser
    sequential = [
        run_reverse_process(denoiser, latent, z.expand(5, *z.shape), clamp=5) for z in noise
    ]
    batched = DiffusionSampler(fold_module(denoiser), noise, clamp=5)(latent)
    torch.testing.assert_close(batched, torch.stack(sequential, dim=1), atol=1e-4, rtol=0)


@torch.no_grad()
def test_folded_denoiser_reads_no_uninitialised_rows(starter, monkeypatch):
    sampler = DiffusionSampler(fold_module(starter.network.denoiser), draw_noise(1, 3), clamp=5)
    expected = sampler(torch.ones(2, 16))
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda x, *shape: x.new_full(shape, torch.nan))
    assert sampler(torch.ones(2, 16)).equal(expected)


@torch.no_grad()
@pytest.mark.parametrize("sampler", ["diffusion", "distilled"])
def test_scoring_model_stays_on_device(starter, sampler):
    """Meta tensors have no values, and raise if an operation mixes them with CPU tensors."""
    model = build_model(starter, fold_module(starter.network), sampler, torch.device("meta"))
    assert model(*torch.empty(2, 4, 6, 17, 2, device="meta")).shape == (4,)


def test_clamp_prevents_divergence():
    def compute_max_magnitude(clamp):
        futures = run_reverse_process(
            lambda x, *_: 0 * x, torch.zeros(4, 16), draw_noise(0, 4), clamp
        )
        return futures.abs().max()

    assert compute_max_magnitude(None) > 100
    assert compute_max_magnitude(5) < 8
