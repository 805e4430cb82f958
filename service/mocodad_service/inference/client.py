"""Runs the detector in a separate process.

In a thread, each of the model's hundred steps would contend with the event loop for the GIL, and
the two would share one core. The server process never imports torch.
"""

import math
import time

from mocodad.incidents.session import ModelSpec
from mocodad.poses.windows import Batch
from mocodad_service.inference.info import ModelInfo, WindowExplanation
from mocodad_service.inference.process import ProcessExitedError, RpcClient
from mocodad_service.metrics import Metrics

RESPONSE_TIMEOUT_SECONDS = 5
"""The model process is replaced after this long without a response or a heartbeat."""


class ModelClient:
    """A process's connection to the model process."""

    def __init__(self, process: RpcClient, model: ModelInfo, metrics: Metrics) -> None:
        self.process, self.model, self._metrics = process, model, metrics
        self.model_spec = ModelSpec(model.id, model.fps, model.threshold)
        self._http_request_seconds = 0.0

    def get_streaming_time(self) -> float:
        """Return a time in seconds, on a clock that excludes the model's time on `/score`."""
        return time.perf_counter() - self._http_request_seconds

    async def score_windows(self, batch: Batch, *, is_http_request: bool = False) -> list[float]:
        """Return each window's score, or NaN where the model failed."""
        if not len(batch):
            return []
        start_time = time.perf_counter()
        try:
            scores, model_seconds = await self.process.call_method("score_windows", batch)
        except ProcessExitedError:
            scores, model_seconds = [math.nan] * len(batch), 0
        queue_wait_seconds = time.perf_counter() - start_time - model_seconds
        self._metrics.record_batch(scores, model_seconds, queue_wait_seconds=queue_wait_seconds)
        if is_http_request:
            self._http_request_seconds += model_seconds
        return list(scores)

    async def explain_windows(self, batch: Batch) -> list[WindowExplanation]:
        """Explain at most `EXPLANATION_BATCH_SIZE` windows.

        Raises `MocodadError` if the model fails.
        """
        return list(await self.process.call_method("explain_windows", batch))
