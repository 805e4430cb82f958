"""Fetches the poses of incidents that operators marked as normal, for the next training."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mocodad.files import write_atomically
from mocodad.options import FALSE_ALARM_PREFIX, MAX_FPS, MIN_FPS
from mocodad.poses.messages import Header, to_line
from mocodad_service.client.http import fetch_json


def _iter_verdicts(url: str, token: str | None) -> Iterator[tuple[str, str | None]]:
    """Yield `(incident_id, verdict)` for every stored incident."""
    path: str | None = "/incidents?limit=1000"
    while path:
        incidents, path = fetch_json(url, path, token)
        yield from ((incident["id"], incident["verdict"]) for incident in incidents)


def _serialize_replay(incident: dict[str, Any]) -> Iterator[bytes]:
    """Yield the incident's replay as JSON Lines: a header, then one line per frame."""
    replay = incident["replay"]
    first_frame, last_frame = replay[0], replay[-1]
    fps = (last_frame["frame"] - first_frame["frame"]) / (last_frame["time"] - first_frame["time"])
    clamped_fps = min(max(round(fps, 2), MIN_FPS), MAX_FPS)
    yield Header(camera=incident["camera"], fps=clamped_fps).to_line()
    for frame in replay:
        pose = {"track_id": incident["track_id"], "keypoints": frame["keypoints"]}
        yield to_line({"frame": frame["frame"], "time": frame["time"], "poses": [pose]})


def export_normal_incidents(url: str, token: str | None, output_directory: Path) -> tuple[int, int]:
    """Write a file for each incident marked as normal, and remove those of unmarked incidents.

    Return `(written_count, removed_count)`.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    written_count = removed_count = 0
    for incident_id, verdict in _iter_verdicts(url, token):
        path = output_directory / Path(f"{FALSE_ALARM_PREFIX}{incident_id}.jsonl").name
        if verdict == "normal":
            incident, _ = fetch_json(url, f"/incidents/{incident_id}", token)
            if len(incident["replay"]) > 1:
                write_atomically(path, b"".join(_serialize_replay(incident)))
                written_count += 1
        elif path.exists():
            path.unlink()
            removed_count += 1
    return written_count, removed_count
