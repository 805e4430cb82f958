"""Compares the recogniser's time with the model's, for cameras with ten people at 25 fps."""

import time
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.timing import measure_median_seconds
from mocodad.incidents import recognition
from mocodad.incidents import session as session_module
from mocodad.incidents.session import ModelSpec, Session, replay_frames
from mocodad.incidents.table import TrackTable
from mocodad.poses.simulator import simulate
from mocodad.poses.windows import find_windows
from mocodad.scoring.detector import Detector

PEOPLE_COUNT = 10
FPS = 25
TICK_COUNT = 250


def main() -> None:
    torch.set_num_threads(1)
    detector = Detector.load(device="cpu")
    clip = simulate(seed=0, seconds=20, people=PEOPLE_COUNT).clip
    model = ModelSpec("", FPS, 1)
    windows = find_windows(clip, FPS)[:]
    frames = list(clip)
    run_recogniser = recognition.recognise_actions
    durations: list[float] = []

    def time_recogniser(*arguments: Any) -> None:
        start_time = time.perf_counter()
        run_recogniser(*arguments)
        durations.append(time.perf_counter() - start_time)

    for camera_count in (1, 4, 25):
        table = TrackTable()
        sessions = [Session(table, model) for _ in range(camera_count)]
        batch = windows[: PEOPLE_COUNT * camera_count]
        durations.clear()
        with patch.object(session_module, "recognise_actions", time_recogniser):
            for tick in range(TICK_COUNT):
                # Each camera has a different offset into the clip.
                replay_frames(
                    model,
                    [
                        (session, frames[tick + offset], {})
                        for offset, session in enumerate(sessions)
                    ],
                )
        recogniser_seconds = sum(durations) / TICK_COUNT
        model_seconds = measure_median_seconds(partial(detector.score_windows, batch))
        overhead = recogniser_seconds / model_seconds
        print(f"{camera_count} cameras a tick: the recogniser adds {overhead:.0%} to the model")


if __name__ == "__main__":
    main()
