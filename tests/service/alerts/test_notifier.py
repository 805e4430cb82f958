"""Notifications, to an ntfy server, a JSON endpoint and a mail server on loopback."""

import base64
import email
import hashlib
import io
import math
import os
import re
import signal
import time
from email.policy import default

import numpy as np
import pytest
import redis
from aiosmtpd.controller import Controller
from PIL import Image

from mocodad.errors import MocodadError
from tests.datasets import run_cli
from tests.scenes import (
    append_missing_poses,
    make_frames,
    simulate_fall_and_recovery,
    simulate_poses,
)
from tests.service.harness import (
    SHORT_TIMEOUT,
    find_free_port,
    get_incident_changes,
    make_messages,
    run_server,
    wait_until,
)

FULL_FRAME_CORNERS = [[-1e4, -1e4], [1e4, -1e4], [1e4, 1e4], [-1e4, 1e4]]


@pytest.fixture
def smtp_server():
    class Handler:
        async def handle_RCPT(self, _, __, envelope, address, ___):
            envelope.rcpt_tos.append(address)
            if address.startswith("greylisted") and time.monotonic() < server.greylist_end_time:
                return "451 try again later"
            return "550 no such user" if address.startswith("unknown") else "250 OK"

        async def handle_DATA(self, _, __, envelope):
            server.messages.append(email.message_from_bytes(envelope.content, policy=default))
            return "250 OK"

    server = Controller(Handler(), "127.0.0.1", find_free_port())
    server.messages, server.greylist_end_time = [], math.inf
    server.start()
    yield server
    server.stop()


def test_default_topics_notify_of_fall_and_offline_but_not_running(
    tmp_path, webhook_receiver, smtp_server, runner_clip
):
    urls = (
        f"json://127.0.0.1:{webhook_receiver.server_port}/hunter2",
        f"mailto://127.0.0.1:{smtp_server.port}?from=mocodad@example.com&to=nurse@example.com",
    )
    variables = {"MOCODAD_NOTIFY_URLS": " ".join(urls), "MOCODAD_TIMEZONE": "Asia/Tokyo"}
    name, webhook_receiver.status = "<b>Flur</b> ü", 500
    with run_server(tmp_path, **variables, MOCODAD_OFFLINE_AFTER="2") as server:
        zones = [{"corners": FULL_FRAME_CORNERS, "name": "the bathroom"}]
        server.http.patch(f"/cameras/{name}/settings", json={"zones": zones})
        with server.connect_camera(name) as camera:
            camera.request_replies(make_messages(runner_clip, flush=True))
            fall = make_frames(simulate_fall_and_recovery(1))
            messages = [
                message | {"time": 1.8e9 + message["frame"] / 25} for message in make_messages(fall)
            ]
            incident = get_incident_changes(camera.request_replies(messages))[-1]
        # Each attempt is event POST with the image and event without.
        wait_until(lambda: len(webhook_receiver.posts) in range(2, 100, 2))
        webhook_receiver.status = 200
        wait_until(
            lambda: len(webhook_receiver.get_accepted_events()) == len(smtp_server.messages) == 2
        )
        assert run_cli("test-alert", "--url", server.url).stdout.count("delivered") == 2
        assert "hunter2" not in server.log.read_text() + server.http.get("/metrics").text

    fall_alert, offline_alert, test_alert = webhook_receiver.get_accepted_events()
    assert [fall_alert["title"], offline_alert["title"], test_alert["title"]] == [
        f"Fall: {name}",
        f"Offline: {name}",
        "Test: mocodad",
    ]
    summary, link = fall_alert["message"].splitlines()
    location = f"in the bathroom on camera {name}"
    assert re.fullmatch(rf"Someone fell {location} at 17:00:0\d JST on 15 January\.", summary)
    assert link == f"{server.url}/#incident={incident['id']}"

    # The person is upright in the first panel and horizontal in the third.
    motion_png = base64.b64decode(fall_alert["attachments"][0]["base64"])
    skeleton_mask = np.array(Image.open(io.BytesIO(motion_png)))[50:, :, 0] > 100
    heights = [panel.any(axis=1).sum() for panel in np.split(skeleton_mask, 4, axis=1)]
    assert heights[0] > 2 * heights[2] > 0

    assert smtp_server.messages[0]["subject"] == f"Fall: {name}"
    assert smtp_server.messages[0].get_body().get_content_type() == "text/plain"
    assert [part.get_content_type() for part in smtp_server.messages[0].iter_attachments()] == [
        "image/png"
    ]


