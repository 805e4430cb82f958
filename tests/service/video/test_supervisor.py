import os
import threading
import time

import numpy as np
import pytest

from mocodad_service.video import supervisor
from mocodad_service.video.estimators import Estimator, PoseRequest
from mocodad_service.video.supervisor import EstimatorError, SupervisedEstimator


class FaultyEstimator(Estimator):
    """Fails as each request's `camera` says, or else returns its process ID."""

    def estimate_poses(self, requests):
        match requests[0].camera:
            case "raise":
                raise RuntimeError("bad frame")
            case "crash":
                os._exit(1)
            case "hang":
                time.sleep(1000)
        return [os.getpid()]


def call_estimator(estimator, fault=""):
    return estimator.estimate_poses([PoseRequest(np.zeros(1), fault)])[0]


@pytest.mark.parametrize(
    ("fault", "message", "is_replaced"),
    [("raise", "bad frame", False), ("crash", "crashed", True), ("hang", "not responded", True)],
)
def test_estimator_works_after_failure(monkeypatch, fault, message, is_replaced):
    monkeypatch.setattr(supervisor, "_TIMEOUT_SECONDS", 2)
    with SupervisedEstimator(FaultyEstimator) as estimator:
        first_pid = call_estimator(estimator)
        with pytest.raises(EstimatorError, match=message):
            call_estimator(estimator, fault)
        assert (call_estimator(estimator) != first_pid) == is_replaced


def test_stop_interrupts_hung_call(monkeypatch):
    monkeypatch.setattr(supervisor, "_TIMEOUT_SECONDS", 1000)
    with SupervisedEstimator(FaultyEstimator) as estimator:
        threading.Timer(0.3, estimator.stop_event.set).start()
        with pytest.raises(EstimatorError):
            call_estimator(estimator, "hang")
