"""Selects Docker or Podman, and the Compose command for it."""

import os
import shutil
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mocodad.errors import MocodadError

# For a machine with no systemd, such as another container.
_PODMAN_CONFIG_WITHOUT_SYSTEMD = """
[containers]
log_driver = "k8s-file"
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
[network]
network_backend = "netavark"
"""


@dataclass(frozen=True, slots=True)
class ContainerEngine:
    """The command prefixes of the engine and of Compose. Both run with `environment`."""

    command: list[str]
    compose_command: list[str]
    environment: dict[str, str]

    def run(self, *arguments: object, check: bool = True) -> subprocess.CompletedProcess[str]:
        command = [*self.command, *map(str, arguments)]
        result = subprocess.run(command, env=self.environment, capture_output=True, text=True)
        if check and result.returncode:
            raise MocodadError(f"`{' '.join(command)}` failed: {result.stderr.strip()}")
        return result


def _can_run(*command: str) -> bool:
    is_installed = shutil.which(command[0]) is not None
    return is_installed and subprocess.run(command, capture_output=True).returncode == 0


@contextmanager
def open_engine(directory: Path) -> Iterator[ContainerEngine]:
    """Yield Docker if its daemon is running, or else Podman with private storage in `directory`."""
    candidates = ["docker", "compose"], ["docker-compose"]
    for compose_command in candidates:
        if _can_run(*compose_command, "version"):
            break
    else:
        raise MocodadError(
            "Docker Compose not found: expected `docker compose` or `docker-compose`"
        )
    # A real installation's variables could send this stack's alerts to its receivers.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("MOCODAD_", "COMPOSE_"))
    }
    if _can_run("docker", "info"):
        yield ContainerEngine(["docker"], compose_command, environment)
    elif shutil.which("podman"):
        with _run_podman(directory, compose_command, environment) as engine:
            yield engine
    else:
        raise MocodadError(
            "no container engine found: expected a running Docker daemon or `podman`"
        )


@contextmanager
def _run_podman(
    directory: Path, compose_command: list[str], environment: dict[str, str]
) -> Iterator[ContainerEngine]:
    socket_path = directory / "podman.sock"
    stop_event = threading.Event()
    command = ["podman", "--root", f"{directory}/storage", "--runroot", f"{directory}/run"]
    # Podman does not support BuildKit.
    environment = environment | {"DOCKER_HOST": f"unix://{socket_path}", "DOCKER_BUILDKIT": "0"}
    if not Path("/run/systemd/system").exists():
        (directory / "containers.conf").write_text(_PODMAN_CONFIG_WITHOUT_SYSTEMD)
        environment["CONTAINERS_CONF"] = str(directory / "containers.conf")
    engine = ContainerEngine(command, compose_command, environment)

    def run_health_checks() -> None:
        """Run the health checks every 2 s. Podman relies on systemd timers for them."""
        while not stop_event.wait(2):
            for container in engine.run("ps", "--quiet", check=False).stdout.split():
                engine.run("healthcheck", "run", container, check=False)

    service_command = [*command, "system", "service", "--time", "0", f"unix://{socket_path}"]
    log_path = directory / "podman.log"
    with (
        log_path.open("w") as log_file,
        subprocess.Popen(
            service_command, env=environment, stderr=log_file, start_new_session=True
        ) as service,
    ):
        while not socket_path.exists():
            if service.poll() is not None:
                log_text = log_path.read_text().strip()
                raise MocodadError(f"`podman system service` exited at startup: {log_text}")
            time.sleep(0.1)
        health_thread = threading.Thread(target=run_health_checks)
        health_thread.start()
        try:
            yield engine
        finally:
            stop_event.set()
            health_thread.join()
            service.terminate()
            # Rootless Podman's image files belong to other user IDs, so it must delete them.
            engine.run("rmi", "--all", "--force", check=False)
