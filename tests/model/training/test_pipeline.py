import re

import numpy as np
import pytest
import torch

from mocodad.checkpoint.recipe import RECIPES, Recipe, load_recipe
from mocodad.errors import MocodadError
from mocodad.poses.simulator import simulate
from mocodad.scoring.detector import Detector
from mocodad.training import loop, pipeline
from mocodad.training.run import TrainingRun
from tests.datasets import make_clip, make_frame

NORMAL_CLIPS = [simulate(seed=0, seconds=6).clip]
SHORT_RECIPE = Recipe(steps=6, batch_size=16, prototypes=32)


@pytest.fixture(autouse=True)
def _minimal_distillation(monkeypatch):
    """Two draws per window, and no retries."""
    draw_noise = pipeline.draw_noise
    monkeypatch.setattr(pipeline, "draw_noise", lambda seed: draw_noise(seed, 2))
    monkeypatch.setattr("mocodad.training.distillation._MAX_RETRIES", 0)


def run_training(recipe=SHORT_RECIPE, clips=NORMAL_CLIPS, **options):
    return pipeline.train_checkpoint(clips, recipe, **{"fps": 25, "distil_steps": 0} | options)


def test_seed_determines_checkpoint():
    first, same_seed, other_seed = (run_training(seed=seed).checksum for seed in (1, 1, 2))
    assert first == same_seed != other_seed


@pytest.mark.parametrize("recipe_name", ["default", "paper"])
def test_held_out_loss_decreases(recipe_name):
    messages = []
    recipe = RECIPES[recipe_name].model_copy(update={"steps": 80, "batch_size": 32})
    run_training(recipe, run=TrainingRun(on_message=messages.append))
    losses = [float(loss) for loss in re.findall(r"held-out loss ([\d.]+)", "\n".join(messages))]
    assert losses[-1] < 0.9 * losses[0]


def test_lowest_loss_weights_are_returned(monkeypatch):
    validated_biases, losses = [], iter([4, 3, 1, 2, 2, 2, 2])

    def compute_fake_loss(objective, inputs):
        validated_biases.append(objective.network.encoder.bottleneck.bias.clone())
        return next(losses)

    monkeypatch.setattr(loop, "_compute_held_out_loss", compute_fake_loss)
    final_bias = run_training().network.encoder.bottleneck.bias
    matches = [torch.equal(final_bias, bias) for bias in validated_biases]
    assert matches == [False, False, True, *[False] * 4]


@pytest.mark.slow
def test_threshold_matches_false_alarm_rate_on_unseen_clips():
    clips = [simulate(seed, seconds=1.5, people=1).clip for seed in range(280)]
    checkpoint = run_training(Recipe(steps=30, batch_size=32, prototypes=64), clips[:200])
    detector = Detector(checkpoint)
    frames = [frame for clip in clips[200:] for frame in detector.score_clip(clip)]
    scores = np.array([frame.score for frame in frames if frame.actors])
    assert 0.1 < np.mean(scores > checkpoint.calibration.threshold(0.2)) < 0.4


def test_too_few_windows_raise_error():
    with pytest.raises(MocodadError, match="found 3 windows"):
        run_training(clips=[make_clip(make_frame(number) for number in range(8))])
    with pytest.raises(MocodadError, match="found 0 windows"):
        run_training(clips=[])


def test_fine_tuning_starts_from_init_without_modifying_it(starter):
    initial_checksum = starter.checksum
    recipe = SHORT_RECIPE.model_copy(update={"learning_rate": 1e-4, "prototypes": 1024})
    tuned = run_training(recipe, init=starter)
    tuned_weight = tuned.network.encoder.bottleneck.weight
    starter_weight = starter.network.encoder.bottleneck.weight
    assert 0 < (tuned_weight - starter_weight).abs().max() < 1e-3
    assert (starter.checksum, tuned.origin.source) == (initial_checksum, "fine-tuned")
    assert np.isin(starter.fingerprints, tuned.fingerprints).all()
    assert len(tuned.prototypes) == 1024 > tuned.origin.windows
    with pytest.raises(MocodadError, match="normalisation"):
        run_training(RECIPES["paper"], init=starter)


