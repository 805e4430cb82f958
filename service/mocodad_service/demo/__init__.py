"""Streams three recordings to a server, and shows their scores and incidents in the terminal.

The recordings are made by `scripts/make_demo.py`.
"""

import asyncio
import logging
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.table import Table

from mocodad.poses.readers import read_clips
from mocodad_service.client.clips import stream_clip
from mocodad_service.tasks import run_until_first_ends

RECORDINGS_DIRECTORY = Path(__file__).parent
CAMERA_NAMES = ("demo-lobby", "demo-platform", "demo-car-park")

_HISTORY_LENGTH = 25
_BAR_CHARACTERS = "▁▂▃▄▅▆▇█"
_FULL_BAR_SCORE = 1.0


@dataclass(slots=True)
class _CameraView:
    """The state of one camera's row in the terminal table."""

    name: str
    frame_count: int = 0
    actor_scores: dict[str, float] = field(default_factory=dict)
    score_history: deque[float] = field(default_factory=lambda: deque(maxlen=_HISTORY_LENGTH))
    open_kinds_by_id: dict[str, str] = field(default_factory=dict)


async def _stream_recording(url: str, token: str | None, view: _CameraView) -> None:
    def handle_reply(reply: dict[str, Any]) -> None:
        if "frame" in reply:
            view.frame_count += 1
            view.actor_scores = reply["actors"]
            view.score_history.append(reply["score"] or 0)
        for incident in reply.get("incidents", ()):
            view.open_kinds_by_id[incident["id"]] = incident["kind"]
            if incident["state"] == "ended":
                del view.open_kinds_by_id[incident["id"]]

    [clip] = read_clips(RECORDINGS_DIRECTORY / f"{view.name}.jsonl.gz")
    while True:
        await stream_clip(url, view.name, clip, handle_reply, token=token)


def _to_bar_character(score: float) -> str:
    level = int(score / _FULL_BAR_SCORE * len(_BAR_CHARACTERS))
    return _BAR_CHARACTERS[min(level, len(_BAR_CHARACTERS) - 1)]


def _build_table(views: list[_CameraView]) -> Table:
    table = Table(
        box=None, caption="Higher is more abnormal. Ctrl-C stops.", caption_justify="left"
    )
    for heading, width in (("camera", 13), ("frame", 5), ("score", 5), ("", _HISTORY_LENGTH)):
        table.add_column(heading, width=width, no_wrap=True)
    table.add_column("top", width=3)
    table.add_column("incidents", style="bold red", no_wrap=True)
    for view in views:
        table.add_row(
            view.name,
            str(view.frame_count),
            f"{view.score_history[-1]:.3f}" if view.score_history else "",
            "".join(map(_to_bar_character, view.score_history)),
            max(view.actor_scores, key=view.actor_scores.__getitem__, default=""),
            ", ".join(view.open_kinds_by_id.values()),
        )
    return table


async def _render_tables(views: list[_CameraView]) -> None:
    console = Console()
    with Live(console=console, auto_refresh=False) as live:
        while True:
            await asyncio.sleep(0.1 if console.is_terminal else 1)
            if console.is_terminal:
                live.update(_build_table(views), refresh=True)
            else:
                console.print(_build_table(views))


async def run_demo(url: str, token: str | None, seconds: float | None) -> None:
    """Run for `seconds`, or until the server closes the streams."""
    print(f"The dashboard is at {url}/ and the API at {url}/docs", flush=True)
    logging.getLogger("mocodad_service").setLevel(logging.WARNING)  # Logs would garble the table.
    views = [_CameraView(name) for name in CAMERA_NAMES]
    streams = (_stream_recording(url, token, view) for view in views)
    await run_until_first_ends([*streams, _render_tables(views)], seconds)
