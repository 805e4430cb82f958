"""Imperfect tracker output gives the same expected result in streams, files and `/score`."""

import json
from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from mocodad.evaluation.labels import read_masks
from mocodad.evaluation.metrics import compute_roc_metrics, compute_timelines
from mocodad.options import ReaderOptions
from mocodad.poses.readers import read_sources
from mocodad.poses.readers.sources import find_sources
from mocodad.poses.sides import swap_sides
from mocodad.poses.simulator import simulate
from mocodad.poses.windows import find_windows
from mocodad.scoring.detector import Detector
from mocodad_service.protocol.messages import serialize_frame_score
from tests.datasets import H36M_POSE, SKELETONS, assert_same_scores, convert_to_skeleton
from tests.service.harness import get_final_scores

WALK_KEYPOINTS = simulate(seed=4, seconds=4, people=1).clip.keypoints
CAMERA_COUNTER = count()


def make_walk_pose(index, track_id=1, x_offset=0, joints=None):
    """Return pose `index` of the walk. `joints` maps joint indices to replacement values."""
    keypoints = (WALK_KEYPOINTS[index] + np.float32([x_offset, 0, 0])).tolist()
    for joint_index, joint in (joints or {}).items():
        keypoints[joint_index] = joint
    return {"track_id": track_id, "keypoints": keypoints}


def make_walk_messages(make_poses=lambda n: [make_walk_pose(n)], frame_numbers=range(12)):
    return [{"frame": n, "poses": make_poses(n)} for n in frame_numbers]


@pytest.fixture
def score_messages(server, detector, tmp_path):
    """A function that streams messages, and returns their final frame scores and warning codes.

    It also asserts that a file with the same messages gets the same scores.
    """

    def score_stream_and_file(messages, **parameters):
        with server.connect_camera(f"messy-{next(CAMERA_COUNTER)}", **parameters) as camera:
            replies = camera.request_replies([*messages, {"flush": True}])
        lines = [{"camera": "a"} | parameters, *messages]
        path = tmp_path / "a.jsonl"
        path.write_text("\n".join(map(json.dumps, lines)))
        frames = get_final_scores(replies)
        assert_same_scores(frames, list(map(serialize_frame_score, detector.score_file(path)["a"])))
        return frames, {warning for reply in replies for warning in reply.get("warnings", ())}

    return score_stream_and_file


def get_track_scores(frames, track_id="1"):
    return [frame["actors"].get(track_id) for frame in frames]


@pytest.fixture
def clean_scores(score_messages):
    """The scores of the unmodified walk's first 12 frames."""
    frames, _ = score_messages(make_walk_messages())
    return get_track_scores(frames)


def post_tracks(server, *tracks, **parameters):
    """Return the response of `/score` to `tracks`, each a list of poses that starts at frame 0."""
    entries = [
        {
            "track_id": poses[0].get("track_id"),
            "start_frame": 0,
            "keypoints": [pose["keypoints"] for pose in poses],
        }
        for poses in tracks
    ]
    return server.http.post("/score", content=json.dumps({"windows": entries, **parameters})).json()


@pytest.mark.parametrize(
    "joint", [[0, 0, 0.45], [-1, -1], None, [np.nan, np.nan], [900, 9, 0.01], [None, 5]]
)
def test_missing_joint_does_not_make_walk_anomalous(score_messages, clean_scores, server, joint):
    poses = [make_walk_pose(n, joints={9: joint}) for n in range(12)]
    frames, _ = score_messages(make_walk_messages(lambda n: [poses[n]]))
    assert get_track_scores(frames) == pytest.approx(clean_scores, rel=0.35)
    assert_same_scores(post_tracks(server, poses)["frames"], frames)


@pytest.mark.parametrize("joints", [dict.fromkeys(range(3, 17)), dict.fromkeys(range(17), (9, 9))])
def test_unusable_pose_is_skipped_and_others_are_scored(score_messages, clean_scores, joints):
    frames, _ = score_messages(
        make_walk_messages(lambda n: [make_walk_pose(n, 2, joints=joints), make_walk_pose(n)])
    )
    assert get_track_scores(frames) == pytest.approx(clean_scores, abs=1e-4)
    assert get_track_scores(frames, "2") == [None] * 12


