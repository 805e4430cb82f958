"""How many processes suit this machine, or this container."""

import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

# One model process keeps up with about this many engines.
_MAX_DEFAULT_WORKERS = 9
_MEMORY_PER_WORKER_BYTES = 2**30
_CGROUP_MEMORY_LIMIT_PATH = Path("/sys/fs/cgroup/memory.max")


@cache
def count_cores() -> int:
    """Return the cores that this process may use, within any container's quota."""
    from joblib import cpu_count

    return int(cpu_count())


def choose_worker_count() -> int:
    """Return engines for just over half of the cores, as the model and the store need the rest."""
    if sys.platform == "win32":
        return 1
    count = min(count_cores() // 2 + 1, _MAX_DEFAULT_WORKERS)
    with suppress(OSError, ValueError):  # There is no limit.
        count = min(count, int(_CGROUP_MEMORY_LIMIT_PATH.read_text()) // _MEMORY_PER_WORKER_BYTES)
    return max(count, 1)
