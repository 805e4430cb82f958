"""The dashboard's cookie: a random ID, signed with the token.

The cookie does not reveal the token, any replica can verify it, and a new token invalidates it.
"""

import hashlib
import secrets

from itsdangerous import BadSignature, TimestampSigner

COOKIE_NAME = "mocodad"
COOKIE_MAX_AGE_SECONDS = 30 * 86_400


def _create_signer(token: str) -> TimestampSigner:
    return TimestampSigner(token, salt="cookie", digest_method=hashlib.sha256)


def create_cookie(token: str) -> str:
    return _create_signer(token).sign(secrets.token_hex(8)).decode()


def verify_cookie(cookie: str, token: str) -> str | None:
    """Return the cookie's ID, or None if it is forged or expired. It may still be revoked."""
    try:
        return _create_signer(token).unsign(cookie, COOKIE_MAX_AGE_SECONDS).decode()
    except BadSignature:
        return None
