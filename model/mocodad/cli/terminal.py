"""Command output: progress and errors on standard error, scores as CSV."""

import csv
import functools
import io
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TaskID

from mocodad.errors import MocodadError
from mocodad.files import write_atomically
from mocodad.options import ReaderOptions, Split
from mocodad.spreadsheets import escape_formula

if TYPE_CHECKING:
    from mocodad.measures.frame_score import FrameScore
    from mocodad.poses.clip import Clip
    from mocodad.poses.readers.sources import ClipSource


_PROGRESS_INTERVAL_SECONDS = 15


def print_status(message: str) -> None:
    typer.echo(message, err=True)


def report_errors[**P](command: Callable[P, None]) -> Callable[P, None]:
    """Wrap `command` to print a `MocodadError` or `OSError` as one line and exit with status 1."""

    @functools.wraps(command)
    def run_command(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            command(*args, **kwargs)
        except BrokenPipeError:
            raise  # The reader, such as `head`, closed the pipe. Typer exits silently.
        except (MocodadError, OSError) as error:
            print_status(f"error: {error}")
            raise typer.Exit(1) from None

    return run_command


class _LineProgress(Progress):
    """Prints a line every `_PROGRESS_INTERVAL_SECONDS`, for when stderr is not a terminal."""

    _last_print_time = 0.0

    def update(self, task_id: TaskID, **changes: Any) -> None:
        super().update(task_id, **changes)
        self._print_if_due(task_id)

    def advance(self, task_id: TaskID, advance: float = 1) -> None:
        super().advance(task_id, advance)
        self._print_if_due(task_id)

    def _print_if_due(self, task_id: TaskID) -> None:
        [task] = (task for task in self.tasks if task.id == task_id)
        start_time = task.start_time or 0
        # A completed task gets a final line only if it has already printed one.
        is_final_line = task.completed == task.total and self._last_print_time > start_time
        next_print_time = max(self._last_print_time, start_time) + _PROGRESS_INTERVAL_SECONDS
        if is_final_line or self.get_time() > next_print_time:
            self._last_print_time = self.get_time()
            print_status(f"{task.description}: {task.completed:,.0f} of {task.total or 0:,.0f}")


def create_progress_bar(*, is_visible: bool = True) -> Progress:
    console = Console(stderr=True)
    if is_visible and not console.is_terminal:
        return _LineProgress(console=console, disable=True)
    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        redirect_stdout=False,
        transient=True,
        disable=not is_visible,
    )


@contextmanager
def show_phase_progress(*, is_visible: bool = True) -> Iterator[Callable[[str, int, int], None]]:
    """Show a bar that resets at each phase. Yield its callback: (phase, completed, total)."""
    with create_progress_bar(is_visible=is_visible) as bar:
        task, current_phase = bar.add_task("", total=None), ""

        def update_progress(phase: str, completed: int, total: int) -> None:
            nonlocal current_phase
            if phase != current_phase:
                bar.reset(task, description=phase.capitalize(), total=total)
                current_phase = phase
            bar.update(task, completed=completed)

        yield update_progress


def find_clips(path: Path, split: Split, reader_options: ReaderOptions) -> list[ClipSource]:
    from mocodad.poses.readers.sources import find_sources

    return find_sources(path, split, reader_options.format, print_status)


def read_with_progress(
    sources: list[ClipSource],
    reader_options: ReaderOptions,
    default_fps: float,
    *,
    is_visible: bool = True,
) -> Iterator[Clip]:
    from mocodad.poses.readers import read_sources

    with create_progress_bar(is_visible=is_visible) as bar:
        clips = read_sources(sources, reader_options, default_fps, print_status)
        yield from bar.track(clips, len(sources), description="Reading")


@contextmanager
def open_csv_writer(
    output: Path | None, header: Iterable[str]
) -> Iterator[Callable[[Iterable[object]], object]]:
    """Yield a function that writes a row.

    Rows go to standard output if `output` is None. Otherwise `output` is written on exit, so a
    failed run leaves it unchanged.
    """
    buffer = io.StringIO()
    writer = csv.writer(buffer if output else sys.stdout, lineterminator="\n")
    writer.writerow(header)
    yield writer.writerow
    if output:
        write_atomically(output, buffer.getvalue().encode())


@contextmanager
def open_score_writer(output: Path | None) -> Iterator[Callable[[str, FrameScore], None]]:
    """Yield a function that writes a frame's CSV row, which names its highest-scoring track."""
    with open_csv_writer(output, ["clip", "frame", "score", "top_track", "top_score"]) as write_row:

        def write_score(clip_name: str, frame: FrameScore) -> None:
            cells = ["", "", ""]
            if frame.actors:
                top_track = max(frame.actors, key=frame.actors.__getitem__)
                top_score = frame.actors[top_track]
                cells = [f"{frame.score:.6f}", escape_formula(top_track), f"{top_score:.6f}"]
            write_row([escape_formula(clip_name), frame.frame, *cells])

        yield write_score
