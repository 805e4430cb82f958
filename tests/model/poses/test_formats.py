"""Round trips of a two-person clip through every supported format."""

import csv
import gzip
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mocodad import Detector
from mocodad.errors import MocodadError
from mocodad.poses.mapping import to_coco, validate_body25
from mocodad.poses.readers import read_clips
from mocodad.poses.skeleton import JOINT_NAMES
from mocodad.poses.windows import find_windows
from tests.datasets import (
    H36M_POSE,
    SKELETONS,
    convert_to_skeleton,
    make_pose,
    run_cli,
    write_stgnf,
)

SIZE = (1000, 500)
# Frame 4 is empty, and the order of the people alternates.
FRAMES = {
    n: {track: make_pose(n / 25) + np.float32([track * 60, 0, 0]) for track in (1, 7)[:: (-1) ** n]}
    for n in (1, 2, 3, *range(5, 13))
}
ROWS = [(n, track, pose) for n, people in FRAMES.items() for track, pose in people.items()]


def write_json(path, document, **options):
    path.write_text(json.dumps(document, default=np.ndarray.tolist, **options))
    return path


def write_alphapose(directory, to_idx=lambda track: track, to_image_id=lambda n: f"{n}.jpg"):
    items = [
        {
            "image_id": to_image_id(n),
            "keypoints": pose.ravel(),
            "score": 2.9,
            "box": [1, 2, 3, 4],
            "idx": to_idx(track),
        }
        for n, track, pose in ROWS
    ]
    return write_json(
        directory / "results.json", sorted(items, key=lambda item: str(item["image_id"]))
    )


def write_coco(directory):
    flagged = [(n, np.column_stack([pose[:, :2], np.full(17, 2)]).ravel()) for n, _, pose in ROWS]
    return write_json(
        directory / "a.json",
        [{"image_id": n, "keypoints": pose, "score": 1} for n, pose in flagged],
    )


def write_openpose(directory, skeleton="body25", to_person_id=lambda track: -1):
    for n in range(13):
        people = [
            {
                "person_id": [to_person_id(track)],
                "pose_keypoints_2d": convert_to_skeleton(pose, skeleton).ravel(),
            }
            for track, pose in FRAMES.get(n, {}).items()
        ]
        write_json(directory / f"cam2_{n:012}_keypoints.json", {"version": 1.3, "people": people})
    return directory


def write_mmpose(directory, name="coco", skeleton="coco"):
    frames = [
        {
            "frame_id": n,
            "instances": [
                {"keypoints": pose[:, :2], "keypoint_scores": pose[:, 2], "bbox": [[1, 2, 3, 4]]}
                for pose in (convert_to_skeleton(pose, skeleton) for pose in people.values())
            ],
        }
        for n, people in FRAMES.items()
    ]
    document = {"meta_info": {"dataset_name": name}, "instance_info": frames}
    return write_json(directory / "a.json", document, indent="\t")


def write_mmpose_images(directory):
    for n, people in FRAMES.items():
        instances = [
            {"keypoints": pose[:, :2], "keypoint_scores": pose[:, 2]} for pose in people.values()
        ]
        write_json(
            directory / f"results_{n:06}.json", {"meta_info": {}, "instance_info": instances}
        )
    return directory


def make_summary(n):
    return [
        {
            "name": "person",
            "box": {"x1": 1, "y1": 2, "x2": 3, "y2": 4},
            "track_id": track,
            "keypoints": dict(zip(("x", "y", "visible"), pose.T, strict=True)),
        }
        for track, pose in FRAMES.get(n, {}).items()
    ]


def write_summary_files(directory):
    for n in range(13):
        write_json(directory / f"{n}.json", make_summary(n), indent=2)
    return directory


def write_summary_lines(directory):
    lines = (json.dumps(make_summary(n), default=np.ndarray.tolist) for n in range(13))
    (directory / "a.jsonl").write_text("\n".join(lines))
    return directory


def write_labels(directory, make_extra_columns):
    for n, people in FRAMES.items():
        rows = [
            [0, 0.5, 0.5, 0.1, 0.2, *(pose / (*SIZE, 1)).ravel(), *make_extra_columns(track)]
            for track, pose in people.items()
        ]
        np.savetxt(directory / f"video_{n}.txt", rows, fmt="%.9g")
    return directory


def to_landmarks(pose):
    return [
        {"x": x, "y": y, "z": -0.3, "visibility": visibility}
        for x, y, visibility in (convert_to_skeleton(pose, "mediapipe") / (*SIZE, 1)).tolist()
    ]


def write_mediapipe(directory, make_frame):
    landmarks_by_frame = (
        [to_landmarks(pose) for pose in FRAMES.get(n, {}).values()] for n in range(13)
    )
    return write_json(
        directory / "a.json", [make_frame(n, people) for n, people in enumerate(landmarks_by_frame)]
    )


def write_table(
    directory,
    header,
    make_row=lambda n, track, pose: [n, track, *pose.ravel()],
    title=(),
    **dialect,
):
    with (directory / "a.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, **dialect).writerows(
            [*title, header, [], *(make_row(*row) for row in ROWS)]
        )
    return directory / "a.csv"


