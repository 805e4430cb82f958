"""Parameters that several commands share."""

import functools
import inspect
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from mocodad.files import is_special_file
from mocodad.options import (
    MAX_FPS,
    MAX_PIXELS,
    MIN_FPS,
    Axes,
    Format,
    Precision,
    ReaderOptions,
    SamplerChoice,
    Split,
)

# The parameters that name input files. They are parsed first (`is_eager`), so that
# `_validate_output` can reject an output path that would overwrite one.
_INPUT_PARAMETERS = ("poses", "data", "weights", "scaler", "checkpoint", "labels")


def _reject_nan(value: float | None) -> float | None:
    if value is not None and math.isnan(value):
        raise typer.BadParameter(f"expected a number, got {value}")
    return value


def _validate_output(context: typer.Context, path: Path | None) -> Path | None:
    """Reject an output `path` that is unwritable or is an input, before the command runs."""
    if path is None or is_special_file(path):
        return path
    real_path = Path(os.path.realpath(path))
    if real_path.is_symlink():
        raise typer.BadParameter(f"the symbolic links of {path} form a loop")
    input_paths = filter(None, map(context.params.get, _INPUT_PARAMETERS))
    if real_path in {Path(os.path.realpath(input_path)) for input_path in input_paths}:
        raise typer.BadParameter(f"{path} is an input of this command")
    output_directory = real_path.parent if path.is_symlink() else path.parent
    if not os.access(output_directory, os.W_OK):
        raise typer.BadParameter(f"{output_directory} is not a writable directory")
    return path


Poses = Annotated[
    Path, typer.Argument(is_eager=True, help="A file of poses, a directory of them, or a data set.")
]
Output = Annotated[
    Path,
    typer.Option(
        "--output", "-o", dir_okay=False, callback=_validate_output, help="The file to write."
    ),
]
CsvOutput = Annotated[
    Path | None,
    typer.Option(
        "--output",
        "-o",
        dir_okay=False,
        callback=_validate_output,
        help="The CSV file to write, in place of standard output.",
    ),
]
ReportFile = Annotated[
    Path | None,
    typer.Option(dir_okay=False, callback=_validate_output, help="Write a page of plots, as HTML."),
]
PlotsDirectory = Annotated[
    Path | None,
    typer.Option(
        file_okay=False, callback=_validate_output, help="Write each plot here, as SVG and as CSV."
    ),
]
ConvertedOutput = Annotated[
    Path | None,
    typer.Option(
        "--output",
        "-o",
        callback=_validate_output,
        help="A .jsonl or .jsonl.gz file, or a directory for several clips.",
        show_default="standard output",
    ),
]
CheckpointFile = Annotated[
    Path | None,
    typer.Option("--checkpoint", is_eager=True, help="The model.", show_default="the starter"),
]
LabelsFile = Annotated[
    Path | None,
    typer.Option("--labels", is_eager=True, help="A CSV of abnormal intervals: clip,start,end."),
]
MaxPoses = Annotated[
    int,
    typer.Option(min=500, help="The maximum pose count, sampled evenly across cameras and hours."),
]
Sampler = Annotated[
    SamplerChoice,
    typer.Option(help="The sampler that predicts futures. distilled is the fast one."),
]
PrecisionChoice = Annotated[
    Precision, typer.Option(help="The diffusion sampler's floating-point type.")
]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
SceneCameraName = Annotated[
    str | None,
    typer.Option(
        "--camera",
        help="The camera that the footage is from, which selects its scene model.",
        show_default="each clip's own",
    ),
]
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Seeds every random choice.")]
DataSplit = Annotated[Split, typer.Option(help="Which part of a whole data set to read.")]

Fps = Annotated[
    float | None,
    typer.Option(
        min=MIN_FPS,
        max=MAX_FPS,
        callback=_reject_nan,
        help="The footage's frame rate.",
        show_default="the file's own, or else the checkpoint's, or 25",
    ),
]
Width = Annotated[int | None, typer.Option(min=1, max=MAX_PIXELS, help="Image width in pixels.")]
Height = Annotated[int | None, typer.Option(min=1, max=MAX_PIXELS, help="Image height in pixels.")]
AxisOrder = Annotated[
    Axes | None, typer.Option(help="The order of coordinates in the files. PoseLift has yx.")
]
FileFormat = Annotated[
    Format | None, typer.Option("--format", help="The files' format.", show_default="detected")
]
Skeleton = Annotated[
    str | None,
    typer.Option(
        help="The skeleton: coco, openpose18, body25, body25b, halpe, mediapipe or wholebody.",
        show_default="by the number of joints, unless that is 25",
    ),
]


def _make_reader_options(
    fps: Fps = None,
    width: Width = None,
    height: Height = None,
    axes: AxisOrder = None,
    file_format: FileFormat = None,
    skeleton: Skeleton = None,
) -> ReaderOptions:
    from mocodad.poses.skeleton import make_image_size

    return ReaderOptions(fps, make_image_size(width, height), axes, file_format, skeleton)


def add_reader_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the last parameter of `command` with the options of `_make_reader_options`.

    `command` receives their values in that parameter, as one `ReaderOptions`.
    """
    reader_parameters = inspect.signature(_make_reader_options).parameters
    *command_parameters, options_parameter = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        reader_arguments = {name: arguments.pop(name) for name in reader_parameters}
        arguments[options_parameter.name] = _make_reader_options(**reader_arguments)
        command(**arguments)

    signature = inspect.Signature([*command_parameters, *reader_parameters.values()])
    run_command.__signature__ = signature  # type: ignore[attr-defined]
    return run_command
