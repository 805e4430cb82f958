from types import SimpleNamespace

import pytest

from scripts.stub_estimator import write_network, write_video
from tests.scenes import simulate_poses


@pytest.fixture(scope="session")
def fall(tmp_path_factory):
    """A video with ten empty frames, then one person who walks and falls, and its poses."""
    poses = simulate_poses(3.6, "falls", 1.4)
    pose_numbers = [0] * 10 + [*range(1, len(poses) + 1)]
    video = write_video(tmp_path_factory.mktemp("fall") / "hall.mp4", pose_numbers)
    return SimpleNamespace(poses=poses, video=video)


@pytest.fixture(scope="session")
def rtmo_options(fall, tmp_path_factory):
    """The options for a stub RTMO network that returns `fall.poses`. Skips without ONNX Runtime."""
    pytest.importorskip("onnxruntime")
    pytest.importorskip("rtmlib")
    return "--weights", write_network(tmp_path_factory.mktemp("rtmo") / "rtmo.onnx", fall.poses)
