"""Production Redis configurations: with a password and TLS, or as a cluster."""

import os
import signal
import subprocess
from contextlib import ExitStack, contextmanager

import pytest
import redis
import trustme

from mocodad.errors import MocodadError
from mocodad_service.store.keys import get_camera_key
from tests.datasets import assert_same_scores
from tests.service.harness import (
    SHORT_TIMEOUT,
    find_free_port,
    get_final_scores,
    get_incident_changes,
    make_messages,
    require_program,
    run_process,
    run_server,
    wait_until,
)


@contextmanager
def run_redis_server(directory, *options):
    directory.mkdir()
    command = [require_program("redis-server"), "--bind", "127.0.0.1", "--save", "", *options]
    with run_process(command, cwd=directory, stdout=subprocess.PIPE) as process:
        next(line for line in process.stdout if b"Ready to accept" in line)
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.slow
def test_password_and_tls(tmp_path, runner_clip):
    authority, port = trustme.CA(), find_free_port()
    ca_path, cert_path = tmp_path / "ca.pem", tmp_path / "server.pem"
    authority.cert_pem.write_to_path(ca_path)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(cert_path)
    tls_options = (
        *("--tls-port", port, "--tls-auth-clients", "no"),
        *("--tls-cert-file", cert_path, "--tls-key-file", cert_path),
    )
    url = f"rediss://:p%40ss@127.0.0.1:{port}?ssl_ca_certs={ca_path}"
    with run_redis_server(tmp_path / "redis", "--port", 0, "--requirepass", "p@ss", *tls_options):
        with (
            run_server(tmp_path, MOCODAD_REDIS_URL=url) as server,
            server.connect_camera("gate") as camera,
        ):
            replies = camera.request_replies(make_messages(runner_clip, flush=True))
            ended = get_incident_changes(replies)[1:]
            assert server.http.get("/incidents").json() == ended != []
        for invalid_url, expected_error in (
            (url.replace("p%40ss", "guess"), "password"),
            (url.split("?")[0], "verify"),
        ):
            with (
                pytest.raises(MocodadError, match=expected_error) as error,
                run_server(tmp_path, MOCODAD_REDIS_URL=invalid_url),
            ):
                pass
            assert "guess" not in str(error.value)


@pytest.fixture
def cluster(tmp_path):
    """The processes of three primaries and their replicas, by port."""
    with ExitStack() as stack:
        nodes = {}
        for _ in range(6):
            port = find_free_port()
            options = (
                *("--port", port, "--cluster-port", find_free_port(), "--cluster-enabled", "yes"),
                *("--cluster-node-timeout", 1000, "--repl-diskless-sync-delay", 0),
            )
            nodes[port] = stack.enter_context(run_redis_server(tmp_path / str(port), *options))
        addresses = [f"127.0.0.1:{port}" for port in nodes]
        arguments = "--cluster", "create", *addresses, "--cluster-replicas", "1"
        subprocess.run(
            [require_program("redis-cli"), *arguments, "--cluster-yes"],
            check=True,
            capture_output=True,
        )
        for port in nodes:
            with redis.Redis("127.0.0.1", port) as node:
                wait_until(
                    lambda node=node: node.execute_command("CLUSTER INFO")["cluster_state"] == "ok"
                )
                wait_until(lambda node=node: node.info().get("master_link_status", "up") == "up")
        yield nodes


@pytest.mark.parametrize(
    "stop_signal", [signal.SIGKILL, signal.SIGSTOP], ids=lambda value: value.name
)
@pytest.mark.slow
def test_cluster_failover_loses_no_frame_or_incident(
    tmp_path, cluster, webhook_receiver, runner_clip, stop_signal
):
    with redis.RedisCluster("127.0.0.1", min(cluster)) as client:
        primary_port = client.get_node_from_key(get_camera_key("session", "gate")).port
    messages = make_messages(runner_clip, seq=True, flush=True)
    with run_server(
        tmp_path,
        "--redis-url",
        f"redis://127.0.0.1:{primary_port}",
        **webhook_receiver.variables,
        **SHORT_TIMEOUT,
    ) as server:
        for name in "abcdef":
            with server.connect_camera(name, session="s") as camera:
                expected_replies = camera.request_replies(messages)
        with server.connect_camera("gate", session="s") as camera:
            replies = camera.request_replies(messages[:40])
            os.kill(cluster[primary_port].pid, stop_signal)
            replies += camera.request_replies(messages[40:70])
            assert "store_unavailable" in replies[-1]["warnings"]
            wait_until(lambda: not camera.request_reply(messages[69])["warnings"])
        with server.connect_camera("gate", session="s") as camera:
            replies += camera.request_replies(messages[70:])
        assert_same_scores(get_final_scores(replies), get_final_scores(expected_replies))
        cameras = server.http.get("/cameras").json()
        assert [info["camera"] for info in cameras] == [*"abcdef", "gate"]
        incidents = server.http.get("/incidents").json()
        assert [incident["state"] for incident in incidents] == ["ended"] * 7

        def get_cameras_with_ended_event():
            events = webhook_receiver.get_accepted_events()
            return {event["camera"] for event in events if event["type"] == "incident.ended"}

        wait_until(lambda: len(get_cameras_with_ended_event()) == 7)


def test_server_refuses_redis_with_eviction_policy(tmp_path, redis_url):
    with redis.from_url(redis_url) as store:
        store.config_set("maxmemory-policy", "volatile-lru")
    with (
        pytest.raises(MocodadError, match=r"volatile-lru.*noeviction"),
        run_server(tmp_path, "--redis-url", redis_url),
    ):
        pass
