"""Renders an incident's motion as a row of skeletons, to attach to a notification."""

import io

import numpy as np
from PIL import Image, ImageDraw

from mocodad.poses.skeleton import BONES, JOINT_COUNT, Doubles
from mocodad_service.protocol.incidents import Incident, ReplayFrame

_PANEL_COUNT = 4
_PANEL_WIDTH, _PANEL_HEIGHT = 300, 400
_MAX_SECONDS_BEFORE_START = 0.5
_MAX_SECONDS_AFTER_START = 3
_BACKGROUND_COLOUR = "#131b27"
_NEUTRAL_COLOUR = "#93a3b8"
_INCIDENT_COLOUR = "#fb7185"
_OTHER_PERSON_COLOUR = "#fbbf24"


def _draw_skeleton(draw: ImageDraw.ImageDraw, joints: Doubles, colour: str) -> None:
    neck = np.array([joints[0], joints[5:7].mean(axis=0)])
    for endpoints in [neck, *(joints[list(bone)] for bone in BONES)]:
        if np.isfinite(endpoints).all():
            line = np.clip(endpoints, -_PANEL_HEIGHT, 2 * _PANEL_HEIGHT).ravel().tolist()
            draw.line(line, colour, width=5)


def draw_motion(incident: Incident, replay: list[ReplayFrame]) -> bytes:
    """Return the row as a PNG. The panels share one scale and floor level, so a fall is visible."""
    incident_times = (frame.time for frame in replay if frame.frame >= incident.start_frame)
    start_time = next(incident_times, replay[0].time)
    times = np.array([frame.time for frame in replay]) - start_time
    first_time = max(times[0], -_MAX_SECONDS_BEFORE_START)
    last_time = min(times[-1], _MAX_SECONDS_AFTER_START)
    panel_times = np.linspace(first_time, last_time, _PANEL_COUNT)
    frame_indices = np.abs(times - panel_times[:, None]).argmin(axis=1)

    frames = [replay[index] for index in frame_indices]
    absent = np.zeros((JOINT_COUNT, 3))
    poses = np.array(
        [np.concatenate([frame.keypoints, frame.other_keypoints or absent]) for frame in frames]
    )
    xy = np.where(poses[..., 2:] > 0, poses[..., :2], np.nan)
    # Percentiles exclude an outlying joint.
    xy[..., 0] -= np.nanmean(np.nanpercentile(xy[..., :1], [10, 90], axis=1), axis=0)
    min_xy, max_xy = np.nanpercentile(xy, [3, 97], axis=(0, 1))
    panel_size = np.array([_PANEL_WIDTH, _PANEL_HEIGHT])
    scale = (panel_size / np.maximum(max_xy - min_xy, 1)).min()
    xy = (xy - (min_xy + max_xy) / 2) * 0.75 * scale + panel_size / 2

    image = Image.new("RGB", (_PANEL_COUNT * _PANEL_WIDTH, _PANEL_HEIGHT))
    for column, (joints, time) in enumerate(zip(xy, times[frame_indices], strict=True)):
        panel = Image.new("RGB", (_PANEL_WIDTH - 2, _PANEL_HEIGHT), _BACKGROUND_COLOUR)
        draw = ImageDraw.Draw(panel)
        _draw_skeleton(draw, joints[JOINT_COUNT:], _OTHER_PERSON_COLOUR)
        colour = _NEUTRAL_COLOUR if time < 0 else _INCIDENT_COLOUR
        _draw_skeleton(draw, joints[:JOINT_COUNT], colour)
        draw.text((12, 10), f"{time:+.1f} s", _NEUTRAL_COLOUR, font_size=22)
        image.paste(panel, (column * _PANEL_WIDTH, 0))
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()
