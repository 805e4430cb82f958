"""The checkpoint: everything that scoring needs, in one file. Loading it executes no code."""

import operator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Self

import numpy as np
import torch
from pydantic import BaseModel, Field, ValidationError
from torch import Tensor

from mocodad.checkpoint.calibration import Calibration
from mocodad.checkpoint.file import compute_checksum, read_checkpoint_file, write_checkpoint_file
from mocodad.checkpoint.recipe import Origin, Recipe
from mocodad.errors import MocodadError, describe_validation_error
from mocodad.measures.context import ScoreFactors, WindowMeasures, compute_score_factors
from mocodad.measures.quality import QualityModel
from mocodad.measures.scene import EMPTY_SCENE_MODEL, SceneCamera, SceneModel
from mocodad.measures.window_score import MotionScore, PaperScore
from mocodad.network.boxes import BoxedWindows
from mocodad.network.model import Network
from mocodad.network.normalisation import NormalisedWindows, Normaliser
from mocodad.options import MAX_FPS, MAX_PIXELS, MIN_FPS
from mocodad.poses.skeleton import JOINT_COUNT, Indices
from mocodad.poses.windows import Batch
from mocodad.sampling.diffusion import draw_noise
from mocodad.sampling.distilled import DistilledSampler
from mocodad.sampling.fidelity import Fidelity
from mocodad.variants.network import VariantNetwork

STARTER_PATH = Path(__file__).parents[1] / "starter" / "starter.safetensors"

_SCENE_ARRAY_NAMES = ("means", "whitening", "offsets")
_PixelCount = Annotated[int, Field(ge=1, le=MAX_PIXELS)]


type AnyNetwork = Network | VariantNetwork


def create_network(recipe: Recipe) -> AnyNetwork:
    return VariantNetwork(recipe.variant, recipe.steps) if recipe.variant else Network()


class _CheckpointHeader(BaseModel):
    recipe: Recipe
    fps: float = Field(ge=MIN_FPS, le=MAX_FPS)
    image_size: tuple[_PixelCount, _PixelCount] | None
    origin: Origin
    fidelity: Fidelity | None
    calibration: Calibration | None
    # Both are omitted when empty, so that format 2 checkpoints, which lack them, keep their ID.
    quality: QualityModel | None = Field(None, exclude_if=operator.not_)
    scenes: list[SceneCamera] = Field([], exclude_if=operator.not_)


