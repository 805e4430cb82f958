import base64
import hmac
import json
import socket
from contextlib import contextmanager

import pytest
import redis
from paho.mqtt import client as mqtt
from standardwebhooks import Webhook

from mocodad.errors import MocodadError
from mocodad_service.settings import Settings
from tests.datasets import run_cli
from tests.scenes import make_frames, simulate_fall_and_recovery, simulate_poses
from tests.service.harness import (
    find_free_port,
    get_incident_changes,
    make_messages,
    require_program,
    run_process,
    run_server,
    wait_until,
)


def stream_clip(server, name, clip):
    with server.connect_camera(name) as camera:
        return camera.request_replies(make_messages(clip, flush=True))


def test_webhooks_are_signed_retried_and_ordered(tmp_path, webhook_receiver, runner_clip):
    webhook_receiver.status = 500
    with run_server(tmp_path, **webhook_receiver.variables, MOCODAD_OFFLINE_AFTER="2") as server:
        server.http.patch("/cameras/muted/settings", json={"muted_until": "2999-01-01T00:00:00Z"})
        stream_clip(server, "muted", runner_clip)
        started, ended = get_incident_changes(stream_clip(server, "gate", runner_clip))
        wait_until(lambda: len(webhook_receiver.posts) >= 2)
        assert run_cli("test-alert", "--url", server.url).exit_code == 1
        webhook_receiver.status = 200
        wait_until(lambda: len(webhook_receiver.get_accepted_events()) == 6)
        stream_clip(server, "gate", list(runner_clip)[:1])
        wait_until(lambda: len(webhook_receiver.get_accepted_events()) == 7)
        assert run_cli("test-alert", "--url", server.url).stdout.endswith("delivered\n")
        assert "secret-path" not in server.log.read_text() + server.http.get("/metrics").text

    all_events = webhook_receiver.get_accepted_events()
    events = [event for event in all_events if event["camera"] == "gate"][:5]
    assert [(event["type"], event["incident"], event["open_incidents"]) for event in events] == [
        ("camera.online", None, 0),
        ("incident.started", events[1]["incident"], 1),
        ("incident.ended", ended, 0),
        ("camera.offline", None, 0),
        ("camera.online", None, 0),
    ]
    assert events[1]["link"] == f"{server.url}/#incident={started['id']}"
    assert len({event["id"] for event in all_events}) == len(all_events)
    for headers, body, _ in webhook_receiver.posts:
        signed_content = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
        signature = base64.b64encode(hmac.digest(b"shh", signed_content, "sha256")).decode()
        assert headers["webhook-signature"] == f"v1,{signature}"


@pytest.mark.slow
def test_pending_events_survive_restart_with_standard_signatures(
    tmp_path, webhook_receiver, runner_clip
):
    secret = f"whsec_{base64.b64encode(bytes(range(32))).decode()}"
    proxy = dict.fromkeys(("http_proxy", "all_proxy"), f"http://127.0.0.1:{find_free_port()}")
    variables = webhook_receiver.variables | proxy | {"MOCODAD_WEBHOOK_SECRET": secret}
    webhook_receiver.status = 503
    with run_server(tmp_path, **variables) as server:
        stream_clip(server, "gate", runner_clip)
    webhook_receiver.status = 200
    with run_server(tmp_path, **variables):
        wait_until(lambda: len(webhook_receiver.get_accepted_events()) >= 3)
    events = [
        Webhook(secret).verify(body, dict(headers))
        for headers, body, status in webhook_receiver.posts
        if status == 200
    ]
    assert [event["type"] for event in events[1:3]] == ["incident.started", "incident.ended"]


def test_mqtt_is_rejected_on_windows(monkeypatch, tmp_path):
    monkeypatch.setattr("sys.platform", "win32")
    with pytest.raises(MocodadError, match="MQTT does not work on Windows"):
        Settings.from_options(mqtt_url="mqtt://127.0.0.1", data_dir=tmp_path)


@pytest.mark.slow
def test_killed_replica_events_are_redelivered(tmp_path, redis_url, webhook_receiver, runner_clip):
    webhook_receiver.status = None
    with run_server(
        tmp_path, "--redis-url", redis_url, **webhook_receiver.variables
    ) as first_replica:
        stream_clip(first_replica, "gate", list(runner_clip)[:1])
        wait_until(lambda: webhook_receiver.posts)
        replies = stream_clip(
            first_replica, "gate", runner_clip
        )  # Scoring does not wait for the receiver.
        assert len(get_incident_changes(replies)) == 2
        first_replica.process.kill()
    webhook_receiver.status = 200
    with run_server(tmp_path, "--redis-url", redis_url, **webhook_receiver.variables):
        wait_until(lambda: len(webhook_receiver.get_accepted_events()) >= 3)
    events = webhook_receiver.get_accepted_events()
    event_types = [event["type"] for event in events]
    assert event_types[:3] == ["camera.online", "incident.started", "incident.ended"]
    first_headers, _, _ = webhook_receiver.posts[0]
    assert events[0]["id"] == first_headers["webhook-id"]