def test_rejected_attachment_falls_back_to_text(tmp_path, webhook_receiver, runner_clip):
    webhook_receiver.should_reject = lambda body: body.startswith(b"\x89PNG")
    url = f"ntfy://127.0.0.1:{webhook_receiver.server_port}/falls"
    with run_server(tmp_path, MOCODAD_NOTIFY_URLS=url, MOCODAD_NOTIFY_ON="Running") as server:
        with server.connect_camera("gate") as camera:
            camera.request_replies(make_messages(runner_clip))
        [notification] = wait_until(webhook_receiver.get_accepted_events)
    assert (notification["topic"], notification["title"]) == ("falls", "Running: gate")
    _, _, first_status = webhook_receiver.posts[0]
    assert first_status == 400


def test_invalid_url_error_omits_secret(tmp_path):
    urls = "json://127.0.0.1/ nonesuch://hunter2"
    with (
        pytest.raises(MocodadError, match="URL 2 of MOCODAD_NOTIFY_URLS") as error,
        run_server(tmp_path, MOCODAD_NOTIFY_URLS=urls),
    ):
        pass
    assert "hunter2" not in str(error.value)


@pytest.mark.slow
def test_reminders_continue_across_replicas_until_acknowledged(
    tmp_path, redis_url, webhook_receiver
):
    variables = webhook_receiver.variables | {
        "MOCODAD_REMIND_EVERY": "1",
        "MOCODAD_OFFLINE_AFTER": "2",
    }
    options = "--redis-url", redis_url

    def get_unique_events(event_type):
        events_by_id = {event["id"]: event for event in webhook_receiver.get_accepted_events()}
        return [event for event in events_by_id.values() if event["type"] == event_type]

    with (
        run_server(tmp_path, *options, **variables) as server,
        server.connect_camera("hall") as camera,
    ):
        messages = make_messages(make_frames(simulate_fall_and_recovery(1)))
        fall = get_incident_changes(camera.request_replies(messages))[-1]
    with (
        run_server(tmp_path, *options, **variables) as server,
        run_server(tmp_path, *options, **variables),
    ):
        initial_count = len(get_unique_events("incident.reminder"))
        wait_until(lambda: len(get_unique_events("incident.reminder")) >= initial_count + 3)
        path, body = f"/incidents/{fall['id']}", {"acknowledged": True}
        timestamps = {
            server.http.patch(path, json=body).json()["acknowledged_at"] for _ in range(2)
        }
        [updated] = wait_until(lambda: get_unique_events("incident.updated"))
        time.sleep(2)  # Twice the reminder interval.

    assert timestamps == {updated["incident"]["acknowledged_at"]} != {None}
    assert updated["summary"].endswith("has been acknowledged.")
    reminders = get_unique_events("incident.reminder")
    assert reminders[0]["summary"].startswith("Nobody has acknowledged the fall on camera hall at")
    assert max(event["time"] for event in reminders) < updated["time"]
    assert min(np.diff([int(event["id"].rpartition("-")[2]) for event in reminders])) >= 1000


def send_fall(server, name="hall"):
    """Return the fall. Its person gets up, so it ends as `recovered`."""
    with server.connect_camera(name) as camera:
        messages = make_messages(make_frames(simulate_fall_and_recovery(1)), flush=True)
        return get_incident_changes(camera.request_replies(messages))[-1]


def get_titles(receiver):
    return [message["title"] for message in receiver.get_accepted_events()]


def get_json_url(receiver, path=""):
    return f"json://127.0.0.1:{receiver.server_port}/{path}"


@pytest.mark.slow
def test_slow_service_gets_each_notification_once(tmp_path, webhook_receiver):
    webhook_receiver.delay_seconds = 5
    with run_server(tmp_path, MOCODAD_NOTIFY_URLS=get_json_url(webhook_receiver)) as server:
        fall = send_fall(server)
        wait_until(lambda: webhook_receiver.posts)
        review = {"acknowledged": True, "acknowledged_by": "night desk", "note": "on my way"}
        assert (
            server.http.patch(f"/incidents/{fall['id']}", json=review).json()["note"] == "on my way"
        )
        labels = {"receiver": f"json#{hash_url(webhook_receiver)}", "result": "delivered"}
        wait_until(lambda: server.get_metric("mocodad_deliveries_total", **labels) >= 2)
    assert get_titles(webhook_receiver) == ["Fall: hall", "Acknowledged fall: hall"]
    assert "acknowledged by night desk." in webhook_receiver.get_accepted_events()[1]["message"]


def hash_url(receiver):
    return hashlib.sha256(get_json_url(receiver).encode()).hexdigest()[:4]


