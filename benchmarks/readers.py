"""Time and peak memory of reading one long clip in each format, with ID assignment. Linux only."""

import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import typer
from pydantic_core import to_json

from mocodad.poses.simulator import IMAGE_SIZE, simulate
from mocodad.poses.skeleton import JOINT_NAMES

type Pose = list[list[float]]
type Frames = Iterator[tuple[int, dict[int, Pose]]]

READ_SCRIPT = f"""
import sys
from mocodad.poses.readers import read_clips
print(len(read_clips(sys.argv[1], size={IMAGE_SIZE})[0].keypoints))
"""


def generate_frames(pose_count: int, people_count: int) -> Frames:
    """Yield each frame's number and its poses by track ID, rounded to three decimals."""
    scene = []
    for frame in simulate(seed=0, seconds=40, people=people_count).clip:
        poses = frame.keypoints.astype(float).round(3).tolist()
        scene.append(dict(zip(map(int, frame.track_ids), poses, strict=True)))
    for frame_number in range(pose_count // people_count):
        repetition, index = divmod(frame_number, len(scene))
        people = {1000 * repetition + track: pose for track, pose in scene[index].items()}
        yield frame_number + 1, people


def flatten_pose(pose: Pose, values_per_joint: int = 3) -> list[float]:
    return [value for joint in pose for value in joint[:values_per_joint]]


def format_row(*cells: object) -> str:
    return to_json(cells)[1:-1].decode() + "\n"


def write_jsonl(directory: Path, frames: Frames) -> None:
    with (directory / "clip.jsonl").open("wb") as file:
        for frame_number, people in frames:
            poses = [{"track_id": track, "keypoints": pose} for track, pose in people.items()]
            file.write(to_json({"frame": frame_number, "poses": poses}) + b"\n")


def write_table(directory: Path, frames: Frames) -> None:
    with (directory / "clip.csv").open("w") as file:
        joint_columns = (f"{joint}_{axis}" for joint in JOINT_NAMES for axis in "xyc")
        file.write(format_row("frame", "id", *joint_columns))
        for frame_number, people in frames:
            file.writelines(
                format_row(frame_number, track, *flatten_pose(pose))
                for track, pose in people.items()
            )


def write_trajectories(directory: Path, frames: Frames) -> None:
    tracks = defaultdict(list)
    for frame_number, people in frames:
        for track, pose in people.items():
            tracks[track].append(format_row(frame_number, *flatten_pose(pose, 2)))
    clip_directory = directory / "testing/trajectories/clip"
    clip_directory.mkdir(parents=True)
    for track, rows in tracks.items():
        (clip_directory / f"{track}.csv").write_text("".join(rows))


def write_stgnf(directory: Path, frames: Frames) -> None:
    tracks: dict[int, dict[int, object]] = defaultdict(dict)
    for frame_number, people in frames:
        for track, pose in people.items():
            tracks[track][frame_number] = {"keypoints": flatten_pose(pose)}
    (directory / "clip.json").write_bytes(to_json(tracks))


def write_alphapose(directory: Path, frames: Frames) -> None:
    items = (
        {
            "image_id": f"{frame_number}.jpg",
            "keypoints": flatten_pose(pose),
            "score": 2.9,
            "idx": [0.0],
        }
        for frame_number, people in frames
        for pose in people.values()
    )
    (directory / "clip.json").write_bytes(to_json(items))


def write_mmpose(directory: Path, frames: Frames) -> None:
    def to_instance(pose: Pose) -> object:
        return {
            "keypoints": [joint[:2] for joint in pose],
            "keypoint_scores": [joint[2] for joint in pose],
        }

    instance_info = (
        {"frame_id": n, "instances": map(to_instance, people.values())} for n, people in frames
    )
    (directory / "clip.json").write_bytes(to_json({"instance_info": instance_info}))


def write_openpose(directory: Path, frames: Frames) -> None:
    """Write BODY_25 poses whose six foot joints are missing."""
    order = [0, 5, 6, 8, 10, 5, 7, 9, 11, 12, 14, 16, 11, 13, 15, 2, 1, 4, 3]
    for frame_number, people in frames:
        poses = (
            flatten_pose([pose[joint] for joint in order]) + [0] * 18 for pose in people.values()
        )
        document = {"people": [{"person_id": [-1], "pose_keypoints_2d": pose} for pose in poses]}
        (directory / f"clip_{frame_number:012}_keypoints.json").write_bytes(to_json(document))


def write_mediapipe(directory: Path, frames: Frames) -> None:
    face = [0, 1, 1, 1, 2, 2, 2, 3, 4, 0, 0]
    arms, hands = [*range(5, 11)], [9, 10] * 3
    legs, feet = [*range(11, 17)], [15, 16] * 2
    order = face + arms + hands + legs + feet

    def to_landmarks(pose: Pose) -> object:
        joints = (pose[joint] for joint in order)
        return [{"x": x, "y": y, "z": 0.1, "visibility": visibility} for x, y, visibility in joints]

    document = (list(map(to_landmarks, people.values())) for _, people in frames)
    (directory / "clip.json").write_bytes(to_json(document))


def write_ultralytics(directory: Path, frames: Frames) -> None:
    for frame_number, people in frames:
        rows = (
            format_row(0, 0.5, 0.5, 0.1, 0.2, *flatten_pose(pose), track)
            for track, pose in people.items()
        )
        (directory / f"clip_{frame_number}.txt").write_text("".join(rows).replace(",", " "))


WRITERS: dict[str, Callable[[Path, Frames], None]] = {
    "jsonl": write_jsonl,
    "table": write_table,
    "trajectories": write_trajectories,
    "stg-nf": write_stgnf,
    "alphapose": write_alphapose,
    "mmpose": write_mmpose,
    "openpose": write_openpose,
    "mediapipe": write_mediapipe,
    "ultralytics": write_ultralytics,
}


def write_poses(name: str, directory: Path, pose_count: int, people_count: int = 10) -> None:
    """Write a clip in another process, since children inherit this one's peak memory."""
    writer_pid = os.fork()
    if writer_pid == 0:
        WRITERS[name](directory, generate_frames(pose_count, people_count))
        os._exit(0)
    os.waitpid(writer_pid, 0)


def main(poses: int = 1_000_000, people: int = 10, only: str | None = None) -> None:
    for name in only.split(",") if only else WRITERS:
        with TemporaryDirectory() as directory:
            write_poses(name, Path(directory), poses, people)
            start_time = time.perf_counter()
            process = subprocess.Popen(
                [sys.executable, "-c", READ_SCRIPT, directory], stdout=subprocess.PIPE
            )
            _, process.returncode, usage = os.wait4(process.pid, 0)
            seconds, pose_count = time.perf_counter() - start_time, int(process.communicate()[0])
            peak_gigabytes = usage.ru_maxrss / 1e6
            print(f"{name:<14}{pose_count:>10,} poses{seconds:>7.1f} s{peak_gigabytes:>7.2f} GB")


if __name__ == "__main__":
    typer.run(main)
