"""Builds substitute images from Debian packages, for a machine with no registry access."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mocodad.errors import MocodadError
from scripts.containers.engine import ContainerEngine

# The first Debian release with Python 3.14.
_DEBIAN_RELEASE = "forky"
_DEBIAN_MIRROR = "http://deb.debian.org/debian"
# The Dockerfile instructions of each real image that the compose file depends on.
_INSTRUCTIONS_BY_IMAGE = {
    "python": ["ENV PIP_NO_INDEX=1", "ENV PIP_FIND_LINKS=/wheels"],
    "redis": ["WORKDIR /data", "VOLUME /data"],
    "prometheus": [
        "USER 65534",
        "VOLUME /prometheus",
        'ENTRYPOINT ["prometheus"]',
        'CMD ["--config.file=/etc/prometheus/prometheus.yml", "--storage.tsdb.path=/prometheus"]',
    ],
}


@contextmanager
def build_substitute_images(
    engine: ContainerEngine, project_name: str, repository_root: Path, directory: Path
) -> Iterator[list[str]]:
    """Build the images, and yield the Compose options that use them and disable Grafana."""
    if os.geteuid() or not shutil.which("debootstrap"):
        raise MocodadError("image pull failed, and substitute images require debootstrap and root")
    rootfs = directory / "root"
    images = {kind: f"localhost/{project_name}-{kind}" for kind in _INSTRUCTIONS_BY_IMAGE}
    packages = "--include=python3-venv,redis-server,prometheus,libgl1,libglib2.0-0t64"
    # An older debootstrap has no script for this release, and sid's script is identical.
    _run_command(
        "debootstrap", "--variant=minbase", packages, _DEBIAN_RELEASE, rootfs, _DEBIAN_MIRROR, "sid"
    )
    for unused_path in ("var/cache/apt", "var/lib/apt", "usr/share/doc", "usr/share/locale"):
        shutil.rmtree(rootfs / unused_path)
    (rootfs / "prometheus").mkdir()
    os.chown(rootfs / "prometheus", 65534, 65534)
    try:
        for kind in ("redis", "prometheus", "python"):
            if kind == "python":
                _download_wheels(repository_root, rootfs / "wheels")
            _run_command(
                "tar", "--create", "--file", directory / "image.tar", "--directory", rootfs, "."
            )
            instructions = ["ENV PATH=/usr/bin:/usr/sbin", *_INSTRUCTIONS_BY_IMAGE[kind]]
            changes = [f"--change={instruction}" for instruction in instructions]
            engine.run("import", *changes, directory / "image.tar", images[kind])
        build_arguments = {"BASE_IMAGE": images["python"], "TORCH_INDEX_URL": "", "PACKAGES": ""}
        build = {"build": {"args": build_arguments}}
        services = {
            "mocodad": build,
            "train": build,
            "cameras": build,
            "redis": {"image": images["redis"]},
            "prometheus": {"image": images["prometheus"]},
            "grafana": {"profiles": ["absent"]},
        }
        override_path = directory / "substitute-images.yml"
        override_path.write_text(json.dumps({"services": services}))
        yield ["--file", str(override_path)]
    finally:
        engine.run("rmi", *images.values(), check=False)


def _download_wheels(repository_root: Path, directory: Path) -> None:
    """Download with the host's pip configuration, since the build may have no index access."""
    requirements = f"{repository_root}[mqtt,video]", "hatchling"
    options = "--only-binary", ":all:", "--dest", directory
    constraints = "--constraint", repository_root / "constraints.txt"
    _run_command(sys.executable, "-m", "pip", "download", *options, *constraints, *requirements)


def _run_command(*command: object) -> None:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode:
        raise MocodadError(f"{command[0]} failed: {(result.stdout + result.stderr)[-500:]}")
