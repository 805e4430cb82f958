import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mocodad.poses.mapping import to_pose_array
from mocodad_service.protocol.errors import ApiError
from mocodad_service.protocol.messages import StreamOptions
from mocodad_service.protocol.parsing import clean_messages, parse_message, parse_poses
from tests.datasets import make_pose

OPTIONS = StreamOptions(camera="c")
NUMBER = st.one_of(st.integers(-(10**25), 10**25), st.floats(), st.none())
JOINT = st.one_of(st.none(), st.lists(NUMBER, min_size=2, max_size=3))


def encode_message(*poses, track_id="a", **json_options):
    poses = [{"track_id": track_id, "box": {"keypoints": [1]}, "keypoints": pose} for pose in poses]
    return json.dumps({"frame": 1, "poses": poses}, **json_options).encode()


@given(
    st.dictionaries(st.integers(0, 16), JOINT, max_size=2),
    st.sampled_from([2, 3]),
    st.sampled_from([{}, {"indent": "\t"}, {"separators": (",", ":")}]),
)
def test_parse_message_handles_any_number_format_and_whitespace(
    replaced_joints, value_count, json_options
):
    valid_pose = make_pose()[:, :value_count].tolist()
    poses = [
        valid_pose,
        [replaced_joints.get(index, joint) for index, joint in enumerate(valid_pose)],
    ]
    parsed = parse_message(encode_message(*poses, **json_options), OPTIONS, 25)
    np.testing.assert_array_equal(
        parse_poses(parsed.pose_texts, lambda _: []), to_pose_array(poses)
    )


def test_ragged_pose_with_valid_total_length_is_rejected():
    joints = make_pose().tolist()
    poses = [joints[0][:2], [*joints[1], 1], *joints[2:]], joints
    error, valid = clean_messages(
        [parse_message(encode_message(pose), OPTIONS, 25) for pose in poses]
    )
    assert valid.frame.track_ids == ("a",)
    assert str(error).startswith("poses[0].keypoints[1]: ")


@pytest.mark.parametrize("track_id", ["[NaN,", 'a\\"NaN', "Infinity"])
def test_nan_quoting_preserves_strings(track_id):
    parsed = parse_message(
        encode_message([[math.nan] * 3, *make_pose().tolist()[1:]], track_id=track_id), OPTIONS, 25
    )
    assert parsed.track_ids == (track_id,)


def test_invalid_pose_does_not_affect_other_messages():
    sized_options = StreamOptions(camera="c", width=1280, height=720)
    normalised_pose = (make_pose() / (1280, 720, 1)).tolist()
    parsed = [
        parse_message(encode_message(normalised_pose), options, 25)
        for options in (sized_options, OPTIONS, sized_options)
    ]
    first, second, _ = clean_messages(parsed)
    np.testing.assert_allclose(first.frame.keypoints[0], make_pose(), atol=1e-3)
    assert (isinstance(second, ApiError), "fractions" in str(second)) == (True, True)


SCALAR = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-2, 2) | st.integers(2**40 - 1, 2**40 + 1) | st.just(2**64 - 1),
    st.sampled_from([0.5, 7.0, 1e11, -1.1e11, "", "7.0", "nan", "a\n"]),
)


@given(st.dictionaries(st.sampled_from(["seq", "frame", "time"]), SCALAR), SCALAR)
@settings(max_examples=400)
def test_common_frames_are_parsed_as_by_the_full_schema(fields, track_id):
    message = {"frame": 1, "poses": [{"track_id": track_id, "keypoints": []}], **fields}
    options = StreamOptions(camera="c", session="s" if "seq" in fields else None)
    # Only the full schema has the field `flush`.
    fast, full = (
        parse_message(json.dumps(content).encode(), options, 25)
        for content in (message, message | {"flush": False})
    )
    assert str(fast) == str(full) if isinstance(full, ApiError) else fast == full
