"""One watched camera: its reader thread, its newest frame, and its connection to the server."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from mocodad.errors import MocodadError
from mocodad.options import MIN_FPS
from mocodad.poses.skeleton import Floats, ImageSize
from mocodad_service.client import Camera
from mocodad_service.client.http import fetch_json
from mocodad_service.protocol.summaries import END_REASON_PHRASES
from mocodad_service.video.config import CameraConfig
from mocodad_service.video.feed import VideoFeed
from mocodad_service.video.finder import PoseFinder
from mocodad_service.video.frames import VideoFrame
from mocodad_service.video.problems import ImageMonitor, RateMonitor
from mocodad_service.video.snapshots import SnapshotUploader

logger = logging.getLogger(__name__)

# The processed fraction of frames is logged when it has changed by this factor since the last log.
_REPORT_CHANGE_FACTOR = 1.3
_MIN_ERROR_LOG_INTERVAL_SECONDS = 60
# A camera that has given no frame for this long after the start is reported offline.
_FIRST_FRAME_TIMEOUT_SECONDS = 5


@dataclass(frozen=True, slots=True)
class ServerEndpoint:
    url: str
    token: str | None = field(repr=False)


class WatchedCamera:
    """Its reader thread calls `on_ready` when it has a frame. The watcher's thread does the rest.

    Attributes:
        error: What has stopped it, or has kept all of its frames from being analysed.
        is_finished: Its source has ended, and its last frame has been answered.
    """

    def __init__(
        self,
        name: str,
        config: CameraConfig,
        server: ServerEndpoint,
        on_ready: Callable[[WatchedCamera], None],
    ) -> None:
        self.name, self.config, self._server, self._on_ready = name, config, server, on_ready
        self.error: Exception | None = None
        self.is_finished = False
        self.finder = PoseFinder(name, config.min_confidence)
        self.uploader = (
            SnapshotUploader(name, server.url, server.token) if config.snapshots else None
        )
        self._stop_event, self._condition = threading.Event(), threading.Condition()
        self._feed = VideoFeed(name, config, self._stop_event)
        self._image_monitor, self._rate_monitor = ImageMonitor(), RateMonitor(config.max_fps)
        self._client: Camera | None = None
        self._client_size: ImageSize | None = None
        self._newest_frame: VideoFrame | None = None
        self._is_processing = self._is_registered = False
        self._start_time, self._next_error_log_time = time.monotonic(), 0.0
        # Frame counts since the last call of `report_rate`.
        self._received_count = self._processed_count = 0
        self._reported_fraction = 1.0
        threading.Thread(target=self._read_feed, name=name, daemon=True).start()

    def _read_feed(self) -> None:
        try:
            self._feed.run(self._store_frame, self._register_camera)
            with self._condition:
                self._condition.wait_for(lambda: not (self._newest_frame or self._is_processing))
            if self._client and not self._stop_event.is_set():
                self._client.close()
        except Exception as error:
            self.error = self.error or error
        self.is_finished = True

    def _store_frame(self, frame: VideoFrame) -> None:
        self._image_monitor.add_frame(frame)
        self._is_registered = True
        with self._condition:
            is_queued, self._newest_frame = self._newest_frame is not None, frame
            self._received_count += 1
        if not is_queued:
            self._on_ready(self)

    def _register_camera(self) -> None:
        """Make the server report a camera that has never given a frame as offline."""
        is_late = time.monotonic() > self._start_time + _FIRST_FRAME_TIMEOUT_SECONDS
        if is_late and not self._is_registered:
            with suppress(MocodadError):
                path = f"/cameras/{quote(self.name, safe='')}/registration"
                fetch_json(self._server.url, path, self._server.token, "PUT")
                self._is_registered = True

    def take_frame(self) -> VideoFrame | None:
        """Return the newest frame. The caller must then call `release_frame`."""
        with self._condition:
            frame, self._newest_frame, self._is_processing = self._newest_frame, None, True
        return None if self._stop_event.is_set() else frame

    def release_frame(self) -> None:
        with self._condition:
            self._is_processing = False
            self._condition.notify_all()

    def send_poses(self, frame: VideoFrame, poses: Floats) -> None:
        if self.uploader:
            self.uploader.add_frame(frame, is_empty=not len(poses))
        rate_problems = self._rate_monitor.add_time(frame.time)
        problems = self._image_monitor.problems or rate_problems
        self._processed_count += 1
        try:
            client = self._connect_client(frame.size)
            client.send(poses, frame=frame.number, time=frame.time, problems=problems)
            self.error = None
        except MocodadError as error:  # The client retries whatever a retry can fix.
            self.error = error
            self.stop()
        self.read_replies()

    def _connect_client(self, size: ImageSize) -> Camera:
        if self._client is None or size != self._client_size:
            if self._client:
                self._client.disconnect()
            self._client, self._client_size = (
                Camera(
                    self._server.url,
                    self.name,
                    fps=self._feed.fps,
                    width=size[0],
                    height=size[1],
                    associate=True,
                    token=self._server.token,
                    retry=True,
                ),
                size,
            )
        return self._client

    def report_failure(self, error: Exception) -> None:
        """Log that a frame was skipped. If that goes on, the server reports the camera offline."""
        self.error = self.error if self._client else error
        if time.monotonic() >= self._next_error_log_time:
            self._next_error_log_time = time.monotonic() + _MIN_ERROR_LOG_INTERVAL_SECONDS
            logger.error("skipping a frame", extra={"camera": self.name, "reason": error})

    def read_replies(self) -> None:
        for reply in self._client.replies() if self._client else ():
            if self.uploader:
                self.uploader.handle_reply(reply)
            for incident in reply.get("incidents", ()):
                change = _describe_change(incident, is_flush="frame" not in reply)
                print(f"{self.name}: {incident['kind']} {change}", flush=True)

    def stop(self) -> None:
        """Disconnect without a flush, so that open incidents do not end as if the video had."""
        self._stop_event.set()
        if self._client:
            self._client.disconnect()

    def report_rate(self, seconds: float, *, is_busy: bool) -> None:
        """Log a change in the fraction of this camera's frames that the estimator processes.

        Skipped frames count only if the estimator `is_busy`. Otherwise they arrived in a burst.
        """
        with self._condition:
            processed_count, received_count = self._processed_count, self._received_count
            self._processed_count = self._received_count = 0
        if not received_count or time.monotonic() < self._start_time + seconds:
            return
        fraction = (processed_count + 1) / (received_count + 1) if is_busy else 1
        processed_fps = processed_count / seconds
        received_fps = received_count / seconds
        fields = {"camera": self.name, "fps": round(processed_fps, 1), "of": round(received_fps, 1)}
        if fraction * _REPORT_CHANGE_FACTOR < 1 and processed_fps < MIN_FPS:
            logger.error(
                "estimator too slow: nothing is detected under %g fps", MIN_FPS, extra=fields
            )
        elif fraction * _REPORT_CHANGE_FACTOR < self._reported_fraction:
            logger.warning("estimator overloaded: the frame rate has decreased", extra=fields)
        elif fraction > self._reported_fraction * _REPORT_CHANGE_FACTOR:
            logger.info("estimator recovering: the frame rate has increased", extra=fields)
        else:
            return
        self._reported_fraction = fraction


def _describe_change(incident: dict[str, Any], *, is_flush: bool) -> str:
    if incident["state"] == "open":
        return "began"
    if is_flush and incident["end_reason"] == "restarted":
        return "was still going on when the video ended"
    return END_REASON_PHRASES[incident["end_reason"]]