@pytest.mark.parametrize("confidence", [1.11, np.nan])
def test_negative_coordinates_and_invalid_confidences_are_accepted(
    score_messages, clean_scores, confidence
):
    def make_off_image_poses(n):
        return [
            {
                "track_id": 1,
                "keypoints": [[x - 2000, y, confidence] for x, y, _ in WALK_KEYPOINTS[n].tolist()],
            }
        ]

    frames, _ = score_messages(make_walk_messages(make_off_image_poses), width=640, height=360)
    assert get_track_scores(frames) == pytest.approx(clean_scores, abs=1e-3)


@pytest.mark.parametrize("track_id", ["absent", None, -1, -1.0, 2**64 - 1, float(2**64 - 1)])
def test_pose_without_id_is_skipped_with_warning(score_messages, server, track_id):
    def make_untracked_pose(n):
        return (
            {"keypoints": make_walk_pose(n)["keypoints"]}
            if track_id == "absent"
            else make_walk_pose(n, track_id)
        )

    frames, warnings = score_messages(
        make_walk_messages(lambda n: [make_untracked_pose(n), make_walk_pose(n, 0, 300)])
    )
    assert warnings == {"untracked_poses"}
    assert [list(frame["actors"]) for frame in frames] == [["0"]] * 12
    reply = post_tracks(
        server,
        [make_untracked_pose(n) for n in range(12)],
        [make_walk_pose(n, 0, 300) for n in range(12)],
    )
    assert reply["warnings"] == ["untracked_poses"]
    assert_same_scores(reply["frames"], frames)


def test_int_float_and_string_ids_are_one_track(score_messages, clean_scores):
    frames, _ = score_messages(
        make_walk_messages(lambda n: [make_walk_pose(n, [7, 7.0, "7"][n % 3])])
    )
    assert get_track_scores(frames, "7") == pytest.approx(clean_scores, abs=1e-4)


def test_duplicate_id_keeps_nearer_pose(score_messages, clean_scores):
    def make_poses(n):
        return (
            [make_walk_pose(n, x_offset=40), make_walk_pose(n)][:: (-1) ** n]
            if n in (4, 5, 6)
            else [make_walk_pose(n)]
        )

    frames, warnings = score_messages(make_walk_messages(make_poses))
    assert get_track_scores(frames) == pytest.approx(clean_scores, abs=1e-4)
    assert warnings == {"repeated_id"}


def test_conflicting_entries_for_one_id_give_warning(server):
    poses = [make_walk_pose(n) for n in range(6)]
    shifted_poses = [make_walk_pose(n, x_offset=40) for n in range(6)]
    assert post_tracks(server, poses, poses)["warnings"] == []
    assert post_tracks(server, poses, shifted_poses)["warnings"] == ["repeated_id"]


def test_id_switch_restarts_track(score_messages, clean_scores, server):
    poses = [make_walk_pose(n, x_offset=400 * (n >= 6)) for n in range(12)]
    frames, _ = score_messages(make_walk_messages(lambda n: [poses[n]]))
    assert max(get_track_scores(frames)) <= max(clean_scores) + 1e-4
    assert [window["end_frame"] for window in post_tracks(server, poses)["windows"]] == [5, 11]


def test_short_gap_is_bridged_on_every_route(score_messages, clean_scores, server):
    visible_frames = (1, 2, 3, 7, 8, 9)
    frames, _ = score_messages(
        make_walk_messages(lambda n: [make_walk_pose(n)] * (n in visible_frames))
    )
    expected = [clean_scores[n] if n in visible_frames[1:] else None for n in range(12)]
    assert get_track_scores(frames) == pytest.approx(expected, abs=0.03)
    entries = [
        {"track_id": 1, "start_frame": n, "keypoints": WALK_KEYPOINTS[n : n + 3].tolist()}
        for n in (7, 1)
    ]
    response = server.http.post("/score", json={"windows": entries}).json()
    assert_same_scores(response["frames"], [frames[n] for n in visible_frames])


def test_association_keeps_id_across_missed_detections(score_messages):
    messages = make_walk_messages(
        lambda n: [{"keypoints": WALK_KEYPOINTS[n].tolist()}] * (n % 6 < 3), range(24)
    )
    frames, _ = score_messages(messages, associate=True)
    assert {track_id for frame in frames for track_id in frame["actors"]} == {"f0p0"}


def test_left_right_swap_does_not_change_scores(score_messages, clean_scores):
    def make_poses(n):
        swapped = swap_sides(WALK_KEYPOINTS[n], np.arange(8) >= (0 if n == 3 else 5))
        return [
            {"track_id": 1, "keypoints": (swapped if n in (3, 8) else WALK_KEYPOINTS[n]).tolist()}
        ]

    frames, _ = score_messages(make_walk_messages(make_poses))
    assert get_track_scores(frames) == pytest.approx(clean_scores, abs=1e-4)


