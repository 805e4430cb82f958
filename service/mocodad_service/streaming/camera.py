"""One camera's state on this replica, and the commits that save it to the store."""

import asyncio
import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, tzinfo

import msgspec

from mocodad.incidents.session import ModelSpec
from mocodad.incidents.table import TrackTable
from mocodad.incidents.threshold import AdaptiveThreshold
from mocodad.incidents.tracker import IncidentUpdate
from mocodad.poses.association import Associator
from mocodad_service.incidents.recording import IncidentReport, end_open_incidents, record_reports
from mocodad_service.protocol.cameras import CameraSettings, Problem
from mocodad_service.protocol.messages import StreamOptions
from mocodad_service.store.camera_transaction import CameraTransaction
from mocodad_service.store.connection import Fields, Transaction
from mocodad_service.store.repositories import Store
from mocodad_service.store.sessions import SessionWriter
from mocodad_service.streaming import serialization
from mocodad_service.streaming.clock import is_unix_time
from mocodad_service.streaming.marks import MarkCache
from mocodad_service.streaming.outbox import Outbox
from mocodad_service.streaming.ownership import Owner, get_monotonic_ms
from mocodad_service.streaming.problems import ProblemFilter
from mocodad_service.streaming.session import ServerSession

logger = logging.getLogger(__name__)

# A snapshot is due after this interval, in either real time or frame time.
_SNAPSHOT_INTERVAL_SECONDS = 1.0


@dataclass(slots=True)
class _LearntThreshold:
    """A camera's adaptive threshold, as stored. `model` is the ID of the model it applies to."""

    model: str
    threshold: AdaptiveThreshold


