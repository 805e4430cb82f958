"""The readers that parse a whole file as one array must agree with the general readers."""

import json
from unittest.mock import patch

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from mocodad.errors import MocodadError
from mocodad.poses.readers import documents, read_clips, tables
from tests.datasets import make_pose

TOKENS = ["", "0", "-0", "1e2", "1e999", "007", "+5", ".5", "5.", "1 2", "-", "NaN", "null", '"3"']
TOKENS += ["1,2", "[4]", "9" * 30, "-1", "2.5"]
# Each edit replaces the value at a row and a column with a token.
edit_lists = st.lists(
    st.tuples(st.integers(0, 3), st.integers(0, 34), st.sampled_from(TOKENS)), max_size=2
)


def read_outcome(path):
    try:
        [clip] = read_clips(path, fps=25)
    except MocodadError as error:
        return str(error)
    return clip.frame_numbers.tolist(), clip.track_ids, clip.keypoints.tobytes()


def apply_edits(rows, edits):
    cells = [list(map(str, row)) for row in rows]
    for row_index, column_index, token in edits:
        cells[row_index][column_index] = token
    return [",".join(row) for row in cells]


@given(edits=edit_lists, line_end=st.sampled_from(["\n", "\r\n", "\n\n"]))
@example(edits=[], line_end="\n")
def test_trajectory_parsers_agree(tmp_path_factory, edits, line_end):
    directory = tmp_path_factory.mktemp("paper") / "testing/trajectories/01-1"
    directory.mkdir(parents=True)
    rows = [[frame, *make_pose(frame)[:, :2].ravel().tolist()] for frame in range(1, 5)]
    path = directory / "0001.csv"
    path.write_text(line_end.join(apply_edits(rows, edits)) + line_end, newline="")
    assert edits or line_end == "\n\n" or tables._read_plain_trajectory(path)
    with patch.object(tables, "_read_plain_trajectory", return_value=None):
        expected = read_outcome(directory)
    assert read_outcome(directory) == expected


@pytest.mark.parametrize("name", ["01_0001_alphapose_tracked_person.json", "clip.json"])
@given(
    edits=edit_lists,
    keys=st.sampled_from(["0 1 2 3", "3 1 2 0", "0 1 1 2", "0 1 01 2", "0 -1 2 x"]),
)
@example(edits=[], keys="0 1 2 3")
def test_stgnf_parsers_agree(tmp_path_factory, name, edits, keys):
    poses = apply_edits([make_pose(frame).ravel().tolist() for frame in range(4)], edits)
    entries = [
        f'{json.dumps(key)}: {{"keypoints": [{pose}], "scores": 2.5}}'
        for key, pose in zip(keys.split(), poses, strict=True)
    ]
    path = tmp_path_factory.mktemp("stgnf") / name
    path.write_text(f'{{"7": {{{",".join(entries)}}}}}')
    if not edits and keys == "0 1 2 3":
        assert documents.read_regular_tracks(path.read_bytes(), is_declared=False)
    with patch.object(documents, "read_regular_tracks", return_value=None):
        expected = read_outcome(path)
    assert read_outcome(path) == expected