def write_pose_list(directory, to_keypoints):
    poses = [
        {"Frame No": n, "id": track, "keypoints": to_keypoints(pose)} for n, track, pose in ROWS
    ]
    return write_json(directory / "a.json", poses)


def write_joint_objects(directory, make_joint):
    def to_joint_objects(pose):
        return [
            make_joint(*row, name) for row, name in zip(pose.tolist(), JOINT_NAMES, strict=True)
        ]

    return write_pose_list(directory, to_joint_objects)


def write_pose_column(directory, serialise):
    def make_row(n, track, pose):
        keypoints = dict(zip(("x", "y", "visible"), pose.T.tolist(), strict=True))
        return [n, "person", 0.9, track, serialise(keypoints)]

    return write_table(
        directory, ["frame", "name", "confidence", "track_id", "keypoints"], make_row
    )


def write_array(directory):
    poses = np.full((13, 8, 17, 3), np.nan, np.float32)
    for n, track, pose in ROWS:
        poses[n, track] = pose
    np.save(directory / "a.npy", poses)
    return directory


def write_named_arrays(directory):
    frames, tracks, poses = map(np.array, zip(*ROWS, strict=True))
    metadata = {"frame_ids": frames, "track_ids": tracks}
    np.savez(
        directory / "a.npz", keypoints=poses[..., :2], scores=poses[..., 2], fps=25, **metadata
    )
    return directory


JOINT_COLUMNS = [f"{joint}_{axis}" for joint in JOINT_NAMES for axis in ("x", "y", "conf")]
TRACKED = {
    "alphapose": write_alphapose,
    "alphapose, numbered": lambda directory: write_alphapose(
        directory, lambda track: [float(track)], lambda n: n
    ),
    "ultralytics summaries": lambda directory: write_json(
        directory / "a.json", [make_summary(n) for n in range(13)]
    ),
    "ultralytics summary files": write_summary_files,
    "ultralytics summary lines": write_summary_lines,
    "ultralytics labels, id": lambda directory: write_labels(directory, lambda track: [track]),
    "ultralytics labels, conf and id": lambda directory: write_labels(
        directory, lambda track: [0.8, track]
    ),
    "table": lambda directory: write_table(directory, ["frame", "track_id", *JOINT_COLUMNS]),
    "table, from a German spreadsheet": lambda directory: write_table(
        directory,
        ["Bild", "Spur", *(name.upper() for name in JOINT_COLUMNS)],
        lambda n, track, pose: [
            str(cell).replace(".", ",") for cell in (n, float(track), *pose.ravel())
        ],
        title=[["Posen, Kamera 2"], []],
        delimiter=";",
    ),
    "table, shuffled, with a box": lambda directory: write_table(
        directory,
        [
            *("", "ID", "x1", "y1", "x2", "y2", "Frame"),
            *(f"kp{j}_{a}" for a in "yx" for j in range(17)),
        ],
        lambda n, track, pose: [0, track, 1, 2, 3, 4, n, *pose[:, 1], *pose[:, 0]],
    ),
    "table, bare headings": lambda directory: write_table(
        directory, ["frame", "person", *["x", "y", "c"] * 17]
    ),
    "table, from pandas": lambda directory: write_table(
        directory, ["", *range(53)], lambda n, track, pose: [99, n, track, *pose.ravel()]
    ),
    "table, half named": lambda directory: write_table(
        directory, ["frame", "track_id", *range(51)]
    ),
    "table, with a row ID": lambda directory: write_table(
        directory,
        ["id", "image", "subject", *JOINT_COLUMNS],
        lambda n, track, pose: [n * track, f"f{n}.jpg", track, *pose.ravel()],
    ),
    "frames with a header": lambda directory: write_json(
        directory / "a.json",
        {"fps": 25, "frames": [{"frame_idx": n, "detections": make_summary(n)} for n in FRAMES]},
    ),
    "openpose, tracked": lambda directory: write_openpose(
        directory, to_person_id=lambda track: track
    ),
    "an array": write_array,
    "named arrays": write_named_arrays,
    "ultralytics to_csv": lambda directory: write_pose_column(directory, json.dumps),
    "ultralytics to_csv, by pandas": lambda directory: write_pose_column(directory, repr),
    "joints by name": lambda directory: write_pose_list(
        directory, lambda pose: dict(zip(JOINT_NAMES[::-1], pose[::-1], strict=True))
    ),
    "joints with names": lambda directory: write_pose_list(
        directory,
        lambda pose: [
            {"name": n.upper(), "X": x, "Y": y}
            for n, (x, y, _) in zip(JOINT_NAMES, pose.tolist(), strict=True)
        ][::-1],
    ),
    "keyed by frame and track": lambda directory: write_json(
        directory / "a.json",
        {
            n: {track: {"keypoints": pose} for track, pose in people.items()}
            for n, people in FRAMES.items()
        },
    ),
    "keyed by track, with lists": lambda directory: write_json(
        directory / "a.json",
        {track: [{"frame": n, "keypoints": FRAMES[n][track]} for n in FRAMES] for track in (1, 7)},
    ),
    "a list of tracks": lambda directory: write_json(
        directory / "a.json",
        {
            "tracks": [
                {"id": track, "frames": [{"frame": n, "pose": FRAMES[n][track]} for n in FRAMES]}
                for track in (1, 7)
            ]
        },
    ),
    "people keyed by track": lambda directory: write_json(
        directory / "a.json", [{"frame": n, "people": people} for n, people in FRAMES.items()]
    ),
    "wrapped, with counts": lambda directory: write_json(
        directory / "a.json",
        {
            "frame_count": 13,
            "data": [{"num_people": 2, "people": make_summary(n)} for n in range(13)],
        },
    ),
    "table, no header": lambda directory: write_table(directory, [], delimiter="\t"),
    "table, halpe": lambda directory: write_table(
        directory,
        ["frame", "track", *(f"{axis}{j + 1}" for j in range(26) for axis in "xys")],
        lambda n, track, pose: [n, track, *convert_to_skeleton(pose, "halpe").ravel()],
    ),
}
UNTRACKED = {
    "alphapose, untracked": lambda directory: write_alphapose(directory, lambda track: [0.0]),
    "coco results": write_coco,
    "openpose body_25": write_openpose,
    "keyed by frame": lambda directory: write_json(
        directory / "a.json", {f"frame_{n}.jpg": [*people.values()] for n, people in FRAMES.items()}
    ),
    "table, per-frame indices as IDs": lambda directory: write_table(
        directory,
        ["frame", "person", *JOINT_COLUMNS],
        lambda n, track, pose: [n, [*FRAMES[n]].index(track), *pose.ravel()],
    ),
    "coco annotations, an ID each": lambda directory: write_json(
        directory / "a.json",
        [{"image_id": n, "id": i, "keypoints": pose} for i, (n, _, pose) in enumerate(ROWS)],
    ),
    "coco annotations, wrapped": lambda directory: write_json(
        directory / "a.json",
        {
            "info": {"year": 2017},
            "annotations": [
                {"num_keypoints": 17, "image_id": n, "keypoints": pose} for n, _, pose in ROWS
            ],
        },
    ),
    "parallel lists of poses and scores": lambda directory: write_json(
        directory / "a.json",
        [
            {"frame": n, "keypoints": poses[..., :2], "scores": poses[..., 2]}
            for n, poses in ((n, np.array([*people.values()])) for n, people in FRAMES.items())
        ],
    ),
    "openpose 18": lambda directory: write_openpose(directory, "openpose18"),
    "mmpose": write_mmpose,
    "mmpose wholebody": lambda directory: write_mmpose(directory, "coco_wholebody", "wholebody"),
    "ultralytics labels": lambda directory: write_labels(directory, lambda track: []),
    "ultralytics labels, conf": lambda directory: write_labels(
        directory, lambda track: [1 / track]
    ),
    "mediapipe": lambda directory: write_mediapipe(directory, lambda n, people: people),
    "mediapipe, numbered": lambda directory: write_mediapipe(
        directory, lambda n, p: {"frame": n, "pose_landmarks": p}
    ),
    "mediapipe, a person an item": lambda directory: write_json(
        directory / "a.json",
        [{"frame_number": n, "landmarks": to_landmarks(pose)} for n, _, pose in ROWS],
    ),
    "mmpose, a file an image": write_mmpose_images,
    "table, no IDs": lambda directory: write_table(
        directory, ["frame", *JOINT_COLUMNS], lambda n, track, pose: [n, *pose.ravel()]
    ),
}
WRITERS = TRACKED | UNTRACKED


