import asyncio
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from mocodad.incidents.session import ModelSpec
from mocodad_service.inference.batcher import RequestBatcher
from mocodad_service.inference.requests import RequestParser
from mocodad_service.metrics import Metrics
from mocodad_service.protocol.errors import ApiError
from tests.datasets import make_pose
from tests.service.harness import make_messages, run_server, wait_for_child_pid, wait_until


def make_body(frame_numbers, track_id=7, **fields):
    entry = {
        "track_id": track_id,
        "start_frame": 3,
        "keypoints": [make_pose(number / 25).tolist() for number in frame_numbers],
    }
    return json.dumps({"windows": [entry], **fields}).encode()


def test_grouped_requests_get_same_replies_as_single_requests(detector):
    def compute_replies(bodies):
        parser = RequestParser()
        _, batch = parser.parse_group(0, [[body] for body in bodies], 25, 100)
        scores = batch.keypoints.sum(axis=(1, 2, 3), dtype=float).tolist()
        return list(map(str, parser.encode_replies(0, ModelSpec("model", 25, 1), scores)))

    bodies = [
        make_body(range(8)),
        b"{",
        make_body(range(8, 14)),
        make_body(range(9), track_id=None),
        make_body(range(9), fps=10),
        b'{"windows": []}',
        make_body(range(6)).replace(b"[[[", b"[[[9e9, 1], [", 1),
    ]
    assert compute_replies(bodies) == [compute_replies([body])[0] for body in bodies]


def test_request_limit_rejects_excess_and_releases_capacity():
    batcher = RequestBatcher(None, (), Metrics())
    with ExitStack() as stack:
        for _ in range(512):
            stack.enter_context(batcher.admit_request())
        with pytest.raises(ApiError, match="too many"), batcher.admit_request():
            pass
    with batcher.admit_request() as acquire_bytes:
        assert acquire_bytes(90 * 2**20) is None


@pytest.mark.slow
def test_large_request_does_not_block_others_and_stops_on_disconnect(tmp_path, runner_clip):
    async def send_and_abort_request(url):
        _, writer = await asyncio.open_connection("127.0.0.1", int(url.rpartition(":")[2]))
        content = make_body(range(15_000))
        headers = b"POST /score HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: %d\r\n\r\n"
        writer.write(headers % len(content) + content)
        await writer.drain()
        await asyncio.to_thread(assert_other_clients_are_served)
        writer.transport.abort()

    def assert_other_clients_are_served():
        wait_until(lambda: server.get_metric("mocodad_queue_depth_windows"))
        assert server.http.post("/score", content=make_body(range(6))).status_code == 200
        with server.connect_camera("gate") as camera:
            assert camera.request_replies(make_messages(runner_clip)[:6])[-1]["score"] > 0
        assert server.get_metric("mocodad_queue_depth_windows") > 10_000

    with run_server(tmp_path, "--sampler", "diffusion") as server:
        asyncio.run(send_and_abort_request(server.url))
        wait_until(lambda: server.get_metric("mocodad_queue_depth_windows") == 0)
        assert server.get_metric("mocodad_windows_scored_total") < 10_000


def test_killed_parser_process_is_restarted(server):
    parser_pid = wait_for_child_pid(server, "inference.requests")
    os.kill(parser_pid, signal.SIGSTOP)
    with ThreadPoolExecutor() as executor:
        pending_response = executor.submit(server.http.post, "/score", content=make_body(range(6)))
        server.http.get("/healthz")
        os.kill(parser_pid, signal.SIGKILL)
        assert pending_response.result().status_code in (200, 503)
    wait_until(lambda: server.http.post("/score", content=make_body(range(6))).status_code == 200)
