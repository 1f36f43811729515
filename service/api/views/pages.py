"""Static files of the playground and Swagger UI. Neither loads anything from another host."""

from importlib.resources import files
from pathlib import Path

from service.api.lazy_flask import LazyResponse
from service.api.state import Service
from service.errors import NotFoundError

STATIC_DIRECTORY = Path(__file__).parents[1] / "static"
CONTENT_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' data: blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
SECURITY_HEADERS = {"Content-Security-Policy": _POLICY, "X-Content-Type-Options": "nosniff"}
_SWAGGER_DIRECTORY = Path(str(files("flask_swagger_ui") / "dist"))
_SWAGGER_PATHS = _SWAGGER_DIRECTORY / "swagger-ui-bundle.js", _SWAGGER_DIRECTORY / "swagger-ui.css"
_PATHS_BY_NAME = {path.name: path for path in (*STATIC_DIRECTORY.iterdir(), *_SWAGGER_PATHS)}


def serve_static_file(_service: Service, name: str) -> LazyResponse:
    if not (path := _PATHS_BY_NAME.get(name)) or path.suffix not in CONTENT_TYPES:
        raise NotFoundError("not_found", "There is no such file.")
    headers = {"Content-Type": CONTENT_TYPES[path.suffix], **SECURITY_HEADERS}
    return LazyResponse(path.read_bytes(), headers)


def strip_trailing_slash(_service: Service, page: str) -> LazyResponse:
    """A trailing slash breaks relative links. A relative Location preserves a proxy's prefix."""
    return LazyResponse(b"", {"Content-Type": "text/plain", "Location": f"../{page}"}, 308)
