"""The error of a video source. FFmpeg's own messages can quote an address, so are left out."""

from collections.abc import Iterator
from contextlib import contextmanager

import av

from mocodad.errors import MocodadError


class SourceError(MocodadError):
    """A source cannot be opened, or failed while being read."""


@contextmanager
def convert_ffmpeg_errors() -> Iterator[None]:
    try:
        yield
    except av.ExitError:
        raise SourceError("timed out waiting for data") from None
    except (av.FFmpegError, OSError) as error:
        raise SourceError(error.strerror or "FFmpeg failed") from None
