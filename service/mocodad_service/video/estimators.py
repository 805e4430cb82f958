"""Pose estimators, as thin adapters. Each is an extra, and is imported only when it is chosen."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from platformdirs import user_cache_path

from mocodad.errors import MocodadError
from mocodad.poses.clip import NO_POSES
from mocodad.poses.mapping import to_coco
from mocodad.poses.skeleton import Floats, to_float32
from mocodad_service.video.frames import Pixels
from mocodad_service.video.optional_imports import EstimatorName, explain_import_errors
from mocodad_service.video.weights import PublishedWeights, load_weights

logger = logging.getLogger(__name__)


class PoseRequest(NamedTuple):
    """A BGR image (height, width, 3) from `camera`. `is_first` begins a new video of that camera.

    `min_confidence` is the least for a person to count. None selects the estimator's default.
    """

    pixels: Pixels
    camera: str = ""
    is_first: bool = False
    min_confidence: float | None = None


class Estimator(Protocol):
    """`batch_size` is the number of requests that it processes fastest together."""

    batch_size: int = 1

    def estimate_poses(self, requests: Sequence[PoseRequest]) -> list[Floats]:
        """Return each image's COCO poses (people, 17, 3), in its pixel coordinates."""


def _get_cache_path(url: str) -> Path:
    return user_cache_path("mocodad", False) / url.rpartition("/")[2]


class Rtmo(Estimator):
    # rtmlib's threshold of 0.7 is far above the model's own, and loses people who lie down.
    _MIN_CONFIDENCE = 0.3
    _MAX_OVERLAP = 0.65
    _CUDA_PROVIDER = "CUDAExecutionProvider"

    def __init__(self, weights: Path | None, device: str) -> None:
        import onnxruntime
        from rtmlib import RTMO, Body
        from rtmlib.tools.file import _get_rtmhub_dir, get_mirror_url

        has_gpu = self._CUDA_PROVIDER in onnxruntime.get_available_providers()
        if device.startswith("cuda") and not has_gpu:
            raise MocodadError(f"--device {device} needs onnxruntime-gpu instead of onnxruntime")
        selected_device = device if device != "auto" else "cuda" if has_gpu else "cpu"
        url = Body.RTMO_MODE["lightweight"]["pose"]
        cache_path = Path(_get_rtmhub_dir(), "checkpoints", f"{Path(url).stem}.onnx")
        urls = list(filter(None, [url, get_mirror_url(url)]))
        self._model = load_weights(
            weights,
            PublishedWeights(urls, cache_path, member="end2end.onnx"),
            lambda path: RTMO(str(path), device=selected_device),
        )
        session = self._model.session
        # If CUDA's libraries do not load, ONNX Runtime uses the CPU and raises no error.
        if selected_device != "cpu" and self._CUDA_PROVIDER not in session.get_providers():
            reason = "ONNX Runtime cannot load CUDA or cuDNN, or finds no GPU"
            if device != "auto":
                raise MocodadError(f"--device {device}: {reason}")
            logger.warning("falling back to the CPU: %s", reason)
        input_size = session.get_inputs()[0].shape[2:]
        if all(isinstance(side, int) for side in input_size):
            self._model.model_input_size = tuple(input_size)

    def estimate_poses(self, requests: Sequence[PoseRequest]) -> list[Floats]:
        return list(map(self._estimate_image, requests))

    def _estimate_image(self, request: PoseRequest) -> Floats:
        image, scale = self._model.preprocess(request.pixels)
        outputs = self._model.inference(image)
        min_confidence = request.min_confidence or self._MIN_CONFIDENCE
        if not (outputs[0][0, :, 4] > min_confidence).any():  # rtmlib fails on zero rows.
            return NO_POSES
        joints, confidences = self._model.postprocess(
            outputs, scale, self._MAX_OVERLAP, min_confidence
        )
        return to_float32(np.dstack([joints, confidences]))


