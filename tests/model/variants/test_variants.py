import json
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch

from mocodad.checkpoint.contents import Checkpoint
from mocodad.checkpoint.recipe import load_recipe
from mocodad.errors import MocodadError
from mocodad.poses.simulator import simulate
from mocodad.poses.windows import find_windows
from mocodad.scoring.detector import Detector
from mocodad.variants.config import VARIANTS, Variant
from mocodad.variants.model import VariantModel, aggregate_errors
from mocodad.variants.network import VariantNetwork
from mocodad.variants.simplex import draw_simplex_noise
from mocodad_service.bench.launch import MOCODAD_COMMAND
from tests.datasets import run_cli, write_labels, write_stgnf


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.slow
def test_variant_trains_scores_and_evaluates(tmp_path, scene, name):
    write_stgnf(tmp_path / "pose/train", simulate(seed=0, seconds=4).clip)
    clip = scene.clip.filter_poses(scene.clip.frame_indices % 100 < 8)
    write_stgnf(tmp_path / "pose/test", clip)
    write_labels(tmp_path / "gt/test_frame_mask", scene)
    recipe_path, checkpoint_path = tmp_path / "recipe.toml", tmp_path / "model"
    recipe_path.write_text(f'base = "{name}"\nsteps = 4\nbatch_size = 16\n[variant]\nfutures = 2')
    assert run_cli("train", tmp_path, "-o", checkpoint_path, "--recipe", recipe_path).exit_code == 0
    expected_variant = VARIANTS[name].model_copy(update={"futures": 2})
    assert Checkpoint.load(checkpoint_path).recipe.variant == expected_variant
    result = run_cli("evaluate", tmp_path, "--checkpoint", checkpoint_path, "--json")
    assert json.loads(result.stdout)["auc"]

    detector, batch = Detector.load(checkpoint_path), find_windows(clip, 25)[:5]
    unbatched_scores = [detector.score_windows(batch[i : i + 1])[0] for i in range(5)]
    assert detector.score_windows(batch) == pytest.approx(unbatched_scores, rel=1e-3)
    assert min(unbatched_scores) >= 0
    assert np.isfinite(detector.explain(batch).future).all()


def test_default_variant_matches_published_model(starter, scene):
    network = VariantNetwork(Variant(), 1).eval()
    network.load_state_dict(starter.network.state_dict())
    batch = find_windows(scene.clip, 25)[:4]
    windows, weights = starter.normalise_batch(batch)
    variant_model = VariantModel(network, clamp=5, seed=0)
    variant_model.noise = starter.noise
    detector = Detector(replace(starter, prototypes=None), device="cpu", sampler="diffusion")
    with torch.no_grad():
        assert variant_model(windows, weights).tolist() == pytest.approx(
            detector.score_windows(batch), abs=1e-4
        )
        torch.manual_seed(0)
        variant_loss = network.compute_loss(windows, weights, 1)
        torch.manual_seed(0)
        expected_loss = starter.network.compute_loss(windows, weights, 1)
    torch.testing.assert_close(variant_loss, expected_loss)


@pytest.mark.parametrize(
    ("name", "uses_observed", "uses_masked"),
    [
        ("e2e", True, False),
        ("concat", True, False),
        ("latent", True, False),
        ("latent-transformer", True, False),
        ("unconditioned", False, False),
        ("partial-gaussian", False, True),
    ],
)
@torch.no_grad()
def test_samples_depend_only_on_permitted_inputs(name, uses_observed, uses_masked):
    network = VariantNetwork(VARIANTS[name].model_copy(update={"futures": 2}), 1).eval()
    noise = VariantModel(network, None, seed=0).noise
    observed, masked, other = torch.randn(3, 1, 3, 17, 2)
    baseline = network.sample_masked_poses(observed, masked, noise, None)
    with_other_observed = network.sample_masked_poses(other, masked, noise, None)
    with_other_masked = network.sample_masked_poses(observed, other, noise, None)
    assert with_other_observed.equal(baseline) != uses_observed
    assert with_other_masked.equal(baseline) != uses_masked


def test_task_determines_masked_poses():
    windows = torch.randn(400, 6, 17, 2, generator=torch.manual_seed(0))
    in_between_orders, random_orders = (
        VariantNetwork(VARIANTS[name], 1).eval().select_pose_order(windows).flatten(1).unique(dim=0)
        for name in ("in-between", "random-imputation")
    )
    assert (in_between_orders.tolist(), len(random_orders)) == ([[0, 1, 5, 2, 3, 4]], 20)


def test_vae_is_frozen_after_half_of_training():
    network = VariantNetwork(VARIANTS["latent"], 4)
    windows = torch.randn(8, 6, 17, 2)
    has_gradient_by_step = []
    for _ in range(4):
        network.zero_grad()
        network.compute_loss(windows, torch.ones_like(windows), 1).backward()
        has_gradient_by_step.append(any(weight.grad.any() for weight in network.vae.parameters()))
    assert has_gradient_by_step == [True, True, False, False]


def test_simplex_noise_is_smooth_with_low_variance():
    noise = draw_simplex_noise(500, torch.manual_seed(0))
    assert noise.diff(dim=2).std() < noise.std() < 0.5  # Gaussian noise has 1.4 and 1.


def test_aggregates_match_hand_computed_values():
    errors = torch.tensor([[1.0, 2, 4, 9]])
    futures = torch.tensor([0.0, 0, 1, 3]).view(1, 4, 1, 1, 1).expand(1, 4, 2, 2, 1)
    methods = ("min", 0.25, "median", "mean", "max", "diversity", "multimodality")
    scores = [aggregate_errors(method, errors, futures).item() for method in methods]
    assert scores == [1, 1.75, 3, 4, 9, 4, 4]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("[variant]\nfutures = 5", 'requires score = "paper"'),
        ('base = "latent"\n[variant]\nconditioning = "concat"', "neither concat"),
        ('base = "paper"\n[variant]\naggregate = 1.5', "aggregate"),
    ],
)
def test_invalid_variant_is_rejected(tmp_path, text, expected_message):
    (tmp_path / "recipe.toml").write_text(text)
    with pytest.raises(MocodadError, match=expected_message):
        load_recipe(str(tmp_path / "recipe.toml"))


def test_serve_and_distil_reject_variant_by_name(tmp_path, starter):
    recipe, checkpoint_path = load_recipe("concat"), tmp_path / "model"
    network = VariantNetwork(recipe.variant, 1).eval()
    replace(starter, network=network, recipe=recipe, prototypes=None, distilled=None).save(
        checkpoint_path
    )
    serve_command = [
        *MOCODAD_COMMAND,
        "serve",
        "--port",
        "0",
        "--data-dir",
        tmp_path,
        "--checkpoint",
        checkpoint_path,
    ]
    result = subprocess.run(serve_command, capture_output=True)
    assert b"(concat) cannot be served" in result.stderr
    result = run_cli("distil", tmp_path, "--checkpoint", checkpoint_path, "-o", tmp_path / "other")
    assert "(concat) cannot be distilled" in result.stderr
