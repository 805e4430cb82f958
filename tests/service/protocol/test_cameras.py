from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mocodad_service.protocol.cameras import CameraSettings, Period
from tests.service.harness import get_incident_changes, make_messages, run_server

MONDAY = datetime(2027, 1, 4, tzinfo=UTC)
DAYS = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
MINUTE_OF_DAY = st.integers(0, 47).map(lambda half_hours: 30 * half_hours)


@given(st.sets(st.integers(0, 6), min_size=1), MINUTE_OF_DAY, MINUTE_OF_DAY)
def test_period_contains_times_from_start_to_next_end(days, start, end):
    times = {"start": f"{start // 60:02}:{start % 60:02}", "end": f"{end // 60:02}:{end % 60:02}"}
    period = Period(kinds=["running"], days=[DAYS[day] for day in days], **times)
    duration_minutes = (end - start) % 1440 or 1440
    week_minutes = range(0, 7 * 1440, 30)
    expected = {
        (1440 * day + start + offset) % week_minutes.stop
        for day in days
        for offset in range(0, duration_minutes, 30)
    }
    actual = {
        minute
        for minute in week_minutes
        if period.contains_time(MONDAY + timedelta(minutes=minute))
    }
    assert actual == expected


@pytest.mark.parametrize(("hour", "expected_kinds"), [(12, ["fall"]), (23, ["fall", "running"])])
def test_schedule_disables_only_scheduled_kinds(hour, expected_kinds):
    night_period = Period(kinds=["running", "fight"], start="22:00", end="06:00")
    settings = CameraSettings(kinds=["fall", "running"], schedule=[night_period])
    assert settings.apply_schedule(MONDAY.replace(hour=hour)).kinds == expected_kinds


def test_schedule_uses_site_timezone_and_stale_etag_gets_412(tmp_path, runner_clip):
    now, path = datetime.now(ZoneInfo("Asia/Tokyo")), "/cameras/gate/settings"
    hour_ago, hour_ahead = (f"{now + timedelta(hours=hours):%H:%M}" for hours in (-1, 1))
    with run_server(tmp_path, MOCODAD_TIMEZONE="Asia/Tokyo") as server:
        stale_headers = {"if-match": server.http.get(path).headers["etag"]}
        for start, end, expected_count in ((hour_ago, hour_ahead, 1), (hour_ahead, hour_ago, 0)):
            schedule = [{"kinds": ["running"], "start": start, "end": end}]
            server.http.patch(path, json={"schedule": schedule})
            with server.connect_camera("gate") as camera:
                assert (
                    len(get_incident_changes(camera.request_replies(make_messages(runner_clip))))
                    == expected_count
                )
        assert (
            server.http.patch(path, json={"schedule": []}, headers=stale_headers).status_code == 412
        )
        assert server.http.get(path).json()["schedule"][0]["start"] == hour_ahead


def test_stored_settings_without_kinds_enable_all_kinds():
    stored_json = (
        '{"sensitivity": 2, "ignored_zones": [[[0, 0], [9, 0], [0, 9]]], "muted_until": null}'
    )
    settings = CameraSettings.model_validate_json(stored_json)
    assert settings.compute_threshold(1) == 0.5
    assert (len(settings.ignored_zones), len(settings.kinds)) == (1, 4)
