"""Runs an earlier revision's code beside this one's."""

import subprocess
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from os import pathsep
from pathlib import Path
from tempfile import TemporaryDirectory

RELEASE = "0d3029a"
_ROOT = Path(__file__).parents[1]
_SOURCE_DIRECTORIES = "model", "service"


@contextmanager
def check_out_versions(revision: str) -> Iterator[list[dict[str, str]]]:
    """Yield the environment variables that select `revision`, and those that select this code."""
    archive = subprocess.check_output(["git", "archive", revision, *_SOURCE_DIRECTORIES], cwd=_ROOT)
    with TemporaryDirectory() as directory, tarfile.open(fileobj=BytesIO(archive)) as tar_file:
        tar_file.extractall(directory)
        yield [
            {"PYTHONPATH": pathsep.join(str(root / name) for name in _SOURCE_DIRECTORIES)}
            for root in (Path(directory), _ROOT)
        ]
