"""Compiles loops over arrays to machine code, with Numba."""

import hashlib
import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import cast

import numba
from numba.extending import register_jitable

# LLVM's fast-math flags, without those that assume that no value is NaN or infinite.
_OPTIONS = {"error_model": "numpy", "fastmath": {"afn", "arcp", "contract", "nsz", "reassoc"}}
_compile = partial(numba.njit, nogil=True, **_OPTIONS)
_IMPORT_PATTERN = re.compile(rb"^from (mocodad[\w.]*) import", re.MULTILINE)


@cache
def _hash_module(name: str) -> str:
    """Hash the source of a module of this package, and of all those that it imports names from."""
    path = Path(__file__).parents[1].joinpath(*name.split("."))
    source = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_bytes()
    imported_hashes = [_hash_module(match.decode()) for match in _IMPORT_PATTERN.findall(source)]
    return hashlib.sha256(source + "".join(imported_hashes).encode()).hexdigest()[:8]


def compile_kernel[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Compile `function` at its first call. The machine code is cached on disk where possible."""
    # Numba names the cache file after this attribute. By itself, it detects no change to a helper
    # or a constant in another module.
    function.__qualname__ += f"_{_hash_module(function.__module__)}"
    try:
        return cast(Callable[P, T], _compile(function, cache=True))
    except RuntimeError:  # No cache directory is writable.
        return cast(Callable[P, T], _compile(function))


def compile_helper[F: Callable[..., object]](function: F) -> F:
    """Let kernels call `function`. A call from Python runs it uncompiled."""
    return cast(F, register_jitable(**_OPTIONS)(function))
