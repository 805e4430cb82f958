"""Parsing of timestamps, and inference of their unit and of the frame rate."""

from datetime import UTC, datetime

import numpy as np

from mocodad.options import MAX_FPS, MIN_FPS
from mocodad.poses.skeleton import Doubles, Indices

_UNITS_SECONDS = (1, 1e-3, 1e-6, 1e-9)


def parse_timestamp(value: object) -> float:
    """Return a number unchanged, `1:05.2` or an ISO date and time in seconds, or otherwise NaN."""
    try:
        if not isinstance(value, str):
            return float("nan" if value is None else value)  # type: ignore[arg-type]
        text = value.strip()
        if text[4:5] == "-":
            parsed = datetime.fromisoformat(text)
            return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()
        parts = (text.replace(",", ".") or "nan").split(":")[::-1]
        return sum(float(part) * 60.0**exponent for exponent, part in enumerate(parts))
    except TypeError, ValueError, OverflowError:
        return float("nan")


def infer_frame_rate(frames: Indices, timestamps: Doubles) -> tuple[float, Doubles | None]:
    """Return the frame rate or NaN, and `timestamps` in seconds if they increase with every frame.

    The unit is the one of `_UNITS_SECONDS` that gives a rate from `MIN_FPS` to `MAX_FPS`.
    """
    order = np.flatnonzero(np.isfinite(timestamps))
    order = order[frames[order].argsort(kind="stable")]
    frame_steps, time_steps = np.diff(frames[order]), np.diff(timestamps[order])
    if not time_steps.any() or not frame_steps.any():
        return np.nan, None
    # Timestamps that are coarser than the frames, or that restart, only provide the rate.
    is_exact = len(order) == len(timestamps) and (np.sign(time_steps) == np.sign(frame_steps)).all()
    is_new_frame = frame_steps > 0
    median_interval = np.median(time_steps[is_new_frame] / frame_steps[is_new_frame])
    interval = median_interval or time_steps.sum() / frame_steps.sum()
    units = (unit for unit in _UNITS_SECONDS if 1 / MAX_FPS <= unit * interval <= 1 / MIN_FPS)
    unit = next(units, 1 if is_exact else np.nan)
    fps = round(float(1 / (unit * interval)), 2)
    seconds = unit * (timestamps - timestamps.min()) if is_exact else None
    return fps, seconds
