import asyncio
import time
from email.utils import formatdate

import pytest
import redis

from mocodad_service.alerts import sender
from mocodad_service.alerts.dispatcher import Dispatcher
from mocodad_service.alerts.events import DeliveryError, Receiver
from mocodad_service.alerts.webhook import _parse_retry_after
from mocodad_service.metrics import Metrics
from mocodad_service.settings import Retention, Site
from mocodad_service.store.keys import get_shard_key
from mocodad_service.store.repositories import open_store
from mocodad_service.tasks import run_in_background


class FakeReceiver(Receiver):
    """`get_error(event, attempt_count)` returns the error to raise, or a false value to accept."""

    name = group = "test"

    def __init__(self, get_error):
        self.get_error, self.attempt_times, self.delivered_ids = get_error, [], []

    async def send(self, event, accepted_targets):
        self.attempt_times.append(time.monotonic())
        if error := self.get_error(event, len(self.attempt_times)):
            raise error
        self.delivered_ids.append(event.id)


def run_dispatcher(redis_url, receiver, event_ids, is_done):
    """Publish events to one shard, and dispatch until `is_done()`. An ID starts with its camera."""

    async def main():
        async with open_store(redis_url, 60, Retention(3600, 500), metrics) as store:
            dispatcher = Dispatcher(receiver, store, Site("http://x", None), metrics)
            await dispatcher.consumer.subscribe_group()
            async with run_in_background(dispatcher.run), asyncio.timeout(30):
                for event_id in event_ids:
                    await store.connection.execute_command(
                        *("XADD", get_shard_key(7, "events"), "*", "type", "camera.online"),
                        *("id", event_id, "camera", event_id[0], "incident", ""),
                    )
                while not is_done():  # noqa: ASYNC110
                    await asyncio.sleep(0.02)
                await asyncio.sleep(0.2)

    metrics = Metrics()
    asyncio.run(main())
    return metrics


def test_failing_event_blocks_only_its_camera_and_survives_restart(redis_url):
    first = FakeReceiver(lambda event, _: event.id == "a1" and DeliveryError("500"))
    run_dispatcher(
        redis_url, first, ["a1", "a2", "b1", "b2"], lambda: len(first.delivered_ids) == 2
    )
    second = FakeReceiver(lambda *_: None)
    run_dispatcher(redis_url, second, [], lambda: len(second.delivered_ids) == 2)
    assert (first.delivered_ids, second.delivered_ids) == (["b1", "b2"], ["a1", "a2"])


def test_success_resets_backoff(redis_url, monkeypatch):
    monkeypatch.setattr(sender, "_INITIAL_RETRY_SECONDS", 0.01)
    receiver = FakeReceiver(
        lambda _, attempt_count: attempt_count % 3 == 0 and DeliveryError("429")
    )
    # If the backoff were not reset, these would take an hour.
    event_ids = [f"a{index}" for index in range(250)]
    run_dispatcher(redis_url, receiver, event_ids, lambda: len(receiver.delivered_ids) == 250)
    assert receiver.delivered_ids == event_ids
    with redis.from_url(redis_url) as store:
        assert store.xpending(get_shard_key(7, "events"), "test")["pending"] == 0


def test_retry_waits_for_retry_after(redis_url):
    receiver = FakeReceiver(
        lambda _, attempt_count: (
            attempt_count == 1 and DeliveryError("429", retry_after_seconds=1.5)
        )
    )
    run_dispatcher(redis_url, receiver, ["a1"], lambda: receiver.delivered_ids)
    assert receiver.attempt_times[1] - receiver.attempt_times[0] > 1.49


def test_permanently_rejected_event_is_dropped(redis_url, monkeypatch):
    monkeypatch.setattr(sender, "_INITIAL_RETRY_SECONDS", 0.01)
    receiver = FakeReceiver(
        lambda event, _: event.id == "a1" and DeliveryError("", is_rejection=True)
    )
    run_dispatcher(redis_url, receiver, ["a1", "a2"], lambda: receiver.delivered_ids)
    assert (len(receiver.attempt_times), receiver.delivered_ids) == (6, ["a2"])


def test_event_that_fails_while_others_succeed_is_dropped(redis_url, monkeypatch):
    monkeypatch.setattr(sender, "_INITIAL_RETRY_SECONDS", 1e-3)
    monkeypatch.setattr(sender, "_MAX_FAILING_SECONDS", 0)
    receiver = FakeReceiver(lambda event, _: event.id == "a1" and DeliveryError("500"))
    event_ids = ["a1", "a2", *(f"b{index}" for index in range(1000))]
    run_dispatcher(redis_url, receiver, event_ids, lambda: "a2" in receiver.delivered_ids)
    assert "a1" not in receiver.delivered_ids


def test_events_trimmed_before_delivery_are_counted(redis_url):
    failing = FakeReceiver(lambda *_: DeliveryError("500"))
    run_dispatcher(redis_url, failing, ["a1", "a2", "a3"], lambda: failing.attempt_times)
    with redis.from_url(redis_url) as store:
        store.xtrim(get_shard_key(7, "events"), 1, approximate=False)
    receiver = FakeReceiver(lambda *_: None)
    metrics = run_dispatcher(redis_url, receiver, [], lambda: receiver.delivered_ids)
    labels = {"receiver": "test", "result": "dropped"}
    assert metrics.registry.get_sample_value("mocodad_deliveries_total", labels) == 2


def test_parse_retry_after():
    headers = ["7", formatdate(time.time() + 60), "soon", "", "9" * 30]
    assert list(map(_parse_retry_after, headers)) == pytest.approx([7, 60, 0, 0, 600], abs=1.5)
