"""The model process, which loads the checkpoint, and scores and explains windows."""

import copy
import gc
import logging
import math
import os
import pickle
import socket
import sys
import threading
import time
import timeit
from collections.abc import Callable
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import numpy as np
import torch

from mocodad.checkpoint.contents import STARTER_PATH, Checkpoint
from mocodad.errors import MocodadError
from mocodad.options import Precision, SamplerChoice
from mocodad.poses.simulator import simulate
from mocodad.poses.windows import Batch, find_windows
from mocodad.sampling.fidelity import MIN_CORRELATION, MIN_FIDELITY_WINDOWS
from mocodad.scoring.detector import Detector
from mocodad_service.inference.info import EXPLANATION_BATCH_SIZE, ModelInfo, WindowExplanation
from mocodad_service.inference.process import receive_socket, serve_calls, serve_parent


class ServedDetector:
    """The object that `ModelClient` calls. Its public methods are called by name."""

    detector: Detector

    def __init__(self, send_heartbeat: Callable[[], None]) -> None:
        self._send_heartbeat, self._max_thread_count = send_heartbeat, torch.get_num_threads()

    def load_model(
        self,
        source: Path | bytes | None,
        device: str,
        sampler: SamplerChoice,
        precision: Precision,
        worker_count: int = 1,
    ) -> tuple[ModelInfo, bytes]:
        """Load the model, and return its `ModelInfo` and the pickled checkpoint.

        A replacement process takes that pickle as its `source`, because the file may have changed.
        """
        if isinstance(source, bytes):
            checkpoint, source_name = pickle.loads(source), "in memory"
        else:
            path = source or STARTER_PATH
            checkpoint, source_name = Checkpoint.load(path), str(path)
        checkpoint.require_standard_network("served")
        self.detector = Detector(checkpoint, device=device, sampler=sampler, precision=precision)
        self._set_thread_count(window_count=1)
        detectors = [self.detector, *_load_on_other_gpus(self.detector, worker_count - 1)]
        for detector in detectors:
            detector.warm_up()
        self._worker_detectors = cycle([*detectors[1:], self.detector])
        self._test_windows = find_windows(simulate(seed=0, seconds=4).clip, checkpoint.fps)[:4]
        if not self._run_self_test():
            raise MocodadError(
                f"checkpoint {source_name} returned non-finite scores "
                f"for all {len(self._test_windows)} self-test windows"
            )
        model = _build_model_info(self.detector, self._measure_throughput())
        if sampler == "auto" and self.detector.is_slow:
            _warn_of_low_throughput(model)
        gc.freeze()
        return model, pickle.dumps(checkpoint)

    def serve_worker(self) -> None:
        """Serve a worker on the received socket, in a thread. Workers take the GPUs in turn."""
        detector = next(self._worker_detectors)

        def create_target(send_heartbeat: Callable[[], None]) -> ServedDetector:
            target = copy.copy(self)
            target.detector, target._send_heartbeat = detector, send_heartbeat
            return target

        def serve_socket(sock: socket.socket) -> None:
            try:
                with sock:
                    serve_calls(create_target, sock.makefile("rb"), sock.makefile("wb"))
            except SystemExit:  # It would end only this thread.
                os._exit(1)

        threading.Thread(target=serve_socket, args=[receive_socket()], daemon=True).start()

    def _measure_throughput(self) -> int:
        """Return the windows per second of the faster of two full batches."""
        batch = self._test_windows[np.arange(self.detector.batch_size) % len(self._test_windows)]
        self._set_thread_count(len(batch))
        seconds = min(timeit.repeat(lambda: self.detector.score_windows(batch), number=1, repeat=2))
        return math.ceil(len(batch) / seconds)

    def score_windows(self, batch: Batch) -> tuple[list[float], float]:
        """Return each window's score, or NaN where the model failed, and the elapsed seconds."""
        start_time = time.perf_counter()
        self._set_thread_count(len(batch))
        scores = self._score_with_bisection(batch, is_top_level=True)
        return scores, time.perf_counter() - start_time

    def _score_with_bisection(self, batch: Batch, *, is_top_level: bool = False) -> list[float]:
        try:
            scores = self.detector.score_windows(batch, lambda _: self._send_heartbeat())
        except Exception:
            if is_top_level:
                logging.exception("failed to score a batch", extra={"windows": len(batch)})
            scores = []
        if is_top_level and not any(map(math.isfinite, scores)) and not self._run_self_test():
            # A CUDA fault is unrecoverable within the process.
            logging.error("model self-test failed: exiting the model process")
            sys.exit(1)
        if scores or len(batch) == 1:
            return scores or [math.nan]
        # Split the batch to isolate the windows that fail, so that the others get their scores.
        middle_index = len(batch) // 2
        first_half_scores = self._score_with_bisection(batch[:middle_index])
        return first_half_scores + self._score_with_bisection(batch[middle_index:])

    def _run_self_test(self) -> bool:
        """Return whether at least one of the test windows gets a finite score."""
        with suppress(Exception):
            return any(map(math.isfinite, self.detector.score_windows(self._test_windows)))
        return False

    def explain_windows(self, batch: Batch) -> list[WindowExplanation]:
        # Pad to a fixed batch size, so that kernels are built for only one shape.
        explanation = self.detector.explain(batch[np.arange(EXPLANATION_BATCH_SIZE) % len(batch)])
        columns = explanation.future, explanation.joint_errors, explanation.scene_errors.tolist()
        return list(zip(*columns, strict=True))[: len(batch)]

    def _set_thread_count(self, window_count: int) -> None:
        """Give the distilled sampler one thread per full tile. More threads give no speed-up."""
        if self.detector.sampler == "distilled":
            tile_count = window_count // self.detector.tile_size
            torch.set_num_threads(min(max(tile_count, 1), self._max_thread_count))


