"""The Swagger UI at `/docs`. FastAPI's own page loads it from a CDN, which a site may not reach."""

from fastapi import APIRouter
from fastapi.responses import HTMLResponse
from starlette.staticfiles import StaticFiles

router = APIRouter(include_in_schema=False)

ASSETS_PATH = "/static-offline-docs"
_PAGE = f"""<!doctype html>
<title>mocodad API</title>
<link rel="icon" href=".{ASSETS_PATH}/favicon.png">
<link rel="stylesheet" href=".{ASSETS_PATH}/swagger-ui.css">
<div id="swagger-ui"></div>
<script src=".{ASSETS_PATH}/swagger-ui-bundle.js"></script>
<script>SwaggerUIBundle({{url: "openapi.json", dom_id: "#swagger-ui", deepLinking: true}})</script>
"""


def create_assets_app() -> StaticFiles:
    return StaticFiles(packages=[("fastapi_offline", "static")])


@router.get("/docs")
async def get_docs_page() -> HTMLResponse:
    return HTMLResponse(_PAGE)
