"""Runs the server and the store as subprocesses, and provides clients for them."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote, urlencode

import httpx
import pytest
import redis
from prometheus_client.parser import text_string_to_metric_families
from websockets.sync.client import connect

from mocodad.poses.messages import to_message
from mocodad_service.bench.launch import launch_server
from mocodad_service.store.embedded import run_embedded_store
from mocodad_service.store.keys import get_camera_key, get_camera_shard, get_shard_key

# Environment variables for tests that suspend the store and wait for the server's store timeout.
SHORT_TIMEOUT = {"MOCODAD_STORE_TIMEOUT": "1.5"}


def wait_until(condition, timeout_seconds=60):
    """Poll `condition`, and return its first truthy result."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition still false after {timeout_seconds=}"
        time.sleep(0.02)
    return result


def require_program(name):
    """Return the path of program `name`. If it is missing, skip, or fail under `.ci/run`."""
    if not (path := shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")):
        (pytest.fail if os.environ.get("REQUIRE_PROGRAMS") else pytest.skip)(f"needs {name}")
    return path


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class CameraSocket:
    def __init__(self, connection):
        self.socket = connection

    def send(self, message):
        self.socket.send(message if isinstance(message, str | bytes) else json.dumps(message))

    def receive(self):
        return json.loads(self.socket.recv(timeout=60))

    def request_reply(self, message):
        self.send(message)
        return self.receive()

    def request_replies(self, messages):
        """Send all `messages` before reading any reply, and return the replies."""
        for message in messages:
            self.send(message)
        return [self.receive() for _ in messages]


class RunningServer:
    def __init__(self, launched):
        self.url, self.process, self.log = launched.url, launched.process, launched.log_path
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False)

    @contextmanager
    def connect_camera(self, name, headers=None, **query):
        url = f"ws{self.url[4:]}/cameras/{quote(name, safe='')}/stream?{urlencode(query)}"
        with connect(url, additional_headers=headers, proxy=None, max_queue=None) as connection:
            yield CameraSocket(connection)

    def get_metric(self, name, **labels):
        """Return the value of the sample with exactly these `labels`, or None."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        values = (
            sample.value for sample in samples if (sample.name, sample.labels) == (name, labels)
        )
        return next(values, None)


@contextmanager
def run_server(directory, *options, **variables):
    """Run `mocodad serve` with its data in `directory`. A traceback in its log fails the test."""
    all_options = ["--data-dir", directory / "my data", "--device", "cpu", *options]
    with launch_server(directory, all_options, variables) as launched:
        server = RunningServer(launched)
        with server.http:
            yield server
    assert "Traceback" not in launched.log_path.read_text()


@contextmanager
def run_store(directory):
    """Run the embedded store in `directory`, and yield its URL."""
    with asyncio.Runner() as runner:
        store = run_embedded_store(directory)
        try:
            yield runner.run(store.__aenter__())
        finally:
            runner.run(store.__aexit__(None, None, None))


def read_stored_events(redis_url, camera, type_prefix=""):
    key = get_shard_key(get_camera_shard(camera), "events")
    with redis.from_url(redis_url, decode_responses=True) as store:
        events = [fields for _, fields in store.xrange(key)]
    return [
        event
        for event in events
        if event["camera"] == camera and event["type"].startswith(type_prefix)
    ]


def read_pose_buffer(store, camera, track_id):
    script = (Path(__file__).parents[2] / "deploy/redis/pose_buffer.lua").read_text()
    return list(map(json.loads, store.eval(script, 1, get_camera_key("session", camera), track_id)))


def find_child_pids(server, module):
    command = ["pgrep", "-P", str(server.process.pid), "-f", f"mocodad_service.{module}"]
    return list(map(int, subprocess.run(command, capture_output=True).stdout.split()))


def wait_for_child_pid(server, module):
    return wait_until(lambda: find_child_pids(server, module))[0]


def make_messages(frames, *, seq=False, flush=False):
    bodies = [to_message(frame) for frame in frames] + [{"flush": True}] * flush
    return [body | {"seq": index} for index, body in enumerate(bodies)] if seq else bodies


def get_final_scores(replies):
    return [frame for reply in replies for frame in reply["final"]]


def get_incident_changes(replies):
    return [incident for reply in replies for incident in reply.get("incidents", ())]


@contextmanager
def run_process(command, **options):
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.terminate()
