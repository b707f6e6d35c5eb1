"""The web page and its files. They reveal nothing about the cache, so they need no token."""

import hashlib
from functools import cache
from pathlib import Path

from fastapi import APIRouter, Request, Response

from trtcache.errors import NotFoundError

router = APIRouter(include_in_schema=False)

_FOLDER = Path(__file__).parents[2] / "web"
# `mimetypes` follows the machine's settings, and a browser refuses a module that has the wrong type.
_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # With no policy allowed, no string can be parsed as markup.
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",  # An upgrade must never mix old modules with new ones.
}


@router.api_route("/", methods=["GET", "HEAD"])
def get_page(request: Request) -> Response:
    return _respond(request, "index.html")


@router.api_route("/web/{name:path}", methods=["GET", "HEAD"])
def get_page_file(request: Request, name: str) -> Response:
    if name not in _files() or name == "index.html":  # The page's relative URLs work only at the root.
        raise NotFoundError(f"The web page has no file {name!r:.100}. The page itself is at /.")
    return _respond(request, name)


@cache
def _files() -> dict[str, bytes]:
    """All files of the page, by name. A name from a request is only looked up here, and never becomes a path."""
    paths = (path for path in _FOLDER.rglob("*") if path.suffix in _MEDIA_TYPES)
    return {path.relative_to(_FOLDER).as_posix(): path.read_bytes() for path in paths}


def _respond(request: Request, name: str) -> Response:
    content = _files()[name]
    headers = _HEADERS | {"ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
    if headers["ETag"] in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type=_MEDIA_TYPES[Path(name).suffix])
