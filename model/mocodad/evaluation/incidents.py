"""Replays scored clips through the server's incident logic, and matches the results to labels."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, starmap
from statistics import median
from typing import NamedTuple

import numpy as np

from mocodad.evaluation.metrics import ScoredClips
from mocodad.formatting import format_count
from mocodad.incidents.incident import KINDS, Kind
from mocodad.incidents.offline import iter_replay_inputs, make_model_spec
from mocodad.incidents.session import ModelSpec, Session, replay_frames
from mocodad.incidents.table import TrackTable
from mocodad.poses.clip import Clip
from mocodad.poses.skeleton import Mask
from mocodad.poses.timing import TIME_TOLERANCE_SECONDS, is_pause
from mocodad.scoring.detector import Detector

_WARM_UP_SECONDS = 120
"""The initial period of a camera's footage that `settled_per_hour` excludes."""

_FRAMES_PER_BATCH = 1000
"""The approximate number of frames, over all cameras, in one call of `replay_frames`."""


class LabelledEvent(NamedTuple):
    """An event over an inclusive range of frame indices. If `track` is None, any track matches."""

    first_index: int
    last_index: int
    track: str | None = None
    kind: str | None = None

    def contains_frame(self, frame_index: int) -> bool:
        return self.first_index <= frame_index <= self.last_index

    def matches_track(self, track: str) -> bool:
        return self.track in (None, track, track.lstrip("0") or "0")


class RaisedIncident(NamedTuple):
    """An incident that started (`is_new`) or changed its kind at `frame_index`."""

    frame_index: int
    track: str
    kind: Kind
    is_new: bool


class ClipIncident(NamedTuple):
    clip: Clip
    incident: RaisedIncident


class EventOutcome(NamedTuple):
    """A labelled event and its delays, in seconds from its first frame.

    `detection_delay` runs to the first matching incident, and `classification_delay` to the first
    with the labelled kind. A delay is None if there was no such incident.
    """

    clip: Clip
    label: LabelledEvent
    detection_delay: float | None
    classification_delay: float | None


