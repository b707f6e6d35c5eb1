"""The OpenAPI page. FastAPI's own takes Swagger UI from a CDN, and so is blank on a closed network."""

from fastapi import FastAPI
from fastapi.openapi.docs import get_swagger_ui_html
from starlette.requests import Request
from starlette.responses import Response
from starlette.staticfiles import StaticFiles

_FILES = "web/swagger"  # Files under /web need no token.


def add_docs_page(app: FastAPI) -> None:
    """Call it before the web page's routes are added, as those answer for all of /web."""
    app.add_route("/docs", _get_page, include_in_schema=False)
    app.mount(f"/{_FILES}", StaticFiles(packages=[("fastapi_offline", "static")]))


async def _get_page(_: Request) -> Response:
    return get_swagger_ui_html(
        title="trtcache API",
        openapi_url="openapi.json",
        swagger_js_url=f"{_FILES}/swagger-ui-bundle.js",
        swagger_css_url=f"{_FILES}/swagger-ui.css",
        swagger_favicon_url="web/icon.svg",
    )
