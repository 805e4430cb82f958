import select
import socket
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from mocodad.errors import MocodadError
from mocodad_service.client import Camera, ReplacedError
from mocodad_service.protocol.messages import serialize_frame_score
from tests.datasets import assert_same_scores, make_pose
from tests.service.harness import get_final_scores, run_server, wait_until


class TcpProxy:
    """Forwards bytes to the server, one connection at a time.

    It closes a connection after `max_connection_bytes`, and discards data while `is_dropping`.
    """

    def __init__(self, server):
        self._target = ("127.0.0.1", int(server.url.rpartition(":")[2]))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.max_connection_bytes = None
        self.is_dropping = False
        self.connection_count = 0
        self._is_stopped = False
        self._thread = threading.Thread(target=self._accept_connections)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._is_stopped = True
        self._thread.join()
        self._listener.close()

    def _accept_connections(self):
        while not self._is_stopped:
            if select.select([self._listener], [], [], 0.02)[0]:
                self.connection_count += 1
                with (
                    self._listener.accept()[0] as client_socket,
                    socket.create_connection(self._target) as server_socket,
                ):
                    self._forward_bytes(client_socket, server_socket)

    def _forward_bytes(self, client_socket, server_socket):
        byte_count = 0
        while not self._is_stopped and byte_count < (self.max_connection_bytes or byte_count + 1):
            for source in select.select([client_socket, server_socket], [], [], 0.02)[0]:
                try:
                    if not (data := source.recv(4096)):
                        return
                    if not self.is_dropping:
                        (server_socket if source is client_socket else client_socket).sendall(data)
                except ConnectionError:
                    return
                byte_count += len(data)


def send_clip(camera, clip):
    for frame in clip:
        camera.send(frame.keypoints, frame.track_ids)


@pytest.mark.slow
def test_frames_arrive_once_in_order_across_reconnections(server, scene, detector):
    with TcpProxy(server) as proxy:
        proxy.max_connection_bytes = 250_000
        with Camera(proxy.url, "cut", fps=25) as camera:
            send_clip(camera, scene.clip)
    assert proxy.connection_count > 1
    replies = camera.replies()
    assert [reply["seq"] for reply in replies] == list(range(201))
    assert_same_scores(
        get_final_scores(replies), list(map(serialize_frame_score, detector.score_clip(scene.clip)))
    )


def test_unresponsive_server_does_not_block_send_or_grow_backlog(server, scene, monkeypatch):
    monkeypatch.setattr("mocodad_service.client.link._REPLY_TIMEOUT_SECONDS", 1)
    with TcpProxy(server) as proxy, Camera(proxy.url, "held", backlog=20) as camera:
        proxy.is_dropping = True
        send_clip(camera, scene.clip)
        assert camera.latest is None
        assert camera.dropped >= 200 - 64 - 20
        proxy.max_connection_bytes = 1
        wait_until(lambda: proxy.connection_count > 1)
        proxy.is_dropping, proxy.max_connection_bytes = False, None
    assert len(camera.replies()) <= 21
    assert camera.latest["frame"] == 199


def test_wait_option_blocks_instead_of_dropping(server, scene):
    with Camera(server.url, "file", backlog=2, wait=True) as camera:
        send_clip(camera, scene.clip)
    assert (camera.dropped, camera.latest["seq"]) == (0, 199)


def test_replaced_camera_does_not_reconnect(server):
    first = Camera(server.url, "contested")
    first.send([])
    first.flush()
    with Camera(server.url, "contested") as second:
        second.send([])
        second.flush()
        with pytest.raises(ReplacedError):
            first.close()
        with pytest.raises(ReplacedError):
            first.send([])
        second.send([])
    assert second.latest["frame"] == 1


def make_results(keypoints, track_ids):
    """Return a stub with the attributes of an Ultralytics `Results` that the client reads."""
    return SimpleNamespace(
        keypoints=SimpleNamespace(data=keypoints), boxes=SimpleNamespace(id=track_ids)
    )


def test_send_accepts_ultralytics_results_and_copies_buffers(server):
    buffer = torch.zeros(1, 17, 3)
    with Camera(server.url, "yolo") as camera:
        camera.send(make_results(torch.zeros(1, 0, 51), None))
        for index in range(7):
            buffer[0] = torch.from_numpy(make_pose(index / 25))
            camera.send([make_results(buffer, torch.tensor([3.0]) if index else None)])
        buffer.zero_()
    replies = camera.replies()
    assert (replies[1]["warnings"], list(replies[7]["actors"])) == (["untracked_poses"], ["3"])


def test_invalid_arguments_raise_immediately(server):
    with pytest.raises(MocodadError, match="fps"):
        Camera(server.url, "slow", fps=0.1)
    with Camera(server.url, "wrong") as camera:
        with pytest.raises(MocodadError, match="associate=True"):
            camera.send([make_pose()])
        with pytest.raises(MocodadError, match="1 poses and 2 track IDs"):
            camera.send([make_pose()], [1, 2])
    with pytest.raises(MocodadError, match="closed"):
        camera.send([])


def test_import_does_not_load_torch_or_pydantic():
    code = "import sys, mocodad_service.client; print({'torch', 'pydantic'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_invalid_token_is_rejected_without_being_quoted(server):
    with pytest.raises(MocodadError, match="no spaces") as error:
        Camera(server.url, "gate", token="very\nsecret")
    assert "secret" not in str(error.value)
    with Camera(server.url, 3, token="read-from-a-file\n") as camera:
        camera.send(make_pose()[None], [1])
    assert camera.latest["frame"] == 0


def test_example_prints_incident(tmp_path):
    with run_server(tmp_path) as server:
        command = [sys.executable, Path(__file__).parents[3] / "examples/client.py", server.url]
        assert subprocess.check_output(command, text=True) == "running open\nrunning ended\n"