def test_repeated_frames_score_as_lower_frame_rate(score_messages):
    low_rate_frames = score_messages(make_walk_messages(frame_numbers=range(0, 40, 5)))[0]
    repeated_frames = score_messages(
        make_walk_messages(lambda n: [make_walk_pose(n - n % 5)], range(40))
    )[0]
    assert get_track_scores(repeated_frames)[9::5][-1] == pytest.approx(
        get_track_scores(low_rate_frames)[-1], abs=1e-4
    )
    assert max(get_track_scores(repeated_frames)) == pytest.approx(
        max(get_track_scores(low_rate_frames)[1:]), abs=1e-4
    )


@pytest.mark.parametrize(
    ("get_time", "warning"),
    [
        (lambda n: 7, "time_stuck"),
        (lambda n: 40 * n, "time_in_milliseconds"),
        (lambda n: n, "frames_too_far_apart"),
    ],
)
def test_invalid_timestamps_give_warning(score_messages, clean_scores, get_time, warning):
    frames, warnings = score_messages(
        [message | {"time": get_time(message["frame"])} for message in make_walk_messages()]
    )
    assert warnings - {"tracks_restarted"} == {warning}
    assert get_track_scores(frames) == (
        pytest.approx(clean_scores, abs=1e-4) if get_time(1) == 7 else [None] * 12
    )


def test_two_fps_with_jitter_is_scored(score_messages):
    messages = [
        {"frame": n, "time": n / 2 + n % 2 / 200, "poses": [make_walk_pose(12 * n)]}
        for n in range(8)
    ]
    assert None not in get_track_scores(score_messages(messages, fps=2)[0])[1:]


def test_camera_pan_gives_warning(score_messages, server):
    poses = [make_walk_pose(n, x_offset=12 * min(max(n - 50, 0), 30)) for n in range(100)]
    assert score_messages(make_walk_messages(lambda n: [poses[n]], range(100)))[1] == {
        "camera_moving"
    }
    assert post_tracks(server, poses)["warnings"] == ["camera_moving"]


@pytest.mark.parametrize("frame_numbers", [range(0, 40, 2), [n for n in range(40) if n % 7 != 3]])
def test_stream_with_skipped_frames_is_scored(score_messages, frame_numbers):
    frames, warnings = score_messages(make_walk_messages(frame_numbers=frame_numbers))
    assert None not in get_track_scores(frames)[1:]
    assert warnings == set()


def test_file_with_every_second_frame_is_scored(detector, tmp_path):
    detections = [
        {"image_id": n, "idx": 1, "keypoints": WALK_KEYPOINTS[n].tolist()} for n in range(1, 40, 2)
    ]
    (tmp_path / "a.json").write_text(json.dumps(detections[:8] + detections[9:]))
    frames = detector.score_file(tmp_path / "a.json")["a"]
    assert [frame.frame for frame in frames if frame.score is None] == [0, 1, 17]


def test_variable_frame_rate_is_scored(score_messages):
    pose_indices = np.cumsum([2, 2, 3, 2, 3, 3, 2, 2, 3, 3, 3, 2]).tolist()
    messages = [
        {"frame": n, "time": index / 25, "poses": [make_walk_pose(index)]}
        for n, index in enumerate(pose_indices)
    ]
    assert None not in get_track_scores(score_messages(messages)[0])[1:]


def test_tracker_restart_resets_tracks(score_messages, clean_scores):
    frames, warnings = score_messages(
        make_walk_messages(frame_numbers=range(20, 32)) + make_walk_messages()
    )
    assert get_track_scores(frames)[12:] == pytest.approx(clean_scores, abs=1e-4)
    assert warnings == {"tracks_restarted"}


def test_stream_recovers_from_outlier_frame_number(score_messages):
    messages = make_walk_messages(frame_numbers=range(20))
    messages[8]["frame"] = 10**9
    assert [score is None for score in get_track_scores(score_messages(messages)[0])] == [
        n == 8 for n in range(20)
    ]


def test_tracks_are_isolated_between_cameras(server, clean_scores):
    other_messages = make_walk_messages(lambda n: [make_walk_pose(n + 50)])
    replies = []
    with server.connect_camera("one") as camera, server.connect_camera("other") as other_camera:
        for message, other_message in zip(make_walk_messages(), other_messages, strict=True):
            replies.append(camera.request_reply(message))
            other_camera.request_reply(other_message)
    assert get_track_scores(get_final_scores(replies)) == pytest.approx(clean_scores[:7], abs=1e-4)


