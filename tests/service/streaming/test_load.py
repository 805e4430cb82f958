import time

import pytest

from mocodad_service.streaming.load import LoadMonitor, TickSample


@pytest.mark.parametrize(
    ("tick_count", "tick_seconds", "video_seconds", "is_overloaded"),
    [
        (100, 0.015, 0.04, False),
        (40, 0.025, 0.04, True),
        (10, 0.05, 2.5, False),
        (1, 0.1, 0.04, False),
    ],
    ids=["live, fast ticks", "live, slow ticks", "file upload", "single slow tick"],
)
def test_replica_is_overloaded_above_half_utilisation(
    monkeypatch, tick_count, tick_seconds, video_seconds, is_overloaded
):
    monkeypatch.setattr(time, "monotonic", lambda: 100)
    monitor = LoadMonitor()
    for _ in range(tick_count):
        monitor.record_tick(
            TickSample(tick_seconds, 0, video_seconds, video_seconds), camera_count=9
        )
    assert not monitor.is_overloaded(8, is_busy=False)
    assert monitor.is_overloaded(9, is_busy=False) == is_overloaded
    monkeypatch.setattr(time, "monotonic", lambda: 101)
    assert monitor.is_overloaded(9, is_busy=True) == is_overloaded
    assert not monitor.is_overloaded(9, is_busy=False)


@pytest.mark.parametrize(("sustained_count", "expected_limit"), [(100, 70), (0.1, 1)])
def test_late_ticks_set_camera_limit_from_throughput(monkeypatch, sustained_count, expected_limit):
    monitor, results = LoadMonitor(), []
    for now in (10, 10.3, 10.6):
        monkeypatch.setattr(time, "monotonic", lambda now=now: now)
        results.append(monitor.record_tick(TickSample(0.3, 0.5, 0.1, 0.3 * sustained_count), 500))
    assert results == [False, False, True]
    assert monitor.camera_limit == pytest.approx(expected_limit)
    monkeypatch.setattr(time, "monotonic", lambda: 12)
    assert monitor.is_overloaded(expected_limit, is_busy=False)
    monitor.increase_limit(expected_limit, is_busy=False)
    assert monitor.camera_limit == pytest.approx(1.1 * expected_limit)
    monitor.increase_limit(0, is_busy=False)
    assert not monitor.is_overloaded(999, is_busy=False)


def test_single_stall_sets_no_camera_limit(monkeypatch):
    monitor = LoadMonitor()
    for now, wait_seconds in ((10, 0), (15, 0), (15.1, 5), (15.2, 2), (15.3, 0), (16, 0.3)):
        monkeypatch.setattr(time, "monotonic", lambda now=now: now)
        assert not monitor.record_tick(TickSample(0.1, wait_seconds, 1, 10), 10)
