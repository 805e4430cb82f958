"""Loads an estimator's weights, and downloads the published ones on first use."""

import hashlib
import io
import sys
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import NamedTuple
from zipfile import ZipFile

import httpx

from mocodad.errors import MocodadError
from mocodad.files import write_atomically

_TIMEOUT_SECONDS = 30


class PublishedWeights(NamedTuple):
    """`urls` are tried in order. If `member` is set, they are zip files that contain it."""

    urls: list[str]
    cache_path: Path
    sha256: str | None = None
    member: str | None = None


def load_weights[T](path: Path | None, published: PublishedWeights, load: Callable[[Path], T]) -> T:
    """Return `load(path)`, or else load the `published` weights. A bad cached file is replaced."""
    with redirect_stdout(sys.stderr):
        if path:
            try:
                return load(path)
            except Exception as error:  # Each library has errors of its own.
                remedy = "check that it is for this --estimator"
                raise MocodadError(
                    f"cannot load {path} ({_describe_error(error)}): {remedy}"
                ) from None
        if published.cache_path.exists():
            with suppress(Exception):
                return load(published.cache_path)
        reasons = []
        for url in published.urls:
            try:
                return _download_and_load(url, published, load)
            except Exception as error:
                reasons.append(_describe_error(error))
    remedy = f"get {published.urls[0]}, {'unzip it, ' if published.member else ''}and give it as"
    raise MocodadError(f"cannot download the weights ({reasons[0]}): {remedy} --weights")


def _download_and_load[T](url: str, published: PublishedWeights, load: Callable[[Path], T]) -> T:
    print(f"Downloading {url}")
    response = httpx.get(url, follow_redirects=True, timeout=_TIMEOUT_SECONDS)
    content = response.raise_for_status().content
    if published.sha256 not in (None, digest := hashlib.sha256(content).hexdigest()):
        raise ValueError(f"its SHA-256 is {digest}, expected {published.sha256}")
    if published.member:
        archive = ZipFile(io.BytesIO(content))  # It verifies the member's checksum.
        [name] = (name for name in archive.namelist() if Path(name).name == published.member)
        content = archive.read(name)
    published.cache_path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(published.cache_path, content)
    try:
        return load(published.cache_path)
    except Exception:
        published.cache_path.unlink(missing_ok=True)
        raise


def _describe_error(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
