"""Cameras' session hashes.

    owner     the connection that owns the camera
    fence     the owner's fencing token, and the number of commits that it has made
    session   the name of the session that the other fields belong to
    frame:I   the session's I-th frame

`streaming/serialization.py` defines a frame's record, and the remaining fields.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from mocodad_service.store.connection import (
    Command,
    Fields,
    StoreConnection,
    StoreUnavailableError,
    Transaction,
    to_fields,
)
from mocodad_service.store.keys import get_camera_key, get_camera_shard

SESSION_SECONDS = 300

# Lua's `unpack` handles only a few thousand arguments, so longer commands are split.
_MAX_ARGUMENTS = 2000
_CLAIM_FIELDS = "session", "fence"


def get_frame_field(index: int) -> str:
    return f"frame:{index}"


class SessionWriter:
    """Adds one owner's writes of its session to transactions.

    Each runs only if the hash has the `fence` of the previous one. So it fails once another claim
    has been made, or if the store has lost a write. The first write replaces the whole hash.
    """

    def __init__(self, camera: str, token: str, stored_fence: bytes) -> None:
        self.fence, self.commit_count, self.frame_indices = stored_fence, 0, range(0)
        self._key, self._token = get_camera_key("session", camera), token.encode()

    def add_commit(
        self, transaction: Transaction, fields: Fields, frame_indices: range, *, should_trim: bool
    ) -> None:
        """Write `fields`, which include the new frames among the session's `frame_indices`."""
        key, writes, stored_indices = self._key, transaction.unlogged, self.frame_indices
        transaction.checks.append((("HGET", key, "fence"), self.fence))
        if not self.commit_count:
            writes.append(("DEL", key))
        self.commit_count += 1
        self.fence = b"%s %d" % (self._token, self.commit_count)
        writes += _split_command("HSET", key, ["fence", self.fence, *chain(*fields.items())])
        self.frame_indices = range(stored_indices.start, frame_indices.stop)
        if should_trim:
            old_indices = range(stored_indices.start, min(stored_indices.stop, frame_indices.start))
            writes += _split_command("HDEL", key, list(map(get_frame_field, old_indices)))
            writes.append(("EXPIRE", key, SESSION_SECONDS))
            self.frame_indices = frame_indices


def _split_command(name: str, key: str, arguments: Sequence[object]) -> Iterator[Command]:
    for start in range(0, len(arguments), _MAX_ARGUMENTS):
        yield name, key, *arguments[start : start + _MAX_ARGUMENTS]


class SessionRepository:
    def __init__(self, connection: StoreConnection) -> None:
        self._connection = connection

    async def claim_session(
        self, camera: str, owner: bytes, token: str, expected_owner: bytes
    ) -> Fields | None:
        """Replace `expected_owner` by `owner`, so that the former's next commit fails.

        Return its `session` and `fence`, or None if it has another owner than `expected_owner`.
        """
        key, shard = get_camera_key("session", camera), get_camera_shard(camera)
        read = Transaction(shard, reads=[("HMGET", key, *_CLAIM_FIELDS)])
        claim = Transaction(
            shard,
            checks=[(("HGET", key, "owner"), expected_owner)],
            unlogged=[
                ("HSET", key, "owner", owner, "fence", token),
                ("EXPIRE", key, SESSION_SECONDS),
            ],
            reads=read.reads,
        )
        try:
            replies = await self._connection.execute_transaction(claim)
        except StoreUnavailableError:  # A store that is full can still be read.
            replies = await self._connection.execute_transaction(read)
        if replies is None:
            return None
        return {name: value or b"" for name, value in zip(_CLAIM_FIELDS, replies[0], strict=True)}

    async def read_session(self, camera: str) -> Fields:
        command = "HGETALL", get_camera_key("session", camera)
        replies = await self._connection.execute_transaction(
            Transaction(get_camera_shard(camera), reads=[command])
        )
        assert replies is not None
        return to_fields(replies[0])

    async def read_fields(
        self, names_by_camera: Mapping[str, Sequence[str]]
    ) -> dict[str, list[bytes]]:
        """Return the named fields of each camera whose session has all of them."""
        replies = await self._connection.execute_pipeline(
            ("HMGET", get_camera_key("session", camera), *names)
            for camera, names in names_by_camera.items()
        )
        values_by_camera = zip(names_by_camera, replies, strict=True)
        return {camera: values for camera, values in values_by_camera if all(values)}
