"""Profiles the CPU time and memory growth of `mocodad watch`.

python -m benchmarks.watch VIDEO [--minutes 30] [--estimator mediapipe]

The video is looped as one camera, which streams to a server in another process.
"""

import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import av
import psutil
import typer

from mocodad_service.bench.launch import launch_server
from mocodad_service.cli.video import EstimatorChoice, Weights
from mocodad_service.video.camera import ServerEndpoint
from mocodad_service.video.config import validate_config
from mocodad_service.video.estimators import load_estimator
from mocodad_service.video.frames import VideoFrame
from mocodad_service.video.reader import VideoReader
from mocodad_service.video.watcher import Watcher


def write_looped_video(video: Path, output_path: Path, minutes: float) -> Path:
    """Remux `video` repeatedly into `output_path`, until it lasts at least `minutes`."""
    with av.open(output_path, "w") as output:
        with av.open(video) as source:
            stream = output.add_stream_from_template(source.streams.video[0])
        elapsed_seconds = 0.0
        while elapsed_seconds < 60 * minutes:
            with av.open(video) as source:
                for packet in source.demux(video=0):
                    if packet.pts is not None and packet.dts is not None and packet.time_base:
                        offset = round(elapsed_seconds / packet.time_base)
                        packet.pts, packet.dts = packet.pts + offset, packet.dts + offset
                        packet.stream = stream
                        output.mux(packet)
                elapsed_seconds += (source.duration or 0) / av.time_base
    return output_path


def main(
    video: Path,
    minutes: float = 30,
    estimator: EstimatorChoice = "mediapipe",
    weights: Weights = None,
) -> None:
    """All times are CPU times. Native threads that Python did not start count as estimator time."""
    stage_seconds = {"decoding": 0.0, "estimator": 0.0}
    process = psutil.Process()

    def wrap_with_timer(stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call_with_timer(*arguments: Any) -> Any:
            start_time = time.thread_time()
            result = function(*arguments)
            stage_seconds[stage] += time.thread_time() - start_time
            return result

        return call_with_timer

    def iter_timed_frames(
        self: VideoReader, history: None, iter_frames: Any = VideoReader._decode_frames
    ) -> Iterator[av.VideoFrame]:
        frames = iter_frames(self, history)
        timed_next = wrap_with_timer("decoding", next)
        return iter(lambda: timed_next(frames, None), None)

    def get_python_cpu_seconds() -> float:
        python_thread_ids = {thread.native_id for thread in threading.enumerate()}
        threads = [thread for thread in process.threads() if thread.id in python_thread_ids]
        return float(sum(thread.user_time + thread.system_time for thread in threads))

    model = load_estimator(estimator, weights, "auto")
    estimate_poses = wrap_with_timer("estimator", model.estimate_poses)
    with (
        TemporaryDirectory() as directory,
        launch_server(Path(directory)) as server,
        patch.object(model, "estimate_poses", estimate_poses),
        patch.object(VideoReader, "_decode_frames", iter_timed_frames),
        patch.object(VideoFrame, "to_pixels", wrap_with_timer("decoding", VideoFrame.to_pixels)),
    ):
        source = write_looped_video(video, Path(directory, "looped.mkv"), minutes + 1)
        cameras = validate_config(
            {"cameras": {"looped": {"source": str(source), "snapshots": True}}}
        )
        stop_event = threading.Event()
        watcher = Watcher(model, ServerEndpoint(server.url, None), stop_event)
        initial_python_seconds = get_python_cpu_seconds()
        initial_total_seconds = time.process_time()
        watcher_thread = threading.Thread(target=watcher.run, args=[cameras])
        watcher_thread.start()
        memory_samples = []
        for _ in range(6):
            time.sleep(10 * minutes)
            memory_samples.append(f"{process.memory_info().rss / 2**20:.0f}")
        python_seconds = get_python_cpu_seconds() - initial_python_seconds
        other_seconds = python_seconds - sum(stage_seconds.values())
        total_seconds = time.process_time() - initial_total_seconds
        stop_event.set()
        watcher_thread.join()
    decoding_share = stage_seconds["decoding"] / total_seconds
    print(f"MiB after each sixth of {minutes:g} minutes: {', '.join(memory_samples)}")
    print(f"Of {total_seconds:.0f} s, decoding took {decoding_share:.1%}")
    print(f"All but decoding and the estimator took {other_seconds / total_seconds:.1%}")


if __name__ == "__main__":
    typer.run(main)
