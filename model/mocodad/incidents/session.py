"""One camera's state (`Session`), and the step that advances it by new frames (`SessionStep`).

The step reads no clock and no store, so the same frames and scores always give the same results.
The server and `evaluate` both run it.
"""

import math
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from itertools import compress
from typing import NamedTuple

import numpy as np

from mocodad.incidents.incident import KINDS
from mocodad.incidents.lifecycle import find_pending_kinds, finish_frames
from mocodad.incidents.marks import Mark
from mocodad.incidents.observation import observe_frames
from mocodad.incidents.orientation import PRIOR_UPRIGHT_SECONDS
from mocodad.incidents.recognition import recognise_actions
from mocodad.incidents.rules import Rules
from mocodad.incidents.table import CameraRow, TrackTable
from mocodad.incidents.threshold import AdaptiveThreshold
from mocodad.incidents.tracker import IncidentTracker, IncidentUpdate, OpenIncidents
from mocodad.poses.clip import Frame
from mocodad.poses.orientation import has_swapped_axes
from mocodad.poses.skeleton import Doubles
from mocodad.poses.windows import Batch, compute_window_duration
from mocodad.scoring.stream import LoggedFrame, Stream, StreamResult, StreamStep

# The interval between checks for a camera that sends (y, x), and for unused track keys.
_CHECK_INTERVAL_FRAMES = 25


class ModelSpec(NamedTuple):
    """The ID, frame rate and initial threshold of the model that scores a session."""

    id: str
    fps: float
    threshold: float


class FrameResult(NamedTuple):
    """The scores of a frame or a flush, and the changes that it made to incidents."""

    stream_result: StreamResult
    updates: list[IncidentUpdate]


class Session:
    """One camera's slot in `table`, with its frames, open incidents, rules and marks."""

    def __init__(self, table: TrackTable, model: ModelSpec) -> None:
        self.table, self.slot = table, table.allocate_slot()
        weakref.finalize(self, table.free_slots.append, self.slot)
        self.stream = Stream(self.slot, model.fps)
        self.incidents: OpenIncidents = {}
        self.marks: Sequence[Mark] = ()
        self.camera.walking_seconds[0] = PRIOR_UPRIGHT_SECONDS
        self.set_rules(Rules())
        self.set_model(model)

    @property
    def camera(self) -> CameraRow:
        return self.table.cameras[self.slot]

    @property
    def threshold(self) -> AdaptiveThreshold:
        """A copy of the learnt threshold."""
        return AdaptiveThreshold(*np.asarray(self.table.thresholds).item(self.slot))

    def set_threshold(self, threshold: AdaptiveThreshold) -> None:
        self.table.thresholds[self.slot] = astuple(threshold)

    def set_model(self, model: ModelSpec) -> None:
        self.model, self.camera.window_seconds = model, compute_window_duration(model.fps)
        self.set_threshold(AdaptiveThreshold(model.threshold))

    def set_rules(self, rules: Rules) -> None:
        self.rules, camera = rules, self.camera
        camera.sensitivity, camera.pinned_threshold = rules.sensitivity, rules.pinned_threshold or 0
        camera.kinds[:] = [kind in rules.kinds for kind in KINDS]
        self.table.zones.replace_rows(self.slot, [rules.build_zone_rows()])

    def get_tracker(self) -> IncidentTracker:
        return IncidentTracker(self.table.get_arrays(), self.slot, self.incidents)

    def restart_people(self) -> list[IncidentUpdate]:
        """End the open incidents, and drop all people. The threshold and orientation are kept."""
        updates, camera = (
            self.get_tracker().interrupt_incidents(should_keep_falls=False),
            self.camera,
        )
        self.table.people.clear_slot(self.slot)
        camera.time, camera.first_pose, camera.next_person_number = math.nan, camera.end_pose, 0
        return updates


