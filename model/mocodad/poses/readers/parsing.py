"""JSON parsing that replaces each pose with a `ParsedPose` as soon as it is decoded."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mocodad.errors import MocodadError
from mocodad.poses.readers.people import compact_object, parse_bare_pose


def _convert_unique_pairs(pairs: list[tuple[str, Any]]) -> object:
    """Reject duplicate keys, where one track or frame would silently overwrite another."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        duplicate_key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"duplicate key {duplicate_key!r} in one object")
    return compact_object(fields)


_DECODER = json.JSONDecoder(object_hook=compact_object)
_UNIQUE_KEY_DECODER = json.JSONDecoder(object_pairs_hook=_convert_unique_pairs)
_LIST_START = re.compile(r"\s*\[\s*(?P<end>\]\s*\Z)?")
_LIST_SEPARATOR = re.compile(r"\s*(?:,\s*|(?P<end>\]\s*\Z))")


@contextmanager
def _translate_json_errors(path: Path, first_line: int) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        location = f"line {first_line + error.lineno - 1}, column {error.colno}"
        reason = error.msg.removesuffix(" at").removesuffix(" starting")
        raise MocodadError(f"{path}, {location}: not valid JSON, or truncated: {reason}") from None
    except (ValueError, RecursionError) as error:
        raise MocodadError(f"{path}, from line {first_line}: not valid JSON: {error}") from None


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    """Parse `text`, which starts at line `first_line` of `path`."""
    with _translate_json_errors(path, first_line):
        return _UNIQUE_KEY_DECODER.decode(text)


def parse_json_list(text: str, path: Path) -> list[object]:
    """Parse a list item by item, since the decoder has no hook for a bare list of joints."""
    items, offset = list[object](), 0
    with _translate_json_errors(path, 1):
        delimiter = _LIST_START.match(text)
        while delimiter and not delimiter["end"]:
            decoded, offset = _DECODER.raw_decode(text, delimiter.end())
            item = parse_bare_pose(decoded)
            items.append([*map(parse_bare_pose, item)] if type(item) is list else item)
            delimiter = _LIST_SEPARATOR.match(text, offset)
        if not delimiter:
            raise json.JSONDecodeError("Expecting ',' or ']' with no text after it", text, offset)
    return items
