"""Passes the events in every shard's stream to one receiver's sender."""

import asyncio
from contextlib import suppress
from typing import NoReturn

from mocodad_service.alerts.events import Event, Receiver
from mocodad_service.alerts.sender import Delivery, EventSender
from mocodad_service.metrics import Metrics
from mocodad_service.settings import Site
from mocodad_service.store.connection import StoreUnavailableError
from mocodad_service.store.events import EventConsumer, LeaseUnavailableError, StreamEntry
from mocodad_service.store.repositories import Store

_LEASE_RENEWAL_SECONDS = 1.0
_MAX_REMEMBERED_IDS = 10_000


class Dispatcher:
    """Delivers events to one receiver, at least once.

    An event is acknowledged in the store only after delivery, so it is sent again after any crash.
    Only the replica that holds the receiver's lease reads the streams. Deliveries continue during a
    store outage, and the IDs of recent ones are remembered so that none is repeated afterwards.
    """

    def __init__(self, receiver: Receiver, store: Store, site: Site, metrics: Metrics) -> None:
        self.receiver, self._site, self._connection = receiver, site, store.connection
        self.consumer = EventConsumer(store.connection, receiver.group)
        self.sender = EventSender(receiver, site, metrics, self._acknowledge_delivery)
        # By event ID: its delivery and its stream entries, which an unsaved event lacks.
        self._pending: dict[str, tuple[Delivery, list[StreamEntry]]] = {}
        self._done_ids: dict[str, None] = {}  # An ordered set.

    async def run(self) -> NoReturn:
        try:
            while True:
                try:
                    await self._read_while_leased()
                except LeaseUnavailableError:
                    self._withdraw_stored_events()
                except StoreUnavailableError:
                    pass
                await asyncio.sleep(_LEASE_RENEWAL_SECONDS)
        except asyncio.CancelledError:
            await self.sender.close()
            with suppress(StoreUnavailableError, LeaseUnavailableError):
                await self.consumer.release_lease()
            raise

    async def wait_until_idle(self) -> None:
        """Wait until the events so far have been sent."""
        await asyncio.sleep(_LEASE_RENEWAL_SECONDS / 2)  # The last one may not have been read yet.
        while not self.sender.is_idle:  # noqa: ASYNC110 (this happens once)
            await asyncio.sleep(0.05)

    def submit_event(self, event: Event, entry: StreamEntry | None = None) -> bool:
        """Queue `event` unless it is queued already. Return False if it has been sent."""
        is_sent = event.id in self._done_ids
        if is_sent and not self.receiver.keeps_state:
            return False
        if event.id not in self._pending:
            delivery = self.sender.submit_event(event)
            delivery.accepted_targets.update([event.id] * is_sent)
            self._pending[event.id] = delivery, []
        _, entries = self._pending[event.id]
        if entry and entry not in entries:
            entries.append(entry)
        return True

    async def _read_while_leased(self) -> NoReturn:
        await self.consumer.acquire_lease()
        await self.consumer.subscribe_group()
        while True:
            # A whole backlog is queued at once, so that its obsolete reminders are never sent.
            entries = await self.consumer.read_entries()
            await self.consumer.acknowledge_entries(
                [entry for entry in entries if not self._submit_entry(entry)]
            )
            await self.consumer.acquire_lease()
            while not await self.consumer.wait_for_entries(_LEASE_RENEWAL_SECONDS):
                await self.consumer.acquire_lease()

    def _submit_entry(self, entry: StreamEntry) -> bool:
        """Return False if there is nothing to send for `entry`."""
        if entry.event:
            event = Event.from_stored(entry.event, entry.unix_seconds, self._site)
            return self.submit_event(event, entry._replace(event=None))
        # It was trimmed from its stream, and is lost unless this process has read it before.
        is_queued = any(entry in entries for _, entries in self._pending.values())
        self.sender.dropped_counter.inc(not is_queued)
        return False

    def _withdraw_stored_events(self) -> None:
        """Leave the events in the streams to the lease's holder."""
        withdrawn = {
            event_id: delivery
            for event_id, (delivery, entries) in self._pending.items()
            if entries and not delivery.done_event.is_set()
        }
        for event_id, delivery in withdrawn.items():
            del self._pending[event_id]
            delivery.done_event.set()

    async def _acknowledge_delivery(self, delivery: Delivery) -> None:
        entries = []
        for event in delivery.events:
            if event.id in self._pending and self._pending[event.id][0] is delivery:
                entries += self._pending.pop(event.id)[1]
                self._done_ids[event.id] = None
        while len(self._done_ids) > _MAX_REMEMBERED_IDS:
            del self._done_ids[next(iter(self._done_ids))]
        # After an outage, the entries are read again, and are acknowledged then.
        if not self._connection.is_failing:
            with suppress(StoreUnavailableError):
                await self.consumer.acknowledge_entries(entries)