def test_new_id_in_every_frame_gives_warning(score_messages):
    frames, warnings = score_messages(make_walk_messages(lambda n: [make_walk_pose(n, n)]))
    assert ({frame["score"] for frame in frames}, warnings) == ({None}, {"tracks_too_short"})


@pytest.mark.parametrize("scale", [0.5, 3])
def test_scores_are_independent_of_resolution(score_messages, clean_scores, scale):
    frames, _ = score_messages(
        make_walk_messages(
            lambda n: [
                {"track_id": 1, "keypoints": (WALK_KEYPOINTS[n] * (scale, scale, 1)).tolist()}
            ]
        )
    )
    assert get_track_scores(frames) == pytest.approx(clean_scores, rel=0.02)


def test_normalised_coordinates_require_image_size(score_messages, clean_scores, server):
    poses = [
        {"track_id": 1, "keypoints": (WALK_KEYPOINTS[n] / (1280, 200, 1)).tolist()}
        for n in range(12)
    ]
    frames, _ = score_messages(make_walk_messages(lambda n: [poses[n]]), width=1280, height=200)
    assert get_track_scores(frames) == pytest.approx(clean_scores, abs=1e-4)
    assert "width and height" in post_tracks(server, poses)["error"]["message"]


@pytest.mark.parametrize("skeleton", SKELETONS)
def test_other_skeletons_are_mapped(score_messages, clean_scores, server, skeleton):
    poses = [
        {"track_id": 1, "keypoints": convert_to_skeleton(WALK_KEYPOINTS[n], skeleton).tolist()}
        for n in range(12)
    ]
    # Two skeletons have 25 joints, so those cannot be inferred from the joint count.
    parameters = {"skeleton": skeleton} if skeleton.startswith("body25") else {}
    frames, _ = score_messages(make_walk_messages(lambda n: [poses[n]]), **parameters)
    assert get_track_scores(frames) == pytest.approx(clean_scores, abs=1e-4)
    assert_same_scores(post_tracks(server, poses, skeleton=skeleton)["frames"], frames)


def test_h36m_skeleton_is_rejected(server):
    pose = {"track_id": 1, "keypoints": H36M_POSE.tolist()}
    assert "H36M" in post_tracks(server, [pose] * 6)["error"]["message"]
    error = post_tracks(server, [pose] * 6, skeleton="h36m")["error"]
    assert "'h36m' cannot be mapped" in error["message"]
    with server.connect_camera("h36m") as camera:
        assert "H36M" in camera.request_reply({"frame": 0, "poses": [pose]})["error"]["message"]


@pytest.mark.slow
def test_stream_association_matches_file_association(score_messages, scene, detector):
    messages = []
    for frame in scene.clip:
        # Reverse the poses of odd frames, so that their order does not identify the tracks.
        keypoints = frame.keypoints[:: (-1) ** frame.number].tolist()
        messages.append(
            {"frame": frame.number, "poses": [{"keypoints": pose} for pose in keypoints]}
        )
    frames, warnings = score_messages(messages, associate=True)
    expected = [frame.score for frame in detector.score_clip(scene.clip)]
    assert np.isclose([frame["score"] for frame in frames], expected, atol=1e-4).mean() > 0.9
    assert warnings <= {"tracks_too_short"}


@pytest.mark.slow
def test_walkway_auc_holds_without_track_ids(datasets_directory, starter):
    detector = Detector(starter)
    sources = find_sources(datasets_directory / "walkway", "validation")
    tracked_clips = list(read_sources(sources, ReaderOptions(), 25, print))
    untracked_clips = []
    for source in sources:
        detections = source.read_detections(ReaderOptions())
        detections = replace(detections, ids=[""] * len(detections.ids))
        untracked_clips.append(detections.to_clip("", ReaderOptions(), 25)[0])
    labels = read_masks(sources, tracked_clips)

    def compute_auc(clips):
        clip_windows = [find_windows(clip, 25) for clip in clips]
        scored = [(windows, detector.score_windows(windows)) for windows in clip_windows]
        return compute_roc_metrics(compute_timelines(scored, labels)["final"], labels).auc

    assert compute_auc(untracked_clips) > compute_auc(tracked_clips) - 0.02
