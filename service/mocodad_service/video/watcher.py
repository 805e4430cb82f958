"""`mocodad watch`: each camera decodes on its own thread, and all share one estimator, round-robin.

A camera buffers only its newest frame. When the estimator is slow, every camera's frame rate drops
equally, and no camera lags.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from queue import Empty, SimpleQueue

from mocodad.errors import MocodadError
from mocodad.poses.clip import NO_POSES
from mocodad_service.video.camera import ServerEndpoint, WatchedCamera
from mocodad_service.video.config import CameraConfig
from mocodad_service.video.estimators import Estimator

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_REPORT_INTERVAL_SECONDS = 5.0
_UPLOAD_TIMEOUT_SECONDS = 3

type Configs = dict[str, CameraConfig]


class Watcher:
    """Watches several cameras, until they have all ended or `stop_event` is set.

    A camera that fails does not stop the others.
    """

    def __init__(
        self, estimator: Estimator, server: ServerEndpoint, stop_event: threading.Event
    ) -> None:
        self._estimator, self._server, self._stop_event = estimator, server, stop_event
        self._ready_queue = SimpleQueue[WatchedCamera]()
        self._cameras: dict[str, WatchedCamera] = {}
        self._active_cameras: set[WatchedCamera] = set()

    def run(
        self, configs: Configs, poll_configs: Callable[[], Configs | None] = lambda: None
    ) -> None:
        """`poll_configs` returns new configurations, or None if there are none."""
        self._apply_configs(configs)
        poll_time = report_time = time.monotonic()
        busy_seconds = 0.0
        try:
            while self._active_cameras and not self._stop_event.is_set():
                cameras = self._wait_for_frames()
                start_time = time.monotonic()
                self._process_frames(cameras)
                now = time.monotonic()
                busy_seconds += now - start_time
                if now >= poll_time + _POLL_SECONDS:
                    poll_time = now
                    self._poll_cameras()
                    if new_configs := poll_configs():
                        self._apply_configs(new_configs)
                if (seconds := now - report_time) > _REPORT_INTERVAL_SECONDS:
                    for camera in self._active_cameras:
                        camera.report_rate(seconds, is_busy=busy_seconds > seconds / 2)
                    report_time, busy_seconds = now, 0
        finally:
            self._stop_cameras()
        if errors := [
            f"{name}: {camera.error}" for name, camera in self._cameras.items() if camera.error
        ]:
            raise MocodadError("; ".join(errors))

    def _apply_configs(self, configs: Configs) -> None:
        """Stop and start only the cameras that differ from `configs`, or that have failed."""
        for name, camera in list(self._cameras.items()):
            if configs.get(name) != camera.config or (camera.is_finished and camera.error):
                logger.info("stopping the camera", extra={"camera": name})
                self._cameras.pop(name).stop()
                self._active_cameras.discard(camera)
                if name not in configs:
                    logger.warning(
                        "the server reports the camera as offline until it is removed in Settings",
                        extra={"camera": name},
                    )
        for name, config in configs.items():
            if name not in self._cameras:
                self._cameras[name] = WatchedCamera(
                    name, config, self._server, self._ready_queue.put
                )
                self._active_cameras.add(self._cameras[name])

    def _wait_for_frames(self) -> list[WatchedCamera]:
        cameras: list[WatchedCamera] = []
        with suppress(Empty):
            while len(cameras) < self._estimator.batch_size:
                cameras.append(self._ready_queue.get(block=not cameras, timeout=_POLL_SECONDS))
        return cameras

    def _process_frames(self, cameras: list[WatchedCamera]) -> None:
        """Estimate the poses in each camera's newest frame, and send them."""
        with ExitStack() as stack:
            frames, requests = {}, {}
            for camera in cameras:
                stack.callback(camera.release_frame)
                with self._isolate_failure(camera):
                    if frame := camera.take_frame():
                        if request := camera.finder.build_request(frame):
                            frames[camera], requests[camera] = frame, request
                        else:
                            camera.send_poses(frame, NO_POSES)
            if not requests:
                return
            with self._isolate_failure(*requests):
                results = self._estimator.estimate_poses(list(requests.values()))
                for (camera, frame), poses in zip(frames.items(), results, strict=True):
                    with self._isolate_failure(camera):
                        camera.send_poses(frame, camera.finder.convert_poses(poses))

    @contextmanager
    def _isolate_failure(self, *cameras: WatchedCamera) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            for camera in () if self._stop_event.is_set() else cameras:
                camera.report_failure(error)

    def _poll_cameras(self) -> None:
        for camera in list(self._active_cameras):
            is_finished = camera.is_finished  # Before the replies, so that none is missed.
            camera.read_replies()
            if is_finished:
                self._active_cameras.remove(camera)
                if camera.error and self._active_cameras:
                    fields = {"camera": camera.name, "reason": camera.error}
                    logger.error("camera stopped on an error", extra=fields)

    def _stop_cameras(self) -> None:
        deadline = time.monotonic() + _UPLOAD_TIMEOUT_SECONDS
        for camera in self._cameras.values():
            camera.stop()
            if camera.uploader:
                camera.uploader.idle_event.wait(deadline - time.monotonic())