class CameraState:
    """One camera's settings, session and unsaved incidents. Its owner is their only writer.

    The object outlives its connections, so that a camera can resume during a store outage.

    Attributes:
        session: It is set while this replica owns the camera, and for as long as it may resume.
        stored: The camera in the store as of the last commit, or None if it must be read again.
        is_dirty: A commit has failed, and no later one has succeeded.
        reported_problems: Those in its last frame. `problems` are the ones in its status.
        idle_event: It is set while the camera is not in a tick.
    """

    def __init__(self, name: str, timezone: tzinfo | None) -> None:
        self.name, self._timezone = name, timezone
        self.settings, self.outbox, self.mark_cache = CameraSettings(), Outbox(), MarkCache()
        self.owner: Owner | None = None
        self.session: ServerSession | None = None
        self.stored: CameraTransaction | None = None
        self.is_dirty, self.snapshot_time = False, -math.inf
        self.claim_lock, self.idle_event = asyncio.Lock(), asyncio.Event()
        self.idle_event.set()
        self._learnt_threshold: _LearntThreshold | None = None
        self._is_threshold_loaded = False
        self.reported_problems: Sequence[Problem] = ()
        self.problems: list[Problem] = []
        self._problem_filter = ProblemFilter()
        # What the store has of the session. Without a writer, all of it must be written.
        self._writer: SessionWriter | None = None
        self._owner_fields: Fields = {}
        self._stored_reply_count, self._heartbeat_index = 0, -1
        self._snapshot_index, self._snapshot_frame_time = 0, -math.inf
        self._snapshot_configuration: object = None

    async def claim_in_store(self, store: Store, owner: Owner) -> tuple[Owner, Fields]:
        """Record `owner` in the store, so that the previous owner's next commit fails.

        Returns `owner` with its epoch, and the stored session's fields if it is `owner.session`.
        """
        fields = None
        while fields is None:
            read_start_ms = get_monotonic_ms()
            stored = await store.cameras.begin_transaction(self.name)
            await self.mark_cache.refresh_marks(store.incidents, stored)
            self._load_settings(stored)
            successor = self._succeed_stored_owner(owner, stored, read_start_ms)
            fields = await store.sessions.claim_session(
                self.name, self._owner_fields["owner"], successor.token, stored.session_owner
            )
        stored_name = fields["session"].decode()
        is_same_session = bool(owner.session) and stored_name == owner.session
        session_fields = await store.sessions.read_session(self.name) if is_same_session else {}
        if self.owner and not self.is_dirty and stored_name not in ("", self.owner.session):
            self.release_session()  # It is stale: another session has owned the camera since.
        self.stored = stored
        self._writer = SessionWriter(self.name, successor.token, fields["fence"])
        return successor, session_fields

    def _succeed_stored_owner(
        self, owner: Owner, stored: CameraTransaction, read_start_ms: float
    ) -> Owner:
        """Return `owner` with the next epoch, or raise `OwnershipLostError`."""
        successor = owner.succeed_stored_owner(stored.session_owner, stored.now_ms, read_start_ms)
        encoded_owner = msgspec.json.encode(successor)
        self._owner_fields = {"owner": encoded_owner, "session": owner.session.encode()}
        return owner._replace(epoch=successor.epoch)

    def can_resume(self, session_name: str, seq: int) -> bool:
        """Return whether the named session is in memory, with every message before `seq`."""
        if self.owner is None or self.session is None or not session_name:
            return False
        return session_name == self.owner.session and self.session.has_messages_before(seq)

    def start_session(
        self,
        owner: Owner,
        options: StreamOptions,
        seq: int,
        stored_fields: Fields,
        table: TrackTable,
        model: ModelSpec,
    ) -> bool:
        """Resume the latest copy of the session, in memory or in `stored_fields`, or create one.

        Only a copy that has every message before `seq` is used. Returns whether one was resumed.
        """
        copies = []
        if self.session and self.can_resume(owner.session, seq):
            copies.append(self.session)
        elif self.session and self.is_dirty:
            for update in self.session.restart_people():
                self.queue_update(self.session, update)
        if stored_fields.get("format") == serialization.SESSION_FORMAT:
            copies += self._decode_session(ServerSession(table, model), stored_fields)
        copies = [copy for copy in copies if copy.has_messages_before(seq)]
        session = max(copies, key=lambda copy: copy.next_seq) if copies else None
        self.owner = owner
        self.session = session = session or ServerSession(table, model)
        self._heartbeat_index = -1 if self.is_dirty else session.stream.frame_count
        self.apply_settings()
        stream = session.stream
        stream.camera, stream.size = self.name, options.size
        stream.camera_fps = options.fps or model.fps
        stream.associator = (stream.associator or Associator()) if options.associate else None
        if copies:
            self._is_threshold_loaded = True
        else:
            self._apply_learnt_threshold(session)
            self.outbox.sent.clear()
        return bool(copies)

    def _decode_session(self, session: ServerSession, fields: Fields) -> list[ServerSession]:
        """Return `session` once loaded, or nothing: a bad one must not lock the camera out."""
        session.marks = self.mark_cache.marks
        try:
            for update in serialization.decode_session(session, fields):
                self.queue_update(session, update, f"replay {session.next_seq}")
        except Exception:
            logger.exception("failed to decode the stored session", extra={"camera": self.name})
            return []
        return [session]

    def queue_update(
        self, session: ServerSession, update: IncidentUpdate, message_id: str = ""
    ) -> IncidentReport:
        report = session.build_report(
            update, self.name, message_id, is_muted=self.settings.is_muted
        )
        self.outbox.unsent.add_report(report)
        return report

    def release_session(self) -> None:
        """Drop the session, but keep the cached settings and threshold.

        If `is_dirty`, the unsent incident reports stay in the outbox, to be written later.
        """
        self.owner, self.session, self._is_threshold_loaded = None, None, False
        self.invalidate_store()
        if not self.is_dirty:
            self.outbox.unsent.clear()
        self.is_dirty = bool(self.outbox.unsent)
        self.outbox.sent.clear()

    def invalidate_store(self) -> None:
        """Make the next commit read the camera, claim it again, and write its whole session."""
        self.stored, self._writer = None, None

    def apply_settings(self, frame_time: float | None = None) -> None:
        """Set the session's marks, and the rules that are scheduled for `frame_time`.

        That defaults to the last frame's time. If it is not a Unix time, the current time applies.
        """
        assert self.session is not None
        if frame_time is None:
            frames = self.session.stream.frames
            frame_time = frames[-1].time if frames else 0
        capture_time = frame_time if is_unix_time(frame_time) else time.time()
        rules = self.settings.apply_schedule(datetime.fromtimestamp(capture_time, self._timezone))
        if rules != self.session.rules:
            self.session.set_rules(rules)
        self.session.marks = self.mark_cache.marks

    def cache_settings(self, settings: CameraSettings | None) -> None:
        """Keep an operator's settings for a store outage. None marks a removed camera."""
        self.settings = settings or CameraSettings()
        if settings is None:
            self._learnt_threshold = None

    def _load_settings(self, stored: CameraTransaction) -> None:
        self.settings, self._is_threshold_loaded = stored.settings, True
        content = stored.encoded_threshold
        self._learnt_threshold = (
            msgspec.json.decode(content, type=_LearntThreshold) if content else None
        )

    def _apply_learnt_threshold(self, session: ServerSession) -> None:
        if self._learnt_threshold and self._learnt_threshold.model == session.model.id:
            session.set_threshold(self._learnt_threshold.threshold)

    @property
    def threshold(self) -> float:
        """The threshold in effect, after the camera's settings are applied."""
        return self.settings.compute_threshold(self.session.threshold.value if self.session else 0)

    @property
    def incident_ids(self) -> set[str]:
        """The IDs of the incidents that a read must include: the unsent and the open ones."""
        open_incidents = self.session.metadata.values() if self.session else ()
        return {*self.outbox.unsent.incident_ids, *(incident.id for incident in open_incidents)}

    @property
    def needs_read(self) -> bool:
        """Whether the camera must be read before its next commit. A new incident may evict one."""
        stored = self.stored
        if stored is None or (self.outbox.sent and not stored.has_status):
            return True
        if not stored.last_report_ms:  # Its open incidents are about to be opened again.
            return bool(self.incident_ids)
        return bool(
            self.outbox.unsent and self.outbox.unsent.incident_ids - stored.incidents.keys()
        )

    def load_stored(self, stored: CameraTransaction, read_start_ms: float) -> None:
        """Adopt a new read of the camera, which began at `read_start_ms` on the monotonic clock.

        This leaves `stored` unset if it must be read again, and may raise `OwnershipLostError`.
        """
        self.stored = None
        if self.session and self.owner:
            if self._writer is None or self._writer.fence != stored.session_fence:
                self.owner = self._succeed_stored_owner(self.owner, stored, read_start_ms)
                self._writer = SessionWriter(self.name, self.owner.token, stored.session_fence)
            if not stored.has_status:  # The camera is new, or the store has lost it.
                self._heartbeat_index = -1
                if self.outbox.restore_sent():
                    return
                if not stored.has_settings and self.settings != CameraSettings():
                    stored.set_settings(self.settings)
            was_threshold_loaded = self._is_threshold_loaded
            self._load_settings(stored)
            if not was_threshold_loaded:
                self._apply_learnt_threshold(self.session)
        self.stored, self.snapshot_time = stored, -math.inf

    @property
    def needs_snapshot(self) -> bool:
        session, writer = self.session, self._writer
        if not (session and writer and writer.commit_count) or self.outbox.unsent:
            return True
        frames = session.stream.frames
        return (
            time.monotonic() >= self.snapshot_time + _SNAPSHOT_INTERVAL_SECONDS
            or self._snapshot_index < (frames[0].index if frames else session.stream.frame_count)
            or bool(
                frames and frames[-1].time >= self._snapshot_frame_time + _SNAPSHOT_INTERVAL_SECONDS
            )
            or self._snapshot_configuration != (session.model, session.rules)
        )

    def build_commit(self, *, has_snapshot: bool) -> Transaction:
        """Build the transaction that appends the new frames and replies.

        With a snapshot, it also saves the camera's status and its incidents.
        """
        stored, session, writer = self.stored, self.session, self._writer
        assert stored is not None
        if session is None or writer is None:
            return self._build_commit_after_release(stored)
        if has_snapshot:
            self._record_status(session, stored)
        return self._add_session_writes(stored.transaction, session, writer, has_snapshot)

    def _add_session_writes(
        self,
        transaction: Transaction,
        session: ServerSession,
        writer: SessionWriter,
        has_snapshot: bool,
    ) -> Transaction:
        stored_reply_count = self._stored_reply_count if writer.commit_count else 0
        fields = serialization.encode_progress(session, stored_reply_count)
        self._stored_reply_count = session.reply_count
        if has_snapshot:
            fields |= self._owner_fields | serialization.encode_snapshot(session)
        fields |= serialization.encode_frames(session, writer.frame_indices.stop)
        writer.add_commit(transaction, fields, session.frame_indices, should_trim=has_snapshot)
        return transaction

    def _record_status(self, session: ServerSession, stored: CameraTransaction) -> None:
        stored.advance_time()
        self.apply_settings()
        threshold, previous = session.threshold, self._learnt_threshold
        if (
            previous
            and previous.model == session.model.id
            and previous.threshold.rise != threshold.rise
        ):
            change = {"from": round(previous.threshold.value, 6), "to": round(threshold.value, 6)}
            logger.info("the threshold has changed", extra={"camera": self.name, **change})
        self._learnt_threshold = _LearntThreshold(session.model.id, threshold)
        frames, frame_count = session.stream.frames, session.stream.frame_count
        # Only new frames keep a camera online: rejected messages do not.
        if frame_count != self._heartbeat_index:
            if not stored.last_report_ms:  # Its incidents were ended when it went offline.
                for update in session.get_tracker().preview_incidents():
                    self.queue_update(session, update)
            status = stored.status
            self.problems = self._find_problems(session, status.problems)
            status = session.get_status(status, self.problems)
            stored.set_online(status, msgspec.json.encode(self._learnt_threshold))
        record_reports(stored, self.outbox.unsent.values())
        open_ids = {metadata.id for metadata in session.metadata.values()}
        end_open_incidents(stored, "restarted", except_ids=open_ids)
        stored.request_time()
        self.snapshot_time, self._snapshot_configuration = (
            time.monotonic(),
            (session.model, session.rules),
        )
        self._snapshot_index = frame_count
        self._snapshot_frame_time = frames[-1].time if frames else -math.inf

    def _find_problems(self, session: ServerSession, current: list[Problem]) -> list[Problem]:
        observed, clock = list(self.reported_problems), session.stream.clock
        if (
            clock.paused and session.track_count
        ):  # A tracker may send fewer frames of an empty view.
            observed.append("low_fps")
        frame_time = clock.last.time if clock.last else 0
        problems = self._problem_filter.update_problems(current, observed, frame_time)
        return [*problems, "not_upright"] if session.camera.quarter_turns else problems

    def _build_commit_after_release(self, stored: CameraTransaction) -> Transaction:
        """Build the transaction for the reports that were unsent when the session was released.

        Incidents that are open in the store may belong to a new owner, so they are not modified.
        """
        open_ids, reports = set(stored.open_incidents), self.outbox.unsent.values()
        reports_to_end = [report for report in reports if report.incident.id not in open_ids]
        record_reports(stored, reports_to_end, may_reopen=False)
        end_open_incidents(stored, "restarted", except_ids=open_ids)
        return stored.transaction

    def mark_committed(self, replies: list[object]) -> None:
        assert self.stored is not None
        self.stored.begin_next(replies)
        if replies:  # It had a snapshot.
            self._heartbeat_index = self._snapshot_index
        self.is_dirty = False
        self.outbox.mark_sent()

    def build_durable_commit(self) -> Transaction | None:
        """Build the transaction that rewrites the stored session, if any, to the store's disk."""
        if not (self.session and self.owner and self.stored and self._writer):
            return None
        writer = SessionWriter(self.name, self.owner.token, self._writer.fence)
        transaction = Transaction(self.stored.transaction.shard)
        return self._add_session_writes(transaction, self.session, writer, True).as_durable()
