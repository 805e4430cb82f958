"""Errors whose message is written for the user."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class MocodadError(ValueError):
    """An error that the user can fix. The message is one line and names the cause."""


@contextmanager
def prefix_errors(location: object) -> Iterator[None]:
    """Prefix the message of any `MocodadError` with `location`, such as a file and a line."""
    try:
        yield
    except MocodadError as error:
        raise MocodadError(f"{location}: {error}") from None


def format_field_path(location: Sequence[str | int]) -> str:
    """Format a field's `location` as an accessor path: `poses[0].keypoints`."""
    parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)
    return "".join(parts).removeprefix(".")


def describe_validation_error(error: ValidationError) -> str:
    """Format the first entry of `error` as one line: `field path: message`."""
    details = error.errors()[0]
    message = details["msg"].removeprefix("Value error, ")
    return f"{format_field_path(details['loc'])}: {message}" if details["loc"] else message
