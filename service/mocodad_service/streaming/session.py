"""The server's session: the library's session, plus recent replies and incidents' IDs."""

import hashlib
import time
from dataclasses import dataclass

import numpy as np
from pydantic_core import to_json

from mocodad.incidents.session import ModelSpec, Session
from mocodad.incidents.table import TrackTable
from mocodad.incidents.tracker import IncidentUpdate
from mocodad_service.incidents.recording import IncidentReport
from mocodad_service.protocol.cameras import CameraStatus, Problem
from mocodad_service.protocol.incidents import Incident, to_utc
from mocodad_service.protocol.limits import MAX_IN_FLIGHT_MESSAGES
from mocodad_service.store.incident_codec import encode_replay_segment
from mocodad_service.store.incidents import create_incident_id
from mocodad_service.streaming.clock import CameraClock


@dataclass(slots=True)
class IncidentMetadata:
    """What the server adds to an open incident.

    `origin` is the Unix time of frame time 0, and `model` the model's ID, when the incident began.
    """

    id: str
    origin: float
    muted: bool
    model: str


class ServerSession(Session):
    """One camera's session on the server.

    Attributes:
        metadata: By the person number of each open incident.
        replies: The last replies by `seq`, of `reply_count` in all.
        next_seq: One more than the `seq` of the last message processed.
        malformed_count: The malformed messages since then, which may or may not have had a `seq`.
    """

    def __init__(self, table: TrackTable, model: ModelSpec) -> None:
        super().__init__(table, model)
        self.metadata: dict[int, IncidentMetadata] = {}
        self.replies: dict[int, bytes] = {}
        self.clock = CameraClock()
        self._clock_offset = time.time() - time.monotonic()
        self.reply_count = self.next_seq = self.malformed_count = 0

    def update_clock(self, frame_time: float) -> None:
        now, previous_offset = time.time(), self._clock_offset
        self._clock_offset = now - time.monotonic()
        self.clock.update_origin(frame_time, now, self._clock_offset - previous_offset)

    def has_messages_before(self, seq: int) -> bool:
        """Return whether the session has received every message before `seq`."""
        return seq <= self.next_seq + self.malformed_count

    def cache_reply(self, seq: int, reply: bytes) -> None:
        self.replies[seq] = reply
        self.reply_count += 1
        if len(self.replies) > MAX_IN_FLIGHT_MESSAGES:
            del self.replies[next(iter(self.replies))]

    def build_report(
        self, update: IncidentUpdate, camera: str, message_id: str, *, is_muted: bool
    ) -> IncidentReport:
        """Convert `update` to an `IncidentReport`, and apply it to `metadata`.

        `message_id` identifies the message that caused the update. A new incident's ID is derived
        from it, so a resent message gives the same ID.
        """
        change_type, incident, replay_segments = update
        if change_type == "started":
            digest = hashlib.sha256(to_json([camera, message_id, incident.person])).hexdigest()
            self.metadata[incident.person] = IncidentMetadata(
                id=create_incident_id(camera, digest),
                origin=self.clock.origin or 0,
                muted=is_muted,
                model=self.model.id,
            )
        metadata = self.metadata[incident.person]
        if change_type == "ended":
            del self.metadata[incident.person]
        elif change_type == "updated" or incident.kind == "fall":  # A fall outlasts a mute.
            metadata.muted &= is_muted
        summary = Incident(
            id=metadata.id,
            camera=camera,
            track_id=incident.track,
            kind=incident.kind,
            zone=incident.zone,
            confidence=incident.confidence,
            onset_seen=incident.onset_seen,
            position=incident.position,
            state="open",
            start_frame=incident.start.number,
            peak_frame=incident.peak.number,
            end_frame=None,
            last_frame=incident.end.number,
            start_time=to_utc(metadata.origin + incident.start.time),
            peak_time=to_utc(metadata.origin + incident.peak.time),
            end_time=None,
            last_time=to_utc(metadata.origin + incident.end.time),
            peak_score=incident.peak_score,
            threshold=round(incident.threshold, 6),
            model=metadata.model,
            muted=metadata.muted,
        )
        if incident.end_reason:
            summary = summary.as_ended(incident.end_reason)
        encoded_segments = {
            name: encode_replay_segment(poses) for name, poses in replay_segments.items() if poses
        }
        return IncidentReport(change_type, summary, encoded_segments, time.monotonic())

    @property
    def frame_indices(self) -> range:
        """The indices of the logged frames."""
        return range(self.stream.frame_count - len(self.stream.frames), self.stream.frame_count)

    @property
    def track_count(self) -> int:
        return len(self.stream.frames[-1].track_ids) if self.stream.frames else 0

    def get_status(self, previous: CameraStatus, problems: list[Problem]) -> CameraStatus:
        width, height = self.stream.size or (None, None)
        threshold, frames, extent = self.threshold, self.stream.frames, previous.extent
        span_seconds = frames[-1].time - frames[0].time if frames else 0
        if self.track_count:
            # Each pose's two largest values on each axis are ignored, in case they are outliers.
            keypoints, *_ = self.table.poses.get_rows(self.slot, frames[-1].start, frames[-1].end)
            frame_extent = np.sort(keypoints[..., :2], axis=1)[:, -3].max(axis=0)
            extent = tuple(np.maximum(frame_extent, extent or 1).astype(int).tolist())
        return CameraStatus(
            fps=round((len(frames) - 1) / span_seconds, 2) if span_seconds else None,
            tracks=self.track_count,
            threshold=round(threshold.value, 6),
            threshold_rise=round(threshold.rise, 3),
            problems=problems,
            width=width,
            height=height,
            extent=extent,
        )
