"""Serialises frames as stream messages, and defines the header of a JSON Lines pose file."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, Field, ValidationError, model_validator
from pydantic_core import to_json

from mocodad.errors import MocodadError, describe_validation_error
from mocodad.options import MAX_FPS, MAX_PIXELS, MIN_FPS
from mocodad.poses.clip import Clip, Frame
from mocodad.poses.mapping import resolve_skeleton_name
from mocodad.poses.skeleton import ImageSize, make_image_size
from mocodad.poses.timing import TIME_TOLERANCE_SECONDS, is_pause

FLUSH_MESSAGE = {"flush": True}

# Coordinates are rounded to 3 decimal places, and confidences to 6.
_ROUNDING_SCALES = (1e3, 1e3, 1e6)


class CameraDeclaration(BaseModel, frozen=True):
    """The frame rate, image size and skeleton that a camera declares."""

    fps: float | None = Field(
        None, ge=MIN_FPS, le=MAX_FPS, description="Frames per second. Defaults to the checkpoint's."
    )
    width: int | None = Field(None, ge=1, le=MAX_PIXELS, description="Image width in pixels.")
    height: int | None = Field(None, ge=1, le=MAX_PIXELS, description="Image height in pixels.")
    skeleton: Annotated[str, AfterValidator(resolve_skeleton_name)] | None = Field(
        None,
        description="The joint layout. It is inferred from the joint count, unless that is 25.",
    )

    @model_validator(mode="after")
    def _validate_size(self) -> Self:
        make_image_size(self.width, self.height)
        return self

    @property
    def size(self) -> ImageSize | None:
        return make_image_size(self.width, self.height)


class Header(CameraDeclaration, frozen=True, coerce_numbers_to_str=True):
    """The first line of a JSON Lines file."""

    camera: str | None = None

    @classmethod
    def from_camera(cls, camera: str, fps: float, size: ImageSize | None) -> Self:
        width, height = size or (None, None)
        return cls(camera=camera, fps=fps, width=width, height=height)

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise MocodadError(describe_validation_error(error)) from None

    def to_line(self) -> bytes:
        return to_line({"camera": self.camera} | self.model_dump(exclude_none=True))


def to_line(message: dict[str, Any]) -> bytes:
    return to_json(message) + b"\n"


def to_message(frame: Frame, fps: float | None = None) -> dict[str, Any]:
    """Convert `frame` to a stream message.

    The message includes `time` only if `fps` is set and `frame.time` is not `frame.number / fps`.
    """
    keypoints = (frame.keypoints * _ROUNDING_SCALES).round() / _ROUNDING_SCALES
    poses = zip(frame.track_ids, keypoints.tolist(), strict=True)
    tolerance = TIME_TOLERANCE_SECONDS / 100
    should_include_time = fps is not None and abs(frame.time - frame.number / fps) > tolerance
    return {
        "frame": frame.number,
        **({"time": frame.time} if should_include_time else {}),
        "poses": [{"track_id": track_id, "keypoints": pose} for track_id, pose in poses],
    }


def to_messages(clip: Clip) -> Iterator[dict[str, Any]]:
    """Yield a message for each frame of `clip`, and `FLUSH_MESSAGE` at each pause."""
    previous_time = clip.times[0]
    for frame in clip:
        if is_pause(frame.time - previous_time):
            yield FLUSH_MESSAGE
        yield to_message(frame, clip.fps)
        previous_time = frame.time
