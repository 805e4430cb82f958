import numpy as np
import pytest

from mocodad.errors import MocodadError
from mocodad.incidents.session import ModelSpec, replay_frames
from mocodad.poses.messages import to_line, to_message
from mocodad.poses.readers import read_clips
from tests.model.incidents.helpers import make_session
from tests.scenes import make_frames, simulate_poses

SWAPPED_POSES = simulate_poses(4, seed=2)[..., [1, 0, 2]]


def simulate_lying_poses(x_sign):
    return simulate_poses(8, "falls", 0)[50:] * np.float32([x_sign, 1, 1]) + np.float32(
        [3000, 0, 0]
    )


def write_poses(tmp_path, poses):
    path = tmp_path / "a.jsonl"
    path.write_bytes(b"".join(to_line(to_message(frame)) for frame in make_frames(poses)))
    return path


def has_axes_warning(poses):
    model = ModelSpec("", 25, 1)
    session = make_session(model)
    results = replay_frames(model, [(session, frame, {}) for frame in make_frames(poses)])
    return any("axes_swapped" in result.stream_result.warnings for result in results)


def test_swapped_axes_raise_for_file_and_warn_for_stream(tmp_path):
    path = write_poses(tmp_path, SWAPPED_POSES)
    with pytest.raises(MocodadError, match="--axes yx"):
        read_clips(path)
    assert len(read_clips(path, axes="yx")[0].keypoints) == len(SWAPPED_POSES)
    assert has_axes_warning(SWAPPED_POSES)
    assert not has_axes_warning(simulate_poses(4))


@pytest.mark.parametrize("x_sign", [1, -1])
def test_lying_person_is_not_detected_as_swapped_axes(tmp_path, x_sign):
    assert len(read_clips(write_poses(tmp_path, simulate_lying_poses(x_sign)))[0].keypoints) == 150
    assert not has_axes_warning(simulate_lying_poses(x_sign))
