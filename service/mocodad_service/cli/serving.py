"""The commands that run a server, or read its settings."""

import signal
from pathlib import Path
from typing import Annotated

import typer

from mocodad.errors import prefix_errors
from mocodad.options import MIN_FPS, Precision, SamplerChoice
from mocodad_service.cli.remote import Token
from mocodad_service.cli.video import EstimatorChoice, Weights
from mocodad_service.protocol.limits import MAX_CAMERAS
from mocodad_service.signals import register_stop_handler
from mocodad_service.video.optional_imports import explain_import_errors

# These default to None, so that `Settings` falls back to the environment variables.
Checkpoint = Annotated[
    Path | None,
    typer.Option(
        help="The model to serve.",
        show_default="model.safetensors in the data folder, or the starter",
    ),
]
Host = Annotated[
    str | None,
    typer.Option(
        help="The address to listen on. Unless it is loopback, clients need a token.",
        show_default="127.0.0.1",
    ),
]
Port = Annotated[
    int | None, typer.Option(help="The port to listen on. 0 picks a free one.", show_default="8000")
]
RedisUrl = Annotated[
    str | None, typer.Option(help="The Redis to use.", show_default="the embedded store")
]
SimulationRedisUrl = Annotated[
    str | None,
    typer.Option(help="A Redis that no real server uses.", show_default="the embedded store"),
]
DataDir = Annotated[
    Path | None,
    typer.Option(
        help="The folder for the store, token and model.", show_default="the user's data folder"
    ),
]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N.", show_default="auto")]
Sampler = Annotated[
    SamplerChoice | None,
    typer.Option(help="The quick distilled sampler, or full diffusion.", show_default="auto"),
]
PrecisionOption = Annotated[
    Precision | None,
    typer.Option(help="The diffusion sampler's numeric precision.", show_default="auto"),
]
Workers = Annotated[
    int | None,
    typer.Option(
        help="Processes that serve cameras.", show_default="half the cores plus one, up to 9"
    ),
]


def serve(
    checkpoint: Checkpoint = None,
    host: Host = None,
    port: Port = None,
    redis_url: RedisUrl = None,
    data_dir: DataDir = None,
    device: Device = None,
    sampler: Sampler = None,
    precision: PrecisionOption = None,
    workers: Workers = None,
    record: Annotated[
        Path | None, typer.Option(help="Save what cameras send in this folder, to train on.")
    ] = None,
    record_gb: Annotated[
        float | None,
        typer.Option(help="Delete the oldest recordings past this many GB.", show_default="10"),
    ] = None,
) -> None:
    """Score cameras over HTTP and websockets.

    Each option is also an environment variable, such as MOCODAD_REDIS_URL. MOCODAD_TOKEN sets the
    token.
    """
    options = dict(locals())
    from mocodad_service import server
    from mocodad_service.settings import Settings

    server.serve(Settings.from_options(**options))


def demo(
    port: Port = None,
    redis_url: SimulationRedisUrl = None,
    seconds: Annotated[
        float | None, typer.Option(min=0, help="Stop after this many seconds.")
    ] = None,
    url: Annotated[
        str | None,
        typer.Option(
            help="Feed this server, which will send real alerts.",
            show_default="start a temporary server",
        ),
    ] = None,
    token: Token = None,
) -> None:
    """Start a server, and stream a few simulated cameras to it."""
    import asyncio
    from tempfile import TemporaryDirectory

    from mocodad_service import server
    from mocodad_service.client.connection import to_http_url
    from mocodad_service.demo import run_demo
    from mocodad_service.settings import Settings
    from mocodad_service.tokens import get_required_token

    if url:
        return asyncio.run(run_demo(to_http_url(url), token, seconds))
    with TemporaryDirectory(prefix="mocodad-demo-") as data_directory:
        settings = Settings.from_simulation_options(
            port=port, redis_url=redis_url, data_dir=data_directory, token=token
        )
        return server.serve(
            settings, lambda server_url: run_demo(server_url, get_required_token(settings), seconds)
        )


def bench(
    checkpoint: Checkpoint = None,
    device: Device = None,
    sampler: Sampler = None,
    precision: PrecisionOption = None,
    workers: Workers = None,
    redis_url: SimulationRedisUrl = None,
    people: Annotated[int, typer.Option(min=1, max=100, help="People in each camera's view.")] = 10,
    fps: Annotated[int, typer.Option(min=MIN_FPS, max=120, help="Each camera's frame rate.")] = 25,
    cameras: Annotated[
        int | None,
        typer.Option(
            min=1, max=MAX_CAMERAS, help="Try only this number of cameras.", show_default="search"
        ),
    ] = None,
    seconds: Annotated[int, typer.Option(min=1, max=3600, help="The length of each trial.")] = 8,
    video: Annotated[
        Path | None,
        typer.Option(
            exists=True, dir_okay=False, help="Time pose estimation on this video instead."
        ),
    ] = None,
    estimator: EstimatorChoice = "rtmo",
    weights: Weights = None,
) -> None:
    """Measure how many cameras this machine can score. With --video, time pose estimation."""
    if video:
        with explain_import_errors(estimator):
            from mocodad_service.video.cost import measure_video_cost
            from mocodad_service.video.estimators import load_estimator
        pose_estimator = load_estimator(estimator, weights, device or "auto")
        with prefix_errors(video):
            return typer.echo(measure_video_cost(video, pose_estimator))

    from mocodad_service.bench.capacity import find_capacity
    from mocodad_service.settings import Settings

    # Raise KeyboardInterrupt, so that unwinding stops the server and removes its data directory.
    register_stop_handler(signal.default_int_handler)
    settings = Settings.from_simulation_options(
        checkpoint=checkpoint,
        device=device,
        sampler=sampler,
        precision=precision,
        workers=workers,
        redis_url=redis_url,
    )
    find_capacity(
        settings,
        people=people,
        fps=fps,
        seconds=seconds,
        fixed_camera_count=cameras,
        print_line=typer.echo,
    )
    return typer.echo("Finding the poses in video costs far more than this: time it with --video.")


def token(data_dir: DataDir = None) -> None:
    """Print the token for clients on other machines: MOCODAD_TOKEN, or else the data folder's."""
    from mocodad_service.settings import Settings
    from mocodad_service.tokens import get_or_create_token

    typer.echo(get_or_create_token(Settings.from_options(data_dir=data_dir)))
