"""The embedded store's files, and their recovery after a stop, a power failure or a full disk.

Sessions are not in the append-only files (AOF), so the server writes a full snapshot as it stops.
The snapshot has the name of a single-file AOF, which the next server loads if there is no AOF
directory.
"""

import logging
import shutil
import subprocess
import time
from pathlib import Path

from mocodad.files import write_atomically

logger = logging.getLogger(__name__)

SNAPSHOT_NAME = "appendonly.aof"
SOCKET_LINK_NAME = "socket"
"""The name of a symbolic link to the running server's socket."""
_MIN_FREE_BYTES = 2**20


class StoreFiles:
    def __init__(self, directory: Path, binary_path: Path) -> None:
        self.directory, self._binary_path = directory, binary_path
        self.socket_link = directory / SOCKET_LINK_NAME
        self._snapshot_path = directory / SNAPSHOT_NAME
        self._aof_directory = directory / "appendonlydir"
        self._previous_aof_directory = directory / "previous"

    def prepare_startup(self) -> None:
        """If there is a snapshot, rename the AOF directory, so that the snapshot is loaded."""
        for partial_snapshot_path in self.directory.glob("temp-*.rdb"):
            partial_snapshot_path.unlink()
        if self._snapshot_path.exists() and self._aof_directory.exists():
            self.delete_previous_aof()
            self._aof_directory.rename(self._previous_aof_directory)

    def delete_previous_aof(self) -> None:
        """Delete the AOF directory that `prepare_startup` renamed."""
        shutil.rmtree(self._previous_aof_directory, ignore_errors=True)

    def repair_corruption(self) -> bool:
        """After a failed start, revert to the previous AOF, or truncate the last incremental file.

        Return whether to try starting again. The corrupt files are kept in `damaged-TIME`.
        """
        backup_directory = self.directory / f"damaged-{time.time_ns() // 10**9}"
        if self._previous_aof_directory.exists():
            backup_directory.mkdir(exist_ok=True)
            for path in filter(Path.exists, (self._snapshot_path, self._aof_directory)):
                path.rename(backup_directory / path.name)
            self._previous_aof_directory.rename(self._aof_directory)
        else:
            incremental_paths = self._aof_directory.glob("*.incr.aof")
            last_path = max(incremental_paths, key=_parse_sequence_number, default=None)
            if last_path is None or self._check_aof(last_path):
                return False
            shutil.copytree(self._aof_directory, backup_directory, dirs_exist_ok=True)
            if not self._check_aof(last_path, "--fix"):
                return False
        logger.error(
            "the store's last file was corrupt: a copy is kept", extra={"kept": backup_directory}
        )
        return True

    @property
    def is_disk_full(self) -> bool:
        return shutil.disk_usage(self.directory).free < _MIN_FREE_BYTES

    def copy_to(self, destination: Path) -> bool:
        """Copy the files. Return whether that succeeded and left `_MIN_FREE_BYTES` free."""
        ignore = shutil.ignore_patterns("damaged-*", SOCKET_LINK_NAME)
        try:
            shutil.copytree(self.directory, destination, ignore=ignore)
        except OSError:
            return False
        return not StoreFiles(destination, self._binary_path).is_disk_full

    def replace_aof(self, snapshot_path: Path) -> None:
        """Replace the append-only files with `snapshot_path`'s content, if that is smaller."""
        directories = list(filter(Path.exists, (self._aof_directory, self._previous_aof_directory)))
        aof_bytes = sum(
            path.stat().st_size for directory in directories for path in directory.iterdir()
        )
        if snapshot_path.exists() and snapshot_path.stat().st_size < aof_bytes:
            logger.warning("the disk is full: compacting the store", extra={"copy": snapshot_path})
            for directory in directories:
                shutil.rmtree(directory)
            write_atomically(self._snapshot_path, snapshot_path.read_bytes())

    def _check_aof(self, path: Path, *options: str) -> bool:
        """Return whether `valkey-check-aof`, the server's binary under that name, succeeds."""
        command = ["valkey-check-aof", *options, str(path)]
        result = subprocess.run(
            command, executable=self._binary_path, input=b"y\n", capture_output=True
        )
        return result.returncode == 0


def _parse_sequence_number(path: Path) -> int:
    """Return N from `appendonly.aof.N.incr.aof`."""
    return int(path.name.split(".")[2])
