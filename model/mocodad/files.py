"""Atomic file writes."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO


def is_special_file(path: Path) -> bool:
    """Return whether `path` resolves to a pipe or a device, which must not be replaced."""
    return path.exists() and not (path.is_file() or path.is_dir())


@contextmanager
def open_atomic_writer(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Write to a temporary file and rename it to `path`, so that a crash keeps the old content.

    If `path` is a symbolic link, its target is replaced. A pipe or a device is written to directly.
    The umask applies to `mode`.
    """
    if is_special_file(path):
        with path.open("wb") as stream:
            yield stream
        return
    path = Path(os.path.realpath(path))
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with open(temporary_path, "xb", opener=partial(os.open, mode=mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes, mode: int = 0o666) -> None:
    with open_atomic_writer(path, mode) as file:
        file.write(content)
