"""End-to-end tests of `mocodad train`, in subprocesses where process state matters."""

import os
import subprocess
import sys

import pytest

from mocodad.checkpoint.contents import Checkpoint
from mocodad.poses.simulator import simulate
from tests.datasets import run_cli, write_labels, write_stgnf

# Runs the CLI, and saves the training state at every step.
SAVE_EVERY_STEP_SCRIPT = """
from mocodad.training import run
from mocodad_service.cli import app
run.SAVE_INTERVAL_SECONDS = 0
app()
"""


@pytest.fixture
def train_args(tmp_path):
    """The arguments of a 30-step run, without `--output`."""
    data_path = write_stgnf(tmp_path, simulate(seed=0, seconds=4).clip)
    recipe_path = tmp_path / "recipe.toml"
    recipe_path.write_text("steps = 30\nbatch_size = 16")
    options = ["--recipe", str(recipe_path), "--distil-steps", "0", "--device", "cpu"]
    return ["train", str(data_path), *options]


@pytest.mark.slow
def test_killed_run_preserves_output_and_resumes_identically(train_args, tmp_path):
    output_path, reference_path = tmp_path / "model", tmp_path / "reference"
    output_path.write_text("old")
    command = [sys.executable, "-c", SAVE_EVERY_STEP_SCRIPT, *train_args, "-o", output_path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("Step 6 "))
        process.kill()
    assert output_path.read_text() == "old"

    # Each run gets a new process: earlier torch calls in this one can change the rounding.
    resumed = subprocess.run([*command, "--resume"], capture_output=True, text=True, check=True)
    assert "Resuming training" in resumed.stderr
    subprocess.run([*command[:-1], reference_path], capture_output=True, check=True)
    assert output_path.read_bytes() == reference_path.read_bytes()
    assert not list(tmp_path.glob("*.resume"))


@pytest.mark.parametrize("learning_rate", [50, 1e30])
def test_diverged_run_preserves_output(train_args, tmp_path, learning_rate):
    output_path = tmp_path / "model"
    output_path.write_text("old")
    recipe_text = f"steps = 30\nbatch_size = 16\nlearning_rate = {learning_rate}"
    (tmp_path / "recipe.toml").write_text(recipe_text)
    assert "diverged" in run_cli(*train_args, "-o", output_path).stderr
    assert output_path.read_text() == "old"


def test_fine_tuning_starter_skips_labelled_intervals(train_args, tmp_path):
    output_path, labels_path = tmp_path / "model", tmp_path / "labels.csv"
    labels_path.write_text("clip,start,end\n01_0001,0,9")
    result = run_cli(*train_args, "-o", output_path, "--labels", labels_path, "--init", "starter")
    labelled_count = (simulate(seed=0, seconds=4).clip.frame_indices < 10).sum()
    assert "trial run" in result.stderr
    assert f"Skipped {labelled_count} poses in labelled intervals" in result.stderr
    assert Checkpoint.load(output_path).origin.source == "fine-tuned"


def test_dataset_masks_exclude_abnormal_frames(train_args, tmp_path, scene):
    train_args[1] = write_stgnf(tmp_path / "pose/test", scene.clip)
    write_labels(tmp_path / "gt/test_frame_mask", scene)
    assert "in labelled intervals" in run_cli(*train_args, "-o", tmp_path / "model").stderr


# Runs the CLI. Each process prints a sum of its weights, or exits at step `$EXIT_STEP`.
DISTRIBUTED_SCRIPT = """
import os
from mocodad.training import run, pipeline
from mocodad_service.cli import app

fit_network, iter_steps = pipeline.fit_network, run.TrainingRun.iter_steps

def fit_and_print_weights(network, *args, **kwargs):
    best_network = fit_network(network, *args, **kwargs)
    print("weights", network.encoder.bottleneck.weight.double().sum().item(), flush=True)
    return best_network

def iter_steps_until_exit(*args, **kwargs):
    for step in iter_steps(*args, **kwargs):
        if str(step) == os.environ["EXIT_STEP"]:
            os._exit(1)
        yield step

pipeline.fit_network = fit_and_print_weights
run.TrainingRun.iter_steps = iter_steps_until_exit
run.SAVE_INTERVAL_SECONDS = 0
app()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.slow
def test_two_processes_synchronise_weights_and_resume(train_args, tmp_path):
    def run_distributed(output_name, *extra_args, exit_step=None):
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        launcher_options = ["--standalone", "--local-addr=127.0.0.1", "--no-python"]
        worker = [sys.executable, "-c", DISTRIBUTED_SCRIPT, *train_args]
        return subprocess.run(
            [*launcher, *launcher_options, *worker, "-o", tmp_path / output_name, *extra_args],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "EXIT_STEP": str(exit_step)},
            capture_output=True,
            text=True,
        )

    reference = run_distributed("reference")
    assert reference.returncode == 0, reference.stderr
    first_weight_sum, second_weight_sum = reference.stdout.splitlines()
    assert first_weight_sum == second_weight_sum
    assert reference.stderr.count("Wrote") == 1

    assert run_distributed("resumed", exit_step=11).returncode != 0
    assert "Resuming training" in run_distributed("resumed", "--resume").stderr
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "reference").read_bytes()
