"""LitServe and mosec, serving `POST /score` with mocodad's library and its reply encoder.

They parse with msgspec, skip validation, and score each batch of requests together.

python -m benchmarks.peer_servers litserve|mosec WORKERS BATCH WAIT_MS --port PORT
"""

import sys
from functools import cache
from itertools import chain, islice
from typing import Any

import litserve
import mosec
import msgspec
import numpy as np
import torch
from fastapi import Request, Response
from pydantic_core import to_json

from mocodad.poses.clip import Clip
from mocodad.poses.windows import Batch, Windows, find_windows
from mocodad.scoring.detector import Detector
from mocodad_service.app import configure_memory
from mocodad_service.inference.requests import encode_reply


@cache
def load_detector() -> Detector:
    """Load the starter model with the same thread and memory settings as mocodad's processes."""
    torch.set_num_threads(1)
    detector = Detector.load(device="cpu")
    detector.warm_up()
    configure_memory()
    return detector


class PeerEntry(msgspec.Struct, gc=False):
    track_id: int | str
    start_frame: int
    keypoints: list[list[tuple[float, float, float]]]


class PeerRequest(msgspec.Struct, gc=False):
    windows: list[PeerEntry]


_REQUEST_DECODER = msgspec.json.Decoder(PeerRequest)


def read_request(body: bytes, fps: float) -> Windows:
    tracks = []
    for entry in _REQUEST_DECODER.decode(body).windows:
        coordinates = chain.from_iterable(chain.from_iterable(entry.keypoints))
        poses = np.fromiter(coordinates, np.float32).reshape(-1, 17, 3)
        tracks.append((str(entry.track_id), entry.start_frame + np.arange(len(poses)), poses))
    frame_numbers = np.unique(np.concatenate([frames for _, frames, _ in tracks]))
    return find_windows(Clip.from_tracks("", tracks, frame_numbers, fps), fps)


def score_requests(bodies: list[bytes]) -> list[bytes]:
    detector = load_detector()
    requests = [read_request(body, detector.fps) for body in bodies]
    batch = Batch.concatenate_batches([windows[:] for windows in requests])
    scores = iter(detector.score_windows(batch))
    return [
        encode_reply(detector.id, windows, list(islice(scores, len(windows))))
        for windows in requests
    ]


class MosecWorker(mosec.Worker):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        load_detector()

    def deserialize(self, data: bytes) -> bytes:
        return data

    def serialize(self, data: bytes) -> bytes:
        return data

    def forward(self, data: list[bytes]) -> list[bytes]:
        return score_requests(data)


class LitApi(litserve.LitAPI):  # type: ignore[misc]
    """LitServe parses the JSON before any hook, so it is re-serialised for the shared parser."""

    def setup(self, device: str) -> None:
        load_detector()

    def decode_request(self, request: Request) -> bytes:
        return to_json(request)

    def batch(self, inputs: list[bytes]) -> list[bytes]:
        return inputs

    def predict(self, bodies: list[bytes]) -> list[bytes]:
        return score_requests(bodies)

    def encode_response(self, output: bytes) -> Any:
        return Response(output, media_type="application/json")


def main() -> None:
    name = sys.argv[1]
    worker_count, batch_size, wait_ms = map(int, sys.argv[2:5])
    if name == "mosec":
        server = mosec.Server()  # It reads its own options from the command line.
        server.append_worker(
            MosecWorker,
            num=worker_count,
            max_batch_size=batch_size,
            max_wait_time=wait_ms,
            route="/score",
        )
        server.run()
    else:
        api = LitApi(max_batch_size=batch_size, batch_timeout=wait_ms / 1000, api_path="/score")
        server = litserve.LitServer(api, "cpu", workers_per_device=worker_count, fast_queue=True)
        server.run("127.0.0.1", sys.argv[-1], log_level="error", generate_client_file=False)


if __name__ == "__main__":
    main()
