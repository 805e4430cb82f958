"""The sorted sets that index incidents, and the commands that keep them up to date."""

from collections.abc import Sequence
from datetime import datetime

from mocodad_service.protocol.incidents import Incident
from mocodad_service.store.connection import Command
from mocodad_service.store.keys import get_camera_key, get_camera_shard, get_shard_key

_MAX_INDEX_TIME_MS = 10**13 - 1


def format_index_time(unix_ms: int) -> str:
    """Pad a time to 13 digits, so that it sorts as text."""
    return f"{min(max(unix_ms, 0), _MAX_INDEX_TIME_MS):013}"


def to_index_time(time: datetime) -> str:
    return format_index_time(round(1000 * time.timestamp()))


def to_index_member(incident: Incident) -> str:
    """Return `START:ID`, which sorts by start time."""
    return f"{to_index_time(incident.start_time)}:{incident.id}"


def parse_incident_id(index_member: bytes) -> str:
    return index_member.decode().partition(":")[2]


def to_reminder_member(incident_id: str, camera: str) -> str:
    return f"{incident_id}:{camera}"


def parse_reminder_member(member: bytes) -> tuple[str, str]:
    """Return the incident's ID and its camera."""
    incident_id, _, camera = member.decode().partition(":")
    return incident_id, camera


def build_unacknowledged_command(incident: Incident) -> Command:
    key = get_shard_key(get_camera_shard(incident.camera), "unacknowledged")
    member = to_index_member(incident)
    return ("ZADD", key, 0, member) if incident.needs_response else ("ZREM", key, member)


def build_index_commands(incident: Incident, now_ms: int) -> list[Command]:
    """Add an incident to the indexes in which it belongs, and remove it from the others."""
    shard, member = get_camera_shard(incident.camera), to_index_member(incident)
    commands: list[Command] = [
        ("ZADD", get_shard_key(shard, "incidents"), 0, member),
        ("ZADD", get_camera_key("incidents", incident.camera), 0, member),
        ("ZADD", get_shard_key(shard, "incident-cameras"), "GT", now_ms, incident.camera),
        ("INCR", get_shard_key(shard, "revision")),
    ]
    if incident.verdict:
        commands.append(("ZREM", get_shard_key(shard, "unreviewed"), member))
    else:
        commands.append(("ZADD", get_shard_key(shard, "unreviewed"), 0, member))
    commands.append(build_unacknowledged_command(incident))
    timer_member = to_reminder_member(incident.id, incident.camera)
    timers = {"reminders": incident.notified_at_ms, "escalations": incident.raised_at_ms}
    for index, start_ms in timers.items():
        if incident.needs_response and start_ms:
            commands.append(("ZADD", get_shard_key(shard, index), start_ms, timer_member))
        else:
            commands.append(("ZREM", get_shard_key(shard, index), timer_member))
    if incident.verdict != "normal":
        commands.append(("ZREM", get_camera_key("normal", incident.camera), incident.id))
    return commands


def build_unindex_commands(shard: int, members: Sequence[bytes]) -> list[Command]:
    """Remove incidents from their shard's indexes by start time."""
    return [
        ("ZREM", get_shard_key(shard, "incidents"), *members),
        ("ZREM", get_shard_key(shard, "unreviewed"), *members),
        ("ZREM", get_shard_key(shard, "unacknowledged"), *members),
        ("INCR", get_shard_key(shard, "revision")),
    ]
