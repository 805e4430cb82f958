"""The bearer token."""

import secrets

from mocodad.errors import MocodadError
from mocodad.files import write_atomically
from mocodad_service.loopback import is_loopback
from mocodad_service.settings import Settings


def get_or_create_token(settings: Settings) -> str:
    """Return `settings.token`, or else read `data_dir/token`, generating it on first use."""
    if settings.token is not None:
        return settings.token.get_secret_value()
    path = settings.data_dir / "token"
    if not path.exists():
        settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(path, secrets.token_hex(32).encode(), mode=0o600)
    if not (token := path.read_text(encoding="latin-1").strip()):
        raise MocodadError(f"{path} is empty: delete it to have a new token generated")
    return token


def get_required_token(settings: Settings) -> str | None:
    """Return the token that clients must send, or None on loopback with no token set."""
    if settings.token is None and is_loopback(settings.host):
        return None
    return get_or_create_token(settings)
