"""Device selection, CPU fallback and thread pools for torch."""

import logging
import re
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec

import torch

from mocodad.errors import MocodadError

logger = logging.getLogger("mocodad")

CPU = torch.device("cpu")
# torch's allocator, the driver and cuBLAS each report an out-of-memory error differently.
_OUT_OF_MEMORY_PATTERN = re.compile("CUDA (error: )?out of memory|CUBLAS_STATUS_ALLOC_FAILED")


class GpuError(MocodadError):
    """A GPU failure that running on the CPU would avoid."""


class _NoGpuError(GpuError):
    """The GPU does not exist, so falling back to the CPU needs no warning."""


def select_device(name: str) -> torch.device:
    """Resolve `name`: `cpu`, `cuda`, `cuda:N`, or `auto` for the first GPU if it is usable."""
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", name):
        raise MocodadError(f"invalid device {name!r}: expected auto, cpu, cuda or cuda:N")
    if name == "cpu":
        return CPU
    device = torch.device("cuda" if name == "auto" else name)
    return run_with_cpu_fallback(name, _probe_device, device)


def run_with_cpu_fallback[T](
    device_option: str, function: Callable[[torch.device], T], device: torch.device
) -> T:
    """Call `function(device)`. On `GpuError`, retry on the CPU if `device_option` is `auto`."""
    try:
        return function(device)
    except GpuError as error:
        if device_option != "auto":
            raise
        if not isinstance(error, _NoGpuError):
            logger.warning("falling back to the CPU: %s", error)
    return function(CPU)


def _probe_device(device: torch.device) -> torch.device:
    """Return `device` if a small matrix product runs on it, or else raise `GpuError`.

    torch can list a GPU for which it has no kernels.
    """
    if device == CPU:
        return device
    prefix = f"torch {torch.__version__} cannot use {device}"
    # torch reports an outdated driver only as a warning, and then lists no GPU.
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        try:
            gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
            if (device.index or 0) < gpu_count:
                ones = torch.ones(2, 2, device=device)
                (ones @ ones).sum().item()
                return device
            reason = str(caught_warnings[0].message) if caught_warnings and not gpu_count else ""
        except Exception as error:
            reason = str(error) or type(error).__name__
    if reason:
        first_line = reason.strip().splitlines()[0]
        raise GpuError(f"{prefix}: {first_line} (docs/operations.md lists the cards and drivers)")
    if torch.version.cuda:
        raise _NoGpuError(f"{prefix}: {gpu_count} GPUs are visible")
    raise _NoGpuError(f"{prefix}: it was built without CUDA")


@contextmanager
def convert_gpu_memory_errors() -> Iterator[None]:
    """Convert a CUDA out-of-memory `RuntimeError` to `GpuError`."""
    try:
        yield
    except RuntimeError as error:
        if not _OUT_OF_MEMORY_PATTERN.search(str(error)):
            raise
        raise GpuError(
            "the GPU is out of memory: stop other processes that use it, or pass --device cpu"
        ) from None


def map_in_threads[T](function: Callable[[int], T], items: range) -> Iterator[T]:
    """Yield `function(item)` for each item in order, using one single-threaded worker per core.

    That is faster than torch's intra-op parallelism, if there are at least as many items as cores.
    """
    thread_count = torch.get_num_threads()
    if not 1 < thread_count <= len(items):
        for item in items:
            yield function(item)
        return
    try:
        with ThreadPoolExecutor(
            thread_count, initializer=torch.set_num_threads, initargs=(1,)
        ) as pool:
            yield from pool.map(function, items)
    finally:
        torch.set_num_threads(thread_count)  # New threads inherit the last value that was set.


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has native bfloat16 arithmetic. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


def has_triton_support(device: torch.device) -> bool:
    is_recent_gpu = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return is_recent_gpu and find_spec("triton") is not None
