"""Camera ownership during takeovers and store outages."""

import time
from contextlib import contextmanager

import pytest
import redis
from msgspec.json import encode
from websockets import ConnectionClosed

from mocodad_service.streaming.ownership import Owner, OwnershipLostError, get_monotonic_ms
from tests.service.harness import (
    get_incident_changes,
    make_messages,
    read_stored_events,
    run_server,
    wait_until,
)

STORED_OWNER = Owner(
    "stored", "b", connect_time=10, first_message_time=20, previous_sessions=("a",)
)


@pytest.mark.parametrize(
    ("candidate", "expected"),
    [
        (Owner("reconnected", "b", 30, 31, is_resuming=True), True),
        (Owner("stalled", "b", 5, 31), False),
        (Owner("restarted", "c", 30, 31), True),
        (Owner("standby", "", 5, 31), True),
        (Owner("restarted, first messages lost", "c", 30, 31, is_resuming=True), True),
        (Owner("replaced", "a", 30, 31, is_resuming=True), False),
        (Owner("replaced, restarts at seq 0", "a", 30, 31), True),
        (Owner("connected before an outage", "c", 1, 2), False),
    ],
    ids=lambda value: getattr(value, "id", ""),
)
def test_owner_precedence(candidate, expected):
    assert candidate.can_replace(STORED_OWNER, now_ms=40) == expected


def test_clock_rollback_does_not_block_new_owner():
    assert Owner("new", "b", 1, 2).can_replace(STORED_OWNER, now_ms=3)


@pytest.fixture(scope="module")
def replicas(tmp_path_factory, shared_redis_url):
    """Two servers that share a store, with the default store timeout."""
    directory, options = tmp_path_factory.mktemp("replicas"), ("--redis-url", shared_redis_url)
    environment = {"MOCODAD_STORE_TIMEOUT": "", "MOCODAD_OFFLINE_AFTER": "600"}
    with (
        run_server(directory, *options, **environment) as first_server,
        run_server(directory, *options, **environment) as second_server,
    ):
        yield first_server, second_server


@pytest.fixture
def store_outage(shared_redis_url, replicas):
    @contextmanager
    def simulate_outage(fault="paused"):
        with redis.from_url(shared_redis_url) as store:
            if fault == "full":
                store.config_set("maxmemory", 1)
            else:
                store.client_pause(60_000, all=False)
            try:
                yield
            finally:
                store.client_unpause()
                store.config_set("maxmemory", 0)
        for server in replicas:
            wait_until(lambda server=server: server.http.get("/readyz").json()["store"] == "ok")

    return simulate_outage


def wait_until_stored(camera, message):
    """Resend `message` until it is committed, since a commit can time out on a busy machine."""
    wait_until(lambda: "store_unavailable" not in camera.request_reply(message)["warnings"])


def list_incidents(server, name):
    return server.http.get("/incidents", params={"camera": name}).json()


@pytest.mark.parametrize("replica_index", [0, 1])
def test_late_message_on_stalled_connection_does_not_take_ownership(
    replicas, runner_clip, replica_index
):
    messages, name = make_messages(runner_clip, seq=True), f"stalls-{replica_index}"
    with replicas[replica_index].connect_camera(name, session="s") as stalled_camera:
        replicas[0].http.get("/readyz")  # A client's reconnect timeout exceeds this delay.
        with replicas[0].connect_camera(name, session="s") as camera:
            camera.request_replies(messages[:10])
            wait_until_stored(camera, messages[9])
            with pytest.raises(ConnectionClosed):
                stalled_camera.request_reply(messages[0])
            assert camera.request_reply(messages[10])["score"] is not None


def test_session_started_in_outage_continues_after_replica_is_killed(
    tmp_path, shared_redis_url, replicas, store_outage, runner_clip
):
    messages = make_messages(runner_clip, seq=True)
    with run_server(tmp_path, "--redis-url", shared_redis_url, MOCODAD_STORE_TIMEOUT="") as server:
        with server.connect_camera("restarts", session="first") as camera:
            wait_until_stored(camera, messages[0])
        with store_outage(), server.connect_camera("restarts", session="second") as camera:
            assert "store_unavailable" in camera.request_replies(messages[:10])[-1]["warnings"]
            server.process.kill()
            server.process.wait()
    with replicas[0].connect_camera("restarts", session="second") as camera:
        replies = camera.request_replies(messages[10:20])
    assert "session_lost" in replies[0]["warnings"]
    assert replies[-1]["score"] > 0


