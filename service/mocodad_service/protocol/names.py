"""Validates the names of cameras, sessions and tracks."""

import re
from typing import Annotated

from pydantic import AfterValidator

from mocodad_service.protocol.limits import MAX_NAME_LENGTH

# Control characters, line breaks, text-direction controls, surrogates and non-characters.
_UNPRINTABLE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def require_printable(name: str) -> str:
    if not 0 < len(name) <= MAX_NAME_LENGTH or _UNPRINTABLE.search(name):
        raise ValueError(f"expected 1 to {MAX_NAME_LENGTH} printable characters")
    return name


def _require_url_segment(name: str) -> str:
    if name in (".", ".."):
        raise ValueError(f"expected a name that is valid as a URL path segment, got {name!r}")
    return name


Name = Annotated[str, AfterValidator(require_printable)]
CameraName = Annotated[Name, AfterValidator(_require_url_segment)]