@pytest.mark.slow
def test_refused_recipient_or_message_causes_no_copies(
    tmp_path, webhook_receiver, second_receiver, smtp_server
):
    webhook_receiver.should_reject = lambda body: (
        b'"refused"' in body or body.startswith(b"\x89PNG")
    )
    second_receiver.should_reject = lambda body: b"Fall: hall" in body
    urls = (
        f"ntfy://127.0.0.1:{webhook_receiver.server_port}/refused/falls",
        f"mailto://127.0.0.1:{smtp_server.port}?from=a@example.com&to=unknown@example.com,b@example.com",
        get_json_url(second_receiver),
    )
    with run_server(
        tmp_path, MOCODAD_NOTIFY_URLS=" ".join(urls), MOCODAD_NOTIFY_ON="fall"
    ) as server:
        send_fall(server)
        send_fall(server, "yard")
        wait_until(lambda: server.log.read_text().count("event dropped") == 5)
    expected = ["Fall: hall", "Fall: yard"]
    assert sorted(get_titles(webhook_receiver)) == expected
    assert sorted(message["subject"] for message in smtp_server.messages) == expected
    assert get_titles(second_receiver) == ["Fall: yard"]


@pytest.mark.slow
def test_temporary_failure_of_one_recipient_drops_nothing(tmp_path, smtp_server):
    url = f"mailto://127.0.0.1:{smtp_server.port}?from=a@example.com&to=greylisted@example.com,b@example.com"
    with run_server(tmp_path, MOCODAD_NOTIFY_URLS=url, MOCODAD_NOTIFY_ON="fall") as server:
        send_fall(server)
        wait_until(lambda: 'result="failed"} 6.0' in server.http.get("/metrics").text)
        smtp_server.greylist_end_time = 0
        wait_until(lambda: len(smtp_server.messages) == 2)
    assert [message["to"] for message in smtp_server.messages] == [
        "b@example.com",
        "greylisted@example.com",
    ]


@pytest.mark.slow
def test_fall_stored_before_outage_is_escalated_during_it(tmp_path, redis_url, webhook_receiver):
    variables = {
        "MOCODAD_ESCALATE_URLS": get_json_url(webhook_receiver),
        "MOCODAD_ESCALATE_AFTER": "6",
    }
    with (
        run_server(tmp_path, "--redis-url", redis_url, **variables) as server,
        redis.from_url(redis_url) as store,
    ):
        send_fall(server)
        time.sleep(2)
        store.config_set("maxmemory", 1)
        assert wait_until(lambda: get_titles(webhook_receiver)) == ["Unanswered fall: hall"]


@pytest.mark.slow
def test_hung_services_delay_nothing_else(tmp_path, webhook_receiver, second_receiver, runner_clip):
    webhook_receiver.status = None
    urls = [
        *(get_json_url(webhook_receiver, path) for path in "abc"),
        get_json_url(second_receiver),
    ]
    with run_server(tmp_path, MOCODAD_NOTIFY_URLS=" ".join(urls)) as server:
        for index in range(8):
            send_fall(server, f"room {index}")
        with server.connect_camera("gate") as camera:
            messages = make_messages(runner_clip, flush=True)
            incident = get_incident_changes(camera.request_replies(messages))[-1]
            server.http.patch(f"/incidents/{incident['id']}", json={"verdict": "normal"})
            camera.request_replies(messages)
        wait_until(lambda: sum("Fall" in title for title in get_titles(second_receiver)) == 8)
        assert "delivery failed" not in server.log.read_text()  # No request has timed out yet.


def test_ntfy_fall_is_one_urgent_message_with_its_own_snapshot(tmp_path, webhook_receiver):
    url, jpeg = f"ntfy://127.0.0.1:{webhook_receiver.server_port}/falls", b"\xff\xd8\xff"
    with (
        run_server(tmp_path, MOCODAD_NOTIFY_URLS=url, MOCODAD_NOTIFY_ON="fall") as server,
        server.connect_camera("hall") as camera,
    ):
        server.http.put("/cameras/hall/background", content=jpeg)
        poses = simulate_poses(4, "runs", 1)
        fall = simulate_poses(3, "falls", 0.2)
        fall[..., :2] += poses[-1, :, :2].mean(axis=0) - fall[0, :, :2].mean(axis=0)
        kinds = []
        for message in make_messages(make_frames(np.concatenate([poses, fall]))):
            for incident in camera.request_reply(message)["incidents"]:
                kinds.append(incident["kind"])
                time.sleep(0.3)  # The notification is ready before the upload.
                server.http.put(
                    f"/incidents/{incident['id']}/snapshot", content=jpeg + kinds[-1].encode()
                )
        wait_until(lambda: webhook_receiver.posts)
        assert run_cli("test-alert", "--url", server.url).exit_code == 0
    (headers, body, _), (test_headers, _, _) = webhook_receiver.posts
    assert kinds[0] != kinds[-1] == "fall"
    assert (body, headers["x-priority"], test_headers["x-priority"]) == (
        jpeg + b"fall",
        "max",
        None,
    )
    assert headers["x-click"] == f"{server.url}/#incident={incident['id']}"


