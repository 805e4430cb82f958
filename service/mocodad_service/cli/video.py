"""The commands that take video."""

import signal
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mocodad.cli.terminal import print_status, show_phase_progress
from mocodad.errors import MocodadError
from mocodad.formatting import format_count, format_names
from mocodad.options import MAX_FPS, MIN_FPS
from mocodad_service.cli.remote import Token
from mocodad_service.signals import register_reload_handler, register_stop_handler
from mocodad_service.video.optional_imports import EstimatorName, explain_import_errors

if TYPE_CHECKING:
    from mocodad_service.video.camera import ServerEndpoint
    from mocodad_service.video.supervisor import SupervisedEstimator

EstimatorChoice = Annotated[
    EstimatorName,
    typer.Option(
        envvar="MOCODAD_ESTIMATOR",
        help="The pose estimator. ultralytics is under the AGPL, and mediapipe sees one person.",
    ),
]
Weights = Annotated[
    Path | None,
    typer.Option(
        exists=True,
        dir_okay=False,
        help="The estimator's weights file.",
        show_default="its published weights",
    ),
]
Device = Annotated[str, typer.Option(help="The estimator's device: auto, cpu, cuda or cuda:N.")]

VideoFps = Annotated[
    float | None,
    typer.Option(min=MIN_FPS, max=MAX_FPS, help="The frame rate of videos that do not state one."),
]


def supervise_estimator(
    name: EstimatorName, weights: Path | None, device: str
) -> SupervisedEstimator:
    from mocodad_service.video.estimators import load_estimator
    from mocodad_service.video.supervisor import SupervisedEstimator

    return SupervisedEstimator(partial(load_estimator, name, weights, device))


def watch(
    source: Annotated[
        str,
        typer.Argument(help="A video, a camera's address, a webcam's number or a TOML file."),
    ],
    camera: Annotated[
        str | None, typer.Option(help="The camera's name.", show_default="the video file's name")
    ] = None,
    url: Annotated[
        str | None,
        typer.Option(help="The server's URL.", show_default="a local server, started if needed"),
    ] = None,
    token: Token = None,
    estimator: EstimatorChoice = "rtmo",
    weights: Weights = None,
    device: Device = "auto",
    fps: Annotated[
        float | None, typer.Option(help="The most frames a second to analyse.", show_default="30")
    ] = None,
    snapshots: Annotated[
        bool, typer.Option("--snapshots", help="Send pictures too, and not only skeletons.")
    ] = False,
) -> None:
    """Find the poses in video, and stream them to a server.

    A TOML file is read again when it is saved, or on SIGHUP.
    """
    with explain_import_errors(estimator):
        from mocodad_service.video import config, sources
        from mocodad_service.video.watcher import Watcher

    options, reloader = {"fps": fps, "snapshots": snapshots}, None
    is_file = sources.is_file(source)
    sources.validate_source(source)
    if is_file and source.lower().endswith(".toml"):
        if camera:
            raise MocodadError("--camera cannot be used with a TOML file, which names its cameras")
        reloader = config.ConfigReloader(Path(source), options)
        register_reload_handler(reloader.request_reload)
        cameras = config.read_config(Path(source), options)
    elif name := camera or (is_file and Path(source).stem):
        cameras = config.validate_config({"cameras": {name: options | {"source": source}}})
    else:
        raise MocodadError("--camera is required for a live source, as in --camera lobby")

    with supervise_estimator(estimator, weights, device) as pose_estimator:

        def run_watcher(server: ServerEndpoint) -> None:
            watcher = Watcher(pose_estimator, server, pose_estimator.stop_event)
            watcher.run(cameras, reloader.poll_configs if reloader else lambda: None)

        _run_with_server(run_watcher, pose_estimator.stop_event, url, token)


