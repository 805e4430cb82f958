"""Records cameras' frames as compressed JSON Lines that `mocodad train` reads."""

import gzip
import logging
import os
import re
import secrets
import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from mocodad.errors import MocodadError
from mocodad.poses.clip import Frame
from mocodad.poses.messages import FLUSH_MESSAGE, Header, to_line, to_message
from mocodad_service.metrics import Metrics

logger = logging.getLogger(__name__)

_WRITE_INTERVAL_SECONDS = 0.5
_MAX_QUEUED_POSES = 200_000
# A fraction of `max_bytes`. A file larger than this is rotated, and the oldest files are deleted
# when less than this is free.
_ROTATION_FRACTION = 0.05
_RECORDING_NAME_PATTERN = re.compile(r".*_\d{8}T\d{6}Z-[0-9a-f]{8}\.jsonl\.gz")


def _get_utc_now() -> datetime:
    return datetime.now(UTC)


@dataclass(slots=True)
class _Recording:
    """The file that a camera's frames are currently appended to."""

    header: Header
    start_time: datetime
    path: Path
    size_bytes: int = 0


class Recorder:
    """Writes a file for each camera and hour, on a thread, so that disk I/O never blocks a tick.

    Each write appends a complete gzip member, so no file stays open and none needs closing.
    """

    def __init__(self, directory: Path, max_bytes: int, metrics: Metrics) -> None:
        self._directory, self._max_bytes, self._metrics = directory, max_bytes, metrics
        self._queue: deque[tuple[Header, Frame | None]] = deque()
        self._enqueued_pose_count = self._dequeued_pose_count = 0
        self._cameras_with_drops: set[str | None] = set()
        self._recordings: dict[str | None, _Recording] = {}
        self._used_bytes = max_bytes  # Assumed full until the directory is first scanned.
        self._is_failing = False

    def enqueue_frame(self, header: Header, frame: Frame | None) -> None:
        """Queue a camera's frame. None records a flush, after which the camera's tracks restart."""
        if self._enqueued_pose_count - self._dequeued_pose_count > _MAX_QUEUED_POSES:
            self._metrics.unrecorded_frames.inc()
            self._cameras_with_drops.add(header.camera)
            return
        if header.camera in self._cameras_with_drops:
            self._cameras_with_drops.remove(header.camera)
            self.enqueue_frame(header, None)
        self._enqueued_pose_count += _get_queue_cost(frame)
        self._queue.append((header, frame))

    @contextmanager
    def run_writer_thread(self) -> Iterator[None]:
        with suppress(OSError):
            self._directory.mkdir(parents=True, exist_ok=True)
        if not (self._directory.is_dir() and os.access(self._directory, os.W_OK)):
            raise MocodadError(f"cannot record: {self._directory} is not a writable directory")
        stop_event = threading.Event()

        def flush_until_stopped() -> None:
            while not stop_event.wait(_WRITE_INTERVAL_SECONDS):
                self.flush_queue()
            self.flush_queue()

        thread = threading.Thread(target=flush_until_stopped, name="recorder")
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()

    def flush_queue(self) -> None:
        """Write every queued frame, so that a later crash loses none of them."""
        lines_by_header: dict[Header, list[bytes]] = defaultdict(list)
        for _ in range(len(self._queue)):
            header, frame = self._queue.popleft()
            self._dequeued_pose_count += _get_queue_cost(frame)
            message = to_message(frame, header.fps) if frame else FLUSH_MESSAGE
            lines_by_header[header].append(to_line(message))
        hour_start = _get_utc_now().replace(minute=0, second=0, microsecond=0)
        self._recordings = {
            camera: recording
            for camera, recording in self._recordings.items()
            if recording.start_time >= hour_start
        }
        for header, lines in lines_by_header.items():
            try:
                self._append_lines(header, lines)
            except OSError as error:
                if not self._is_failing:
                    logger.error("failed to write a recording", extra={"reason": error})
                self._is_failing = True
                self._metrics.unrecorded_frames.inc(len(lines))

    def _append_lines(self, header: Header, lines: list[bytes]) -> None:
        recording = self._recordings.get(header.camera)
        if recording is None or recording.header != header or not recording.path.exists():
            if lines == [to_line(FLUSH_MESSAGE)]:
                return
            self._directory.mkdir(parents=True, exist_ok=True)
            recording, lines = self._create_recording(header), [header.to_line(), *lines]
        content = gzip.compress(b"".join(lines), compresslevel=1)
        try:
            with recording.path.open("ab") as file:
                file.write(content)
        except OSError:  # A partial gzip member would make the rest of the file unreadable.
            if recording.size_bytes:
                os.truncate(recording.path, recording.size_bytes)
            else:
                recording.path.unlink(missing_ok=True)
            raise
        self._recordings[header.camera], self._is_failing = recording, False
        self._used_bytes += len(content)
        recording.size_bytes += len(content)
        should_rotate = recording.size_bytes > _ROTATION_FRACTION * self._max_bytes
        if should_rotate:
            del self._recordings[header.camera]
        if should_rotate or self._used_bytes > (1 - _ROTATION_FRACTION) * self._max_bytes:
            self._delete_oldest_recordings()

    def _create_recording(self, header: Header) -> _Recording:
        # The header has the camera's exact name. The file name only has to be portable.
        safe_name = re.sub(r"[^A-Za-z0-9-]", "_", header.camera or "")[:64]
        prefix = "" if safe_name[:1].isalnum() else "camera"
        start_time = _get_utc_now()
        stem = f"{prefix}{safe_name}_{start_time:%Y%m%dT%H%M%SZ}-{secrets.token_hex(4)}"
        return _Recording(header, start_time, self._directory / f"{stem}.jsonl.gz")

    def _delete_oldest_recordings(self) -> None:
        """Delete recordings, and no other file, if their total size is close to `max_bytes`.

        The directory is rescanned first, because other replicas may share it.
        """
        files = []
        for path in self._directory.iterdir():
            with suppress(FileNotFoundError):
                if _RECORDING_NAME_PATTERN.fullmatch(path.name):
                    file_stat = path.stat()
                    files.append((file_stat.st_mtime_ns, path, file_stat.st_size))
        self._used_bytes = sum(size_bytes for _, _, size_bytes in files)
        if self._used_bytes <= (1 - _ROTATION_FRACTION) * self._max_bytes:
            return
        for _, path, size_bytes in sorted(files):
            if self._used_bytes > (1 - 2 * _ROTATION_FRACTION) * self._max_bytes:
                path.unlink(missing_ok=True)
                self._used_bytes -= size_bytes


def _get_queue_cost(frame: Frame | None) -> int:
    return 1 + len(frame.track_ids if frame else ())
