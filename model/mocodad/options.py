"""Choices, defaults and limits of options. Imports are minimal, so that the CLI starts fast."""

from dataclasses import dataclass
from typing import Literal

from mocodad.errors import MocodadError

# Not `type` statements, whose choices Typer does not list in `--help`.
SamplerChoice = Literal["auto", "diffusion", "distilled"]
Precision = Literal["auto", "float32", "bfloat16", "float16"]
Axes = Literal["xy", "yx"]
Format = Literal[
    "jsonl",
    "table",
    "ultralytics",
    "alphapose",
    "openpose",
    "mmpose",
    "mediapipe",
    "coco",
    "stg-nf",
    "trajectories",
]
ProtocolName = Literal["hr-stc", "hr-avenue", "ubnormal", "hr-ubnormal"]
Split = Literal["train", "validation", "test"]

type Normalisation = Literal["window", "frame"]

DEFAULT_FPS = 25.0
DISTILLATION_STEPS = 3000
FULL_RUN_STEPS = 1000
"""With fewer training steps, every phase of training is shortened in proportion."""
MAX_POSES = 1_000_000
MIN_FPS = 2
MAX_FPS = 500
MAX_PIXELS = 1_000_000
MAX_FRAME_NUMBER = 2**40
MAX_TIME_SECONDS = 1e11
FALSE_ALARM_PREFIX = "incident-"
"""The prefix of the file name of an exported false alarm."""


@dataclass(frozen=True, slots=True)
class ReaderOptions:
    """Options for reading pose files. A field that is None is inferred from the files.

    `size` is the image's width and height. `axes` is the order of the coordinates. If it is None,
    (x, y) is assumed, and files detected as (y, x) are rejected. `camera` is the camera name for
    all clips.
    """

    fps: float | None = None
    size: tuple[int, int] | None = None
    axes: Axes | None = None
    format: Format | None = None
    skeleton: str | None = None
    camera: str | None = None

    def __post_init__(self) -> None:
        if self.fps is not None and not MIN_FPS <= self.fps <= MAX_FPS:
            raise MocodadError(f"expected fps from {MIN_FPS} to {MAX_FPS}, got {self.fps:g}")