@pytest.mark.parametrize("name", WRITERS)
def test_format_is_detected_and_read(tmp_path, name):
    [clip] = read_clips(WRITERS[name](tmp_path), size=SIZE)
    assert name in UNTRACKED or sorted(clip.track_ids) == ["1", "7"]
    poses_by_frame = {frame.number: frame.keypoints[..., :2] for frame in clip if frame.track_ids}
    assert (list(poses_by_frame), 4 in clip.frame_numbers) == (list(FRAMES), True)
    for number, poses in poses_by_frame.items():
        expected = [FRAMES[number][track][:, :2] for track in (1, 7)]
        np.testing.assert_allclose(poses[poses[:, 0, 0].argsort()], expected, atol=1e-3)
    # IDs are stable: every window has one person, and interpolates the empty frame.
    steps = np.diff(find_windows(clip, 25)[:].keypoints[:, :, 0, 0])
    np.testing.assert_allclose(steps, np.full((14, 5), 2), atol=1e-3)


@pytest.mark.parametrize("name", ["openpose body_25", "mediapipe", "table"])
def test_converted_file_scores_identically_without_options(tmp_path, name):
    (tmp_path / "in").mkdir()
    path, options = WRITERS[name](tmp_path / "in"), ["--fps", 15, "--width", 1000, "--height", 500]
    run_cli("convert", path, "-o", tmp_path / "out.jsonl.gz", *options)
    header = json.loads(gzip.decompress((tmp_path / "out.jsonl.gz").read_bytes()).splitlines()[0])
    assert header.keys() == {"camera", "fps", "width", "height"}
    expected, actual = (
        np.genfromtxt(
            run_cli("score", *args).stdout.splitlines()[1:], delimiter=",", usecols=(1, 2)
        )
        for args in ([path, *options], [tmp_path / "out.jsonl.gz"])
    )
    assert np.isfinite(expected[:, 1]).sum() >= 8
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_convert_writes_one_file_per_clip(tmp_path):
    for name, write in (("a", write_openpose), ("b", write_coco), ("c", write_mmpose)):
        (tmp_path / "in" / name).mkdir(parents=True)
        write(tmp_path / "in" / name)
    (tmp_path / "in/labels.csv").write_text("clip,start,end")
    assert "-o a directory" in run_cli("convert", tmp_path / "in").stderr
    assert "labels.csv" in run_cli("convert", tmp_path / "in", "-o", tmp_path / "out").stderr
    assert [clip.name for clip in read_clips(tmp_path / "out")] == ["b/a", "c/a", "cam2"]
    assert (
        "is an input"
        in run_cli("convert", tmp_path / "out/b/a.jsonl", "-o", tmp_path / "out/b").stderr
    )


