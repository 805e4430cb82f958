"""The server's settings: each is a `MOCODAD_*` variable, and some are options of `serve` too."""

import base64
import re
import socket
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

from platformdirs import user_data_path
from pydantic import (
    Field,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from mocodad.errors import MocodadError, describe_validation_error
from mocodad.incidents.incident import KINDS, Kind
from mocodad.options import Precision, SamplerChoice
from mocodad_service.machine import choose_worker_count
from mocodad_service.protocol.limits import MAX_CAMERAS, TOKEN_PATTERN

_MAX_WORKERS = 64

SIMULATION_INHERITED_SETTINGS = (
    "checkpoint",
    "device",
    "sampler",
    "precision",
    "workers",
    "store_timeout",
    "port",
    "timezone",
)
"""The settings that a server for simulated cameras reads from the environment. Any other could
connect it to a real installation's store, receivers or recordings."""


class Retention(NamedTuple):
    """How long incidents are kept, and how many for each camera."""

    seconds: int
    max_incidents: int


class Site(NamedTuple):
    """The dashboard's public URL, with no trailing slash, and the time zone for local times."""

    url: str
    timezone: ZoneInfo | None


def _check_url(url: str, *schemes: str) -> None:
    """Check a URL's scheme and host. The error omits the URL, which may hold a password."""
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in schemes and parts.hostname and parts.port != 0 and url.isprintable():
            return
    raise ValueError(f"expected a URL that starts with {':// or '.join(schemes)}://")


def decode_signing_key(secret: SecretStr) -> bytes:
    """Decode a Standard Webhooks secret (`whsec_` and base64). Any other is used as it is."""
    text = secret.get_secret_value()
    if not text.startswith("whsec_"):
        return text.encode()
    try:
        encoded = text.removeprefix("whsec_").rstrip("=")
        return base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        raise ValueError("expected base64 after whsec_") from None


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="MOCODAD_", env_ignore_empty=True, frozen=True)

    checkpoint: Path | None = None
    host: str = Field("127.0.0.1", min_length=1)
    port: int = Field(8000, ge=0, le=65535)
    redis_url: SecretStr | None = None
    store_timeout: float = Field(0.25, ge=0.01, le=60)
    data_dir: Path = Field(default_factory=lambda: user_data_path("mocodad", appauthor=False))
    device: str = "auto"
    sampler: SamplerChoice = "auto"
    precision: Precision = "auto"
    token: SecretStr | None = None
    workers: int | None = Field(None, ge=1, le=_MAX_WORKERS)
    record: Path | None = None
    record_gb: float = Field(10, gt=0, allow_inf_nan=False)
    max_cameras: int = Field(MAX_CAMERAS, ge=1, le=MAX_CAMERAS)
    drain_seconds: float = Field(2, ge=0, le=600)
    offline_after: float = Field(10, ge=2, le=86_400)
    incident_days: float = Field(30, gt=0, le=3650)
    incidents_per_camera: int = Field(500, ge=1)
    public_url: str | None = None
    timezone: ZoneInfo | None = None
    remind_every: float = Field(120, ge=0, le=86_400)
    notify_urls: SecretStr | None = None
    notify_on: Annotated[set[Kind | Literal["offline", "online"]], NoDecode] = {
        "fall",
        "fight",
        "offline",
    }
    escalate_urls: SecretStr | None = None
    escalate_after: float = Field(300, ge=0, le=86_400)
    heartbeat_url: SecretStr | None = None
    webhook_urls: SecretStr | None = None
    webhook_secret: SecretStr | None = None
    mqtt_url: SecretStr | None = None
    mqtt_prefix: str = Field("mocodad", pattern=r"^[\w.-]+(/[\w.-]+)*$")

    @field_validator("public_url", "heartbeat_url", "webhook_urls", "mqtt_url")
    @classmethod
    def _validate_urls(cls, value: Any, info: ValidationInfo) -> Any:
        schemes = ("mqtt", "mqtts") if info.field_name == "mqtt_url" else ("http", "https")
        text = value.get_secret_value() if isinstance(value, SecretStr) else value or ""
        for url in text.split():
            _check_url(url, *schemes)
        return value

    @field_validator("notify_on", mode="before")
    @classmethod
    def _parse_notify_on(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        event_names = value.lower().replace(",", " ").split()
        if not event_names or not {*event_names} <= {*KINDS, "offline", "online"}:
            raise ValueError(
                f"expected some of {', '.join(KINDS)}, offline and online, got {value!r:.60}"
            )
        return event_names

    @field_validator("webhook_secret")
    @classmethod
    def _validate_webhook_secret(cls, secret: SecretStr | None) -> SecretStr | None:
        if secret and not decode_signing_key(secret):
            raise ValueError("expected a key after whsec_")
        return secret

    @field_validator("mqtt_url")
    @classmethod
    def _reject_mqtt_on_windows(cls, url: SecretStr | None) -> SecretStr | None:
        # On Windows, the MQTT client and the model's subprocess need different event loops.
        if url and sys.platform == "win32":
            raise ValueError("MQTT does not work on Windows: use Docker or WSL, or a webhook")
        return url

    @field_validator("workers")
    @classmethod
    def _reject_workers_on_windows(cls, workers: int | None) -> int | None:
        if (workers or 1) > 1 and sys.platform == "win32":
            raise ValueError("expected 1 on Windows: use Docker or WSL for more")
        return workers

    @model_validator(mode="after")
    def _require_webhook_secret(self) -> Self:
        if self.webhook_urls and not self.webhook_secret:
            raise ValueError("webhook_secret: webhooks are signed, so set MOCODAD_WEBHOOK_SECRET")
        return self

    @field_validator("token")
    @classmethod
    def _validate_token(cls, token: SecretStr | None) -> SecretStr | None:
        if token is not None and not re.fullmatch(TOKEN_PATTERN, token.get_secret_value()):
            raise ValueError("expected ASCII characters with no spaces")
        return token

    @field_validator("data_dir", "record")
    @classmethod
    def _validate_directory(cls, directory: Path | None) -> Path | None:
        if directory and directory.is_file():
            raise ValueError(f"expected a directory, but {directory} is a file")
        return directory

    @classmethod
    def from_options(cls, base_options: Mapping[str, Any] = {}, /, **options: Any) -> Self:
        """Build the settings.

        `options` that are not None override `base_options`, which override the environment.
        """
        explicit_options = {name: value for name, value in options.items() if value is not None}
        try:
            return cls(**{**base_options, **explicit_options})
        except ValidationError as error:
            location = error.errors()[0]["loc"]
            variable_hint = "".join(f" (MOCODAD_{str(name).upper()})" for name in location)
            raise MocodadError(
                f"bad setting {describe_validation_error(error)}{variable_hint}"
            ) from None

    @property
    def worker_count(self) -> int:
        return self.workers or choose_worker_count()

    @property
    def retention(self) -> Retention:
        return Retention(max(round(86_400 * self.incident_days), 1), self.incidents_per_camera)

    @property
    def local_url(self) -> str:
        """The server's loopback URL, for commands on this machine."""
        return format_http_url("127.0.0.1", self.port)

    @property
    def site(self) -> Site:
        host = socket.gethostname() if self.host in ("0.0.0.0", "::") else self.host
        default_url = format_http_url(host, self.port)
        return Site((self.public_url or default_url).rstrip("/"), self.timezone)

    @classmethod
    def from_simulation_options(cls, **options: Any) -> Self:
        """Build settings for simulated cameras, ignoring most `MOCODAD_*` variables.

        Only `SIMULATION_INHERITED_SETTINGS`, `data_dir` and `token` are read from the environment.
        """
        excluded_names = cls.model_fields.keys() - {
            *SIMULATION_INHERITED_SETTINGS,
            "data_dir",
            "token",
        }
        defaults = {name: cls.model_fields[name].default for name in excluded_names}
        return cls.from_options(defaults | {"drain_seconds": 0}, **options)

    def find_checkpoint(self) -> Path | None:
        """Return the path of the checkpoint to serve, or None for the starter model."""
        default_path = self.data_dir / "model.safetensors"
        return self.checkpoint or (default_path if default_path.exists() else None)


def format_http_url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
