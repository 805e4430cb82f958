"""Reads cameras' last committed frames from the store, so viewers add no load to the owners."""

from collections.abc import Sequence
from typing import Any

from mocodad.incidents.incident import Kind
from mocodad.incidents.snapshot import FrameRecord
from mocodad.rows import decode_rows
from mocodad.scoring.stream import PoseRow
from mocodad_service.store.sessions import SessionRepository, get_frame_field
from mocodad_service.streaming.serialization import SESSION_FORMAT, decode_frame, decode_state


async def read_latest_frames(
    sessions: SessionRepository, cameras: Sequence[str]
) -> dict[str, dict[str, Any]]:
    replies = await sessions.read_fields(dict.fromkeys(cameras, ("format", "state")))
    states = {
        camera: decode_state(state)
        for camera, [session_format, state] in replies.items()
        if session_format == SESSION_FORMAT
    }
    replies = await sessions.read_fields(
        {camera: [get_frame_field(state.end_index - 1)] for camera, state in states.items()}
    )
    return {
        camera: _serialize_frame(decode_frame(record), states[camera].kinds_by_person)
        for camera, [record] in replies.items()
    }


def _serialize_frame(record: FrameRecord, kinds_by_person: dict[int, Kind]) -> dict[str, Any]:
    keypoints, scores = (
        record.decode_keypoints().astype(float).round(1),
        record.decode_live_scores(),
    )
    people = decode_rows(PoseRow, record.rows)["person"].tolist()
    poses = [
        {
            "track_id": track_id,
            "score": scores.get(track_id),
            "incident": kinds_by_person.get(person),
            "keypoints": pose,
        }
        for track_id, person, pose in zip(
            record.frame.track_ids, people, keypoints.tolist(), strict=True
        )
    ]
    return {"frame": record.frame.number, "poses": poses}
