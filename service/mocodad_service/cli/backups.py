"""The commands that copy an installation's data to a file and back."""

import shutil
import sys
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Annotated

import typer

from mocodad.cli.terminal import print_status
from mocodad.errors import MocodadError
from mocodad.files import open_atomic_writer
from mocodad.formatting import format_count
from mocodad_service.cli.serving import DataDir, RedisUrl

if TYPE_CHECKING:
    from mocodad_service.settings import Settings
    from mocodad_service.store.backup import BackupCounts
    from mocodad_service.store.connection import StoreConnection


def _run_store_operation(
    settings: Settings, operation: Callable[[StoreConnection], Awaitable[BackupCounts]]
) -> str:
    """Run `operation` on the store, and return its camera and incident counts as text."""
    import asyncio

    from mocodad_service.metrics import Metrics
    from mocodad_service.store.connection import StoreUnavailableError, open_connection
    from mocodad_service.store.embedded import open_store_url

    async def connect_and_run() -> BackupCounts:
        async with (
            open_store_url(settings, should_reuse_running=True) as url,
            open_connection(url, max(settings.store_timeout, 30), Metrics()) as store,
        ):
            return await operation(store)

    try:
        camera_count, incident_count = asyncio.run(connect_and_run())
    except StoreUnavailableError:
        raise MocodadError("the store became unavailable: run this again") from None
    return f"{format_count(camera_count, 'camera')} and {format_count(incident_count, 'incident')}"


def backup(
    file: Annotated[
        Path, typer.Argument(dir_okay=False, allow_dash=True, help="A zip file, or - for stdout.")
    ],
    redis_url: RedisUrl = None,
    data_dir: DataDir = None,
) -> None:
    """Save the incidents, the cameras' settings, the token and the model, even while serving."""
    from mocodad_service.settings import Settings
    from mocodad_service.store.backup import write_backup

    settings = Settings.from_options(redis_url=redis_url, data_dir=data_dir)
    if not (settings.redis_url or (settings.data_dir / "store").is_dir()):
        raise MocodadError(
            f"{settings.data_dir} has no store: give the server's --data-dir or --redis-url"
        )
    if not file.parent.is_dir():
        raise MocodadError(f"the output directory {file.parent} does not exist")
    is_stdout = str(file) == "-"
    writer = nullcontext(sys.stdout.buffer) if is_stdout else open_atomic_writer(file, 0o600)
    with writer as output:
        summary = _run_store_operation(
            settings, lambda store: write_backup(store, settings.data_dir, output)
        )
    print_status(f"Saved {summary}")


def restore(
    file: Annotated[typer.FileBinaryRead, typer.Argument(help="A backup, or - for stdin.")],
    redis_url: RedisUrl = None,
    data_dir: DataDir = None,
) -> None:
    """Restore what `backup` saved. Incidents that were raised since then are kept."""
    from mocodad_service.settings import Settings
    from mocodad_service.store.backup import open_backup, restore_files, restore_store

    settings = Settings.from_options(redis_url=redis_url, data_dir=data_dir)
    # A zip file is read from its end, and a pipe cannot seek.
    with TemporaryFile() as seekable_file:
        shutil.copyfileobj(file, seekable_file)
        archive = open_backup(seekable_file)
        summary = _run_store_operation(
            settings, lambda store: restore_store(archive, store, settings.retention)
        )
        print_status(f"Restored {summary}. Those cameras have the backup's settings again")
        for name in restore_files(archive, settings.data_dir):
            print_status(
                f"Restored {settings.data_dir / name}, which the service uses from its next start"
            )
