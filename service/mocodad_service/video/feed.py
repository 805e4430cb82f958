"""Reads one video source in real time, with rate limiting and reconnection."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from mocodad.poses.skeleton import ImageSize
from mocodad_service.backoff import ExponentialBackoff
from mocodad_service.video.clock import CaptureClock
from mocodad_service.video.config import CameraConfig
from mocodad_service.video.errors import SourceError
from mocodad_service.video.frames import THUMBNAIL_SIDE_PIXELS, VideoFrame
from mocodad_service.video.reader import PacketHistory, VideoReader
from mocodad_service.video.sources import is_file, open_video

logger = logging.getLogger(__name__)

_INITIAL_RETRY_SECONDS = 0.5
_MAX_RETRY_SECONDS = 15.0
# A live source is reopened, which discards its backlog, when decoding lags by more than this.
_MAX_LAG_SECONDS = 10
# An address of one picture is requested at this rate, which loses no falls or fights.
_MAX_POLL_FPS = 10
# A picture that does not change is passed on this often, so that its camera stays online.
_MAX_REPEAT_SECONDS = 1
_MIN_SIZE_SECONDS = 1


class VideoFeed:
    """Reads a source. A file plays in real time, and a live source is reopened whenever it fails.

    Across reconnections, frames' numbers continue, and no frame comes twice. Their times are Unix
    times. They keep the first size that is not a placeholder's, so that zones stay in place.
    """

    def __init__(self, name: str, config: CameraConfig, stop_event: threading.Event) -> None:
        self.fps = config.max_fps
        self._log_fields = {"camera": name}
        self._config, self._source = config, config.source.get_secret_value()
        self._stop_event = stop_event
        self._created_at = time.monotonic()
        self._clock, self._frame_count = CaptureClock(), 0
        self._history: PacketHistory = {}
        self._is_connected = False
        self._last_image = 0, 0.0
        self._size: ImageSize | None = None
        # These are in feed time: seconds since `_created_at`.
        self._frame_time = self._next_due_time = self._size_time = -1.0

    def run(
        self, on_frame: Callable[[VideoFrame], None], on_disconnect: Callable[[], None]
    ) -> None:
        """Pass frames to `on_frame` until a recording ends or `stop_event` is set.

        `on_disconnect` is called before each reconnection. Only a file raises an error.
        """
        backoff = ExponentialBackoff(_INITIAL_RETRY_SECONDS, _MAX_RETRY_SECONDS)
        while not self._stop_event.is_set():
            try:
                self._read_source(on_frame)
                return
            except Exception as error:
                if is_file(self._source):
                    raise
                # Another error's message could quote the address.
                reason = str(error) if isinstance(error, SourceError) else type(error).__name__
            if self._is_connected:
                backoff.reset_delay()
            self._is_connected, retry_delay = False, backoff.get_next_delay()
            fields = self._log_fields | {"reason": reason, "seconds": retry_delay}
            logger.warning("video source unavailable: retrying", extra=fields)
            on_disconnect()
            self._stop_event.wait(retry_delay)

    def _read_source(self, on_frame: Callable[[VideoFrame], None]) -> None:
        """Open the source, or poll it if it is a picture, until it ends or is stopped."""
        history = None if is_file(self._source) else self._history
        while True:
            open_time, previous_count = time.monotonic(), self._frame_count
            with open_video(self._source, self._config, self._config.fps) as video:
                self.fps = min(_MAX_POLL_FPS if video.is_image else video.fps, self._config.max_fps)
                for frame in self._iter_paced_frames(video, history):
                    if not self._is_connected:
                        logger.info(
                            "watching", extra=self._log_fields | {"fps": round(self.fps, 1)}
                        )
                    self._is_connected = True
                    if not (video.is_image and self._is_duplicate_image(frame)):
                        on_frame(frame)
            if video.is_recorded or self._stop_event.is_set():
                return
            if not video.is_image or self._frame_count == previous_count:
                raise SourceError("the stream ended")
            self._stop_event.wait(open_time + 1 / self.fps - time.monotonic())

    def _is_duplicate_image(self, frame: VideoFrame) -> bool:
        """A camera may renew its picture less often than it is polled."""
        checksum, (last_checksum, last_time) = frame.compute_checksum(), self._last_image
        if checksum == last_checksum and frame.time < last_time + _MAX_REPEAT_SECONDS:
            return True
        self._last_image = checksum, frame.time
        return False

    def _iter_paced_frames(
        self, video: VideoReader, history: PacketHistory | None
    ) -> Iterator[VideoFrame]:
        """Yield the video's frames, none before its due time, at up to `max_fps`."""
        # The video's time 0, on the monotonic clock and in feed time.
        clock_origin = feed_origin = None
        for frame in video.iter_frames(history):
            now = time.monotonic()
            if clock_origin is None or feed_origin is None:
                clock_origin = now
                feed_origin = max(now - self._created_at, self._frame_time + 0.5 / self.fps)
            seconds_until_due = clock_origin + frame.time - now
            # Wait at most a second, so that a jump in the timestamps does not stall the feed.
            clock_origin -= max(seconds_until_due - 1, 0)
            if self._stop_event.wait(min(seconds_until_due, 1) if video.is_paced else 0):
                return
            if not video.is_recorded and seconds_until_due < -_MAX_LAG_SECONDS:
                raise SourceError(
                    f"decoding lags by over {_MAX_LAG_SECONDS} s: use a lower-resolution stream"
                )
            size = self._select_size(frame.size, feed_origin + frame.time)
            number, self._frame_count = self._frame_count, self._frame_count + 1
            self._frame_time = feed_origin + frame.time
            # Accept a frame up to half a frame interval early, so that jitter drops none.
            tolerance = 0.5 / (self.fps if video.is_image else video.fps)
            if self._frame_time >= self._next_due_time - tolerance:
                due_time = max(self._next_due_time, self._frame_time - tolerance)
                self._next_due_time = due_time + 1 / self._config.max_fps
                capture_time = self._clock.convert_time(self._frame_time, time.time())
                yield replace(frame, number=number, time=capture_time, size=size)

    def _select_size(self, size: ImageSize, frame_time: float) -> ImageSize:
        """A size is a placeholder's if it was brief, or is smaller than a thumbnail."""
        if self._size is None or (
            size != self._size
            and (
                self._frame_time < self._size_time + _MIN_SIZE_SECONDS
                or max(self._size) <= THUMBNAIL_SIDE_PIXELS
            )
        ):
            self._size, self._size_time = size, frame_time
        return self._size
