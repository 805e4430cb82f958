"""Registers handlers for the signals that stop a command or make it reload."""

import signal
import sys
from collections.abc import Callable
from types import FrameType

_STOP_SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGHUP")


_reload_signals: set[signal.Signals] = set()


def register_stop_handler(handler: Callable[[int, FrameType | None], object]) -> None:
    """Handle each stop signal of this platform, unless it reloads or is ignored, as by `nohup`."""
    for signal_number in set(signal.Signals) - _reload_signals:
        if (
            signal_number.name in _STOP_SIGNAL_NAMES
            and signal.getsignal(signal_number) != signal.SIG_IGN
        ):
            signal.signal(signal_number, handler)


def register_reload_handler(handler: Callable[[], object]) -> None:
    """Call `handler` on SIGHUP, if this platform has it. This replaces any earlier handler."""
    if sys.platform != "win32":
        _reload_signals.add(signal.SIGHUP)
        signal.signal(signal.SIGHUP, lambda *_: handler())
