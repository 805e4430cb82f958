"""The commands that connect to a running server."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from mocodad.cli.parameters import CsvOutput, DataSplit, Poses, add_reader_options
from mocodad.cli.terminal import (
    create_progress_bar,
    find_clips,
    open_score_writer,
    print_status,
    read_with_progress,
)
from mocodad.errors import MocodadError
from mocodad.formatting import format_count
from mocodad.options import ReaderOptions

Url = Annotated[
    str | None, typer.Option(help="The server's URL.", show_default="this machine, on MOCODAD_PORT")
]
Token = Annotated[str | None, typer.Option(envvar="MOCODAD_TOKEN", help="The server's token.")]


def _resolve_server_url(url: str | None) -> str:
    from mocodad_service.client.connection import to_http_url
    from mocodad_service.settings import Settings

    return to_http_url(url or Settings.from_options().local_url)


@add_reader_options
def replay(
    poses: Poses,
    url: Url = None,
    camera: Annotated[str, typer.Option(help="The camera name to stream as.")] = "replay",
    token: Token = None,
    fast: Annotated[bool, typer.Option("--fast", help="Send as fast as possible.")] = False,
    output: CsvOutput = None,
    split: DataSplit = "test",
    *,
    reading: ReaderOptions,
) -> None:
    """Stream a file as a camera would, and write its final scores as CSV."""
    import asyncio

    from mocodad.measures.frame_score import FrameScore
    from mocodad_service.client.clips import stream_clip
    from mocodad_service.client.http import fetch_model

    url = _resolve_server_url(url)
    model_fps = fetch_model(url, token)["fps"]
    clips = list(read_with_progress(find_clips(poses, split, reading), reading, model_fps))

    with (
        open_score_writer(output) as write_score,
        create_progress_bar(is_visible=output is not None) as progress_bar,
    ):
        task = progress_bar.add_task("Frames", total=sum(len(clip.frame_numbers) for clip in clips))

        def write_final_scores(clip_name: str, reply: dict[str, Any]) -> None:
            for frame_score in reply["final"]:
                write_score(clip_name, FrameScore(frame_score["frame"], frame_score["actors"]))
                progress_bar.advance(task)

        for clip in clips:
            on_reply = partial(write_final_scores, clip.name)
            asyncio.run(stream_clip(url, camera, clip, on_reply, token=token, is_paced=not fast))


def export(
    output: Annotated[
        Path, typer.Option("--output", "-o", file_okay=False, help="The folder to write to.")
    ],
    url: Url = None,
    token: Token = None,
) -> None:
    """Save the poses of incidents that were marked as normal, to train on."""
    from mocodad_service.client.export import export_normal_incidents

    written_count, removed_count = export_normal_incidents(_resolve_server_url(url), token, output)
    print_status(f"Wrote {format_count(written_count, 'incident')} to {output}")
    if removed_count:
        print_status(
            f"Removed {format_count(removed_count, 'incident')} no longer marked as normal"
        )
    elif not written_count:
        print_status("Mark false alarms as normal first, in their replay on the dashboard")


def send_test_alert(url: Url = None, token: Token = None) -> None:
    """Have the server send a test event to each of its receivers."""
    from mocodad_service.client.http import fetch_json

    deliveries, _ = fetch_json(_resolve_server_url(url), "/alerts/test", token, "POST")
    if not deliveries:
        raise MocodadError(
            "the server has no receivers: set MOCODAD_NOTIFY_URLS, MOCODAD_WEBHOOK_URLS or "
            "MOCODAD_MQTT_URL"
        )
    for delivery in deliveries:
        typer.echo(f"{delivery['receiver']}: {delivery['error'] or 'delivered'}")
    if any(delivery["error"] for delivery in deliveries):
        raise typer.Exit(1)
