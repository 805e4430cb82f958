"""How a checkpoint was produced: its training configuration (`Recipe`) and its `Origin`."""

import operator
import tomllib
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from mocodad.errors import MocodadError, describe_validation_error
from mocodad.options import Normalisation
from mocodad.variants.config import VARIANTS, Variant


class Recipe(BaseModel):
    """The fields are described in docs/training.md."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)

    normalisation: Normalisation = "window"
    score: Literal["motion", "paper"] = "motion"
    prototypes: int = Field(1024, ge=1, le=65_536)
    clamp: float = Field(5.0, ge=0, le=1e6)
    augment: bool = False
    # Omitted from the header when false, so that checkpoints without them keep their model ID.
    faults: bool = Field(False, exclude_if=operator.not_)
    quality: bool = Field(False, exclude_if=operator.not_)
    scenes: bool = Field(False, exclude_if=operator.not_)
    steps: int = Field(4000, ge=1)
    batch_size: int = Field(256, ge=2)
    learning_rate: float = Field(5e-3, gt=0)
    decay: Literal["cosine", "epoch"] = "cosine"
    reconstruction_weight: float = Field(1.0, ge=0)
    variant: Variant | None = None

    @model_validator(mode="after")
    def _validate_variant_score(self) -> Self:
        if self.variant and self.score != "paper":
            raise ValueError(f'a variant requires score = "paper", got "{self.score}"')
        return self

    def with_fine_tuning_defaults(self) -> Recipe:
        """Return a copy with 1,000 `steps` and a `learning_rate` of at most 1e-3."""
        overrides = {"steps": 1000, "learning_rate": min(self.learning_rate, 1e-3)}
        return self.model_copy(update=overrides)


class Origin(BaseModel, frozen=True):
    """The provenance of a checkpoint's weights."""

    source: Literal["trained", "fine-tuned", "imported"]
    clips: int | None = None
    windows: int | None = None
    seed: int | None = None


RECIPES = {
    "default": Recipe(faults=True, quality=True, scenes=True),
    "paper": Recipe(
        normalisation="frame",
        score="paper",
        clamp=0,
        augment=True,
        batch_size=1024,
        learning_rate=1e-3,
        decay="epoch",
        reconstruction_weight=0.01,
    ),
}
RECIPES |= {
    name: RECIPES["paper"].model_copy(update={"variant": variant})
    for name, variant in VARIANTS.items()
}


def load_recipe(name: str, base: Recipe = RECIPES["default"]) -> Recipe:
    """Load the built-in recipe `name`, or apply the overrides in the TOML file `name` to `base`.

    A `base` key in the file names a built-in recipe that replaces the `base` argument.
    """
    if name in RECIPES:
        return RECIPES[name]
    if not Path(name).is_file():
        raise MocodadError(f"no recipe {name!r}: expected {', '.join(RECIPES)} or a TOML file")
    try:
        overrides = tomllib.loads(Path(name).read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise MocodadError(f"{name} is not valid UTF-8 TOML: {error}") from None
    if "base" in overrides:
        base_name = str(overrides.pop("base"))
        if base_name not in RECIPES:
            raise MocodadError(f"{name}: base: expected {', '.join(RECIPES)}, got {base_name!r}")
        base = RECIPES[base_name]
    if unknown_keys := sorted(overrides.keys() - Recipe.model_fields):
        raise MocodadError(f"{name}: {unknown_keys[0]}: expected {', '.join(Recipe.model_fields)}")
    if base.variant and isinstance(overrides.get("variant"), dict):
        overrides["variant"] = base.variant.model_dump() | overrides["variant"]
    try:
        return Recipe.model_validate(base.model_dump() | overrides)
    except ValidationError as error:
        raise MocodadError(f"{name}: {describe_validation_error(error)}") from None
