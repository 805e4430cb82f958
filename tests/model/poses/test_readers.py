import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mocodad.errors import MocodadError
from mocodad.poses.readers import read_clips
from mocodad.poses.readers.parsing import parse_json_list
from tests.datasets import make_clip, make_frame, make_pose, write_stgnf, write_trajectories

WALK = make_clip(make_frame(n) for n in range(8))


def read_at_25_fps(path, **options):
    return read_clips(path, fps=25, **options)


@pytest.mark.parametrize(
    "subdirectory", ["", "testing", "testing/trajectories", "testing/trajectories/01-7"]
)
def test_paper_layout_is_read_from_any_level(tmp_path, scene, subdirectory):
    write_trajectories(tmp_path / "testing/trajectories/01-7", scene.clip)
    [clip] = read_at_25_fps(tmp_path / subdirectory)
    assert (clip.name, clip.frame_numbers[0], clip.track_ids) == ("01-7", 1, scene.clip.track_ids)
    assert np.array_equal(clip.keypoints[..., :2], scene.clip.keypoints[..., :2])


def test_stgnf_layout_is_read_by_split(tmp_path, scene):
    write_stgnf(tmp_path / "pose/train", scene.clip, "01_0001")
    write_stgnf(tmp_path / "pose/test", WALK, "02_0002")
    [clip] = read_at_25_fps(tmp_path, split="train")
    assert (clip.name, clip.frame_numbers[0]) == ("01_0001", 0)
    assert np.array_equal(clip.keypoints, scene.clip.keypoints)
    assert [clip.name for clip in read_at_25_fps(tmp_path)] == ["02_0002"]


def test_missing_split_is_rejected(tmp_path):
    write_stgnf(tmp_path / "pose/test", WALK)
    with pytest.raises(MocodadError, match="no train split"):
        read_at_25_fps(tmp_path, split="train")


def test_omitted_frames_are_restored(tmp_path):
    [clip] = read_at_25_fps(write_stgnf(tmp_path, make_clip(make_frame(n) for n in (2, 3, 7))))
    assert [len(frame.track_ids) for frame in clip] == [0, 0, 1, 1, 0, 0, 0, 1]


def test_sideways_poses_require_axes_option(tmp_path):
    walk = make_clip(map(make_frame, range(50)))
    path = write_stgnf(tmp_path, walk, order=(1, 0, 2))
    with pytest.raises(MocodadError, match="--axes yx"):
        read_at_25_fps(path)
    assert np.array_equal(read_at_25_fps(path, axes="yx")[0].keypoints, walk.keypoints)
    assert np.array_equal(
        read_at_25_fps(path, axes="xy")[0].keypoints, walk.keypoints[..., [1, 0, 2]]
    )


def test_sideways_poses_with_little_motion_log_warning(tmp_path, caplog):
    read_at_25_fps(write_stgnf(tmp_path, WALK, order=(1, 0, 2)))
    assert "--axes yx" in caplog.text


CSV_VARIANTS = {
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "title and header": lambda text: "Track 1, lobby\n\nframe,x0,y0\n" + text,
    "numbered header": lambda text: ",".join(map(str, range(35))) + "\n" + text,
    "empty rows": lambda text: text.replace("\n", "\n,,,\n\n"),
    "empty last column": lambda text: text.replace("\n", ",\n"),
    "quoted": lambda text: '"' + text.replace(",", '","').replace("\n", '"\n"')[:-1],
    "newest first": lambda text: "\n".join(reversed(text.splitlines())),
}


@pytest.mark.parametrize("transform", CSV_VARIANTS.values(), ids=CSV_VARIANTS)
def test_trajectory_csv_variants_read_identically(tmp_path, transform):
    path = write_trajectories(tmp_path / "clip", WALK) / "a.csv"
    path.write_bytes(transform(path.read_text()).encode())
    assert np.array_equal(read_at_25_fps(path)[0].keypoints[..., :2], WALK.keypoints[..., :2])


ROW = ",".join(map(str, make_pose()[:, :2].ravel()))
POSE = {"keypoints": make_pose().ravel().tolist()}


@pytest.mark.parametrize("cell", ["", "0", "NaN"])
def test_joint_with_one_coordinate_is_missing(tmp_path, cell):
    (tmp_path / "a.csv").write_text(f"1,{cell},{ROW.partition(',')[2]}")
    assert read_at_25_fps(tmp_path / "a.csv")[0].keypoints[0, 0].tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("a.csv", f"1,{ROW}\n2,{ROW[:40]}", "line 2: expected 35 columns"),
        ("a.csv", f"1,{ROW}\n\n2,oops{ROW}", "line 3: 'oops300.0' is not a number"),
        ("a.csv", f"1,oops{ROW}\n2,{ROW}", "line 1: 'oops300.0' is not"),
        ("a.csv", f"1,{ROW}\n2,{ROW},7\n3,{ROW}", "line 2: expected 35 columns, found 36"),
        ("a.csv", f"1,{ROW},7,8", "found 37 columns: expected a frame"),
        ("a.csv", f"1.5,{ROW}", "expected an integer frame number, got '1.5'"),
        ("a.csv", f"1,{ROW}\n9000000000,{ROW}", "at most 5,000,000 frames"),
        ("a.csv", "just words", "found lines such as 'just words': the closest supported format"),
        ("a.json", '{"1": {"0": {"keypoints": [1, 2', "line 1, column 32: not valid JSON"),
        ("a.json", '{"1": {}, "1": {"keypoints": 1}}', "duplicate key '1'"),
        ("a.json", json.dumps([POSE | {"image_id": 1}, POSE]), "item 1: expected a frame number"),
        ("a.json", json.dumps({"7": {"1": POSE, "x": POSE}}), "item 7/x: expected a frame number"),
        ("a.json", json.dumps({"7": {"3": {"keypoints": [1] * 9}}}), "a pose has 9 numbers"),
        ("a.jsonl", '{"fps": 25}\n{"frame": 0, "poses": []}\n{"frame": 1, "po', "line 3"),
        ("a.jsonl", '{"fps": 0}\n{"frame": 0, "poses": []}', "line 1: fps"),
        ("a.jsonl", '{"fps": 25}\n{"frame": 0, "poses": [{"box": 1}]}', "line 2: item 0: found"),
        ("a.jsonl.gz", "plain text", "corrupt"),
        ("a_1.txt", "0 " + "0.5 " * 55 + "\n0 0.5 0.5", "line 2: expected a class"),
    ],
    ids=lambda value: value[:24],
)
def test_error_names_file_and_cause(tmp_path, name, content, expected_message):
    (tmp_path / name).write_text(content)
    with pytest.raises(MocodadError) as error:
        read_at_25_fps(tmp_path / name)
    assert name in str(error.value)
    assert expected_message in str(error.value)


def test_real_datasets_are_read_completely(datasets_directory):
    assert len(read_at_25_fps(datasets_directory / "walkway", split="train")) == 100
    with pytest.raises(MocodadError, match="sideways"):
        read_at_25_fps(datasets_directory / "poselift")
    clips = read_at_25_fps(datasets_directory / "poselift", axes="yx")
    assert (len(clips), sum(len(clip.keypoints) for clip in clips)) == (47, 4613)


@given(st.text('[], \n1"', max_size=9).map("[{}".format))
def test_parse_json_list_matches_json_loads(text):
    try:
        expected = json.loads(text)
    except ValueError:
        with pytest.raises(MocodadError, match=r"line \d+, column \d+: not valid JSON"):
            parse_json_list(text, Path("clip.json"))
    else:
        assert len(parse_json_list(text, Path("clip.json"))) == len(expected)