def test_format_option_overrides_detection(tmp_path):
    with pytest.raises(MocodadError, match="not valid JSON"):
        read_clips(WRITERS["table"](tmp_path), format="alphapose")


def write_35_column_tables(directory, names=("monday", "tuesday")):
    directory.mkdir(parents=True)
    rows = [[n, *make_pose(n / 25)[:, :2].ravel()] for n in range(1, 9)]
    for name in names:
        np.savetxt(directory / f"{name}.csv", rows, delimiter=",")


@pytest.mark.parametrize("subdirectory", ["lobby", "trajectories/lobby", "testing/lobby"])
def test_35_column_tables_outside_paper_layout_require_format(tmp_path, subdirectory):
    write_35_column_tables(tmp_path / subdirectory)
    with pytest.raises(MocodadError, match=r"2 tables .*--format trajectories .*--format table"):
        read_clips(tmp_path)
    [clip] = read_clips(tmp_path, format="trajectories")
    assert (clip.name, clip.track_ids) == ("lobby", ("monday", "tuesday"))
    clips = read_clips(tmp_path, format="table")
    assert {clip.name: len(clip.keypoints) for clip in clips} == {"monday": 8, "tuesday": 8}


@pytest.mark.parametrize("split", ["training", "validating", "testing", "labelled"])
def test_35_column_tables_in_paper_layout_are_merged(tmp_path, split):
    write_35_column_tables(tmp_path / split / "trajectories/01-0001", names=("0001", "0002"))
    (tmp_path / "labelled/test_frame_mask").mkdir(parents=True)
    [clip] = read_clips(tmp_path / split)
    assert (clip.name, clip.track_ids) == ("01-0001", ("0001", "0002"))


@pytest.mark.parametrize(("frame_count", "people_count"), [(8, 12), (12, 8)])
def test_array_axis_zero_is_frames(tmp_path, caplog, frame_count, people_count):
    track = np.array([make_pose(n / 25) for n in range(frame_count)])
    poses = np.stack([track + np.float32([60 * i, 0, 0]) for i in range(people_count)], axis=1)
    np.save(tmp_path / "a.npy", poses)
    [clip] = read_clips(tmp_path / "a.npy")
    assert (len(clip.frame_numbers), len(clip.track_ids)) == (frame_count, people_count)
    assert np.array_equal(clip.keypoints, poses[clip.frame_indices, clip.track_indices])
    assert ("swapaxes(0, 1)" in caplog.text) == (people_count > frame_count)


@pytest.mark.parametrize("skeleton", ["body25", "body25b"])
@pytest.mark.parametrize("file_type", ["json", "csv", "npy"])
def test_25_joints_require_skeleton(tmp_path, file_type, skeleton):
    expected = np.array([make_pose(n / 25) for n in range(8)])
    poses = convert_to_skeleton(expected, skeleton)
    path = tmp_path / f"a.{file_type}"
    if file_type == "json":
        write_json(path, [{"frame": n, "keypoints": pose} for n, pose in enumerate(poses)])
    elif file_type == "csv":
        np.savetxt(path, [[n, 1, *pose.ravel()] for n, pose in enumerate(poses)], delimiter=",")
    else:
        np.save(path, poses)
    with pytest.raises(MocodadError, match=r"25 joints .*--skeleton .*body25 or body25b"):
        read_clips(path)
    assert np.array_equal(read_clips(path, skeleton=skeleton)[0].keypoints, expected)


def test_score_poses_requires_skeleton_for_25_joints():
    with pytest.raises(MocodadError, match=r"`skeleton`.*body25 or body25b"):
        Detector.load().score_poses(convert_to_skeleton(make_pose()[None], "body25"))


@pytest.mark.parametrize(
    ("metadata", "options"), [({"skeleton": "body25"}, {}), ({}, {"format": "openpose"})]
)
def test_header_or_format_declares_body25(tmp_path, metadata, options):
    poses = [{"frame": 0, "keypoints": convert_to_skeleton(make_pose(), "body25")}]
    [clip] = read_clips(write_json(tmp_path / "a.json", metadata | {"poses": poses}), **options)
    assert np.array_equal(clip.keypoints, [make_pose()])


