"""Reads and validates the list of cameras to watch, which may come from a TOML file."""

import logging
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, SecretStr, ValidationError

from mocodad.errors import MocodadError, describe_validation_error, prefix_errors
from mocodad.options import MAX_FPS, MIN_FPS
from mocodad_service.protocol.limits import MAX_CAMERAS
from mocodad_service.protocol.names import CameraName
from mocodad_service.video import sources

logger = logging.getLogger(__name__)


DEFAULT_MAX_FPS = 30


class CameraConfig(sources.SourceOptions, frozen=True):
    """One camera's options. `fps` is the most to analyse, and the rate of a file that has none."""

    source: SecretStr
    fps: float | None = Field(None, ge=MIN_FPS, le=MAX_FPS)
    snapshots: bool = False
    min_confidence: float | None = Field(None, gt=0, lt=1)

    @property
    def max_fps(self) -> float:
        return self.fps or DEFAULT_MAX_FPS


class _ConfigFile(BaseModel, extra="forbid"):
    cameras: dict[CameraName, CameraConfig] = Field(min_length=1, max_length=MAX_CAMERAS)


def validate_config(document: Any, base_directory: Path = Path()) -> dict[str, CameraConfig]:
    """Validate `{"cameras": {NAME: options}}`, resolving file paths against `base_directory`."""
    cameras = document.get("cameras")
    if isinstance(cameras, dict) and any("://" in name for name in cameras):
        # The name is not quoted, because a URL may contain a password.
        raise MocodadError("expected a name for the camera, and its address as the source")
    try:
        configs = _ConfigFile.model_validate(document).cameras
    except ValidationError as error:
        valid_keys = ", ".join(CameraConfig.model_fields)
        raise MocodadError(
            f"{describe_validation_error(error)}. Valid keys under [cameras.NAME]: {valid_keys}"
        ) from None
    for name, camera in configs.items():
        source = camera.source.get_secret_value()
        if sources.is_file(source):
            source = str(base_directory / Path(source).expanduser())
        with prefix_errors(name):
            sources.validate_source(source)
            ca_file = camera.ca_file and base_directory / camera.ca_file.expanduser()
            if ca_file and not ca_file.is_file():
                raise MocodadError(f"ca_file: there is no file {ca_file}")
        configs[name] = camera.model_copy(update={"source": SecretStr(source), "ca_file": ca_file})
    return configs


def read_config(path: Path, defaults: dict[str, Any]) -> dict[str, CameraConfig]:
    """Read a TOML file of cameras. `defaults` fill in the options that a camera does not set."""
    with prefix_errors(path):
        try:
            document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except UnicodeDecodeError:
            raise MocodadError("not valid UTF-8: save the file as UTF-8") from None
        except tomllib.TOMLDecodeError as error:
            raise MocodadError(
                f"not valid TOML: {error}. A source, or a name with spaces, needs quotes"
            ) from None
        cameras = document.get("cameras")
        if not (
            isinstance(cameras, dict) and all(isinstance(table, dict) for table in cameras.values())
        ):
            raise MocodadError(
                'expected [cameras.NAME] for each camera, with source = "…" under it'
            )
        cameras = {name: defaults | options for name, options in cameras.items()}
        return validate_config(document | {"cameras": cameras}, path.parent)


class ConfigReloader:
    """Reads a TOML file of cameras again when it has been saved, or after `request_reload`."""

    def __init__(self, path: Path, defaults: dict[str, Any]) -> None:
        self._path, self._defaults = path, defaults
        self._applied_version = self._seen_version = self._get_version()

    def request_reload(self) -> None:
        self._applied_version = -1

    def poll_configs(self) -> dict[str, CameraConfig] | None:
        """A change must last for two calls, so that a file is not read while it is written."""
        previous_version, self._seen_version = self._seen_version, self._get_version()
        if self._seen_version == self._applied_version or self._seen_version != previous_version:
            return None
        self._applied_version = self._seen_version
        try:
            configs = read_config(self._path, self._defaults)
        except (MocodadError, OSError) as error:
            logger.error(
                "the cameras are unchanged: their file is invalid", extra={"reason": error}
            )
            return None
        logger.info("reloaded the cameras", extra={"cameras": len(configs)})
        return configs

    def _get_version(self) -> int:
        with suppress(OSError):
            return self._path.stat().st_ctime_ns
        return 0