def test_names_are_never_markup(tmp_path, webhook_receiver):
    port, name = webhook_receiver.server_port, "@all **a** <b>x</b>"
    urls = f"mmost://127.0.0.1:{port}/token json://127.0.0.1:{port}?format=html json://127.0.0.1:{port}?format=markdown"
    with run_server(tmp_path, MOCODAD_NOTIFY_URLS=urls) as server:
        fall = send_fall(server, name)
        wait_until(lambda: len(webhook_receiver.posts) == 3)
    texts = [
        message.get("text") or message["title"] + message["message"]
        for message in webhook_receiver.get_accepted_events()
    ]
    [html] = (text for text in texts if "&lt;b&gt;" in text)
    assert "<b>x" not in html
    for markdown in set(texts) - {html}:
        assert not re.search(r"@all|\*\*a|(?<!\\)<b>", markdown)
        assert markdown.endswith(f"/#incident={fall['id']}")


@pytest.mark.slow
def test_phones_hear_of_lost_person_and_once_of_many_offline_cameras(tmp_path, webhook_receiver):
    variables = {
        "MOCODAD_NOTIFY_URLS": get_json_url(webhook_receiver),
        "MOCODAD_OFFLINE_AFTER": "2",
    }
    frames = make_frames(append_missing_poses(simulate_poses(4, "falls"), 70))
    with run_server(tmp_path, **variables) as server, server.connect_camera("hall") as hall:
        hall.request_replies(make_messages(frames))
        for index in range(7):
            with server.connect_camera(f"room {index}") as camera:
                camera.request_reply({"frame": 0, "poses": []})
        wait_until(lambda: len(webhook_receiver.posts) >= 3)
    assert get_titles(webhook_receiver) == [
        "Fall: hall",
        "Lost from view: hall",
        "Offline: 8 cameras",
    ]
    message = webhook_receiver.get_accepted_events()[-1]["message"]
    assert message.startswith(
        "Cameras hall, room 0, room 1, room 2, room 3 and 3 more went offline"
    )


@pytest.mark.slow
def test_only_unanswered_fall_is_escalated(tmp_path, webhook_receiver):
    variables = {
        "MOCODAD_ESCALATE_URLS": get_json_url(webhook_receiver),
        "MOCODAD_ESCALATE_AFTER": "4",
    }
    with run_server(
        tmp_path, **variables, MOCODAD_OFFLINE_AFTER="2", MOCODAD_REMIND_EVERY="0"
    ) as server:
        server.http.patch(f"/incidents/{send_fall(server)['id']}", json={"acknowledged": True})
        path = f"/incidents/{send_fall(server, 'yard')['id']}"
        wait_until(lambda: webhook_receiver.posts)
        assert server.http.patch(path, json={"acknowledged": True}).json()["escalated_at"]
        wait_until(lambda: len(webhook_receiver.posts) == 2)
    assert get_titles(webhook_receiver) == ["Unanswered fall: yard", "Acknowledged fall: yard"]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["full", "paused"])
def test_store_outage_sends_falls_once_and_word_of_outage(
    tmp_path, redis_url, webhook_receiver, second_receiver, fault
):
    url = get_json_url(webhook_receiver)
    variables = SHORT_TIMEOUT | {
        "MOCODAD_NOTIFY_URLS": url,
        "MOCODAD_NOTIFY_ON": "fall",
        "MOCODAD_ESCALATE_URLS": url,
        "MOCODAD_ESCALATE_AFTER": "1",
        "MOCODAD_OFFLINE_AFTER": "2",
        "MOCODAD_HEARTBEAT_URL": f"http://127.0.0.1:{second_receiver.server_port}/hunter2",
    }
    with (
        run_server(tmp_path, "--redis-url", redis_url, "--workers", 2, **variables) as server,
        redis.from_url(redis_url) as store,
        server.connect_camera("other"),  # The next camera goes to the other worker.
    ):
        wait_until(lambda: second_receiver.posts)
        pid = store.info()["process_id"]
        store.config_set("maxmemory", int(fault == "full"))
        os.kill(pid, signal.SIGSTOP if fault == "paused" else signal.SIGCONT)
        try:
            falls = [send_fall(server, name) for name in ("hall", "yard")]
            wait_until(lambda: len(webhook_receiver.posts) == 5)
        finally:
            os.kill(pid, signal.SIGCONT)
        store.config_set("maxmemory", 0)
        wait_until(lambda: "Store restored: mocodad" in get_titles(webhook_receiver))
        for fall in falls:
            wait_until(
                lambda fall=fall: (
                    server.http.get(f"/incidents/{fall['id']}").json().get("escalated_at")
                )
            )
        time.sleep(1)
    assert sorted(get_titles(webhook_receiver)) == [
        "Fall: hall",
        "Fall: yard",
        "Store restored: mocodad",
        "Store unavailable: mocodad",
        "Unanswered fall: hall",
        "Unanswered fall: yard",
    ]
    assert "hunter2" not in server.log.read_text()
