"""Parses JSON arrays of numbers directly into NumPy arrays."""

import numpy as np
import simdjson

from mocodad.poses.skeleton import Doubles

_NUMBER_BYTES = b"0123456789+-.eE"


def extract_structure(text: bytes, whitespace: bytes = b" \t\r\n") -> bytes:
    """Return `text` without its numbers and `whitespace`, which leaves brackets and separators."""
    return text.translate(None, _NUMBER_BYTES + whitespace)


def parse_numbers(items: bytes) -> Doubles | None:
    """Flatten comma-separated JSON numbers or nested arrays of them, or return None."""
    try:
        return np.frombuffer(simdjson.Parser().parse(b"[%s]" % items).as_buffer(of_type="d"))  # type: ignore[union-attr]
    except ValueError, RuntimeError:  # The JSON is invalid, or an integer is too large.
        return None
