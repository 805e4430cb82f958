"""The `mocodad` command: the library's commands and the service's own.

Each command imports what it needs when it runs, so that `--help` is fast.
"""

import os
import re
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from mocodad.cli import COMMANDS
from mocodad.cli.terminal import report_errors
from mocodad_service.cli.backups import backup, restore
from mocodad_service.cli.detection import detect
from mocodad_service.cli.remote import export, replay, send_test_alert
from mocodad_service.cli.serving import bench, demo, serve, token
from mocodad_service.cli.video import poses, watch


class _RedactingGroup(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """Redact URLs in usage errors, which quote the arguments and could reveal a password."""
        try:
            return super().invoke(ctx)
        except Exception as error:
            if hasattr(error, "message"):
                error.message = re.sub(r"://\S+", "://…", error.message)
            raise


app = typer.Typer(
    cls=_RedactingGroup,
    help="Say which frames and which people move abnormally, from video or tracked poses.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        typer.echo(version("mocodad"))
        raise typer.Exit


@app.callback()
def _configure_thread_pools(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    # By default, torch's idle threads spin for milliseconds. Beside a busy process, such as a pose
    # tracker, they then wait for a descheduled thread, and inference is many times slower.
    os.environ.setdefault("GOMP_SPINCOUNT", "300")
    # The recogniser's matrices are too small to gain from threads, and idle threads would spin.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


_commands: list[Callable[..., None]] = [
    demo,
    watch,
    detect,
    serve,
    poses,
    *COMMANDS,
    replay,
    export,
    bench,
    token,
    backup,
    restore,
]
for command in _commands:
    app.command()(report_errors(command))
app.command("test-alert")(report_errors(send_test_alert))
