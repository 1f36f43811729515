"""The Flask application: routing, access control and error responses."""

from functools import partial
from hashlib import sha256
from hmac import compare_digest
from traceback import format_tb
from typing import Any

from flask import Request, Response, request
from werkzeug.exceptions import HTTPException, MethodNotAllowed

from service.api import environ as keys
from service.api.lazy_flask import JSON_HEADERS, LazyFlask, LazyResponse, make_json_response
from service.api.middleware import instrument_requests
from service.api.routes import ROUTES
from service.api.state import Service, get_current_request
from service.errors import Problem, ServiceError, UnauthorizedError, make_overloaded_error
from service.logs import log

MAX_UNCHECKED_BYTES = 65_536  # a larger response needs free buffer space in the worker
EXPOSED_HEADERS = "X-Request-ID, Retry-After, Inference-Header-Content-Length"
PREFLIGHT_HEADERS = {
    "Access-Control-Allow-Methods": "GET, POST",
    "Access-Control-Allow-Headers": "Authorization, *",  # * never covers Authorization
    "Access-Control-Max-Age": "600",
}
_HTTP_ERROR_CODES = {405: "wrong_method", 413: "body_too_large", 500: "internal_error"}
_DEFAULT_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class App(LazyFlask):
    def __init__(self, service: Service) -> None:
        super().__init__(__name__)
        self.service = service
        # Digests have equal length, so comparison time does not reveal a key's length.
        self._key_digests = [sha256(key).digest() for key in service.settings.bearer_tokens]
        origins = service.settings.cors_origins.lower().split(",")
        self._allowed_origins = {origin.strip().rstrip("/") for origin in origins} - {""}
        self.config["MAX_CONTENT_LENGTH"] = service.settings.max_body_bytes
        self.url_map.merge_slashes = False  # clients drop a POST body when they are redirected
        for route in ROUTES:
            view: Any = partial(route.view, service)
            view.__name__ = view.__qualname__ = route.endpoint  # extensions identify views by name
            self.add_url_rule(route.path, route.endpoint, view, methods=[route.method])
        self.add_url_rule("/v2/", "v2")  # the path in the protocol's own OpenAPI file
        self._builtin_endpoints = {route.endpoint for route in ROUTES}
        self._public_endpoints = {route.endpoint for route in ROUTES if route.is_public}
        self.register_error_handler(ServiceError, _render_problem)
        self.register_error_handler(HTTPException, _handle_http_error)
        if self._allowed_origins:
            self.after_request(self._add_cors_headers)
        self.wsgi_app = instrument_requests(self.wsgi_app)  # type: ignore[method-assign,assignment]

    def dispatch_request(self) -> Any:
        """Reject requests here, after the `before_request` hooks, so that hooks see them all."""
        http_request = get_current_request()
        environ = http_request.environ
        if keys.REJECTION_ERROR in environ:
            raise environ.pop(keys.REJECTION_ERROR)
        if self._key_digests:
            self._check_key(http_request)
        rule = http_request.url_rule
        if rule and rule.endpoint in self._builtin_endpoints and http_request.method != "OPTIONS":
            response: Any = self.view_functions[rule.endpoint](**http_request.view_args or {})
            response = make_json_response(response) if type(response) is dict else response
        else:  # a routing error, a preflight, or an extension's view, which may be a coroutine
            response = super().dispatch_request()
        is_large = isinstance(response, LazyResponse) and len(response.body) > MAX_UNCHECKED_BYTES
        if is_large and not environ.get(keys.CAN_BUFFER, lambda _: True)(len(response.body)):
            raise make_overloaded_error("unread large responses")
        return response

    def _check_key(self, http_request: Request) -> None:
        is_preflight = http_request.method == "OPTIONS"  # browsers send it without credentials
        is_public = http_request.endpoint in self._public_endpoints
        if is_preflight or is_public or http_request.routing_exception:
            return
        scheme, _, token = http_request.environ.get("HTTP_AUTHORIZATION", "").partition(" ")
        token_digest = sha256(token.strip().encode("latin-1")).digest()
        match_count = sum(compare_digest(token_digest, digest) for digest in self._key_digests)
        if not match_count or scheme.lower() != "bearer":
            detail = "Send a valid key: 'Authorization: Bearer KEY'."
            raise UnauthorizedError("unauthorized", detail)

    def _add_cors_headers(self, response: Response) -> Response:
        response.headers.add("Vary", "Origin")
        origin = "*" if "*" in self._allowed_origins else request.environ.get("HTTP_ORIGIN")
        if origin in self._allowed_origins:
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = EXPOSED_HEADERS
            if request.method == "OPTIONS":
                response.headers.update(PREFLIGHT_HEADERS)
        return response

    def log_exception(self, exc_info: Any) -> None:
        """Log only the exception's type and traceback, as its message may quote the request."""
        error_type, _, traceback = exc_info
        request_id = request.environ.get(keys.REQUEST_ID)
        stack = "".join(format_tb(traceback))
        log.error("request failed", request_id=request_id, error=error_type.__name__, where=stack)


def _handle_http_error(error: HTTPException) -> LazyResponse | HTTPException:
    """Render the errors of routing, and of `abort` in hooks and extensions."""
    if error.response is not None or not error.code or error.code < 400:
        return error
    code = _HTTP_ERROR_CODES.get(error.code, error.name.lower().replace(" ", "_"))
    detail = str(error.description)
    headers = dict(error.get_headers())
    if isinstance(error, MethodNotAllowed) and error.valid_methods:
        headers["Allow"] = ", ".join(sorted(error.valid_methods))
        detail = f"Use {headers['Allow']} on this path."
    elif error is request.routing_exception and error.code == 404:
        detail = "No route matches this path. /docs lists the routes."
    elif getattr(error, "original_exception", None):
        detail = "Internal server error. Search the server log for this request's id."
    problem = Problem(title=error.name, status=error.code, code=code, detail=detail)
    return _render_problem(error, problem, **headers)


def _render_problem(error: Any, problem: Problem | None = None, **headers: str) -> LazyResponse:
    problem = problem or error.to_problem()
    request.environ[keys.ERROR_CODE] = problem.code
    # A reference cycle through the traceback would keep the body alive until garbage collection.
    error.__traceback__ = error.__cause__ = error.__context__ = None
    fields = problem.model_dump()
    headers = _DEFAULT_ERROR_HEADERS.get(problem.status, {}) | headers
    headers["Content-Type"] = "application/problem+json"
    if request.path.startswith("/v2"):  # Open Inference Protocol clients read `error`
        fields = {"error": problem.detail, **fields}
        headers |= JSON_HEADERS
    return make_json_response(fields, headers, problem.status)
