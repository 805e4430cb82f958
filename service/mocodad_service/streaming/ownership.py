"""The rule for which connection owns a camera."""

import time
from typing import NamedTuple, Self

import msgspec

_MAX_PREVIOUS_SESSIONS = 8


class OwnershipLostError(Exception):
    """Another connection owns the camera."""


def get_monotonic_ms() -> float:
    return 1000 * time.monotonic()


class Owner(NamedTuple):
    """A connection that has sent a valid message, and so claims its camera.

    Times are in milliseconds: on the replica's clock in memory, and on the store's once stored.

    Attributes:
        session: The session's name, or "" if the connection has none.
        is_resuming: Its first valid message was not the first of its session.
        previous_sessions: The most recent sessions that lost ownership.
        epoch: The number of claims that the store has recorded, up to this one, or 0 until it has.
    """

    id: str
    session: str
    connect_time: float
    first_message_time: float
    is_resuming: bool = False
    previous_sessions: tuple[str, ...] = ()
    epoch: int = 0

    @property
    def token(self) -> str:
        """The fencing token. The ID keeps it unique if the store loses the epoch."""
        return f"{self.epoch} {self.id}"

    def can_replace(self, other: Owner, now_ms: float) -> bool:
        """Return whether this connection takes precedence over `other`.

        The later `first_message_time` takes precedence, with two exceptions. A session in
        `other.previous_sessions` cannot resume. Within one session the later `connect_time` takes
        precedence, because the client has abandoned its earlier connections, however late their
        messages arrive.
        """
        # A time in the future means that the clock was set back.
        if other.id == self.id or other.first_message_time > now_ms:
            return True
        if self.session and self.session == other.session:
            return self.connect_time >= other.connect_time
        if self.is_resuming and self.session in other.previous_sessions:
            return False
        return self.first_message_time >= other.first_message_time

    def succeed_owner(self, other: Owner | None, now_ms: float) -> Self:
        """Return this owner as the successor of `other`, or raise `OwnershipLostError`."""
        if other is None:
            return self
        if not self.can_replace(other, now_ms):
            raise OwnershipLostError
        sessions = dict.fromkeys([*other.previous_sessions, *self.previous_sessions, other.session])
        previous_sessions = [session for session in sessions if session not in ("", self.session)]
        return self._replace(
            previous_sessions=tuple(previous_sessions[-_MAX_PREVIOUS_SESSIONS:]),
        )

    def succeed_stored_owner(self, content: bytes, store_ms: float, read_start_ms: float) -> Owner:
        """Like `succeed_owner`, with a stored owner that was read at `store_ms` on its clock.

        The result has the next epoch, and its times on the store's clock. They are uncertain by
        the duration of the read, which began at `read_start_ms`, so are compared at their latest.
        """
        other = _decode_owner(content) if content.startswith(b"[") else None
        epoch = other.epoch + 1 if other else 1
        if other and other.id == self.id:
            return other._replace(epoch=epoch)
        if other and other.epoch > self.epoch > 0:
            raise OwnershipLostError
        latest = self._shift_times(store_ms + 1 - read_start_ms).succeed_owner(other, store_ms)
        return latest._shift_times(read_start_ms - 1 - get_monotonic_ms())._replace(epoch=epoch)

    def _shift_times(self, offset_ms: float) -> Self:
        return self._replace(
            connect_time=self.connect_time + offset_ms,
            first_message_time=self.first_message_time + offset_ms,
        )


_decode_owner = msgspec.json.Decoder(Owner).decode
