"""Runs an estimator in a process of its own, and replaces that process if it crashes or hangs."""

import multiprocessing
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, wait
from typing import Self

from mocodad.errors import MocodadError
from mocodad.poses.skeleton import Floats
from mocodad_service.signals import register_stop_handler
from mocodad_service.video.estimators import Estimator, PoseRequest

_TIMEOUT_SECONDS = 15
# The first call may also download weights, and initialise a GPU.
_FIRST_TIMEOUT_SECONDS = 900
_POLL_SECONDS = 0.2
# After this many errors in a row, the cause is probably the process's state, as after a CUDA fault.
_MAX_CONSECUTIVE_ERRORS = 25

_process_estimator: Estimator


class EstimatorError(MocodadError):
    """One call has failed. A later one may succeed."""


class SupervisedEstimator(Estimator):
    """Runs the result of `load_estimator`. Setting `stop_event` makes a pending call fail."""

    def __init__(self, load_estimator: Callable[[], Estimator]) -> None:
        self.stop_event, self._load_estimator = threading.Event(), load_estimator
        self._executor: ProcessPoolExecutor | None = None
        self._error_count, self._timeout_seconds = 0, 0.0

    def __enter__(self) -> Self:
        try:
            self._start_process()
        except BaseException:
            self._kill_process()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._kill_process()

    def estimate_poses(self, requests: Sequence[PoseRequest]) -> list[Floats]:
        try:
            if self._executor is None:
                self._start_process()
            poses = self._call_process(_estimate_in_process, requests)
        except EstimatorError:
            self._kill_process()
            raise
        except Exception as error:
            self._error_count += 1
            if self._error_count % _MAX_CONSECUTIVE_ERRORS == 0:
                self._kill_process()
            raise EstimatorError(f"the estimator failed: {error!r:.300}") from None
        self._error_count = 0
        return poses

    def _start_process(self) -> None:
        self._executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._timeout_seconds = _FIRST_TIMEOUT_SECONDS
        try:
            self.batch_size = self._call_process(_load_in_process, self._load_estimator)
        except MocodadError as error:
            raise EstimatorError(str(error)) from None
        self._timeout_seconds = _TIMEOUT_SECONDS

    def _call_process[A, T](self, function: Callable[[A], T], argument: A) -> T:
        assert self._executor is not None
        try:
            future = self._executor.submit(function, argument)
            for _ in range(round(self._timeout_seconds / _POLL_SECONDS)):
                if wait([future], _POLL_SECONDS).done:
                    return future.result()
                if self.stop_event.is_set():
                    break
        except BrokenExecutor:
            raise EstimatorError("the estimator's process has crashed") from None
        raise EstimatorError(f"the estimator has not responded for {self._timeout_seconds:g} s")

    def _kill_process(self) -> None:
        if self._executor:
            self._executor.kill_workers()
        self._executor = None


def _load_in_process(load_estimator: Callable[[], Estimator]) -> int:
    global _process_estimator
    register_stop_handler(lambda *_: None)  # The parent decides when this process stops.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _process_estimator = load_estimator()
    return _process_estimator.batch_size


def _estimate_in_process(requests: Sequence[PoseRequest]) -> list[Floats]:
    return _process_estimator.estimate_poses(requests)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
