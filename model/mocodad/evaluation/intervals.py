"""Labels from a spreadsheet that has one row for each abnormal interval of a clip."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from mocodad.errors import MocodadError
from mocodad.evaluation.incidents import LabelledEvent
from mocodad.evaluation.label_table import Unit, parse_bound, read_label_table
from mocodad.formatting import format_count, format_names
from mocodad.options import DEFAULT_FPS
from mocodad.poses.clip import Clip
from mocodad.poses.skeleton import Indices, Mask
from mocodad.poses.tracking import normalise_track_id
from mocodad.poses.windows import WINDOW_LENGTH, compute_window_duration

_EXTENSION_PATTERN = re.compile(r"\.(mp4|avi|mov|mkv|webm|json|jsonl|csv|npy)$")
_KIND_ALIASES = {
    **dict.fromkeys(("falls", "falling", "fell"), "fall"),
    **dict.fromkeys(("fights", "fighting"), "fight"),
    **dict.fromkeys(("run", "runs"), "running"),
}


class _LabelInterval(NamedTuple):
    line_number: int
    start: float
    end: float
    track: str
    kind: str


@dataclass(frozen=True, slots=True)
class LabelIntervals:
    """Each clip's abnormal intervals in `unit`, both bounds inclusive.

    `on_status` receives status lines and warnings for the user.
    """

    path: Path
    unit: Unit
    intervals_by_clip: dict[str, list[_LabelInterval]]
    on_status: Callable[[str], None]

    @classmethod
    def from_file(
        cls,
        path: Path,
        clip_names: Sequence[str],
        on_status: Callable[[str], None] = lambda line: None,
        *,
        should_skip_unknown_clips: bool = False,
    ) -> Self:
        """Read the table at `path`.

        A row that matches none of `clip_names` is an error unless `should_skip_unknown_clips`.
        """
        rows, unit = read_label_table(path)
        names_by_key = defaultdict(list)
        for clip_name in clip_names:
            names_by_key[_make_name_key(clip_name)].append(clip_name)
        intervals_by_clip = defaultdict(list)
        for line_number, (name, start_cell, end_cell, track, kind) in rows:
            if not (name or start_cell or end_cell):
                continue
            candidates = names_by_key.get(_make_name_key(name), [])
            if should_skip_unknown_clips and not candidates:
                continue
            location = f"{path}, line {line_number}"
            clip_name = _resolve_clip_name(name, candidates, clip_names, location)
            if not (start_cell or end_cell):
                continue
            location += f", clip {clip_name}"
            start = parse_bound(start_cell, unit, location)
            end = parse_bound(end_cell, unit, location)
            if end < start:
                raise MocodadError(
                    f"{location}: the end, {end_cell}, is before the start, {start_cell}"
                )
            kind = _KIND_ALIASES.get(kind.casefold(), kind.casefold())
            interval = _LabelInterval(line_number, start, end, track, kind)
            intervals_by_clip[clip_name].append(interval)

        intervals = chain.from_iterable(intervals_by_clip.values())
        lengths = [interval.end - interval.start for interval in intervals]
        window_length = WINDOW_LENGTH if unit == "frames" else compute_window_duration(DEFAULT_FPS)
        if lengths and max(lengths) < window_length:
            on_status(
                f"warning: read in {unit}, every interval in {path} is shorter than "
                f"{window_length:g} {unit}. For minutes and seconds, write 1:05"
            )
        on_status(
            f"Read {format_count(len(lengths), 'abnormal interval')}, in {unit}, for "
            f"{len(intervals_by_clip):,} of {format_count(len(clip_names), 'clip')}. "
            "All other frames count as normal"
        )
        return cls(path, unit, dict(intervals_by_clip), on_status)

    def build_mask(self, clip: Clip) -> Mask:
        """Return a mask (frames,) that is True at the abnormal frames of `clip`."""
        mask = np.zeros(len(clip.frame_numbers), dtype=bool)
        for frame_indices, _ in self._iter_interval_frames(clip, self.on_status):
            mask[frame_indices] = True
        return mask

    def list_events(self, clip: Clip) -> list[LabelledEvent]:
        """Return one event for each interval that contains a frame of `clip`."""
        return [
            LabelledEvent(
                int(frame_indices.min()),
                int(frame_indices.max()),
                normalise_track_id(interval.track) or None,
                interval.kind or None,
            )
            for frame_indices, interval in self._iter_interval_frames(clip, lambda line: None)
            if len(frame_indices)
        ]

    def _iter_interval_frames(
        self, clip: Clip, on_status: Callable[[str], None]
    ) -> Iterator[tuple[Indices, _LabelInterval]]:
        """Yield (frame indices, interval) for each interval of `clip`."""
        is_in_frames = self.unit == "frames"
        positions = clip.frame_numbers.astype(float) if is_in_frames else clip.times - clip.times[0]
        order = positions.argsort(kind="stable")  # Frame numbers reset when a tracker restarts.
        positions = positions[order]
        # Half a frame, so that a time selects the nearest frame.
        tolerance = 0.5 if is_in_frames else 0.5 / clip.fps
        clip_end = f"frame {clip.frame_numbers.max()}" if is_in_frames else f"{positions[-1]:g} s"
        truncated_lines = []
        for interval in self.intervals_by_clip.get(clip.name, []):
            bounds = [interval.start - tolerance, interval.end + tolerance]
            start_index, stop_index = positions.searchsorted(bounds)
            if start_index == len(positions):
                hint = " (a spreadsheet turns 1:30 into 1:30:00; type 0:01:30)"
                raise MocodadError(
                    f"{self.path}, line {interval.line_number}: the interval starts at "
                    f"{interval.start:g}, but the poses of clip {clip.name} end at {clip_end}"
                    + ("" if is_in_frames else hint)
                )
            if interval.end > positions[-1] + 2 * tolerance:
                truncated_lines.append(str(interval.line_number))
            yield order[start_index:stop_index], interval
        if truncated_lines:
            on_status(
                f"warning: the poses of clip {clip.name} end at {clip_end}, "
                f"so the interval on line {format_names(truncated_lines)} is truncated"
            )


def _resolve_clip_name(
    name: str, candidates: list[str], clip_names: Sequence[str], location: str
) -> str:
    """Return the exact match for `name` among `candidates`, or else the only candidate.

    `candidates` are the `clip_names` with the same key as `name`. `location` prefixes errors.
    """
    if not name:
        raise MocodadError(f"{location}: the clip's name is missing")
    if name in candidates:
        return name
    if not candidates:
        raise MocodadError(f"{location}: the clip {name!r} is not among {format_names(clip_names)}")
    if len(candidates) > 1:
        raise MocodadError(f"{location}: the clip {name!r} could be {' or '.join(candidates)}")
    return candidates[0]


def _make_name_key(name: str) -> tuple[str, ...]:
    """Return a key that ignores directory, extension, case, punctuation and leading zeros."""
    filename = re.split(r"[/\\]", name.casefold())[-1]
    stem = _EXTENSION_PATTERN.sub("", filename).removesuffix("_alphapose_tracked_person")
    return tuple(token.lstrip("0") for token in re.findall(r"\d+|[^\W\d_]+", stem))
