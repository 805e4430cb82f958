"""Decodes an open source's frames, in time order."""

import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import av
from av.container import InputContainer
from av.format import Flags

from mocodad.options import DEFAULT_FPS, MAX_FPS, MIN_FPS
from mocodad_service.video.errors import SourceError, convert_ffmpeg_errors
from mocodad_service.video.frames import VideoFrame

# How long a live source may give no picture: until the first key frame, and afterwards.
_FIRST_AND_NEXT_FRAME_TIMEOUT_SECONDS = 15.0, 10.0
# More than an HLS playlist's live segments hold.
_MAX_LIVE_HISTORY_PACKETS = 10_000
_NO_TIMESTAMPS_FLAG = Flags.no_timestamps.value

type PacketHistory = dict[tuple[int | None, int], None]
"""The timestamps and checksums of the packets that a source has given, as an ordered set."""


@dataclass(slots=True)
class Timeline:
    """Converts a stream's timestamps to strictly increasing times that start at 0."""

    time: float | None = None
    _offset: float | None = None
    _last_timestamp: float = 0

    def advance_time(self, timestamp: float | None, step: float) -> float:
        """Return the next frame's time.

        If `timestamp` is None or does not advance the time, return the previous time plus `step`.
        """
        next_time = 0 if self.time is None else self.time + step
        if timestamp is not None:
            if self._offset is None or self.time is None:
                self._offset = next_time - timestamp
            # The timestamps are rising again from an earlier value, so the clock was set back.
            elif timestamp > self._last_timestamp and timestamp + self._offset <= self.time:
                self._offset = self.time - self._last_timestamp
            if self.time is None or timestamp + self._offset > self.time:
                next_time = timestamp + self._offset
            self._last_timestamp = timestamp
        self.time = next_time
        return next_time


class VideoReader:
    """An open source.

    Attributes:
        is_image: It is one picture, or pictures with nothing between them.
        is_recorded: It is finite.
        is_paced: It can be read faster than real time, so the reader must wait for each frame.
    """

    def __init__(
        self, container: InputContainer, *, is_file: bool, quarter_turns: int, fps: float | None
    ) -> None:
        """`quarter_turns` are anticlockwise. `fps` applies to a recording that has no timing."""
        if (stream := container.streams.best("video")) is None:
            raise SourceError("the source has no video stream")
        assert isinstance(stream, av.VideoStream)
        self._container, self._stream, self._quarter_turns = container, stream, quarter_turns
        self.format_name = name = container.format.name
        self.is_image = name == "image2" or name.endswith("_pipe")
        # A video recorder may state a duration over RTSP, but that stream is still treated as live.
        is_finite = container.duration or (name != "hls" and (container.size or 0) > 0)
        self.is_recorded = is_file or bool(is_finite and name != "rtsp" and not self.is_image)
        self.is_paced = self.is_recorded or name == "hls"
        self.frame_count = stream.frames
        stream_seconds = float((stream.duration or 0) * (stream.time_base or 0))
        self.duration_seconds = stream_seconds or (container.duration or 0) / av.time_base
        # FFmpeg makes up timestamps and rates for a stream that has none, such as raw H.264.
        self._has_timestamps = not container.format.flags & _NO_TIMESTAMPS_FLAG
        rates: list[Any] = (
            [stream.average_rate, stream.guessed_rate] if self._has_timestamps else []
        )
        rates += [stream.codec_context.framerate, fps]
        self._stated_fps = next((float(rate) for rate in rates if rate and rate <= MAX_FPS), None)
        self.fps = max(self._stated_fps or DEFAULT_FPS, MIN_FPS)

    def iter_frames(self, history: PacketHistory | None = None) -> Iterator[VideoFrame]:
        """Yield the frames. A paced source skips those in `history`, and adds the others to it."""
        if self.is_recorded and not (self._has_timestamps or self._stated_fps):
            raise SourceError("the video does not state its frame rate: give it with --fps")
        timeline = Timeline()
        last_arrival_time = time.monotonic()
        for number, frame in enumerate(self._decode_frames(history if self.is_paced else None)):
            now = time.monotonic()
            step = max(now - last_arrival_time, 1 / MAX_FPS)
            if self.is_recorded:
                step = 1 / (self._stated_fps or self.fps)
            frame_time = timeline.advance_time(frame.time if self._has_timestamps else None, step)
            last_arrival_time = now
            width = round(frame.width * (self._stream.sample_aspect_ratio or 1))
            quarter_turns = round(frame.rotation / 90) + self._quarter_turns
            size = (frame.height, width) if quarter_turns % 2 else (width, frame.height)
            yield VideoFrame(frame, number, frame_time, size, quarter_turns)

    def _decode_frames(self, history: PacketHistory | None) -> Iterator[av.VideoFrame]:
        first_timeout, next_timeout = _FIRST_AND_NEXT_FRAME_TIMEOUT_SECONDS
        deadline, repeated_timestamps = time.monotonic() + first_timeout, set[int | None]()
        with convert_ffmpeg_errors():
            # All streams are read, or FFmpeg would never return while only audio arrives.
            for packet in self._container.demux():
                frames = []
                if packet.stream_index == self._stream.index:
                    if history is not None and packet.size:
                        is_repeated = self._record_packet(packet, history)
                        (repeated_timestamps.add if is_repeated else repeated_timestamps.discard)(
                            packet.pts
                        )
                    with suppress(av.FFmpegError):  # Decoding recovers at the next key frame.
                        frames = self._stream.decode(packet)
                yield from (frame for frame in frames if frame.pts not in repeated_timestamps)
                if frames:
                    deadline = time.monotonic() + next_timeout
                elif time.monotonic() > deadline and not self.is_recorded:
                    raise SourceError("timed out: data arrives, but no picture can be decoded")

    def _record_packet(self, packet: av.Packet[Any], history: PacketHistory) -> bool:
        """Add `packet` to `history`, and return whether it was there already."""
        key = packet.pts, zlib.crc32(packet)
        is_repeated, history[key] = key in history, None
        if len(history) > _MAX_LIVE_HISTORY_PACKETS and not self.is_recorded:
            del history[next(iter(history))]
        return is_repeated