def _load_on_other_gpus(detector: Detector, max_count: int) -> list[Detector]:
    """Return a copy of `detector` on each further GPU, unless the user has selected one GPU."""
    if detector.device != torch.device("cuda"):
        return []
    indices = range(1, torch.cuda.device_count())[:max_count]
    return [
        Detector(
            detector.checkpoint,
            device=f"cuda:{index}",
            sampler=detector.sampler,
            precision=detector.precision,
        )
        for index in indices
    ]


def _build_model_info(detector: Detector, windows_per_second: int) -> ModelInfo:
    checkpoint = detector.checkpoint
    return ModelInfo(
        id=detector.id,
        sampler=detector.sampler,
        precision=detector.precision,
        device=str(detector.device),
        fps=detector.fps,
        futures=len(checkpoint.noise),
        batch_size=detector.batch_size,
        windows_per_second=windows_per_second,
        scenes=[camera.name for camera in checkpoint.scenes.cameras],
        fidelity=checkpoint.fidelity,
        calibration=checkpoint.calibration,
        threshold=detector.threshold,
        recipe=checkpoint.recipe,
        origin=checkpoint.origin,
    )


def _warn_of_low_throughput(model: ModelInfo) -> None:
    cause = "it has no distilled sampler: run `mocodad distil`"
    if fidelity := model.fidelity:
        cause = (
            f"its distilled sampler has a fidelity of {fidelity.correlation:.3f} on "
            f"{fidelity.windows} windows, and needs {MIN_CORRELATION} on {MIN_FIDELITY_WINDOWS}: "
            "run `mocodad distil` with more --steps or more data"
        )
    logging.warning(
        f"checkpoint throughput is {model.windows_per_second} windows/s, enough for "
        f"{model.windows_per_second / model.fps:.1f} people at {model.fps:g} fps, because {cause}"
    )


if __name__ == "__main__":
    serve_parent(ServedDetector)