class SessionStep:
    """Processes frames from many sessions of one table as one batch.

    Call `add_frame` for each frame, score `build_windows()`, and pass the scores to `apply_scores`.
    A session may be in only one step at a time.

    If another model scored a session before, its open frames become final and its threshold is
    reset. Its tracks and incidents continue.
    """

    def __init__(self, table: TrackTable, model: ModelSpec) -> None:
        self._table, self._model = table, model
        self._stream_step = StreamStep(table.poses, model.fps)
        # A camera takes one frame at a time, so each round has the next frame of every session.
        self._rounds: list[list[tuple[Session, FrameResult]]] = []
        self._frame_counts: dict[Session, int] = {}

    def add_frame(self, session: Session, frame: Frame | None) -> FrameResult:
        """Add a frame, or None for a flush, and return the result that `apply_scores` completes.

        A `DuplicateFrameError` leaves all state unchanged.
        """
        result = FrameResult(self._stream_step.add_frame(session.stream, frame), [])
        if session.model.id != self._model.id:
            result.stream_result.final_scores += self._stream_step.finalise_frames(session.stream)
            session.set_model(self._model)
        round_index = self._frame_counts.get(session, 0)
        self._frame_counts[session] = round_index + 1
        if round_index == len(self._rounds):
            self._rounds.append([])
        self._rounds[round_index].append((session, result))
        return result

    def build_windows(self) -> Batch:
        return self._stream_step.build_windows()

    def apply_scores(self, scores: Sequence[float] | Doubles) -> None:
        self._stream_step.apply_scores(scores)
        marks = {session.slot: session.marks for session in self._frame_counts if session.marks}
        for entries in self._rounds:
            self._advance_sessions(entries, marks)
        self._stream_step.trim_logs()

    def apply_live_scores(self, live_scores: Sequence[Mapping[str, float]]) -> None:
        """Like `apply_scores`, but take each frame's live scores, keyed by track ID."""
        self._stream_step.build_windows()
        self.apply_scores(self._stream_step.get_window_scores(live_scores))

    def _advance_sessions(
        self, entries: list[tuple[Session, FrameResult]], marks: Mapping[int, Sequence[Mark]]
    ) -> None:
        """Process one frame for each session in `entries`, and add to its result."""
        observed, integers, times = [], list[int](), []
        for session, result in entries:
            scored, updates = result
            if scored.is_restarted:
                updates += session.restart_people()
            elif scored.is_paused:  # A fallen person may still be down.
                updates += session.get_tracker().interrupt_incidents(should_keep_falls=True)
            if frame := scored.logged:
                observed.append((session, result))
                integers += session.slot, frame.number, len(frame.track_ids)
                times.append(frame.time)
                if frame.index % _CHECK_INTERVAL_FRAMES == _CHECK_INTERVAL_FRAMES - 1:
                    _check_recent_poses(session, frame, scored)
        slots, numbers, pose_counts = np.array(integers, np.int64).reshape(-1, 3).T.copy()
        self._table.people.reserve_rows(slots, pose_counts)
        table = self._table.get_arrays()
        due_slots = slots[
            observe_frames(table, slots, numbers, np.array(times, float), pose_counts)
        ]
        if len(due_slots):
            recognise_actions(table, due_slots, marks)
        for session, (scored, updates) in compress(
            observed, find_pending_kinds(table, slots).tolist()
        ):
            updates += session.get_tracker().raise_incidents(session.rules, scored.track_keys)
        has_updates, is_moving, is_rotated = finish_frames(table, slots)
        for session, (_, updates) in compress(observed, has_updates.tolist()):
            updates += session.get_tracker().report_incidents()
        for _, (scored, _) in compress(observed, is_moving.tolist()):
            scored.warnings.append("camera_moving")
        for _, (scored, _) in compress(observed, is_rotated.tolist()):
            scored.warnings.append("not_upright")


def _check_recent_poses(session: Session, frame: LoggedFrame, result: StreamResult) -> None:
    """Warn of swapped axes, and drop the track keys that no pose and no person has."""
    poses, people, slot = session.table.poses, session.table.people, session.slot
    keypoints, _, rows, _ = poses.get_rows(slot, session.camera.first_pose, frame.end)
    if has_swapped_axes(rows["track"], keypoints, len(frame.track_ids)):
        result.warnings.append("axes_swapped")
    if len(result.track_keys) > 2 * len(frame.track_ids):
        (_, _, pose_rows, _), (person_rows, *_) = poses.get_rows(slot), people.get_rows(slot)
        used_keys = {*pose_rows["track"].tolist(), *person_rows["track"].tolist()}
        for track_id in [id_ for id_, key in result.track_keys.items() if key not in used_keys]:
            del result.track_keys[track_id]


def replay_frames(
    model: ModelSpec, inputs: Sequence[tuple[Session, Frame | None, Mapping[str, float]]]
) -> list[FrameResult]:
    """Run one step on frames whose live scores are already known, without calling the model."""
    if not inputs:
        return []
    step = SessionStep(inputs[0][0].table, model)
    results = [step.add_frame(session, frame) for session, frame, _ in inputs]
    step.apply_live_scores([live_scores for *_, live_scores in inputs])
    return results
