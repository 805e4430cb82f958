"""Configures the memory allocator and the garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


def configure_allocator() -> None:
    """Prevent glibc from releasing freed memory to the kernel between layers or requests.

    The resulting page faults can halve throughput. glibc retains blocks up to the size of the
    largest block freed so far, if that is under 32 MiB (see M_MMAP_THRESHOLD in mallopt(3)), so
    allocating and freeing one 31 MiB block is sufficient.
    """
    np.empty(31 * 2**20, dtype=np.uint8)


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Each collection would traverse the millions of objects that the block has made so far."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
