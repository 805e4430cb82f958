import os
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import mocodad_service.video  # noqa: F401 (it turns off the estimators' telemetry)
from mocodad.checkpoint.contents import STARTER_PATH, Checkpoint
from mocodad.poses.simulator import simulate
from mocodad.scoring.detector import Detector
from mocodad.scoring.devices import CPU
from mocodad.training.calibration import calibrate_checkpoint
from mocodad.training.pipeline import fit_motion_score
from mocodad.training.run import TrainingRun
from mocodad.training.windows import WindowPool
from tests.corridor import create_normal_clips, simulate_corridor_clip

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it once, at import.


@pytest.fixture(scope="session", autouse=True)
def _isolated_environment():
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("MOCODAD_") and name != "MOCODAD_TEST_DATA":
                patch.delenv(name)
        # CPU contention must not cause store timeouts in the servers that tests start.
        patch.setenv("MOCODAD_STORE_TIMEOUT", "60")
        # A worker adds a second to each start, so tests ask for workers where they matter.
        patch.setenv("MOCODAD_WORKERS", os.environ.get("TEST_WORKERS", "1"))
        yield


@pytest.fixture(scope="session")
def test_data_directory():
    if not os.environ.get("MOCODAD_TEST_DATA"):
        pytest.skip("MOCODAD_TEST_DATA is not set")
    return Path(os.environ["MOCODAD_TEST_DATA"])


@pytest.fixture(scope="session")
def datasets_directory(test_data_directory, tmp_path_factory):
    """A directory that contains walkway/, poselift/, trackers/, real/, rooms/ and cases/."""
    directory = tmp_path_factory.mktemp("data")
    for name in ("walkway", "poselift", "trackers", "real", "rooms", "cases"):
        with tarfile.open(test_data_directory / "data" / f"{name}.tar.xz") as archive:
            archive.extractall(directory, filter="data")
    return directory


@pytest.fixture(scope="session")
def starter():
    return Checkpoint.load(STARTER_PATH)


@pytest.fixture(scope="session")
def small_checkpoint_path(starter, tmp_path_factory):
    """The path of a copy of the starter checkpoint that samples 2 futures instead of 50."""
    path = tmp_path_factory.mktemp("checkpoint") / "quick.safetensors"
    replace(starter, noise=starter.noise[:2], distilled=None).save(path)
    return path


@pytest.fixture(scope="session")
def corridor_checkpoint(starter):
    """The starter's network, with its motion score and calibration fitted to `tests/corridor.py`.

    The prototypes also include leftward walking, as if from another camera.
    """
    clips, run = create_normal_clips(), TrainingRun()
    leftward_clips = [simulate_corridor_clip(seed, direction=-1) for seed in range(30, 54)]
    pool = WindowPool(clips[:24] + leftward_clips, 25)
    checkpoint = fit_motion_score(starter, clips[:24], pool, 0, run)
    return replace(checkpoint, calibration=calibrate_checkpoint(checkpoint, clips[24:], CPU, run))


@pytest.fixture(scope="session")
def detector(small_checkpoint_path):
    return Detector.load(small_checkpoint_path, device="cpu")


@pytest.fixture(scope="session")
def scene():
    """An 8 s scene with 3 concurrent tracks, some of which end with running or a fall."""
    return simulate(seed=3, seconds=8, people=3, abnormal=0.5)
