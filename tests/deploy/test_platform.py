import subprocess
from pathlib import Path

import pytest

from scripts.check_platform import is_supported
from tests.service.harness import require_program


@pytest.mark.parametrize(
    ("platform_fields", "expected"),
    [
        ("CPython 3.14.8 Linux 2.36 x86_64", True),
        ("CPython 3.14.0 Linux 2.28 aarch64", True),
        ("CPython 3.14.1 Darwin 15.2 arm64", True),
        ("CPython 3.13.2 Linux 2.31 x86_64", False),
        ("CPython 3.15.1 Linux 2.41 x86_64", True),
        ("CPython 3.16.0 Linux 2.41 x86_64", False),
        ("CPython 3.14.3 Linux 2.17 x86_64", False),
        ("CPython 3.14.3 Linux  x86_64", False),
        ("CPython 3.14.3 Darwin 14.1 x86_64", False),
        ("PyPy 3.14.1 Linux 2.36 x86_64", False),
    ],
)
def test_is_supported(platform_fields, expected):
    assert is_supported(*platform_fields.split(" ")) == expected


def test_make_demo_rejects_unsupported_platform_before_installing(tmp_path):
    repository = Path(__file__).parents[2]
    for name in ("Makefile", "pyproject.toml", "constraints.txt", ".python-version", "scripts"):
        (tmp_path / name).symlink_to(repository / name)
    # linux32 makes `platform.machine()` report a 32-bit architecture.
    result = subprocess.run(
        [require_program("linux32"), require_program("make"), "demo"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode
    assert "the pinned versions install for CPython 3.14" in result.stderr
    assert not (tmp_path / ".venv").exists()
