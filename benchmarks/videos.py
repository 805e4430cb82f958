"""Counts the falls that an estimator finds in real videos, and in harder copies of them.

python -m benchmarks.videos VIDEOS --estimator NAME --weights FILE

VIDEOS has MP4 files, and a labels.csv that lists those with a fall. Every second frame is used.
"""

import csv
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import av
import numpy as np
import typer

from benchmarks.timing import measure_median_seconds
from mocodad.evaluation.incidents import find_incidents
from mocodad.incidents.offline import make_model_spec
from mocodad.poses.readers import read_clips
from mocodad.poses.windows import find_windows
from mocodad.scoring.detector import Detector
from mocodad_service.cli.video import EstimatorChoice, Weights
from mocodad_service.video.estimators import Estimator, PoseRequest, load_estimator
from mocodad_service.video.files import write_poses
from mocodad_service.video.frames import Pixels
from mocodad_service.video.sources import open_video

FPS = 12
DIM_GAIN, DIM_NOISE_LEVELS = 0.58, 8


def read_images(path: Path) -> list[Pixels]:
    with open_video(str(path)) as video:
        return [frame.to_pixels(1280) for frame in video.iter_frames()][::2]


def write_video(path: Path, images: list[Pixels]) -> Path:
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FPS)
        stream.codec_context.height, stream.codec_context.width, _ = images[0].shape
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "bgr24")))
        container.mux(stream.encode(None))
    return path


def dim_images(images: Iterable[Pixels]) -> list[Pixels]:
    rng = np.random.default_rng(0)
    greys = (rng.normal(DIM_GAIN * image.mean(axis=2), DIM_NOISE_LEVELS) for image in images)
    return [np.dstack([grey.clip(0, 255).astype(np.uint8)] * 3) for grey in greys]


def join_images(left: list[Pixels], right: list[Pixels]) -> list[Pixels]:
    return [np.hstack(pair) for pair in zip(left, right, strict=False)]


def count_falls(images: list[Pixels], estimator: Estimator, detector: Detector) -> int:
    with TemporaryDirectory() as directory:
        poses_path = Path(directory, "clip.jsonl")
        with open_video(str(write_video(Path(directory, "clip.mp4"), images))) as video:
            write_poses(video, poses_path, estimator, lambda *_: None)
        [clip] = read_clips(poses_path, axes="xy")
    windows = find_windows(clip, detector.fps)
    model = make_model_spec(detector)
    [[incidents]] = find_incidents(model, [[(windows, detector.score_windows(windows))]])
    return sum(incident.kind == "fall" for incident in incidents)


def main(videos: Path, estimator: EstimatorChoice = "rtmo", weights: Weights = None) -> None:
    model, detector = load_estimator(estimator, weights, "auto"), Detector.load()
    with (videos / "labels.csv").open() as file:
        clips = [read_images(videos / f"{row['clip']}.mp4") for row in csv.DictReader(file)]
    bystander = read_images(max(videos.glob("*.mp4"), key=lambda path: path.stat().st_size))
    copies = {
        "as they are": clips,
        "dim": list(map(dim_images, clips)),
        "dim, not enhanced": list(map(dim_images, clips)),
        "beside someone who does not fall": [join_images(bystander, clip) for clip in clips],
    }
    for name, videos_images in copies.items():
        disable_enhancement = patch("mocodad_service.video.finder.enhance_image", lambda x: x)
        with disable_enhancement if "not enhanced" in name else nullcontext():
            counts = [count_falls(images, model, detector) for images in videos_images]
        print(f"{name}: a fall in {np.count_nonzero(counts)} of {len(counts)} videos", flush=True)
    for size in (1, 2, 8):
        requests = [PoseRequest(clips[0][-1], str(index)) for index in range(size)]
        seconds = measure_median_seconds(lambda: model.estimate_poses(requests))  # noqa: B023
        print(f"batches of {size}: {1000 * seconds / size:.1f} ms a frame")


if __name__ == "__main__":
    typer.run(main)
