"""Writes a short MP4 of each incident, with its skeletons and its kind drawn on it."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from fractions import Fraction
from functools import partial
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw

from mocodad.files import open_atomic_writer
from mocodad.incidents.offline import EndedIncident
from mocodad.poses.clip import Clip, Frame
from mocodad.poses.skeleton import BONES, Floats, ImageSize
from mocodad_service.video.frames import VideoFrame
from mocodad_service.video.reader import VideoReader

type Background = tuple[float, Callable[[], Image.Image]]
"""A frame's time, and a function that returns its picture."""

_MAX_SIDE_PIXELS = 960
_MARGIN_SECONDS = 2
_MAX_SECONDS_AFTER_START = 10
_MAX_POSE_AGE_SECONDS = 0.1
_TIME_BASE = Fraction(1, 1000)
_BACKGROUND_COLOUR, _NEUTRAL_COLOUR = "#131b27", "#93a3b8"
_INCIDENT_COLOUR, _OTHER_PERSON_COLOUR = "#fb7185", "#fbbf24"


def iter_video_backgrounds(video: VideoReader, size: ImageSize) -> Iterator[Background]:
    def convert_frame(frame: VideoFrame) -> Image.Image:
        return Image.fromarray(replace(frame, size=size).to_pixels(_MAX_SIDE_PIXELS, "rgb24"))

    return ((frame.time, partial(convert_frame, frame)) for frame in video.iter_frames())


def iter_clip_backgrounds(clip: Clip, size: ImageSize) -> Iterator[Background]:
    """A pose file has no pictures, so each background has everyone's skeleton."""

    def draw_frame(frame: Frame) -> Image.Image:
        scale = _MAX_SIDE_PIXELS / max(size)
        width, height = (max(round(scale * side), 1) for side in size)
        image = Image.new("RGB", (width, height), _BACKGROUND_COLOUR)
        for pose in frame.keypoints:
            _draw_pose(ImageDraw.Draw(image), pose, scale, _NEUTRAL_COLOUR)
        return image

    return ((frame.time, partial(draw_frame, frame)) for frame in clip)


def _draw_pose(draw: ImageDraw.ImageDraw, pose: Floats, scale: float, colour: str) -> None:
    for endpoints in pose[np.array(BONES)]:
        if endpoints[:, 2].all():
            draw.line((scale * endpoints[:, :2]).ravel().tolist(), colour, width=3)


class _ClipWriter:
    """Encodes an incident from just before its start, for at most `_MAX_SECONDS_AFTER_START`."""

    def __init__(self, path: Path, ended: EndedIncident, source_width: int) -> None:
        self._path, self._source_width = path, source_width
        self._incident, self._replay = ended
        start_time, end_time = self._incident.start.time, self._incident.end.time
        self.first_time = start_time - _MARGIN_SECONDS
        self.last_time = min(end_time + _MARGIN_SECONDS, start_time + _MAX_SECONDS_AFTER_START)
        self._stream: av.VideoStream | None = None

    def write_frame(self, image: Image.Image, time: float, resources: ExitStack) -> None:
        """The first call opens the file, and `resources` completes it."""
        if self._stream is None:
            self.first_time, self._stream = time, self._open_stream(image.size, resources)
        frame = av.VideoFrame.from_ndarray(np.asarray(self._draw_incident(image, time)), "rgb24")
        frame.time_base, frame.pts = _TIME_BASE, round((time - self.first_time) / _TIME_BASE)
        self._container.mux(self._stream.encode(frame))

    def _open_stream(self, size: ImageSize, resources: ExitStack) -> av.VideoStream:
        file = resources.enter_context(open_atomic_writer(self._path))
        self._container = container = resources.enter_context(av.open(file, "w", "mp4"))
        stream = container.add_stream("libx264", options={"preset": "veryfast"})
        assert isinstance(stream, av.VideoStream)
        codec = stream.codec_context
        codec.width, codec.height = (side + side % 2 for side in size)
        codec.time_base = _TIME_BASE
        resources.callback(lambda: container.mux(stream.encode(None)))
        return stream

    def _draw_incident(self, background: Image.Image, time: float) -> Image.Image:
        image, scale = background.copy(), background.width / self._source_width
        draw, has_started = ImageDraw.Draw(image), time >= self._incident.start.time
        index = bisect_right(self._replay, time, key=lambda pose: pose.time) - 1
        if index >= 0 and time - (pose := self._replay[index]).time < _MAX_POSE_AGE_SECONDS:
            colour = _INCIDENT_COLOUR if has_started else _NEUTRAL_COLOUR
            _draw_pose(draw, pose.keypoints, scale, colour)
            if pose.other_keypoints is not None:
                _draw_pose(draw, pose.other_keypoints, scale, _OTHER_PERSON_COLOUR)
        if has_started:
            label, font_size = self._incident.kind.capitalize(), max(image.height // 14, 12)
            outline = {"stroke_width": 2, "stroke_fill": _BACKGROUND_COLOUR}
            draw.text((8, 4), label, _INCIDENT_COLOUR, font_size=font_size, **outline)  # type: ignore[arg-type]
        return image


def write_clips(
    incidents_by_path: Mapping[Path, EndedIncident],
    backgrounds: Iterable[Background],
    size: ImageSize,
) -> None:
    """Write all the clips in one pass over `backgrounds`. The poses are in pixels of `size`."""
    writers = (_ClipWriter(path, ended, size[0]) for path, ended in incidents_by_path.items())
    pending = deque(sorted(writers, key=lambda writer: writer.first_time))
    active: dict[_ClipWriter, ExitStack] = {}
    with ExitStack() as all_resources:
        for time, get_image in backgrounds:
            while pending and pending[0].first_time <= time:
                active[pending.popleft()] = all_resources.enter_context(ExitStack())
            if active:
                image = get_image()
                for writer, resources in list(active.items()):
                    writer.write_frame(image, time, resources)
                    if time >= writer.last_time:
                        active.pop(writer).close()
            elif not pending:
                break