def test_openpose_body25b_requires_skeleton(tmp_path):
    [expected] = read_clips(write_openpose(tmp_path, "body25"))
    write_openpose(tmp_path, "body25b")
    with pytest.raises(MocodadError, match=r"fit BODY_25B .*--skeleton"):
        read_clips(tmp_path)
    [actual] = read_clips(tmp_path, skeleton="body25b")
    assert np.array_equal(actual.keypoints, expected.keypoints)


@pytest.mark.parametrize("frame_count", [1, 8])
def test_keyed_frames_with_more_people_than_frames_are_not_transposed(tmp_path, frame_count):
    frames = {
        n: {track: make_pose(n / 25) + np.float32([150 * track, 0, 0]) for track in range(12)}
        for n in range(frame_count)
    }
    with pytest.raises(MocodadError, match="frame numbers or track IDs: pass --format stg-nf"):
        read_clips(write_json(tmp_path / "a.json", frames))
    poses = [
        {"frame": n, "track_id": track, "keypoints": pose}
        for n, people in frames.items()
        for track, pose in people.items()
    ]
    [clip] = read_clips(write_json(tmp_path / "a.json", poses))
    assert (len(clip.frame_numbers), len(clip.track_ids)) == (frame_count, 12)


@pytest.mark.parametrize(
    ("name", "file_format"), [("a.json", "stg-nf"), ("a_alphapose_tracked_person.json", None)]
)
@pytest.mark.parametrize(("track_count", "frame_count"), [(2, 8), (8, 3)])
def test_stgnf_outer_keys_are_always_tracks(tmp_path, name, file_format, track_count, frame_count):
    tracks = {
        track: {n: {"keypoints": make_pose(3 * n + track)} for n in range(frame_count)}
        for track in range(0, 10 * track_count, 10)
    }
    [clip] = read_clips(write_json(tmp_path / name, tracks), format=file_format)
    assert (len(clip.track_ids), len(clip.frame_numbers)) == (track_count, frame_count)


@pytest.mark.parametrize(
    ("write", "expected_message"),
    [
        (lambda directory: write_mmpose(directory, "h36m"), "'h36m' cannot be mapped"),
        (
            lambda directory: write_json(
                directory / "a.json", [{"image_id": 1, "keypoints": H36M_POSE}]
            ),
            "joints of H36M",
        ),
        (
            lambda directory: write_json(
                directory / "a.json", [{"image_id": 1, "keypoints": H36M_POSE[:14]}]
            ),
            "got 14",
        ),
        (
            lambda directory: write_table(
                directory, ["frame", "id", *(n.replace("nose", "root") for n in JOINT_COLUMNS)]
            ),
            "missing nose",
        ),
        (
            lambda directory: write_json(
                directory / "a.json", [{"frame": 1, "keypoints": [[1, 2, -0.2]] * 33}]
            ),
            "depth",
        ),
        (
            lambda directory: write_json(
                directory / "a.json", {"0.04": make_summary(1), "0.08": make_summary(2)}
            ),
            "got '0.04'",
        ),
        (
            lambda directory: write_json(
                directory / "a.json", {key: [make_summary(1), make_summary(2)] for key in "ab"}
            ),
            "several clips",
        ),
        (
            lambda directory: write_table(directory, ["step", "confidence", *JOINT_COLUMNS]),
            "a column named frame",
        ),
        (lambda directory: write_labels(directory, lambda track: [track]), "width and height"),
        (
            lambda directory: write_table(
                directory, ["frame", "id", *(n.replace("conf", "Quality") for n in JOINT_COLUMNS)]
            ),
            "'quality' besides x and y",
        ),
        (
            lambda directory: write_joint_objects(
                directory, lambda x, y, c, _: {"x": x, "y": y, "q": c}
            ),
            "'q' besides x and y",
        ),
        (
            lambda directory: write_pose_list(
                directory, lambda pose: {"x": pose[:, 0], "y": pose[:, 1], "q": pose[:, 2]}
            ),
            "'q' besides x",
        ),
        (
            lambda directory: write_table(
                directory, ["frame", "id", *JOINT_COLUMNS], lambda *_: []
            ),
            "has no poses",
        ),
        (
            lambda directory: write_json(directory / "a.json", [list(range(58))] * 9),
            "rows of 58 numbers: the closest",
        ),
        (
            lambda directory: np.save(directory / "a.npy", np.zeros((9, 5))) or directory / "a.npy",
            r"has keypoints \(9, 5\)",
        ),
        (
            lambda directory: (
                np.save(directory / "a.npy", np.array([print, 1])) or directory / "a.npy"
            ),
            "never loaded",
        ),
        (
            lambda directory: write_table(
                directory,
                ["frame", "id", "video_name", *JOINT_COLUMNS],
                lambda n, track, pose: [n, 1, track, *pose.ravel()],
            ),
            "mixes 2 clips",
        ),
    ],
)
def test_ambiguous_input_is_rejected(tmp_path, write, expected_message):
    with pytest.raises(MocodadError, match=expected_message):
        read_clips(write(tmp_path))