@pytest.mark.parametrize("resume_phase", ["during", "after"])
def test_camera_disconnected_during_outage_resumes(
    replicas, store_outage, shared_redis_url, runner_clip, resume_phase
):
    messages = make_messages(runner_clip, seq=True, flush=True)
    server, name = replicas[0], f"leaves-{resume_phase}"
    with server.connect_camera(name, session="s") as camera:
        replies = camera.request_replies(messages[:20])
        with store_outage():
            replies += camera.request_replies(messages[20:85])
            camera.socket.close()
            if resume_phase == "during":
                with server.connect_camera(name, session="s") as reconnected_camera:
                    replies += reconnected_camera.request_replies(messages[85:90])
    with server.connect_camera(name, session="s") as camera:
        replies += camera.request_replies(messages[len(replies) :])
    assert not any("session_lost" in reply.get("warnings", ()) for reply in replies)
    _, ended = get_incident_changes(replies)
    wait_until(lambda: list_incidents(server, name) == [ended])
    events = read_stored_events(shared_redis_url, name, "incident")
    assert [event["type"] for event in events] == ["incident.started", "incident.ended"]


@pytest.mark.parametrize(("fault", "replica_index"), [("paused", 0), ("full", 1)])
def test_camera_disconnected_before_outage_resumes_during_it(
    replicas, store_outage, shared_redis_url, runner_clip, fault, replica_index
):
    messages, name = make_messages(runner_clip, seq=True, flush=True), f"returns-{fault}"
    with replicas[0].connect_camera(name, session="s") as camera:
        replies = camera.request_replies(messages[:85])
        wait_until_stored(camera, messages[84])
    time.sleep(0.5)  # Allow `release_stale_sessions` to run.
    with replicas[replica_index].connect_camera(name, session="s") as camera:
        with store_outage(fault):
            replies += camera.request_replies(messages[85:90])
        replies += camera.request_replies(messages[90:])
    assert replies[85]["warnings"] == ["store_unavailable"]
    assert replies[85]["score"] > 0
    wait_until(lambda: list_incidents(replicas[0], name) == get_incident_changes(replies)[1:])
    assert len(read_stored_events(shared_redis_url, name, "incident")) == 2


def test_late_write_by_previous_owner_leaves_incident_open(
    replicas, store_outage, shared_redis_url, runner_clip
):
    messages, (old_server, new_server) = make_messages(runner_clip, seq=True), replicas
    with old_server.connect_camera("moves", session="s") as camera:
        [started] = get_incident_changes(camera.request_replies(messages[:85]))
        wait_until_stored(camera, messages[84])
        with new_server.connect_camera("moves", session="s") as moved_camera:
            wait_until_stored(moved_camera, messages[85])
            with store_outage():
                # The previous owner has not detected the takeover, and ends the incident locally.
                reply = camera.request_reply({"flush": True, "seq": 85})
                assert get_incident_changes([reply])[0]["state"] == "ended"
            with pytest.raises(ConnectionClosed, match="4409"):
                camera.receive()
            moved_camera.request_replies(messages[86:])
            wait_until_stored(moved_camera, messages[-1])
    [incident] = list_incidents(new_server, "moves")
    assert (incident["id"], incident["state"]) == (started["id"], "open")
    assert len(read_stored_events(shared_redis_url, "moves", "incident")) == 1


def test_incident_raised_by_previous_owner_during_outage_is_stored(
    replicas, store_outage, runner_clip
):
    messages, (old_server, new_server) = make_messages(runner_clip, seq=True), replicas
    with old_server.connect_camera("late-report", session="old") as camera:
        wait_until_stored(camera, messages[0])
        with new_server.connect_camera("late-report", session="new") as restarted_camera:
            wait_until_stored(restarted_camera, messages[0])
        with store_outage():
            [started] = get_incident_changes(camera.request_replies(messages[1:]))
    [incident] = wait_until(lambda: list_incidents(new_server, "late-report"))
    assert (incident["id"], incident["end_reason"]) == (started["id"], "restarted")


def test_each_claim_increments_epoch_and_fences_earlier_owner():
    now_ms = get_monotonic_ms()
    first = Owner("first", "a", now_ms - 9000, now_ms - 9000).succeed_stored_owner(b"", 1e6, now_ms)
    second = Owner("second", "b", now_ms, now_ms).succeed_stored_owner(encode(first), 2e6, now_ms)
    assert (first.epoch, second.epoch, second.previous_sessions) == (1, 2, ("a",))
    # The store's clock has jumped, so by the times alone the first owner would now win.
    with pytest.raises(OwnershipLostError):
        Owner("first", "a", now_ms, now_ms, epoch=1).succeed_stored_owner(
            encode(second), 9e6, now_ms
        )