def _run_with_server(
    run_watcher: Callable[[ServerEndpoint], None],
    stop_event: threading.Event,
    url: str | None,
    token: str | None,
) -> None:
    """Without `url`, use the local server, and run one in this process if there is none."""
    import asyncio

    from mocodad_service import server
    from mocodad_service.client.connection import to_http_url
    from mocodad_service.client.http import is_serving
    from mocodad_service.logs import configure_logging
    from mocodad_service.settings import Settings
    from mocodad_service.tokens import get_or_create_token, get_required_token
    from mocodad_service.video.camera import ServerEndpoint

    if not url:
        settings = Settings.from_options(token=token)

        async def watch_with_embedded_server(server_url: str) -> None:
            print_status(f"The dashboard is at {settings.public_url or server_url}/")
            endpoint = ServerEndpoint(server_url, get_required_token(settings))
            watch_task = asyncio.create_task(asyncio.to_thread(run_watcher, endpoint))
            try:
                await asyncio.shield(watch_task)
            finally:
                stop_event.set()
                await watch_task

        url = settings.local_url
        if not is_serving(url):
            return server.serve(settings, watch_with_embedded_server)
        print_status(f"The dashboard is at {url}/")
        if not token and (settings.data_dir / "token").exists():
            token = get_or_create_token(settings)
    configure_logging()
    register_stop_handler(lambda *_: stop_event.set())
    return run_watcher(ServerEndpoint(to_http_url(url), token))


def report_skipped_files(paths: list[Path]) -> None:
    if paths:
        names = format_names([path.name for path in paths])
        print_status(f"Skipped {format_count(len(paths), 'file')} with no video: {names}")


def warn_if_truncated(path: Path, missing_seconds: float) -> None:
    if missing_seconds > 1:
        print_status(f"warning: {path} is truncated: its last {missing_seconds:.0f} s are missing")


def poses(
    videos: Annotated[Path, typer.Argument(exists=True, help="A video, or a folder of them.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", file_okay=False, help="The folder to write to.")
    ],
    estimator: EstimatorChoice = "rtmo",
    weights: Weights = None,
    device: Device = "auto",
    fps: VideoFps = None,
) -> None:
    """Write a pose file for each video, to train on, score or evaluate.

    A video whose pose file is up to date is skipped.
    """
    with explain_import_errors(estimator):
        from mocodad_service.video.files import find_videos, write_poses
        from mocodad_service.video.sources import open_video

    # Raise KeyboardInterrupt, so that unwinding removes the incomplete output file.
    register_stop_handler(signal.default_int_handler)
    clip_names, skipped_paths = find_videos(videos)
    output_paths = {video: output / f"{name}.jsonl" for video, name in clip_names.items()}
    report_skipped_files([path for path in skipped_paths if path not in output_paths.values()])
    if not output_paths:
        raise MocodadError(f"{videos} has no videos that FFmpeg can read")
    failure_count = 0
    pending_paths = {
        video: output_path
        for video, output_path in output_paths.items()
        if not (output_path.exists() and output_path.stat().st_mtime >= video.stat().st_mtime)
    }
    if pending_paths:
        with (
            supervise_estimator(estimator, weights, device) as pose_estimator,
            show_phase_progress() as show_progress,
        ):
            output.mkdir(parents=True, exist_ok=True)
            for index, (path, output_path) in enumerate(pending_paths.items(), 1):
                on_frame = partial(show_progress, f"video {index} of {len(pending_paths)}")
                try:
                    with open_video(str(path.absolute()), fps=fps) as video:
                        missing_seconds = write_poses(video, output_path, pose_estimator, on_frame)
                    warn_if_truncated(path, missing_seconds)
                except MocodadError as error:
                    print_status(f"error: {path}: {error}")
                    failure_count += 1
    written_count = len(pending_paths) - failure_count
    summary = f"Wrote {format_count(written_count, 'file')} to {output}"
    if skipped_count := len(output_paths) - len(pending_paths):
        summary += f", and skipped {skipped_count:,} done before"
    print_status(summary)
    if failure_count:
        raise typer.Exit(1)