@pytest.mark.parametrize("separators", [",.", ".,", "\u00a0,"])
def test_thousands_separators_are_parsed(tmp_path, separators):
    def make_row(n, track, pose):
        cells = [f"{n + 1000:,}", str(track), *(f"{x:,.2f}" for x in (pose + 1000).ravel())]
        return [cell.translate(str.maketrans(",.", separators)) for cell in cells]

    [clip] = read_clips(
        write_table(tmp_path, ["frame", "id", *JOINT_COLUMNS], make_row, delimiter=";")
    )
    assert (clip.frame_numbers[-1], clip.keypoints[:, 0, 0].min()) == (1012, 1362)


@given(st.sampled_from(sorted(WRITERS)), st.floats(0, 1), st.binary(max_size=3), st.booleans())
def test_corrupt_file_is_read_or_named_in_error(
    tmp_path_factory, name, fraction, noise, is_truncated
):
    directory = tmp_path_factory.mktemp("corrupt")
    WRITERS[name](directory)
    path = max(directory.iterdir())
    content = path.read_bytes()
    offset = int(fraction * len(content))
    path.write_bytes(content[:offset] + noise + (b"" if is_truncated else content[offset + 1 :]))
    try:
        is_handled = len(read_clips(directory, size=SIZE)) >= 1
    except MocodadError as error:
        is_handled = str(directory) in str(error)
    assert is_handled


def test_score_poses_matches_score_file(tmp_path, scene):
    detector, clip = Detector.load(), scene.clip
    poses = np.full((len(clip.frame_numbers), len(clip.track_ids), 17, 3), np.nan)
    poses[clip.frame_indices, clip.track_indices] = clip.keypoints
    [expected] = detector.score_file(write_stgnf(tmp_path, clip)).values()
    for skeleton in SKELETONS:
        declared_skeleton = skeleton if skeleton.startswith("body25") else None
        keypoints = convert_to_skeleton(poses, skeleton)
        frames = detector.score_poses(keypoints, skeleton=declared_skeleton)
        scores = [frame.score for frame in frames]
        assert scores == pytest.approx([frame.score for frame in expected], abs=1e-5)


@pytest.mark.parametrize(
    ("name", "frame_count", "pose_count"),
    [
        ("alphapose-untracked.json", 529, 529),
        ("openpose_body25", 74, 551),
        ("mmpose/image.json", 1, 5),
        ("ultralytics-label.txt", 1, 2),
        ("coco-results.json", 1293, 125),
    ],
)
def test_real_tracker_files_are_read(datasets_directory, name, frame_count, pose_count):
    [clip] = read_clips(datasets_directory / "trackers" / name, size=SIZE)
    assert (len(clip.frame_numbers), len(clip.keypoints) + clip.unusable_count) == (
        frame_count,
        pose_count,
    )


def test_real_h36m_poses_are_rejected(datasets_directory, tmp_path):
    document = json.loads((datasets_directory / "trackers/mmpose/video-h36m.json").read_text())
    with pytest.raises(MocodadError, match="h36m"):
        read_clips(write_json(tmp_path / "named.json", document))
    for frame in document["instance_info"]:
        for instance in frame["instances"]:
            instance["keypoints"] = 300 + 100 * np.array(instance["keypoints"])[:, [0, 2]]
    with pytest.raises(MocodadError, match="H36M"):
        read_clips(write_json(tmp_path / "bare.json", document["instance_info"]))


@pytest.mark.slow
def test_real_coco_poses_are_not_detected_as_h36m(datasets_directory):
    clips = read_clips(datasets_directory / "poselift", axes="yx", split="train")
    poses = np.concatenate([clip.keypoints for clip in clips])
    assert all(len(to_coco(pose[None])) == 1 for pose in poses)


def test_truncated_gzip_document_is_rejected(tmp_path):
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(write_coco(tmp_path).read_bytes())[:-200])
    with pytest.raises(MocodadError, match="is corrupt"):
        read_clips(tmp_path / "a.json.gz")


def test_declared_fps_and_track_id_zero_are_kept(tmp_path):
    frames = [
        {"frame": 0, "people": [{"person_id": [0], "pose_keypoints_2d": make_pose().ravel()}]}
    ]
    [clip] = read_clips(write_json(tmp_path / "a.json", {"fps": 50, "frames": frames}))
    assert (clip.fps, clip.track_ids) == (50, ("0",))


@pytest.mark.parametrize("values_per_joint", [2, 3])
@pytest.mark.parametrize("missing_count", [1, 2, 4])
@pytest.mark.parametrize("start_frame", [0, 9])
@pytest.mark.parametrize("has_ids", [True, False])
def test_headerless_table_with_missing_last_joints(
    tmp_path, values_per_joint, missing_count, start_frame, has_ids
):
    def make_row(n, track, pose):
        visible_count = 17 - missing_count * (n >= start_frame)
        return [
            n,
            *[track][:has_ids],
            *pose[:visible_count, :values_per_joint].ravel(),
            *[""] * (17 - visible_count) * values_per_joint,
        ]

    [clip] = read_clips(
        write_table(tmp_path, [], lambda n, track, pose: make_row(n, track, pose + 0.25)),
        format="table",
    )
    actual = clip.keypoints[clip.keypoints[:, 0, 0].argsort(), :13, :2]
    expected = [FRAMES[n][track][:13, :2] + 0.25 for track in (1, 7) for n in FRAMES]
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_ambiguous_empty_columns_are_rejected(tmp_path):
    with pytest.raises(MocodadError, match="53 filled columns of 56 fit two"):
        read_clips(
            write_table(tmp_path, [], lambda n, track, pose: [n, track, *pose.ravel(), "", "", ""])
        )


