"""The delays between retries. It uses only the standard library, since the client imports it."""


class ExponentialBackoff:
    """Delays that double from `initial_seconds` up to `max_seconds`."""

    def __init__(self, initial_seconds: float, max_seconds: float) -> None:
        self._initial_seconds, self._max_seconds = initial_seconds, max_seconds
        self._seconds = initial_seconds

    def get_next_delay(self) -> float:
        delay, self._seconds = self._seconds, min(2 * self._seconds, self._max_seconds)
        return delay

    def reset_delay(self) -> None:
        self._seconds = self._initial_seconds
