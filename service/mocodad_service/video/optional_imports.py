"""Maps each estimator's import errors to installation instructions."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from mocodad.errors import MocodadError

EstimatorName = Literal["rtmo", "ultralytics", "mediapipe"]

# The latest Python for which ONNX Runtime, which RTMO runs on, is known to have a build.
_MAX_ONNX_RUNTIME_PYTHON = (3, 14)


@contextmanager
def explain_import_errors(estimator: EstimatorName) -> Iterator[None]:
    """Convert an `ImportError` to a `MocodadError` that names what to install for `estimator`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MocodadError(_describe_missing_module(error.name, estimator)) from None
    except ImportError as error:
        raise MocodadError(
            f"{error}. On Debian or Ubuntu, OpenCV needs: apt install libgl1 libglib2.0-0"
        ) from None


def _describe_missing_module(module_name: str | None, estimator: EstimatorName) -> str:
    major, minor = sys.version_info[:2]
    if estimator == "rtmo" and (major, minor) > _MAX_ONNX_RUNTIME_PYTHON:
        return (
            f"{module_name} is not installed, and ONNX Runtime, which --estimator rtmo needs, may "
            f"have no build for Python {major}.{minor}: in a clone, run pip install '.[mediapipe]' "
            "and pass --estimator mediapipe, or run pip install '.[video]' on Python 3.14"
        )
    extra = "video" if estimator == "rtmo" else estimator
    return (
        f"{module_name} is not installed: in a clone, run pip install '.[{extra}]', or "
        "choose another --estimator"
    )
