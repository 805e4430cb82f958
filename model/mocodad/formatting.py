"""Formats counts and lists for messages."""

from collections.abc import Sequence

_MAX_LISTED_NAMES = 5


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or plural of `noun`: `1 clip`, `1,200 batches`."""
    plural_suffix = "es" if noun.endswith("ch") else "s"
    return f"{count:,} {noun}{'' if count == 1 else plural_suffix}"


def format_names(names: Sequence[str]) -> str:
    """Join the first `_MAX_LISTED_NAMES` of `names`, and append the count of omitted ones."""
    omitted_count = len(names) - _MAX_LISTED_NAMES
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(names[:_MAX_LISTED_NAMES]) + suffix