@dataclass(frozen=True, eq=False)
class DistillationResult:
    sampler: DistilledSampler
    fidelity: Fidelity


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A trained model. Its `noise` (draws, 9, 3, 17, 2) is fixed, so scores are deterministic.

    `prototypes` (count, 2, 17, 2), `quality` and `scenes` exist only for the motion score.
    `fingerprints` identify the training data.
    """

    network: AnyNetwork
    normaliser: Normaliser
    noise: Tensor
    recipe: Recipe
    fps: float
    origin: Origin
    prototypes: Tensor | None = None
    fingerprints: Indices = field(default_factory=lambda: np.empty(0, np.int64))
    distilled: DistillationResult | None = None
    calibration: Calibration | None = None
    quality: QualityModel | None = None
    scenes: SceneModel = EMPTY_SCENE_MODEL

    @property
    def fidelity(self) -> Fidelity | None:
        return self.distilled.fidelity if self.distilled else None

    @property
    def has_fast_sampler(self) -> bool:
        """Whether there is a distilled sampler with sufficient fidelity to be the default."""
        return self.fidelity is not None and self.fidelity.is_sufficient

    def normalise_batch(
        self, batch: Batch, device: torch.device | str = "cpu"
    ) -> NormalisedWindows:
        return self.normaliser.normalise_batch(batch).to(device)

    def compute_score_factors(
        self, batch: Batch, windows: BoxedWindows | WindowMeasures
    ) -> ScoreFactors:
        if self.prototypes is None or not (self.quality or self.scenes.cameras):
            return ScoreFactors(*np.ones((2, len(batch)), np.float32))
        return compute_score_factors(batch, windows, self.quality, self.scenes)

    def require_standard_network(self, purpose: str) -> Network:
        """Return the published `Network`. For a variant, raise "cannot be `purpose`"."""
        if not isinstance(self.network, Network):
            raise MocodadError(f"the variant ({self.recipe.variant}) cannot be {purpose}")
        return self.network

    def build_score_module(self) -> MotionScore | PaperScore:
        """Build the module that computes a window's score from its futures."""
        if self.prototypes is None:
            return PaperScore()
        return MotionScore(torch.from_numpy(self.normaliser.spread), self.prototypes)

    def _build_contents(self) -> tuple[dict[str, object], dict[str, Tensor]]:
        header = _CheckpointHeader(
            recipe=self.recipe,
            fps=self.fps,
            image_size=self.normaliser.default_image_size,
            origin=self.origin,
            fidelity=self.fidelity,
            calibration=self.calibration,
            quality=self.quality,
            scenes=self.scenes.cameras,
        )
        arrays = {
            "normaliser.centre": self.normaliser.centre,
            "normaliser.spread": self.normaliser.spread,
            "fingerprints": self.fingerprints,
        }
        if self.scenes.cameras:
            arrays |= {f"scenes.{name}": getattr(self.scenes, name) for name in _SCENE_ARRAY_NAMES}
        tensors = {
            **self.network.state_dict(prefix="network."),
            **{name: torch.from_numpy(array) for name, array in arrays.items()},
            "noise": self.noise,
        }
        if self.prototypes is not None:
            tensors["prototypes"] = self.prototypes
        if self.distilled:
            tensors |= self.distilled.sampler.state_dict(prefix="distilled.")
        contiguous_tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        return header.model_dump(mode="json"), contiguous_tensors

    @property
    def checksum(self) -> str:
        return compute_checksum(*self._build_contents())

    def save(self, path: Path) -> None:
        write_checkpoint_file(path, *self._build_contents())

    @classmethod
    def load(cls, path: Path) -> Self:
        header, tensors = read_checkpoint_file(path)
        try:
            return cls._parse_contents(header, tensors)
        except ValidationError as error:
            raise MocodadError(
                f"{path} has an invalid header: {describe_validation_error(error)}"
            ) from None
        except KeyError, TypeError, ValueError, RuntimeError:
            raise MocodadError(f"{path} has missing or invalid tensors for its network") from None

    @classmethod
    def _parse_contents(cls, raw_header: object, tensors: dict[str, Tensor]) -> Self:
        header = _CheckpointHeader.model_validate(raw_header)
        required = (tensor for name, tensor in tensors.items() if name != "fingerprints")
        if not all(tensor.numel() and tensor.isfinite().all() for tensor in required):
            raise ValueError
        network = create_network(header.recipe).eval()
        network.load_state_dict(_select_by_prefix("network.", tensors))
        centre, spread = (
            tensors[f"normaliser.{name}"].float().view(JOINT_COUNT, 2).numpy()
            for name in ("centre", "spread")
        )
        if not (spread > 0).all():
            raise ValueError
        normaliser = Normaliser(header.recipe.normalisation, centre, spread, header.image_size)
        noise = tensors["noise"].float().view_as(draw_noise(0, len(tensors["noise"])))
        distilled = None
        if header.fidelity is not None:
            sampler_state = _select_by_prefix("distilled.", tensors)
            sampler = DistilledSampler.from_state_dict(len(noise), sampler_state)
            distilled = DistillationResult(sampler, header.fidelity)
        prototypes = None
        if header.recipe.score == "motion":
            prototypes = tensors["prototypes"].float().view(-1, 2, JOINT_COUNT, 2)
        return cls(
            network,
            normaliser,
            noise,
            header.recipe,
            header.fps,
            header.origin,
            prototypes,
            tensors["fingerprints"].long().flatten().numpy(),
            distilled,
            header.calibration,
            header.quality,
            _parse_scenes(header.scenes, _select_by_prefix("scenes.", tensors)),
        )


def _parse_scenes(cameras: list[SceneCamera], tensors: dict[str, Tensor]) -> SceneModel:
    if not cameras:
        return EMPTY_SCENE_MODEL
    shapes = {name: getattr(EMPTY_SCENE_MODEL, name).shape[1:] for name in _SCENE_ARRAY_NAMES}
    arrays = (
        tensors[name].float().view(len(cameras), *shapes[name]) for name in _SCENE_ARRAY_NAMES
    )
    return SceneModel(cameras, *(array.numpy() for array in arrays))


def _select_by_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors whose names start with `prefix`, with that prefix removed."""
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    }
