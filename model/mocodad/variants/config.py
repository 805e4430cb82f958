"""The configuration of a variant, and the named variants of the paper."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

type Aggregate = (
    Literal["min", "mean", "median", "max", "diversity", "multimodality"]
    | Annotated[float, Field(ge=0, le=1)]
)


class Variant(BaseModel):
    """The fields are described in docs/variants.md. The defaults are the published model's."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)

    conditioning: Literal["autoencoder", "e2e", "concat", "none"] = "autoencoder"
    task: Literal["forecast", "in-between", "random-imputation"] = "forecast"
    denoiser: Literal["unet", "mlp", "transformer"] = "unet"
    diffusion_steps: int = Field(10, ge=2, le=100)
    start: int | None = Field(None, ge=1)
    corruption: Literal["gaussian", "simplex"] = "gaussian"
    futures: int = Field(50, ge=1, le=200)
    aggregate: Aggregate = "min"

    @model_validator(mode="after")
    def _validate_field_combination(self) -> Self:
        if self.start and self.start >= self.diffusion_steps:
            raise ValueError(
                f"start = {self.start} must be less than diffusion_steps = {self.diffusion_steps}"
            )
        if self.denoiser != "unet" and (
            self.conditioning == "concat" or self.corruption != "gaussian"
        ):
            raise ValueError(
                f'denoiser = "{self.denoiser}" supports neither concat nor simplex, got '
                f'conditioning = "{self.conditioning}" and corruption = "{self.corruption}"'
            )
        if self.aggregate == "multimodality" and self.futures < 2:
            raise ValueError(
                f'aggregate = "multimodality" requires futures >= 2, got {self.futures}'
            )
        return self

    def __str__(self) -> str:
        """Return the variant's name in `VARIANTS`, or else its non-default fields."""
        for name, variant in VARIANTS.items():
            if variant == self:
                return name
        overrides = self.model_dump(exclude_defaults=True)
        return ", ".join(f"{field} = {value}" for field, value in overrides.items())


VARIANTS = {
    # Table 3
    "concat": Variant(conditioning="concat"),
    "e2e": Variant(conditioning="e2e"),
    # Table 4
    "in-between": Variant(task="in-between"),
    "random-imputation": Variant(task="random-imputation"),
    # Table 5
    "latent": Variant(denoiser="mlp"),
    "latent-transformer": Variant(denoiser="transformer"),
    # Table 6
    **{f"steps-{steps}": Variant(diffusion_steps=steps) for steps in (2, 5, 10, 25, 50)},
    # Table 7
    "unconditioned": Variant(conditioning="none"),
    "partial-gaussian": Variant(conditioning="none", start=3),
    "partial-simplex": Variant(conditioning="none", start=3, corruption="simplex"),
    # Section 5.2 and Appendix D
    "mean": Variant(aggregate="mean"),
    "median": Variant(aggregate="median"),
    "max": Variant(aggregate="max"),
    "diversity": Variant(aggregate="diversity"),
    "multimodality": Variant(aggregate="multimodality"),
}
