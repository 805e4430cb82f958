import json
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import redis

from mocodad.poses.simulator import simulate
from tests.service.harness import find_free_port, run_server, run_store


@pytest.fixture(scope="session", autouse=True)
def _skip_without_embedded_store():
    if sys.platform == "win32":
        pytest.skip("these tests run the embedded store")


@pytest.fixture(scope="session")
def server(small_checkpoint_path, tmp_path_factory):
    directory = tmp_path_factory.mktemp("server")
    with run_server(directory, "--checkpoint", small_checkpoint_path) as server:
        yield server


@pytest.fixture
def redis_url(tmp_path):
    """The URL of a store that no other test uses."""
    with run_store(tmp_path / "redis") as url:
        yield url


@pytest.fixture(scope="module")
def shared_redis_url(tmp_path_factory):
    with run_store(tmp_path_factory.mktemp("redis")) as url:
        yield url


@pytest.fixture
def small_disk(tmp_path):
    """The mount point of a 2 MB tmpfs."""
    (directory := tmp_path / "small").mkdir()
    mount_command = ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", directory]
    if subprocess.run(mount_command, capture_output=True).returncode:
        pytest.skip("needs permission to mount a tmpfs")
    yield directory
    subprocess.run(["umount", "--lazy", directory], check=True)


@pytest.fixture(scope="session")
def runner_clip():
    """A clip of one track that walks for 2 s and then runs for 2 s."""
    return simulate(seed=1, seconds=4, people=1, abnormal=1).clip


@pytest.fixture
def real_installation(redis_url, webhook_receiver, tmp_path, monkeypatch):
    """The environment variables of a production installation behind an HTTP proxy.

    The test fails if it writes to that store, webhook, recording directory or data directory.
    """
    variables = webhook_receiver.variables | {
        "MOCODAD_REDIS_URL": redis_url,
        "MOCODAD_RECORD": str(tmp_path / "recorded"),
        "MOCODAD_DATA_DIR": str(tmp_path / "data"),
        "MOCODAD_MAX_CAMERAS": "1",
        "no_proxy": "",
        **dict.fromkeys(("http_proxy", "https_proxy"), f"http://127.0.0.1:{find_free_port()}"),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    yield
    with redis.from_url(redis_url) as store:
        assert store.keys() == []
    assert webhook_receiver.posts == []
    assert not (tmp_path / "recorded").exists()
    assert not (tmp_path / "data").exists()


@pytest.fixture
def webhook_receiver():
    with run_receiver() as receiver:
        yield receiver


@pytest.fixture
def second_receiver():
    with run_receiver() as receiver:
        yield receiver


@contextmanager
def run_receiver():
    """Run an HTTP server that responds with its `status` attribute, or hangs if that is None.

    It responds after `delay_seconds`, and with 400 if `should_reject(body)` is true. `posts` holds
    each request's (headers, body, status), and `variables` the environment variables that point to
    it.
    """
    teardown_event = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            status = 400 if receiver.should_reject(body) else receiver.status
            receiver.posts.append((self.headers, body, status))
            if status is None:
                teardown_event.wait()
                return
            teardown_event.wait(receiver.delay_seconds)
            self.send_response(status)
            self.end_headers()

        do_GET = do_PUT = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as receiver:
        receiver.status, receiver.posts, receiver.should_reject = 200, [], lambda body: False
        receiver.delay_seconds = 0
        receiver.get_accepted_events = lambda: [
            json.loads(body) for _, body, status in receiver.posts if status == 200
        ]
        receiver.variables = {
            "MOCODAD_WEBHOOK_URLS": f"http://127.0.0.1:{receiver.server_port}/secret-path",
            "MOCODAD_WEBHOOK_SECRET": "shh",
        }
        threading.Thread(target=receiver.serve_forever, args=[0.02]).start()
        yield receiver
        teardown_event.set()
        receiver.shutdown()
