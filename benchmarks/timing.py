"""Wall-clock timing for the benchmarks."""

import statistics
import time
from collections.abc import Callable

# Long enough that one-off initialisation does not affect the median.
_MIN_TOTAL_SECONDS = 3


def measure_median_seconds(function: Callable[[], object], min_runs: int = 3) -> float:
    """Return the median duration over at least `min_runs` calls and `_MIN_TOTAL_SECONDS`."""
    durations: list[float] = []
    while len(durations) < min_runs or sum(durations) < _MIN_TOTAL_SECONDS:
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)
