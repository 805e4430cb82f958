"""Uploads a camera's images: a snapshot for each incident, and the zone editor's background."""

import io
import logging
import math
import threading
from collections import deque
from typing import Any
from urllib.parse import quote

from PIL import Image

from mocodad.errors import MocodadError
from mocodad_service.client.http import fetch_json
from mocodad_service.protocol.limits import BACKGROUND_TTL_SECONDS, MAX_IMAGE_BYTES
from mocodad_service.video.frames import VideoFrame

logger = logging.getLogger(__name__)

_MAX_SIDE_PIXELS = 960
# Of the frames whose replies are pending, the newest are all kept. Of the older ones, one in each
# interval is kept as a JPEG, for as long as the client's backlog lasts at 25 fps.
_MAX_RECENT_FRAMES = 8
_ARCHIVE_INTERVAL_SECONDS = 1
_MAX_ARCHIVED_FRAMES = 400
_MAX_QUEUED_UPLOADS = 16


def to_jpeg(frame: VideoFrame) -> bytes:
    image = Image.fromarray(frame.to_pixels(_MAX_SIDE_PIXELS, "rgb24"))
    while True:
        file = io.BytesIO()
        image.save(file, "JPEG", quality=70)
        if file.tell() <= MAX_IMAGE_BYTES:
            return file.getvalue()
        image = image.reduce(2)


class SnapshotUploader:
    """Uploads one camera's images in order, on a thread, so that pose estimation does not block."""

    def __init__(self, name: str, url: str, token: str | None) -> None:
        self._name, self._url, self._token = name, url, token
        self._log_fields = {"camera": name}
        self._recent_frames = deque[VideoFrame]()
        self._archive = deque[tuple[int, bytes]](maxlen=_MAX_ARCHIVED_FRAMES)
        self._last_empty_frame: VideoFrame | None = None
        self._archive_time = self._background_time = -math.inf
        self._lock = threading.Lock()
        self._uploads: dict[str, VideoFrame | bytes] = {}  # By path, oldest first.
        self.idle_event = threading.Event()
        self.idle_event.set()

    def add_frame(self, frame: VideoFrame, *, is_empty: bool) -> None:
        """Buffer `frame` until its reply arrives, and upload a background when one is due.

        The background is the latest frame with no poses, or `frame` if there has been none.
        """
        self._recent_frames.append(frame)
        if is_empty:
            self._last_empty_frame = frame
        if len(self._recent_frames) > _MAX_RECENT_FRAMES:
            oldest = self._recent_frames.popleft()
            if abs(oldest.time - self._archive_time) >= _ARCHIVE_INTERVAL_SECONDS:
                self._archive_time = oldest.time
                self._archive.append((oldest.number, to_jpeg(oldest)))
        if abs(frame.time - self._background_time) > BACKGROUND_TTL_SECONDS / 5:
            self._background_time = frame.time
            path = f"/cameras/{quote(self._name, safe='')}/background"
            self._queue_upload(path, self._last_empty_frame or frame)

    def handle_reply(self, reply: dict[str, Any]) -> None:
        """Upload the reply's frame for each open incident, or else the next frame that was kept."""
        number = reply.get("frame", -1)
        while self._archive and self._archive[0][0] < number:
            self._archive.popleft()
        while self._recent_frames and self._recent_frames[0].number < number:
            self._recent_frames.popleft()
        for incident in reply.get("incidents", ()):
            if incident["state"] == "open" and self._recent_frames:
                path = f"/incidents/{incident['id']}/snapshot?kind={incident['kind']}"
                self._queue_upload(
                    path, self._archive[0][1] if self._archive else self._recent_frames[0]
                )

    def _queue_upload(self, path: str, image: VideoFrame | bytes) -> None:
        with self._lock:
            self._uploads[path] = image
            if len(self._uploads) > _MAX_QUEUED_UPLOADS:
                del self._uploads[next(iter(self._uploads))]
                logger.warning("image dropped: uploads are too slow", extra=self._log_fields)
            if self.idle_event.is_set():
                self.idle_event.clear()
                threading.Thread(target=self._run_uploads, daemon=True).start()

    def _run_uploads(self) -> None:
        while True:
            with self._lock:
                if not self._uploads:
                    self.idle_event.set()
                    return
                image = self._uploads.pop(path := next(iter(self._uploads)))
            try:
                jpeg = image if isinstance(image, bytes) else to_jpeg(image)
                fetch_json(self._url, path, self._token, "PUT", jpeg)
            except (MocodadError, OSError) as error:
                logger.warning("image upload failed", extra=self._log_fields | {"reason": error})
