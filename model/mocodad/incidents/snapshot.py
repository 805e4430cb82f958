"""Saves and restores a session exactly, as a snapshot and a record of each logged frame."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mocodad.incidents.rules import Rules
from mocodad.incidents.session import FrameResult, ModelSpec, Session, replay_frames
from mocodad.incidents.table import CameraRow
from mocodad.incidents.threshold import AdaptiveThreshold
from mocodad.incidents.tracker import OpenIncidents
from mocodad.measures.frame_score import select_scored
from mocodad.poses.association import Associator
from mocodad.poses.clip import Frame
from mocodad.poses.skeleton import POSE_DTYPE, Floats, ImageSize
from mocodad.poses.timing import FrameClock
from mocodad.rows import decode_rows
from mocodad.scoring.stream import LoggedFrame, PoseRow


class FrameRecord(NamedTuple):
    """A logged frame, and the bytes of its poses in the log's first three columns."""

    frame: LoggedFrame
    keypoints: bytes
    links: bytes
    rows: bytes

    def decode_keypoints(self) -> Floats:
        return np.frombuffer(self.keypoints, POSE_DTYPE)

    def decode_live_scores(self) -> dict[str, float]:
        scores = decode_rows(PoseRow, self.rows)["live_score"].tolist()
        return select_scored(self.frame.track_ids, scores)


class Snapshot(NamedTuple):
    """A session without its logged frames. `open_scores` are those of its open frames' poses."""

    model: ModelSpec
    rules_json: str
    threshold: AdaptiveThreshold
    camera_row: bytes
    person_columns: list[bytes]
    incidents: OpenIncidents
    camera_fps: float
    size: ImageSize | None
    associator: bytes | None
    clock: FrameClock
    track_keys: dict[str, int]
    open_count: int
    open_scores: bytes
    frame_count: int
    pose_count: int
    unscored_seconds: float


def record_frame(session: Session, frame: LoggedFrame) -> FrameRecord:
    keypoints, links, rows, _ = session.table.poses.get_rows(session.slot, frame.start, frame.end)
    return FrameRecord(frame, keypoints.tobytes(), links.tobytes(), rows.tobytes())


def take_snapshot(session: Session) -> Snapshot:
    """The snapshot shares objects with the session, so encode it before the session advances."""
    stream, table = session.stream, session.table
    open_start = stream.frames[-stream.open_count].start if stream.open_count else stream.pose_count
    *_, open_scores = table.poses.get_rows(session.slot, open_start)
    return Snapshot(
        session.model,
        session.rules.model_dump_json(include={*Rules.model_fields}),
        session.threshold,
        table.cameras[session.slot : session.slot + 1].tobytes(),
        [column.tobytes() for column in table.people.get_rows(session.slot)],
        session.incidents,
        stream.camera_fps,
        stream.size,
        stream.associator.encode_state() if stream.associator else None,
        stream.clock,
        stream.track_keys,
        stream.open_count,
        open_scores.tobytes(),
        stream.frame_count,
        stream.pose_count,
        stream.unscored_seconds,
    )


def restore_session(
    session: Session, snapshot: Snapshot, records: Sequence[FrameRecord]
) -> list[FrameResult]:
    """Load `snapshot` into a new session, and return the results of the records that follow it.

    `records` are the frames that were logged at the snapshot, and all later ones.
    """
    stream, table, slot = session.stream, session.table, session.slot
    session.set_model(snapshot.model)
    session.set_rules(Rules.model_validate_json(snapshot.rules_json))
    session.set_threshold(snapshot.threshold)
    session.incidents = snapshot.incidents
    [table.cameras[slot]] = decode_rows(CameraRow, snapshot.camera_row)
    table.people.replace_rows(slot, snapshot.person_columns)
    stream.camera_fps, stream.size, stream.clock = (
        snapshot.camera_fps,
        snapshot.size,
        snapshot.clock,
    )
    stream.associator = None if snapshot.associator is None else Associator(snapshot.associator)
    stream.track_keys, stream.unscored_seconds = snapshot.track_keys, snapshot.unscored_seconds
    stream.frame_count, stream.pose_count = snapshot.frame_count, snapshot.pose_count

    logged = [record for record in records if record.frame.index < snapshot.frame_count]
    stream.frames, stream.open_count = deque(record.frame for record in logged), snapshot.open_count
    first_serial = logged[0].frame.start if logged else stream.pose_count
    columns = [b"".join(record[column] for record in logged) for column in (1, 2, 3)]  # type: ignore[misc]
    final_scores = snapshot.open_scores.rjust(8 * (stream.pose_count - first_serial), b"\0")
    table.poses.replace_rows(slot, [*columns, final_scores], first_serial)
    inputs = []
    for record in records[len(logged) :]:
        _, number, _, reported_time, track_ids, *_ = record.frame
        frame = Frame(number, reported_time, track_ids, record.decode_keypoints())
        inputs.append((session, frame, record.decode_live_scores()))
    return replay_frames(snapshot.model, inputs)