@pytest.mark.parametrize("list_size", [2, 5, 22])
@pytest.mark.parametrize("is_jsonl", [False, True])
def test_declared_frame_numbers_override_list_indices(tmp_path, list_size, is_jsonl):
    poses = [{"frame": n, "track_id": track, "keypoints": pose.tolist()} for n, track, pose in ROWS]
    lists = [poses[start : start + list_size] for start in range(0, len(poses), list_size)] + [
        [],
        None,
    ]
    text = "\n".join(map(json.dumps, lists)) if is_jsonl else json.dumps(lists)
    (tmp_path / "a.json").write_text(text)
    [clip] = read_clips(tmp_path / "a.json")
    assert sorted(clip.frame_numbers[clip.frame_indices]) == [n for n, _, _ in ROWS]


@pytest.mark.parametrize("is_track_major", [False, True])
@pytest.mark.parametrize("tracks", [(7,), (1, 7)])
def test_frame_number_reset_restarts_tracks(tmp_path, tracks, is_track_major):
    rows = [[n, track, *pose.ravel()] for n, track, pose in ROWS if track in tracks]
    rows.sort(key=lambda row: row[is_track_major])
    np.savetxt(tmp_path / "a.csv", rows * 3, delimiter=",")
    [clip] = read_clips(tmp_path / "a.csv")
    assert (clip.frame_numbers.tolist(), len(clip.track_ids)) == ([*range(1, 13)] * 3, len(tracks))
    assert len(find_windows(clip, 25)) == 3 * 7 * len(tracks)


def test_restart_is_detected_with_different_first_frame(tmp_path, caplog):
    rows = [[n, track, *pose.ravel()] for n, track, pose in ROWS]
    np.savetxt(tmp_path / "a.csv", rows[9:] + rows, delimiter=",")
    [clip] = read_clips(tmp_path / "a.csv")
    assert (len(clip.keypoints), "restart 1 time" in caplog.text) == (2 * 22 - 9, True)


def test_track_major_rows_without_ids_share_frames(tmp_path):
    rows = [[n, *pose.ravel()] for n, _, pose in sorted(ROWS, key=lambda row: row[1])]
    np.savetxt(tmp_path / "a.csv", rows, delimiter=",")
    [clip] = read_clips(tmp_path / "a.csv")
    assert (len(clip.keypoints), clip.frame_numbers.tolist()) == (len(ROWS), [*range(1, 13)])


