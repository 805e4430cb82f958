"""Exits with a one-line error if the pinned dependencies cannot be installed on this platform.

It must also run on unsupported interpreters, back to Python 3.8.
"""

import platform
import sys

SUPPORTED_PLATFORMS = (
    "CPython 3.14 or 3.15, on Linux with glibc 2.28 or later (x86-64 or ARM64), "
    "or on macOS 15 or later with Apple silicon"
)


def _parse_major_minor(version: str) -> "list[int]":
    return [int(part) for part in version.split(".")[:2] if part.isdigit()]


def is_supported(
    implementation: str, version: str, system: str, release: str, machine: str
) -> bool:
    """`version` is the Python version, and `release` is the glibc or macOS version."""
    min_release = {
        ("Linux", "x86_64"): [2, 28],
        ("Linux", "aarch64"): [2, 28],
        ("Darwin", "arm64"): [15],
    }.get((system, machine))
    is_supported_python = implementation == "CPython" and _parse_major_minor(version) in (
        [3, 14],
        [3, 15],
    )
    return (
        is_supported_python
        and min_release is not None
        and _parse_major_minor(release) >= min_release
    )


if __name__ == "__main__":
    platform_fields = (
        platform.python_implementation(),
        platform.python_version(),
        platform.system(),
        platform.mac_ver()[0] or platform.libc_ver()[1],
        platform.machine(),
    )
    if not is_supported(*platform_fields):
        sys.exit(
            f"error: the pinned versions install for {SUPPORTED_PLATFORMS}. "
            f"This is {' '.join(platform_fields)}. Select another Python, as in "
            "`make demo PYTHON=/opt/python3.14`, or use `docker compose up`."
        )