class KilledError(Exception):
    pass


def run_until_killed(state_directory, kill_step, monkeypatch):
    """Train with a save at every step, until `kill_step`, a (phase, completed steps) pair."""

    def raise_at_kill_step(phase, completed_steps, total_steps):
        if (phase, completed_steps) == kill_step:
            raise KilledError

    monkeypatch.setattr("mocodad.training.run.SAVE_INTERVAL_SECONDS", 0)
    with pytest.raises(KilledError):
        run_training(distil_steps=30, run=TrainingRun(state_directory, on_step=raise_at_kill_step))


@pytest.mark.parametrize(
    "kill_step",
    [("training", 3), ("training", 6), ("imagining", 2), ("distilling", 9), ("calibrating", 0)],
)
@pytest.mark.slow
def test_resume_from_any_phase_gives_same_checkpoint(tmp_path, kill_step, monkeypatch):
    all_steps, resumed_steps = [], []
    reference_run = TrainingRun(on_step=lambda *step: all_steps.append(step[:2]))
    expected = run_training(distil_steps=30, run=reference_run)
    run_until_killed(tmp_path, kill_step, monkeypatch)
    resumed_run = TrainingRun(
        tmp_path, should_resume=True, on_step=lambda *step: resumed_steps.append(step[:2])
    )
    assert run_training(distil_steps=30, run=resumed_run).checksum == expected.checksum
    saved_phases = "training", "imagining", "distilling"
    remaining_steps = all_steps[all_steps.index(kill_step) + 1 :]
    expected_steps = [step for step in remaining_steps if step[0] in saved_phases]
    assert [step for step in resumed_steps if step[0] in saved_phases] == expected_steps


def test_trial_run_shortens_distillation_and_reports_all_phases(monkeypatch):
    monkeypatch.setattr("mocodad.training.distillation._MAX_RETRIES", 3)
    progress = {}

    def record_progress(phase, completed_steps, total_steps):
        progress[phase] = completed_steps, total_steps

    recipe = RECIPES["default"].model_copy(update={"steps": 4, "batch_size": 16})
    run_training(recipe, distil_steps=None, run=TrainingRun(on_step=record_progress))
    assert list(progress) == [
        "adding faults",
        "training",
        "clustering",
        "fitting scenes",
        "fitting the quality model",
        "scoring by diffusion",
        "imagining",
        "distilling",
        "calibrating",
    ]
    assert all(completed == total for completed, total in progress.values())
    assert (progress["distilling"], progress["scoring by diffusion"]) == ((12, 12), (100, 100))


@pytest.mark.slow
def test_resume_rejects_changed_settings(tmp_path, monkeypatch):
    run_until_killed(tmp_path, ("distilling", 2), monkeypatch)
    expected_message = r": footage is \w+ \(saved: \w+\), seed is 1 \(saved: 0\)\."
    with pytest.raises(MocodadError, match=expected_message):
        run_training(
            clips=[simulate(seed=1, seconds=6).clip],
            distil_steps=30,
            seed=1,
            run=TrainingRun(tmp_path, should_resume=True),
        )
    assert run_training(seed=1, run=TrainingRun(tmp_path)).checksum == run_training(seed=1).checksum
    assert [path.name for path in tmp_path.iterdir()] == ["training.state"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("steps = 7", Recipe(steps=7, faults=True, quality=True, scenes=True)),
        ('base = "paper"\nclamp = 3', RECIPES["paper"].model_copy(update={"clamp": 3.0})),
    ],
)
def test_recipe_file_overrides_base(tmp_path, text, expected):
    path = tmp_path / "recipe.toml"
    path.write_text(text)
    assert load_recipe(str(path)) == expected


@pytest.mark.parametrize("text", ["stepz = 7", "steps = 0", "steps = true", 'base = "best"'])
def test_recipe_error_names_invalid_key(tmp_path, text):
    path = tmp_path / "recipe.toml"
    path.write_text(text)
    with pytest.raises(MocodadError, match=f"toml: {text.split()[0]}: "):
        load_recipe(str(path))
