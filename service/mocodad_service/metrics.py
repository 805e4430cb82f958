"""The Prometheus metrics. `camera` is the only label whose values clients choose."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import filterfalse
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from mocodad_service.protocol.errors import ErrorCode

_DURATION_BUCKETS_SECONDS = (
    0.0005,
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    5,
    10,
)
_ACKNOWLEDGEMENT_BUCKETS_SECONDS = (5, 10, 20, 30, 60, 120, 300, 600, 1800, 3600)
_BATCH_SIZE_BUCKETS = tuple(2**power for power in range(13))
_SCORE_BUCKETS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, math.inf)


class _ScoreHistogram(Collector):
    """A histogram that records a whole batch at once. `Histogram` would lock for each score."""

    def __init__(self) -> None:
        self._cumulative_counts = [0] * len(_SCORE_BUCKETS)
        self._sum = 0.0

    def observe_scores(self, scores: list[float]) -> None:
        sorted_scores = sorted(scores)
        for index, upper_bound in enumerate(_SCORE_BUCKETS):
            self._cumulative_counts[index] += bisect_right(sorted_scores, upper_bound)
        self._sum += sum(sorted_scores)

    def collect(self) -> Iterator[HistogramMetricFamily]:
        buckets = list(
            zip(map(floatToGoString, _SCORE_BUCKETS), self._cumulative_counts, strict=True)
        )
        yield HistogramMetricFamily("mocodad_window_score", "Windows' scores.", buckets, self._sum)


class _ProblemGauge(Collector):
    """`list_problems` returns a pair of a camera and a problem for each sample."""

    def __init__(self) -> None:
        self.list_problems: Callable[[], Iterable[tuple[str, str]]] = list

    def collect(self) -> Iterator[GaugeMetricFamily]:
        help_text = "1 for each problem that keeps a connected camera from seeing."
        family = GaugeMetricFamily(
            "mocodad_camera_problem", help_text, labels=["camera", "problem"]
        )
        for labels in self.list_problems():
            family.add_metric(labels, 1)
        yield family


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def create_counter(name: str, help_text: str, *labels: str) -> Counter:
            return Counter(f"mocodad_{name}", help_text, labels, registry=registry)

        def create_gauge(name: str, help_text: str, *labels: str) -> Gauge:
            return Gauge(f"mocodad_{name}", help_text, labels, registry=registry)

        def create_histogram(
            name: str, help_text: str, buckets: tuple[float, ...] = _DURATION_BUCKETS_SECONDS
        ) -> Histogram:
            return Histogram(f"mocodad_{name}", help_text, buckets=buckets, registry=registry)

        self.model_info = Info("mocodad_model", "The model being served.", registry=registry)
        self.model_up = create_gauge("model_up", "Whether the model's process responds.")
        self._windows_scored = create_counter("windows_scored_total", "Windows given a score.")
        self._windows_failed = create_counter(
            "windows_failed_total", "Windows that the model failed on."
        )
        self._window_scores = _ScoreHistogram()
        registry.register(self._window_scores)
        self._batch_size = create_histogram(
            "batch_size_windows", "Windows in a batch.", _BATCH_SIZE_BUCKETS
        )
        self.queue_depth = create_gauge("queue_depth_windows", "Requests' windows not yet scored.")
        self._queue_wait = create_histogram(
            "queue_wait_seconds", "Time that work waits for the model."
        )
        self._model_duration = create_histogram(
            "model_duration_seconds", "Time that a batch takes."
        )
        self.incidents_raised = create_counter(
            "incidents_total", "Incidents raised as, or changed to, a kind.", "camera", "kind"
        )
        self.acknowledgement_delay = create_histogram(
            "acknowledgement_seconds",
            "Time from the start of a fall to its acknowledgement.",
            _ACKNOWLEDGEMENT_BUCKETS_SECONDS,
        )
        self.incidents_lost = create_counter(
            "incidents_lost_total", "Incidents that were never stored."
        )
        self.deliveries = create_counter(
            "deliveries_total", "Attempts to deliver an event.", "receiver", "result"
        )
        self.store_up = create_gauge("store_up", "Whether the last round trip to Redis succeeded.")
        self._online_cameras = create_gauge(
            "online_cameras", "Cameras that are online, on all replicas."
        )
        self._offline_cameras = create_gauge(
            "camera_offline", "1 for each camera that went offline in the last day.", "camera"
        )
        self.camera_problems = _ProblemGauge()
        registry.register(self.camera_problems)
        self.camera_load = create_gauge(
            "camera_load", "Tick utilisation. Cameras fall behind at 1."
        )
        self.unrecorded_frames = create_counter(
            "unrecorded_frames_total", "Frames that were not recorded."
        )
        self.frame_latency = create_histogram(
            "frame_latency_seconds", "Time from message to reply."
        )
        self.store_latency = create_histogram(
            "store_latency_seconds", "Time of a round trip to Redis."
        )
        self.store_errors = create_counter("store_errors_total", "Failed round trips to Redis.")
        self.connected_cameras = create_gauge(
            "connected_cameras", "Cameras that this replica owns."
        )
        self.workers = create_gauge("workers", "Engine processes that are ready.")
        self.active_tracks = create_gauge(
            "active_tracks", "Tracks in a camera's latest frame.", "camera"
        )
        self.camera_threshold = create_gauge(
            "camera_threshold", "The score over which motion is unusual.", "camera"
        )
        self._rejections = create_counter(
            "refusals_total", "Requests and messages rejected.", "reason"
        )
        for code in get_args(ErrorCode.__value__):
            self._rejections.labels(code)

    def set_camera_states(self, online_count: int, offline_names: list[str]) -> None:
        self._online_cameras.set(online_count)
        self._offline_cameras.clear()
        for camera in offline_names:
            self._offline_cameras.labels(camera).set(1)

    def record_batch(
        self, scores: list[float], model_seconds: float, queue_wait_seconds: float
    ) -> None:
        """Record a batch's scores and timings. A NaN score counts as a failed window."""
        self._queue_wait.observe(queue_wait_seconds)
        valid_scores = list(filterfalse(math.isnan, scores))
        self._model_duration.observe(model_seconds)
        self._batch_size.observe(len(scores))
        self._windows_scored.inc(len(valid_scores))
        self._windows_failed.inc(len(scores) - len(valid_scores))
        self._window_scores.observe_scores(valid_scores)

    def count_rejection(self, code: ErrorCode) -> None:
        self._rejections.labels(code).inc()
