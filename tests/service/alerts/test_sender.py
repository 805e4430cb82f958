"""The order of deliveries, against a receiver in memory."""

import asyncio

import pytest

from mocodad_service.alerts import heartbeat, sender
from mocodad_service.alerts.events import DeliveryError, Event, Receiver
from mocodad_service.alerts.sender import EventSender
from mocodad_service.metrics import Metrics
from mocodad_service.settings import Site
from mocodad_service.store.events import StoredEvent
from mocodad_service.tasks import run_in_background
from tests.service.incidents.test_transitions import make_observation

SITE = Site("http://x", None)


@pytest.fixture(autouse=True)
def _short_delays(monkeypatch):
    monkeypatch.setattr(sender, "_MAX_ORDERING_SECONDS", 0.2)
    monkeypatch.setattr(sender, "_INITIAL_RETRY_SECONDS", 1000)


class FakeReceiver(Receiver):
    """It hangs on the events in `hung_ids`, and fails on all while `is_down`."""

    name = group = "test"

    def __init__(self, hung_ids=(), *, is_down=False):
        self.hung_ids, self.is_down, self.delivered_ids = hung_ids, is_down, []
        self.sender = EventSender(self, SITE, Metrics(), lambda _: asyncio.sleep(0))

    async def send(self, event, accepted_targets):
        if event.id in self.hung_ids:
            await asyncio.Future()
        if self.is_down:
            raise DeliveryError("500")
        self.delivered_ids.append(event.id)

    def submit_event(self, event_id, change="started", kind="fall", camera="lobby"):
        incident = make_observation(kind).incident
        stored = StoredEvent(f"incident.{change}", event_id, camera, 1, [kind], incident)
        self.sender.submit_event(Event.from_stored(stored, 0, SITE))

    async def wait_for_delivery(self, event_id):
        async with asyncio.timeout(10):
            while event_id not in self.delivered_ids:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        await self.sender.close()
        return self.delivered_ids


def test_fall_overtakes_hung_events_of_all_cameras():
    async def main():
        receiver = FakeReceiver(hung_ids={"old"})
        for camera in ("lobby", *"abcdefgh"):
            receiver.submit_event("old", kind="running", camera=camera)
        receiver.submit_event("next", kind="running")
        receiver.submit_event("fall")
        return await receiver.wait_for_delivery("fall")

    assert asyncio.run(main()) == ["fall"]


def test_recovered_receiver_gets_latest_reminder_and_fall_in_order_without_backoff():
    async def main():
        receiver = FakeReceiver(is_down=True)
        receiver.submit_event("run", kind="running")
        for index in range(5):
            receiver.submit_event(f"reminder {index}", "reminder")
        await asyncio.sleep(0.3)
        assert receiver.sender.is_failing
        receiver.is_down = False
        receiver.submit_event("fall")
        return await receiver.wait_for_delivery("fall")

    assert asyncio.run(main()) == ["run", "reminder 4", "fall"]


def test_full_queue_drops_oldest_events_but_no_fall(monkeypatch, caplog):
    async def main():
        receiver = FakeReceiver()
        for event_id in ("run 0", "fall", "run 1", "run 2", "run 3"):
            receiver.submit_event(event_id, kind="fall" if event_id == "fall" else "running")
        return await receiver.wait_for_delivery("run 3")

    monkeypatch.setattr(sender, "_MAX_QUEUED_EVENTS", 3)
    assert asyncio.run(main()) == ["run 0", "fall", "run 3"]
    assert caplog.text.count("event dropped") == 2


def test_heartbeat_is_sent_only_while_healthy(webhook_receiver, monkeypatch):
    async def main():
        url = f"http://127.0.0.1:{webhook_receiver.server_port}/"
        async with run_in_background(lambda: heartbeat.run_heartbeat(url, is_healthy)):
            await last_check_event.wait()

    def is_healthy():
        if not states:
            last_check_event.set()
        return bool(states) and states.pop()

    monkeypatch.setattr(heartbeat, "_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(heartbeat, "_RETRY_SECONDS", 0)
    states, last_check_event = [True, False, False, True], asyncio.Event()
    asyncio.run(main())
    assert len(webhook_receiver.posts) == 2
