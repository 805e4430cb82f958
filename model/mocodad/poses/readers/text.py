"""Opening of plain or gzipped text files, and parsing of file names."""

import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from mocodad.errors import MocodadError

_SUFFIXES = re.compile(r"(?<=.)\.[^.]+(\.gz)?$", re.IGNORECASE)
_NUMBERED_NAME = re.compile(r"(.*?)[-_ .]*(\d{1,15})(\D*)")


@contextmanager
def open_text(path: Path, errors: str = "strict") -> Iterator[TextIO]:
    open_file = gzip.open if path.name.lower().endswith(".gz") else open
    try:
        with open_file(path, "rt", encoding="utf-8-sig", errors=errors) as file:
            yield file
    except UnicodeDecodeError:
        raise MocodadError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise MocodadError(f"{path} is corrupt: {error}") from None


def get_stem(path: Path) -> str:
    """Return the file name without its suffix and any `.gz`."""
    return _SUFFIXES.sub("", path.name)


def split_number(name: str) -> tuple[str, int | None]:
    """Split `name` at its last number: `lobby_0012_keypoints` gives ("lobby", 12)."""
    match = _NUMBERED_NAME.fullmatch(name)
    return (match[1], int(match[2])) if match else (name, None)
