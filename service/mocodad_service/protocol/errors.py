"""The API's error codes, and the exception that rejects a request or a message."""

from collections.abc import Sequence
from typing import Any, Literal, Self

from starlette.responses import JSONResponse

from mocodad.errors import format_field_path

type FieldLocation = Sequence[str | int]
type ErrorCode = Literal[
    "unauthorized",
    "forbidden",
    "not_found",
    "conflict",
    "changed",
    "store_unavailable",
    "too_large",
    "too_slow",
    "invalid_request",
    "overloaded",
    "invalid_message",
    "duplicate_frame",
    "stale_seq",
    "replaced",
]

_STATUS_BY_CODE: dict[ErrorCode, int] = {
    "unauthorized": 401,
    "forbidden": 403,
    "not_found": 404,
    "conflict": 409,
    "changed": 412,
    "store_unavailable": 503,
    "too_slow": 408,
    "too_large": 413,
    "invalid_request": 422,
    "overloaded": 503,
}
_HEADERS_BY_CODE: dict[ErrorCode, dict[str, str]] = {
    "unauthorized": {"WWW-Authenticate": "Bearer"},
    "overloaded": {"Retry-After": "1"},
    "store_unavailable": {"Retry-After": "1"},
}
_MAX_DETAIL_ERRORS = 20


class ApiError(Exception):
    def __init__(
        self, code: ErrorCode, message: str, detail: Sequence[dict[str, Any]] = ()
    ) -> None:
        super().__init__(code, message, detail)
        self.code, self.message, self.detail = code, message, detail

    @classmethod
    def from_validation_errors(
        cls, errors: Sequence[Any], location_prefix: FieldLocation = ()
    ) -> Self:
        """Convert pydantic's `errors` to FastAPI's format, omitting the invalid input.

        `location_prefix` is prepended to each error's location. The result must start with the
        part of the request, such as `body`.
        """
        detail = [
            {"loc": [*location_prefix, *error["loc"]], "msg": error["msg"], "type": error["type"]}
            for error in errors[:_MAX_DETAIL_ERRORS]
        ]
        first_error = detail[0]
        _, *field_path = first_error["loc"]
        reason = first_error["msg"].removeprefix("Value error, ")
        if "keypoints" in field_path and first_error["type"] != "value_error":
            reason += " (a COCO pose is 17 rows of [x, y] or [x, y, confidence])"
        message = f"{format_field_path(field_path)}: {reason}" if field_path else reason
        return cls("invalid_request", message, detail)

    @classmethod
    def from_body_field(cls, location: FieldLocation, message: str) -> Self:
        """Build the error for an invalid body field that schema validation does not detect."""
        return cls.from_validation_errors(
            [{"loc": location, "msg": message, "type": "value_error"}], ["body"]
        )

    def __str__(self) -> str:
        return self.message

    def to_dict(self) -> dict[str, Any]:
        body = {"error": {"code": self.code, "message": str(self)}}
        return {**body, "detail": self.detail} if self.detail else body

    def to_response(self) -> JSONResponse:
        return JSONResponse(
            self.to_dict(), _STATUS_BY_CODE[self.code], _HEADERS_BY_CODE.get(self.code)
        )
