"""One camera's marks: examples of normal motion, from incidents with the verdict "normal"."""

import asyncio
from typing import NamedTuple

import numpy as np

from mocodad.incidents.marks import Mark
from mocodad.incidents.replay import ReplayPose
from mocodad.options import MAX_FRAME_NUMBER
from mocodad_service.protocol.incidents import Incident, ReplayFrame
from mocodad_service.store.camera_transaction import CameraTransaction
from mocodad_service.store.incidents import IncidentRepository


class _IncidentMarks(NamedTuple):
    """One incident's marks. They expire with it, at `expiry_ms` on the store's clock."""

    marks: list[Mark]
    expiry_ms: float


class MarkCache:
    def __init__(self) -> None:
        self.marks: list[Mark] = []
        # Keyed by the incident's ID, the time of its mark, and whether it is open. An open
        # incident's replay still grows, so its marks are recomputed when it ends.
        self._entries: dict[tuple[str, bytes, bool], _IncidentMarks] = {}

    async def refresh_marks(self, incidents: IncidentRepository, camera: CameraTransaction) -> None:
        """Update `marks` from the stored camera. Only uncached incidents are read."""
        entries = {}
        for incident_id, mark_time in camera.mark_times.items():
            key = incident_id, mark_time, incident_id in camera.open_incidents
            entries[key] = self._entries.get(key) or await _load_marks(
                incidents, incident_id, camera.now_ms
            )
        self._entries = entries
        unexpired_entries = (entry for entry in entries.values() if entry.expiry_ms > camera.now_ms)
        self.marks = [mark for entry in unexpired_entries for mark in entry.marks]


async def _load_marks(
    incidents: IncidentRepository, incident_id: str, now_ms: float
) -> _IncidentMarks:
    incident_and_replay = await incidents.get_with_replay(incident_id)
    if incident_and_replay is None:
        return _IncidentMarks([], 0)
    incident, replay = incident_and_replay
    if incident.verdict != "normal":
        return _IncidentMarks([], 0)
    ttl_ms = await incidents.get_ttl_ms(incident_id)
    marks = await asyncio.to_thread(_compute_marks, incident, replay)
    return _IncidentMarks(marks, now_ms + ttl_ms)


def _compute_marks(incident: Incident, replay: list[ReplayFrame]) -> list[Mark]:
    poses = [
        ReplayPose(frame.frame, frame.time, frame.score, np.array(frame.keypoints, np.float32))
        for frame in replay
    ]
    return Mark.from_replay(
        incident.kind, poses, incident.start_frame, incident.end_frame or MAX_FRAME_NUMBER
    )
