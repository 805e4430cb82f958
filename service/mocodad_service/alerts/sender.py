"""Sends events to one receiver: their order, retries and limits. It needs no store."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from mocodad_service.alerts.events import DeliveryError, Event, Receiver, merge_camera_events
from mocodad_service.backoff import ExponentialBackoff
from mocodad_service.metrics import Metrics
from mocodad_service.settings import Site

logger = logging.getLogger(__name__)

_INITIAL_RETRY_SECONDS = 0.5
_MAX_RETRY_SECONDS = 30.0
_MAX_REJECTIONS = 5
# An outage rejects nothing. But an event that fails this long, while others succeed, is rejected.
_MAX_FAILING_SECONDS = 1800
_MAX_CONCURRENT_SENDS = 8
_MAX_QUEUED_EVENTS = 50_000
# An expedited event waits at most this long for its camera's earlier events.
_MAX_ORDERING_SECONDS = 2
# Longer than the interval at which cameras are checked for silence.
_MERGE_WINDOW_SECONDS = 3
_SHUTDOWN_TIMEOUT_SECONDS = 5


@dataclass(slots=True, eq=False)
class Delivery:
    """One message to the receiver. It has several `events` if they were merged.

    Attributes:
        done_event: It is set once the message is delivered, dropped or withdrawn.
        accepted_targets: The receiver's record of the recipients that have the message.
        success_count: The sender's count at the last failure.
    """

    events: list[Event]
    earliest_time: float = 0
    done_event: asyncio.Event = field(default_factory=asyncio.Event)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    accepted_targets: set[Any] = field(default_factory=set)
    first_failure_time: float | None = None
    rejection_count: int = 0
    success_count: int = 0


@dataclass(slots=True)
class _Queue:
    """Setting `retry_event` ends the backoff of the first delivery."""

    deliveries: deque[Delivery] = field(default_factory=deque)
    retry_event: asyncio.Event = field(default_factory=asyncio.Event)


async def send_with_timeout(
    receiver: Receiver, event: Event, accepted: set[Any], seconds: float
) -> None:
    try:
        async with asyncio.timeout(seconds):
            await receiver.send(event, accepted)
    except TimeoutError:
        raise DeliveryError(f"timed out after {seconds:g} s") from None


async def _wait_for_event(event: asyncio.Event, timeout_seconds: float) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), timeout_seconds)


class EventSender:
    """Sends each camera's events in order, independently of other cameras' events.

    An urgent event, and any event for people, is expedited: it overtakes earlier ones that are
    failing or slow. `on_done` is called for each delivery as it leaves its queue.
    """

    def __init__(
        self,
        receiver: Receiver,
        site: Site,
        metrics: Metrics,
        on_done: Callable[[Delivery], Awaitable[None]],
    ) -> None:
        self._receiver, self._site, self._on_done = receiver, site, on_done
        self._delivered, self._failed, self.dropped_counter = (
            metrics.deliveries.labels(receiver.name, result)
            for result in ("delivered", "failed", "dropped")
        )
        # By urgency, so that requests that hang cannot delay an urgent event.
        self._semaphores = {key: asyncio.Semaphore(_MAX_CONCURRENT_SENDS) for key in (False, True)}
        self._queues: dict[str | None, _Queue] = {}
        self._reminders: dict[str, Delivery] = {}  # The pending one of each incident.
        self._tasks: set[asyncio.Task[None]] = set()
        self._queued_count = self._success_count = 0
        self._earliest_send_time, self._request_count = 0.0, 0
        self.has_lost_alert = False  # Since the last success.

    @property
    def is_idle(self) -> bool:
        return not self._queues

    @property
    def is_failing(self) -> bool:
        firsts = (queue.deliveries[0] for queue in self._queues.values() if queue.deliveries)
        return self.has_lost_alert or any(delivery.first_failure_time for delivery in firsts)

    def submit_event(self, event: Event) -> Delivery:
        """Queue `event`, and return the delivery that includes it."""
        is_mergeable = self._receiver.is_for_people and event.type.startswith("camera.")
        key = None if is_mergeable else event.camera
        if key not in self._queues:
            self._queues[key] = _Queue()
            self._start_task(self._drain_queue(key))
        queue, now = self._queues[key], time.monotonic()
        delivery = Delivery([event])
        if not self._receiver.accepts_event(event):
            delivery.done_event.set()
        elif is_mergeable:
            accepted = (queued for queued in reversed(queue.deliveries) if queued.earliest_time)
            last = next(accepted, None)
            if last and last.events[0].is_like(event) and now < last.earliest_time:
                last.events.append(event)
                return last
            delivery.earliest_time = now + _MERGE_WINDOW_SECONDS
        elif event.is_urgent or self._receiver.is_for_people:
            self._start_task(self._expedite_delivery(queue, delivery))
        self._replace_reminder(delivery)
        queue.deliveries.append(delivery)
        self._queued_count += 1
        if self._queued_count > _MAX_QUEUED_EVENTS:
            self._drop_oldest(queue)
        return delivery

    def _replace_reminder(self, delivery: Delivery) -> None:
        """Withdraw the incident's pending reminder, if `delivery` makes it obsolete."""
        [event] = delivery.events
        is_reminder = event.type == "incident.reminder"
        if event.incident and (is_reminder or event.incident.acknowledged_at):
            if obsolete := self._reminders.pop(event.incident.id, None):
                obsolete.done_event.set()
            if is_reminder:
                self._reminders[event.incident.id] = delivery

    def _drop_oldest(self, queue: _Queue) -> None:
        for index, delivery in enumerate(queue.deliveries):
            if index and not delivery.events[0].is_urgent:  # The first is being sent.
                del queue.deliveries[index]
                self._drop_delivery(delivery, f"over {_MAX_QUEUED_EVENTS:,} events are queued")
                self._start_task(self._finish_delivery(delivery))
                return

    def _drop_delivery(self, delivery: Delivery, reason: str) -> None:
        if not delivery.done_event.is_set():
            fields = {"receiver": self._receiver.name, "event": delivery.events[0].id}
            logger.error("event dropped: %s", reason, extra=fields)
            self.dropped_counter.inc()
            self.has_lost_alert |= delivery.events[0].is_urgent and not delivery.accepted_targets
            delivery.done_event.set()

    async def _finish_delivery(self, delivery: Delivery) -> None:
        self._queued_count -= 1
        incident = delivery.events[0].incident
        if incident and self._reminders.get(incident.id) is delivery:
            del self._reminders[incident.id]
        await self._on_done(delivery)

    async def _drain_queue(self, key: str | None) -> None:
        queue = self._queues[key]
        while queue.deliveries:
            delivery = queue.deliveries[0]
            backoff = ExponentialBackoff(_INITIAL_RETRY_SECONDS, _MAX_RETRY_SECONDS)
            await asyncio.sleep(delivery.earliest_time - time.monotonic())
            while not await self._try_delivery(delivery):
                queue.retry_event.clear()
                await _wait_for_event(queue.retry_event, backoff.get_next_delay())
            await self._finish_delivery(queue.deliveries.popleft())
        del self._queues[key]

    async def _expedite_delivery(self, queue: _Queue, delivery: Delivery) -> None:
        """Before each attempt, give the queue a chance to reach `delivery` in order."""
        backoff = ExponentialBackoff(_INITIAL_RETRY_SECONDS, _MAX_RETRY_SECONDS)
        while not delivery.done_event.is_set():
            queue.retry_event.set()
            await _wait_for_event(delivery.done_event, _MAX_ORDERING_SECONDS)
            if queue.deliveries and queue.deliveries[0] is delivery:
                return
            await self._try_delivery(delivery)
            await _wait_for_event(delivery.done_event, backoff.get_next_delay())

    async def _try_delivery(self, delivery: Delivery) -> bool:
        """Make one attempt, unless `delivery` is done. Return whether it is done afterwards."""
        async with delivery.lock:
            if not delivery.done_event.is_set():
                async with self._semaphores[delivery.events[0].is_urgent]:
                    await asyncio.sleep(self._earliest_send_time - time.monotonic())
                    await self._send_delivery(delivery)
        return delivery.done_event.is_set()

    async def _send_delivery(self, delivery: Delivery) -> None:
        if delivery.done_event.is_set():  # It was withdrawn while it waited.
            return
        event = merge_camera_events(delivery.events, self._site)
        self._request_count += 1
        try:
            await send_with_timeout(
                self._receiver, event, delivery.accepted_targets, self._receiver.timeout_seconds
            )
        except DeliveryError as error:
            self._record_failure(delivery, error)
        except Exception as error:
            logger.exception("failed to send an event", extra={"receiver": self._receiver.name})
            self._record_failure(delivery, DeliveryError(type(error).__name__, is_rejection=True))
        else:
            self._success_count, self.has_lost_alert = self._success_count + 1, False
            self._delivered.inc()
            delivery.done_event.set()
        finally:
            self._request_count -= 1

    def _record_failure(self, delivery: Delivery, error: DeliveryError) -> None:
        if not (delivery.first_failure_time or self.is_failing):
            fields = {"receiver": self._receiver.name, "reason": error}
            logger.warning("delivery failed: retrying", extra=fields)
        self._failed.inc()
        retry_time = time.monotonic() + error.retry_after_seconds
        self._earliest_send_time = max(self._earliest_send_time, retry_time)
        delivery.first_failure_time = delivery.first_failure_time or time.monotonic()
        is_receiver_up = self._success_count > delivery.success_count or bool(
            delivery.accepted_targets
        )
        is_persistent = (
            is_receiver_up
            and time.monotonic() >= delivery.first_failure_time + _MAX_FAILING_SECONDS
        )
        delivery.rejection_count += error.is_rejection or is_persistent
        delivery.success_count = self._success_count
        if delivery.rejection_count >= _MAX_REJECTIONS:
            self._drop_delivery(delivery, f"the receiver rejected it {_MAX_REJECTIONS} times")

    def _start_task(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def wait_for_requests(self) -> None:
        """Wait briefly for the requests in flight, which a restart would otherwise repeat."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_SHUTDOWN_TIMEOUT_SECONDS):
                while self._request_count:  # noqa: ASYNC110 (shutdown only)
                    await asyncio.sleep(0.05)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