class Ultralytics(Estimator):
    WEIGHTS_URL = "https://github.com/ultralytics/assets/releases/download/v8.3.0/yolo11n-pose.pt"
    WEIGHTS_SHA256 = "869e83fcdffdc7371fa4e34cd8e51c838cc729571d1635e5141e3075e9319dc0"
    _MIN_CONFIDENCE = 0.25
    _GPU_BATCH_SIZE = 16

    def __init__(self, weights: Path | None, device: str) -> None:
        os.environ.setdefault("YOLO_VERBOSE", "false")
        import torch
        from ultralytics import YOLO

        if device.startswith("cuda") and not torch.cuda.is_available():
            raise MocodadError(f"--device {device}: torch {torch.__version__} finds no usable GPU")
        url = self.WEIGHTS_URL
        published = PublishedWeights([url], _get_cache_path(url), self.WEIGHTS_SHA256)
        self._model = load_weights(weights, published, YOLO)
        if self._model.task != "pose":
            raise MocodadError(
                f"{weights} has task={self._model.task}: "
                f"expected a pose model such as {published.cache_path.name}"
            )
        self._device = None if device == "auto" else device
        # An exported model has a fixed batch size.
        if (
            device != "cpu"
            and torch.cuda.is_available()
            and isinstance(self._model.model, torch.nn.Module)
        ):
            self.batch_size = self._GPU_BATCH_SIZE

    def estimate_poses(self, requests: Sequence[PoseRequest]) -> list[Floats]:
        thresholds = [request.min_confidence or self._MIN_CONFIDENCE for request in requests]
        images = [request.pixels for request in requests]
        results = self._model.predict(
            images, device=self._device, conf=min(thresholds), verbose=False
        )
        return [
            to_float32(result.keypoints.data[result.boxes.conf >= threshold].cpu().numpy())
            if len(result)
            else NO_POSES
            for result, threshold in zip(results, thresholds, strict=True)
        ]


class MediaPipe(Estimator):
    """MediaPipe tracks one person across frames, so each camera has a separate model."""

    WEIGHTS_URL = (
        "https://storage.googleapis.com/mediapipe-models/pose_landmarker/"
        "pose_landmarker_full/float16/1/pose_landmarker_full.task"
    )
    _MIN_CONFIDENCE = 0.5
    # Its smoothing filter needs a timestamp for each frame, and is tuned for 30 fps.
    _FRAME_INTERVAL_MS = 33

    def __init__(self, weights: Path | None, device: str) -> None:
        if device not in ("auto", "cpu"):
            raise MocodadError(f"MediaPipe runs only on the CPU, got --device {device}")
        import mediapipe

        self._library, url = mediapipe, self.WEIGHTS_URL
        load_weights(weights, PublishedWeights([url], _get_cache_path(url)), self._read_weights)
        self._landmarkers: dict[str, tuple[Any, Iterator[int]]] = {}

    def _read_weights(self, path: Path) -> None:
        self._weights = path.read_bytes()
        self._create_landmarker(self._MIN_CONFIDENCE).close()

    def _create_landmarker(self, min_confidence: float) -> Any:
        tasks = self._library.tasks
        options = tasks.vision.PoseLandmarkerOptions(
            tasks.BaseOptions(model_asset_buffer=self._weights),
            tasks.vision.RunningMode.VIDEO,
            min_pose_detection_confidence=min_confidence,
        )
        return tasks.vision.PoseLandmarker.create_from_options(options)

    def estimate_poses(self, requests: Sequence[PoseRequest]) -> list[Floats]:
        return list(map(self._estimate_image, requests))

    def _estimate_image(self, request: PoseRequest) -> Floats:
        pixels, camera, is_first, min_confidence = request
        if is_first and camera in self._landmarkers:
            self._landmarkers.pop(camera)[0].close()
        if camera not in self._landmarkers:
            landmarker = self._create_landmarker(min_confidence or self._MIN_CONFIDENCE)
            self._landmarkers[camera] = landmarker, count(step=self._FRAME_INTERVAL_MS)
        landmarker, timestamps_ms = self._landmarkers[camera]
        image = self._library.Image(
            self._library.ImageFormat.SRGB, np.ascontiguousarray(pixels[..., ::-1])
        )
        if not (poses := landmarker.detect_for_video(image, next(timestamps_ms)).pose_landmarks):
            return NO_POSES
        height, width, _ = pixels.shape
        joints = [(width * point.x, height * point.y, point.visibility) for point in poses[0]]
        return to_coco(np.array([joints], np.float32), None)


_ESTIMATORS: dict[EstimatorName, Callable[[Path | None, str], Estimator]] = {
    "rtmo": Rtmo,
    "ultralytics": Ultralytics,
    "mediapipe": MediaPipe,
}


def load_estimator(name: EstimatorName, weights: Path | None, device: str) -> Estimator:
    with explain_import_errors(name):
        return _ESTIMATORS[name](weights, device)
