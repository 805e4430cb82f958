"""Runs a server in a subprocess."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mocodad.errors import MocodadError
from mocodad_service.settings import SIMULATION_INHERITED_SETTINGS

MOCODAD_COMMAND = [sys.executable, "-m", "mocodad_service"]


@dataclass(frozen=True, slots=True)
class LaunchedServer:
    url: str
    process: subprocess.Popen[bytes]
    log_path: Path


@contextmanager
def launch_server(
    data_directory: Path, options: Sequence[object] = (), variables: Mapping[str, str] = {}
) -> Iterator[LaunchedServer]:
    """Run `mocodad serve` on a free loopback port with no token, and terminate it on exit.

    Its log is written to `data_directory`. `variables` are added to its environment.
    """
    log_path = data_directory / f"server-{time.monotonic_ns()}.log"
    command = [
        *MOCODAD_COMMAND,
        "serve",
        "--host",
        "127.0.0.1",
        "--port",
        "0",
        "--data-dir",
        str(data_directory),
    ]
    inherited_variables = {
        name: value
        for name, value in os.environ.items()
        if not name.upper().startswith("MOCODAD_")
        or name[len("MOCODAD_") :].lower() in SIMULATION_INHERITED_SETTINGS
    }
    environment = {**inherited_variables, "MOCODAD_DRAIN_SECONDS": "0", **variables}
    with (
        log_path.open("wb") as log_file,
        subprocess.Popen(
            [*command, *map(str, options)], stderr=log_file, env=environment
        ) as process,
    ):
        try:
            while not (match := re.search(rb'"url": "(.*?)"', log_path.read_bytes())):
                if process.poll() is not None:
                    raise MocodadError(log_path.read_text().strip().removeprefix("error: "))
                time.sleep(0.02)
            yield LaunchedServer(match[1].decode(), process, log_path)
        finally:
            process.terminate()