def extract_events(mask: Mask) -> list[LabelledEvent]:
    """Return one event for each run of True in `mask`."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
    return [LabelledEvent(start, stop - 1) for start, stop in edges.tolist()]


def find_incidents(
    model: ModelSpec, cameras: Sequence[ScoredClips]
) -> list[list[list[RaisedIncident]]]:
    """Return the incidents that the server's step raises, indexed by camera and then by clip."""
    table = TrackTable()
    sessions = [Session(table, model) for _ in cameras]
    camera_indices = {session: index for index, session in enumerate(sessions)}
    input_streams = [chain.from_iterable(starmap(iter_replay_inputs, clips)) for clips in cameras]
    incidents: list[list[list[RaisedIncident]]] = [[[]] for _ in cameras]
    frame_indices = [0] * len(cameras)
    while batch := [
        (session, frame, scores)
        for session, input_stream in zip(sessions, input_streams, strict=True)
        for frame, scores in islice(input_stream, 1 + _FRAMES_PER_BATCH // len(cameras))
    ]:
        for (session, frame, _), result in zip(batch, replay_frames(model, batch), strict=True):
            camera_index = camera_indices[session]
            frame_index = frame_indices[camera_index]
            incidents[camera_index][-1] += [
                RaisedIncident(frame_index, incident.track, incident.kind, change == "started")
                for change, incident, _ in result.updates
                if change in ("started", "updated")
            ]
            frame_indices[camera_index] = frame_index + 1 if frame else 0
            if frame is None:
                incidents[camera_index].append([])
    # Each camera's last flush appended a list that belongs to no clip.
    return [incidents_by_clip[:-1] for incidents_by_clip in incidents]


def _compute_elapsed_seconds(clip: Clip) -> list[float]:
    """Return the cumulative duration at the end of each frame. A pause counts as one frame."""
    intervals = np.diff(clip.times, prepend=-np.inf)
    durations = np.where(is_pause(intervals), clip.frame_interval, intervals)
    elapsed_seconds: list[float] = durations.cumsum().tolist()
    return elapsed_seconds


def _compute_median_delay(delays: list[float]) -> float | None:
    return round(median(delays), 3) if delays else None


def _serialize_event(clip: Clip, event: LabelledEvent) -> dict[str, object]:
    # A mask can extend past the clip's last frame.
    last_index = min(event.last_index, len(clip.frame_numbers) - 1)
    return {
        "clip": clip.name,
        "start_frame": int(clip.frame_numbers[event.first_index]),
        "end_frame": int(clip.frame_numbers[last_index]),
        "track": event.track,
        "kind": event.kind,
    }


def _serialize_incident(clip: Clip, incident: RaisedIncident) -> dict[str, object]:
    frame = int(clip.frame_numbers[incident.frame_index])
    return {"clip": clip.name, "frame": frame, "track": incident.track, "kind": incident.kind}


def count_kinds(incidents: Iterable[RaisedIncident]) -> Counter[str]:
    return Counter(incident.kind for incident in incidents)


@dataclass(frozen=True, slots=True)
class DetectionMetrics:
    """Each labelled event's outcome, and the incidents, in `hours` of footage."""

    outcomes: list[EventOutcome]
    incidents: list[ClipIncident]
    false_incidents: list[ClipIncident]
    hours: float

    @property
    def false_counts(self) -> Counter[str]:
        return count_kinds(incident for _, incident in self.false_incidents)

    @property
    def detection_delays(self) -> list[float]:
        delays = (outcome.detection_delay for outcome in self.outcomes)
        return [delay for delay in delays if delay is not None]

    @property
    def classification_delays(self) -> list[float]:
        delays = (outcome.classification_delay for outcome in self.outcomes)
        return [delay for delay in delays if delay is not None]

    @property
    def missed_outcomes(self) -> list[EventOutcome]:
        return [outcome for outcome in self.outcomes if outcome.detection_delay is None]

    def split_by_kind(self) -> dict[str, DetectionMetrics]:
        """Return the metrics of each kind that has a label or a false incident, `KINDS` first."""
        labelled_kinds = {outcome.label.kind for outcome in self.outcomes if outcome.label.kind}
        kinds = labelled_kinds | {*self.false_counts}
        ordered_kinds = [kind for kind in KINDS if kind in kinds] + sorted(kinds - {*KINDS})
        return {
            kind: DetectionMetrics(
                [outcome for outcome in self.outcomes if outcome.label.kind == kind],
                [item for item in self.incidents if item.incident.kind == kind],
                [item for item in self.false_incidents if item.incident.kind == kind],
                self.hours,
            )
            for kind in ordered_kinds
        }

    def _compute_statistics(self) -> dict[str, float | None]:
        delays = self.detection_delays
        return {
            "labelled": len(self.outcomes),
            "caught": len(delays),
            "named": len(self.classification_delays),
            "recall": len(delays) / max(len(self.outcomes), 1),
            "median_delay": _compute_median_delay(delays),
            "median_delay_to_name": _compute_median_delay(self.classification_delays),
            "within_a_second": sum(delay <= 1 + TIME_TOLERANCE_SECONDS for delay in delays),
            "false": self.false_counts.total(),
            "false_per_hour": self.false_counts.total() / self.hours,
            "minutes": round(60 * self.hours, 2),
        }

    def to_dict(self) -> dict[str, object]:
        statistics_by_kind = {
            kind: metrics._compute_statistics() for kind, metrics in self.split_by_kind().items()
        }
        missed_events = [
            _serialize_event(outcome.clip, outcome.label) for outcome in self.missed_outcomes
        ]
        return self._compute_statistics() | {
            "kinds": statistics_by_kind,
            "missed": missed_events,
            "false_incidents": list(starmap(_serialize_incident, self.false_incidents)),
        }

    def format_table(self) -> Iterator[tuple[str, ...]]:
        """Yield a header row, then a row of statistics for each kind."""
        yield "", "Labelled", "Caught", "Named", "Median delay", "False", "False an hour"
        for kind, metrics in self.split_by_kind().items():
            row = metrics._compute_statistics()
            delay = "" if row["median_delay"] is None else f"{row['median_delay']:.2f} s"
            counts = (f"{row[key]:,}" for key in ("labelled", "caught", "named"))
            yield kind, *counts, delay, f"{row['false']:,}", f"{row['false_per_hour']:.1f}"

    def __str__(self) -> str:
        delays = self.detection_delays
        delay_text = f", after a median of {median(delays):.2f} s" if delays else ""
        false_count = self.false_counts.total()
        return (
            f"Incidents: caught {len(delays):,} of {len(self.outcomes):,}{delay_text}; "
            f"{false_count:,} false, which is {false_count / self.hours:.1f} an hour, "
            f"from {60 * self.hours:,.1f} min"
        )


def match_incidents(
    clip: Clip, incidents: Sequence[RaisedIncident], events: Sequence[LabelledEvent]
) -> tuple[list[EventOutcome], list[RaisedIncident]]:
    """Match `incidents` to `events`. Return each event's outcome, and the false incidents.

    A second incident for the same labelled track and event is false. A false incident that changes
    its kind is listed once, as of its last change.
    """
    # Both are keyed by index into `events`.
    detection_delays: dict[int, float] = {}
    classification_delays: dict[int, float] = {}
    false_incidents: list[RaisedIncident] = []
    false_index_by_track: dict[str, int] = {}
    for incident in incidents:
        frame_index, track, kind, is_new = incident
        matching_indices = [
            index
            for index, event in enumerate(events)
            if event.contains_frame(frame_index) and event.matches_track(track)
        ]
        if matching_indices:
            undetected = [index for index in matching_indices if index not in detection_delays]
            event_index = (undetected or matching_indices)[0]
            event = events[event_index]
            delay = float(clip.times[frame_index] - clip.times[event.first_index])
            detection_delays.setdefault(event_index, delay)
            expected_kind = event.kind if event.kind in KINDS else "unusual"
            if event.kind and kind == expected_kind:
                classification_delays.setdefault(event_index, delay)
            allows_any_track = any(events[index].track is None for index in matching_indices)
            if undetected or not is_new or allows_any_track:
                false_index_by_track.pop(track, None)
                continue
        if not is_new and track in false_index_by_track:
            false_incidents[false_index_by_track[track]] = incident
        else:
            false_index_by_track[track] = len(false_incidents)
            false_incidents.append(incident)
    outcomes = [
        EventOutcome(clip, event, detection_delays.get(index), classification_delays.get(index))
        for index, event in enumerate(events)
    ]
    return outcomes, false_incidents


def compute_detection_metrics(
    detector: Detector, scored_clips: ScoredClips, events_by_clip: Sequence[list[LabelledEvent]]
) -> DetectionMetrics:
    """Match each clip's incidents to its events. Each clip is replayed as a new camera."""
    cameras = [[scored_clip] for scored_clip in scored_clips]
    incidents_by_camera = find_incidents(make_model_spec(detector), cameras)
    outcomes: list[EventOutcome] = []
    all_incidents, false_incidents = list[ClipIncident](), list[ClipIncident]()
    total_seconds = 0.0
    for (windows, _), [incidents], events in zip(
        scored_clips, incidents_by_camera, events_by_clip, strict=True
    ):
        clip_outcomes, clip_false_incidents = match_incidents(windows.clip, incidents, events)
        outcomes += clip_outcomes
        all_incidents += [ClipIncident(windows.clip, incident) for incident in incidents]
        false_incidents += [ClipIncident(windows.clip, item) for item in clip_false_incidents]
        total_seconds += _compute_elapsed_seconds(windows.clip)[-1]
    return DetectionMetrics(outcomes, all_incidents, false_incidents, total_seconds / 3600)


@dataclass(slots=True)
class IncidentRate:
    """The incidents in `seconds` of one camera's footage.

    `incident_times` are in seconds from its start. `kind_counts` uses each incident's last kind.
    """

    seconds: float = 0
    incident_times: list[float] = field(default_factory=list)
    kind_counts: Counter[str] = field(default_factory=Counter)

    @property
    def per_hour(self) -> float:
        return 3600 * len(self.incident_times) / self.seconds

    @property
    def settled_per_hour(self) -> float | None:
        """The rate after `_WARM_UP_SECONDS`, or None if the footage is no longer than that."""
        if self.seconds <= _WARM_UP_SECONDS:
            return None
        incident_count = sum(time > _WARM_UP_SECONDS for time in self.incident_times)
        return 3600 * incident_count / (self.seconds - _WARM_UP_SECONDS)

    def to_dict(self) -> dict[str, object]:
        return {
            "hours": self.seconds / 3600,
            "raised": len(self.incident_times),
            "kinds": dict(self.kind_counts),
            "per_hour": self.per_hour,
            "settled_per_hour": self.settled_per_hour,
        }

    def __str__(self) -> str:
        total = format_count(len(self.incident_times), "incident")
        summary = f"{total} in {self.seconds / 60:,.1f} min, {self.per_hour:.1f} an hour"
        breakdown = ", ".join(
            f"{self.kind_counts[kind]:,} {kind}" for kind in KINDS if self.kind_counts[kind]
        )
        return f"{summary} ({breakdown})" if breakdown else summary


def compute_incident_rates(
    detector: Detector, scored_clips: ScoredClips
) -> dict[str, IncidentRate]:
    """Return the incident rate by camera name.

    A camera's clips are replayed in order in one session, so its adaptive threshold persists.
    """
    clips_by_camera = defaultdict(list)
    for windows, scores in scored_clips:
        clips_by_camera[windows.clip.camera].append((windows, scores))
    cameras = list(clips_by_camera.values())
    incidents_by_clip = chain.from_iterable(find_incidents(make_model_spec(detector), cameras))
    rates: dict[str, IncidentRate] = defaultdict(IncidentRate)
    for (windows, _), incidents in zip(
        chain.from_iterable(cameras), incidents_by_clip, strict=True
    ):
        rate = rates[windows.clip.camera]
        elapsed_seconds = _compute_elapsed_seconds(windows.clip)
        rate.incident_times += [
            rate.seconds + elapsed_seconds[incident.frame_index]
            for incident in incidents
            if incident.is_new
        ]
        # With no events, every incident is counted as false.
        _, distinct_incidents = match_incidents(windows.clip, incidents, events=[])
        rate.kind_counts += count_kinds(distinct_incidents)
        rate.seconds += elapsed_seconds[-1]
    return dict(rates)