@contextmanager
def run_broker(directory, port):
    """Yield a client, and a function that returns its payloads for a topic suffix."""
    (directory / "mosquitto.conf").write_text(f"listener {port} 127.0.0.1\nallow_anonymous true\n")

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with run_process([require_program("mosquitto"), "-c", directory / "mosquitto.conf"]):
        wait_until(is_listening)
        messages, client = [], mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
        client.on_message = lambda _, __, message: messages.append(message)

        def get_payloads(suffix):
            return [message.payload for message in messages if message.topic.endswith(suffix)]

        client.connect("127.0.0.1", port)
        client.subscribe("#")
        client.loop_start()
        try:
            yield client, get_payloads
        finally:
            client.disconnect()
            client.loop_stop()


def test_mqtt_events_states_availability_and_discovery(tmp_path, runner_clip):
    port, topic = find_free_port(), "mocodad/cameras/a%2F%23%2B"
    require_program("mosquitto")
    with run_server(
        tmp_path, MOCODAD_MQTT_URL=f"mqtt://127.0.0.1:{port}", MOCODAD_OFFLINE_AFTER="2"
    ) as server:
        stream_clip(server, "early", runner_clip)  # The broker is not running yet.
        with run_broker(tmp_path, port) as (client, get_payloads):
            wait_until(lambda: get_payloads("early/connected"))
            _, ended = get_incident_changes(stream_clip(server, "a/#+", runner_clip))
            wait_until(lambda: len(get_payloads(f"{topic}/event")) >= 3)
            assert json.loads(get_payloads(f"{topic}/event")[2])["incident"] == ended
            assert get_payloads(f"{topic}/incident")[:3] == [b"OFF", b"ON", b"OFF"]
            labels = {"receiver": "mqtt://127.0.0.1", "result": "dropped"}
            assert server.get_metric("mocodad_deliveries_total", **labels) == 0
            configs = map(json.loads, get_payloads("/incident/config"))
            [config] = (config for config in configs if config["device"]["name"] == "a/#+")
            assert config["state_topic"] == f"{topic}/incident"

            assert get_payloads(f"{topic}/running")[:3] == [b"OFF", b"ON", b"OFF"]
            assert set(get_payloads(f"{topic}/fall")) == {b"OFF"}
            assert len(get_payloads("/fall/config")) == len(get_payloads("/fight/config")) == 2

            def get_acknowledged_kinds():
                incidents = server.http.get("/incidents", params={"camera": "a/#+"}).json()
                return {incident["kind"] for incident in incidents if incident["acknowledged_at"]}

            stream_clip(server, "a/#+", make_frames(simulate_fall_and_recovery(1)))
            button = json.loads(get_payloads("/acknowledge/config")[-1])
            other_camera_topic = button["command_topic"].replace(topic, "mocodad/cameras/early")
            assert other_camera_topic != button["command_topic"]
            client.publish(other_camera_topic, ended["id"])
            client.publish(button["command_topic"], button["payload_press"])
            assert wait_until(get_acknowledged_kinds) == {"fall"}
            client.publish(button["command_topic"], ended["id"])
            wait_until(lambda: get_acknowledged_kinds() == {"fall", "running"})

            wait_until(lambda: server.http.delete("/cameras/early").status_code == 204)
            wait_until(lambda: get_payloads("early/connected")[-1] == b"")
            assert run_cli("test-alert", "--url", server.url).exit_code == 0
            server.process.kill()
            wait_until(
                lambda: get_payloads(config["availability_topic"]) == [b"online", b"offline"]
            )
            assert len(get_payloads("mocodad/test")) == 1


@pytest.mark.slow
def test_mqtt_fall_sent_during_store_outage_stays_on(tmp_path, redis_url):
    port = find_free_port()
    with (
        run_broker(tmp_path, port) as (_, get_payloads),
        run_server(
            tmp_path, "--redis-url", redis_url, MOCODAD_MQTT_URL=f"mqtt://127.0.0.1:{port}"
        ) as server,
        redis.from_url(redis_url) as store,
        server.connect_camera("hall") as camera,
    ):
        store.config_set("maxmemory", 1)
        camera.request_replies(make_messages(make_frames(simulate_poses(4, "falls"))))
        wait_until(lambda: b"ON" in get_payloads("hall/fall"))
        store.config_set("maxmemory", 0)
        wait_until(
            lambda: get_payloads("hall/connected") and get_payloads("hall/fall")[-1] == b"ON"
        )
    event_ids = [json.loads(payload)["id"] for payload in get_payloads("hall/event")]
    assert len(event_ids) == len(set(event_ids))


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        ({"webhook_urls": "http://127.0.0.1/hook"}, "MOCODAD_WEBHOOK_SECRET"),
        ({"webhook_urls": "hunter2", "webhook_secret": "x"}, "http://"),
        ({"mqtt_url": "mqtt://me:hunter2@host:port"}, "mqtt://"),
        ({"webhook_secret": "whsec_hunter2!"}, "base64"),
        ({"notify_on": "fall, fals"}, "fall, fight, running"),
        ({"timezone": "Europe/Rom"}, "MOCODAD_TIMEZONE"),
        ({"mqtt_prefix": "a/#"}, "mqtt_prefix"),
    ],
)
def test_invalid_receiver_error_omits_secret(options, expected_error):
    with pytest.raises(MocodadError, match=expected_error) as error:
        Settings.from_options(**options)
    assert "hunter2" not in str(error.value)
