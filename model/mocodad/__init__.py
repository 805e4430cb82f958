"""Detects abnormal human motion in tracked poses. The entry point is `Detector`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mocodad.scoring.detector import Detector

__all__ = ["Detector"]


def __getattr__(name: str) -> object:
    """Import `Detector` on first use, so that importing the package does not load torch."""
    if name != "Detector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from mocodad.scoring.detector import Detector

    return Detector