@given(st.permutations(ROWS))
def test_shuffled_poses_form_one_run(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("shuffled") / "a.jsonl"
    poses = ({"image_id": n, "idx": track, "keypoints": pose.tolist()} for n, track, pose in rows)
    path.write_text("\n".join(["null", *map(json.dumps, poses)]))
    [clip] = read_clips(path)
    assert (len(clip.keypoints), clip.frame_numbers.tolist()) == (len(ROWS), [*range(13)])


@pytest.mark.parametrize("joint", [None, {"x": None, "y": None}])
def test_mediapipe_nulls_are_missing_joints_and_empty_frames(tmp_path, joint):
    frames = [None] * 7000 + [
        [joint, *to_landmarks(make_pose())[1:]],
        None,
        to_landmarks(make_pose()),
    ]
    [clip] = read_clips(write_json(tmp_path / "a.json", frames), size=SIZE)
    assert (clip.frame_indices.tolist(), (clip.keypoints[:, 0, 2] > 0).tolist()) == (
        [7000, 7002],
        [False, True],
    )


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_directory_reports_skipped_files_and_rejects_non_utf8_poses(tmp_path, caplog, encoding):
    text = write_table(tmp_path, ["frame", "id", *JOINT_COLUMNS], title=[["Café"]]).read_text(
        "utf-8-sig"
    )
    (tmp_path / "notes.txt").write_text("Café", encoding)
    (tmp_path / "failed.json").touch()
    assert len(read_clips(tmp_path)) == 1
    assert "notes.txt" in caplog.text
    assert "failed.json" in caplog.text
    (tmp_path / "b.csv").write_text(text, encoding)
    with pytest.raises(MocodadError, match=r"b\.csv is not UTF-8"):
        read_clips(tmp_path)


def test_duplicate_frame_file_is_rejected(tmp_path):
    original = max(write_openpose(tmp_path).iterdir())
    original.with_stem(f"{original.stem} - Copy").write_bytes(original.read_bytes())
    with pytest.raises(MocodadError, match="are both frame 12"):
        read_clips(tmp_path)


@pytest.mark.parametrize("synonym", ["prob", "Probability", "likelihood", "score", "vis"])
def test_confidence_synonyms_are_recognised(tmp_path, synonym):
    writers = (
        lambda directory: write_table(
            directory, ["frame", "id", *(name.replace("conf", synonym) for name in JOINT_COLUMNS)]
        ),
        lambda directory: write_joint_objects(
            directory, lambda x, y, c, _: {"x": x, "y": y, "z": 5.0, synonym: c}
        ),
        lambda directory: write_pose_list(
            directory, lambda pose: {"x": pose[:, 0], "y": pose[:, 1], synonym: pose[:, 2]}
        ),
    )
    for write in writers:
        assert (read_clips(write(tmp_path))[0].keypoints[..., 2] == np.float32(0.9)).all()


TIME_FORMATTERS = {
    "time": lambda seconds: seconds,
    "Timestamp (ms)": lambda seconds: round(1000 * seconds),
    "timestamp": lambda seconds: round(1.8e18 + 1e9 * seconds),
    "t": lambda seconds: f"0:00:{seconds:06.3f}",
    "frame_time": lambda seconds: f"2027-01-02T09:14:{seconds:06.3f}",
}


@pytest.mark.parametrize("name", TIME_FORMATTERS)
@pytest.mark.parametrize("kind", ["table", "table with no frames", "list", "lines", "poses"])
def test_timestamp_unit_is_inferred(tmp_path, name, kind):
    def get_seconds(n):
        return n / 10 + 0.2 * (n > 8)

    if kind.startswith("table"):
        columns = slice(kind != "table", None)
        header = ["frame", name, "id", *JOINT_COLUMNS][columns]
        path = write_table(
            tmp_path,
            header,
            lambda n, track, pose: [n, TIME_FORMATTERS[name](get_seconds(n)), track, *pose.ravel()][
                columns
            ],
        )
    else:
        frames = [
            {"frame": n, name: TIME_FORMATTERS[name](get_seconds(n)), "poses": make_summary(n)}
            for n in FRAMES
        ]
        if kind == "poses":
            frames = [
                {name: TIME_FORMATTERS[name](get_seconds(n)), "id": track, "keypoints": pose}
                for n, track, pose in ROWS
            ]
        lines = (json.dumps(frame, default=np.ndarray.tolist) for frame in frames)
        text = "\n".join(lines) if kind == "lines" else f"[{','.join(lines)}]"
        path = tmp_path / "a.json"
        path.write_text(text)
    [clip] = read_clips(path)
    times = clip.times[np.unique(clip.frame_indices)]
    np.testing.assert_allclose(np.diff(times), np.diff([*map(get_seconds, FRAMES)]), atol=1e-5)


def test_unparsable_timestamps_log_warning(tmp_path, caplog):
    path = write_table(
        tmp_path,
        ["frame", "time", *JOINT_COLUMNS],
        lambda n, track, pose: [n, "noon", *pose.ravel()],
    )
    assert (read_clips(path)[0].fps, "no frame rate" in caplog.text) == (25, True)


def test_real_body25_poses_are_not_detected_as_body25b(datasets_directory):
    for path in (datasets_directory / "trackers/openpose_body25").glob("*.json"):
        for person in json.loads(path.read_text())["people"]:
            validate_body25(np.float32(person["pose_keypoints_2d"]).reshape(1, 25, 3))


def test_masks_apply_to_trajectories_with_header_and_non_coco_skeleton(datasets_directory):
    result = run_cli("evaluate", datasets_directory / "cases/masks-ignored", "--skeleton", "body25")
    assert ("AUC" in result.stdout, "no labels" in result.stderr) == (True, False)


@pytest.mark.parametrize("wrap", [lambda poses: poses, lambda poses: {"fps": 25, "poses": poses}])
def test_flat_list_is_track_or_frame_by_continuity(tmp_path, wrap):
    walk = [{"keypoints": make_pose(n / 25)} for n in range(9)]
    crowd = [{"keypoints": make_pose() + np.float32([n * 150, 0, 0])} for n in range(9)]
    for name, poses in (("walk", walk), ("crowd", crowd)):
        for number in (1, 2):
            write_json(tmp_path / f"{name}_{number}.json", wrap(poses))
    frames_by_clip = {
        clip.name: clip.frame_numbers[clip.frame_indices].tolist() for clip in read_clips(tmp_path)
    }
    assert frames_by_clip == {"crowd": [1, 2] * 9, "walk_1": [*range(9)], "walk_2": [*range(9)]}


def test_keyed_tracks_may_outnumber_frames(tmp_path):
    tracks = {
        track: {n: {"keypoints": make_pose(n / 25) + 9 * track} for n in range(8)}
        for track in range(20)
    }
    [clip] = read_clips(write_json(tmp_path / "a.json", tracks))
    assert (len(clip.track_ids), len(clip.frame_numbers)) == (20, 8)


def test_adjacent_people_are_not_read_as_one_track(tmp_path):
    row = [make_pose() + np.float32([n * 30, 0, 0]) for n in range(9)]
    [clip] = read_clips(write_json(tmp_path / "a.json", [row] * 12))
    assert (len(clip.track_ids), len(clip.frame_numbers)) == (9, 12)
