"""The Redis keys. All of a camera's keys are in one shard, so one script can commit them.

    session:CAMERA     a hash: see sessions.py
    camera:CAMERA      a hash: its settings, threshold, status and unresolved falls
    background:CAMERA  a JPEG, if the camera sends images
    cameras, online    sorted sets of all cameras, and of those online, by last-seen time
    incident:ID        a hash: see incident_codec.py
    incidents          a sorted set of `START:ID`, where START is in milliseconds
    incidents:CAMERA   the same for one camera
    unreviewed         the same for those with no verdict
    unacknowledged     the same for the falls that need a response
    incident-cameras   a sorted set of cameras, by the time of their last incident change
    reminders          a sorted set of `ID:CAMERA`: unacknowledged falls, by their interval's start
    escalations        the same, by the time from which their escalation is timed
    normal:CAMERA      a sorted set of its incidents marked as normal, by the time of the mark
    revision           counts the changes to incidents
    migrated           the version of migration.py that has run on the shard
    open:CAMERA        a hash of its open incidents, and whether each is muted
    events             a stream, with a consumer group for each receiver
    turn:GROUP         in shard 0: the replica that holds the lease to deliver to that receiver
    signed-out:COOKIE  in shard 0: is set for a cookie that has been revoked

Names come last, where braces or colons in them cannot change a key's slot or kind.
"""

import re
import zlib

_SCHEMA_VERSION = 1
SHARDS = range(64)

_INCIDENT_ID_PATTERN = re.compile("[0-9a-f]{20}")


def get_camera_shard(camera: str) -> int:
    return zlib.crc32(camera.encode()) % len(SHARDS)


def get_shard_key(shard: int, kind: str, name: str | None = None) -> str:
    key = f"mocodad:{_SCHEMA_VERSION}:{{{shard}}}:{kind}"
    return key if name is None else f"{key}:{name}"


def get_camera_key(kind: str, camera: str) -> str:
    return get_shard_key(get_camera_shard(camera), kind, camera)


def get_incident_shard(incident_id: str) -> int:
    """Return the ID's first two hexadecimal digits as a shard, or 0 for a malformed ID."""
    return int(incident_id[:2], 16) if _INCIDENT_ID_PATTERN.fullmatch(incident_id) else 0


def get_incident_key(incident_id: str) -> str:
    return get_shard_key(get_incident_shard(incident_id), "incident", incident_id[:64])
