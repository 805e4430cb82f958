"""Runs docker-compose.yml with a separate project name and free ports."""

import shlex
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import httpx

from mocodad.errors import MocodadError
from scripts.containers.engine import ContainerEngine

REPOSITORY_ROOT = Path(__file__).parents[2]


def wait_until[T](description: str, condition: Callable[[], T], timeout_seconds: float = 120) -> T:
    deadline = time.monotonic() + timeout_seconds
    while time.monotonic() < deadline:
        with suppress(httpx.HTTPError):
            if result := condition():
                return result
        time.sleep(0.5)
    raise MocodadError(f"timed out after {timeout_seconds:g} s waiting for {description}")


def _find_free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        listeners = (socket.create_server(("127.0.0.1", 0)) for _ in range(count))
        return [stack.enter_context(listener).getsockname()[1] for listener in listeners]


class ComposeStack:
    """Runs commands in `directory`, and trains on `directory/footage`. It never reads `.env`."""

    def __init__(
        self, engine: ContainerEngine, project_name: str, directory: Path, options: list[str]
    ) -> None:
        self._engine = engine
        self.directory = directory
        self.token = ""
        service_port, prometheus_port, grafana_port = _find_free_ports(3)
        self.url = f"http://127.0.0.1:{service_port}"
        self.prometheus_url = f"http://127.0.0.1:{prometheus_port}"
        env_path = directory / "variables"
        env_path.write_text(
            f"MOCODAD_PUBLISH_PORT={service_port}\n"
            f"MOCODAD_PROMETHEUS_PORT={prometheus_port}\n"
            f"MOCODAD_GRAFANA_PORT={grafana_port}\n"
            f"MOCODAD_FOOTAGE={directory / 'footage'}\n"
            f"MOCODAD_CAMERAS={directory / 'cameras.toml'}\n"
        )
        compose_path = REPOSITORY_ROOT / "docker-compose.yml"
        file_options = "--env-file", str(env_path), "--file", str(compose_path)
        self._compose_prefix = shlex.join(
            [*engine.compose_command, "--project-name", project_name, *file_options, *options]
        )

    def run_command(self, command: str) -> str:
        """Run the shell `command` with `docker compose` bound to this stack. Return its stdout."""
        result = subprocess.run(
            ["sh", "-c", command.replace("docker compose", self._compose_prefix)],
            cwd=self.directory,
            env=self._engine.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        if result.returncode:
            raise MocodadError(f"`{command}` failed:\n{(result.stdout + result.stderr)[-3000:]}")
        return result.stdout.strip()

    def run_documented_command(self, command: str, extra_options: str = "") -> str:
        """Run `command`, which must appear verbatim in docs/operations.md, with `extra_options`."""
        if command not in (REPOSITORY_ROOT / "docs/operations.md").read_text(encoding="utf-8"):
            raise MocodadError(f"docs/operations.md does not contain `{command}`")
        return self.run_command(f"{command} {extra_options}")

    def request_json(self, path: str, method: str = "GET", body: object = None) -> Any:
        headers = {"Authorization": f"Bearer {self.token}"}
        with httpx.Client(headers=headers, timeout=120, trust_env=False) as http:
            return http.request(method, self.url + path, json=body).raise_for_status().json()
