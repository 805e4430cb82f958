"""The dashboard's files, and its sign-in, which exchanges the token for a cookie."""

import mimetypes
from datetime import datetime
from pathlib import Path

from fastapi import APIRouter, Request, Response
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

from mocodad_service.api.cookies import (
    COOKIE_MAX_AGE_SECONDS,
    COOKIE_NAME,
    create_cookie,
    verify_cookie,
)
from mocodad_service.runtime import get_runtime

router = APIRouter(include_in_schema=False)

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class DashboardFiles(StaticFiles):
    def __init__(self) -> None:
        mimetypes.add_type("text/javascript", ".js")  # Windows may have it as plain text.
        super().__init__(directory=Path(__file__).parents[1] / "dashboard")

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(_HEADERS)
        return response


@router.get("/", name="page")
async def get_index_page(request: Request) -> Response:
    return await DashboardFiles().get_response("index.html", request.scope)


@router.post("/session", status_code=204, name="sign_in")
async def create_session(request: Request, response: Response) -> None:
    """Set the cookie. `AuthMiddleware` has checked the token. A cookie cannot renew itself."""
    if (token := request.app.state.token) and "authorization" in request.headers:
        is_https = "https" in (request.url.scheme, request.headers.get("x-forwarded-proto"))
        response.set_cookie(
            COOKIE_NAME,
            create_cookie(token),
            COOKIE_MAX_AGE_SECONDS,
            secure=is_https,
            httponly=True,
            samesite="strict",
        )


@router.get("/session", name="session")
async def get_session(request: Request) -> dict[str, bool | str | None]:
    """Return whether the service requires a token, and the time zone that schedules use."""
    timezone = get_runtime(request).settings.timezone
    timezone_name = timezone.key if timezone else datetime.now().astimezone().tzname()
    return {"guarded": request.app.state.token is not None, "timezone": timezone_name}


@router.delete("/session", status_code=204, name="sign_out")
async def delete_session(request: Request, response: Response) -> None:
    """Delete the cookie, and revoke it in the store so that any copy stops working too."""
    token, cookie = request.app.state.token, request.cookies.get(COOKIE_NAME, "")
    if token and (cookie_id := verify_cookie(cookie, token)):
        await get_runtime(request).store.cookies.mark_revoked(cookie_id, COOKIE_MAX_AGE_SECONDS)
    response.delete_cookie(COOKIE_NAME)
