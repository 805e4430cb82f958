"""The metadata that the model process returns to the server."""

from pydantic import BaseModel, Field

from mocodad.checkpoint.calibration import Calibration
from mocodad.checkpoint.recipe import Origin, Recipe
from mocodad.poses.skeleton import Floats
from mocodad.sampling.fidelity import Fidelity

EXPLANATION_BATCH_SIZE = 8

type WindowExplanation = tuple[Floats, Floats, float]
"""One window's row of each field of the library's `Explanation`."""


class ModelInfo(BaseModel, frozen=True):
    id: str = Field(description="Hashes the checkpoint, the sampler and the precision.")
    sampler: str
    precision: str
    device: str
    fps: float = Field(description="The frame rate of training, and the default for cameras.")
    futures: int
    batch_size: int = Field(description="The most windows that are scored together.")
    windows_per_second: int = Field(
        description="The model's speed alone, measured when it was loaded. Each pose is a window."
    )
    scenes: list[str] = Field(description="The cameras that have a scene model.")
    fidelity: Fidelity | None = Field(
        description="How closely the distilled sampler follows diffusion."
    )
    calibration: Calibration | None = Field(description="Thresholds, by false-alarm rate.")
    threshold: float = Field(description="The live score over which motion is unusual, at first.")
    recipe: Recipe
    origin: Origin
