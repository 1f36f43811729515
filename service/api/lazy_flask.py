"""A Flask subclass that skips unused hooks and initialises request and response objects lazily.

Stock Flask's overhead per request exceeds a LeNet forward pass. Once a hook, signal receiver or
extension is registered, it gets the standard dispatch and a complete `request` and `response`.
"""

from collections.abc import Iterable
from functools import cached_property, lru_cache, partial
from http import HTTPStatus
from io import BytesIO
from typing import IO, Any
from wsgiref.types import StartResponse, WSGIEnvironment

from flask import Flask, Request, Response, signals
from flask.ctx import AppContext, RequestContext
from flask.globals import _cv_app, _cv_request
from flask.sessions import NullSession
from pydantic_core import to_json
from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.routing import MapAdapter, Rule

from service.errors import make_body_too_large_error

Json = dict[str, Any]
JSON_HEADERS = {"Content-Type": "application/json"}
dump_json = partial(to_json, inf_nan_mode="null")
_NULL_SESSION = NullSession()  # immutable, so requests can share it
_STATUS_LINES = {status.value: f"{status.value} {status.phrase}" for status in HTTPStatus}


def _make_lazy_attribute(name: str) -> Any:
    return cached_property(lambda self: getattr(Request(self.environ, False), name))


class BufferedRequest(Request):
    """Caches the body, so that the view can read it after a hook has consumed `form`."""

    _body: bytes | None = None

    def read_body(self) -> bytes:
        max_bytes = self.max_content_length
        if self._body is None:
            environ = self.environ
            length = -1 if environ.get("wsgi.input_terminated") else self.content_length or 0
            if max_bytes is not None and not 0 <= length <= max_bytes:
                length = max_bytes + 1
            self._body = environ["wsgi.input"].read(length)
        if max_bytes is not None and len(self._body) > max_bytes:
            raise RequestEntityTooLarge(str(make_body_too_large_error(max_bytes)))
        return self._body

    @cached_property
    def stream(self) -> IO[bytes]:
        return BytesIO(self.read_body())


class LazyRequest(BufferedRequest):
    shallow = False
    headers, path, query_string, remote_addr, root_path, scheme, server = map(
        _make_lazy_attribute,
        ("headers", "path", "query_string", "remote_addr", "root_path", "scheme", "server"),
    )

    def __init__(self, environ: WSGIEnvironment) -> None:
        self.environ = environ
        self.method = environ["REQUEST_METHOD"].upper()
        environ["werkzeug.request"] = self

    @cached_property  # Flask's property goes through the `current_app` proxy twice
    def max_content_length(self) -> Any:  # type: ignore[override]
        return _cv_app.get().app.config["MAX_CONTENT_LENGTH"]

    def close(self) -> None:
        if "files" in vars(self):
            super().close()


class LazyResponse:
    """A WSGI callable. `make_response` converts it to a Response only if a hook needs one."""

    def __init__(self, body: bytes, headers: dict[str, str], status: int = 200) -> None:
        self.body = body
        self.status = _STATUS_LINES.get(status) or f"{status} Unknown"
        self.headers = [*headers.items(), ("Content-Length", str(len(body)))]

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        start_response(self.status, self.headers)
        return [] if environ["REQUEST_METHOD"] == "HEAD" else [self.body]


def make_json_response(value: Any, headers: Json = JSON_HEADERS, status: int = 200) -> LazyResponse:
    return LazyResponse(dump_json(value) + b"\n", headers, status)


class _LazyAdapter:
    """Proxies Werkzeug's MapAdapter for a path whose matching rule is cached."""

    def __init__(self, app: Flask, request: Request, match: tuple[Rule, dict[str, Any]]) -> None:
        self._app = app
        self._request = request
        self._rule, self._view_args = match

    def match(self, *args: Any, return_rule: bool = False, **kwargs: Any) -> Any:
        if args or kwargs or not return_rule:
            return self.__getattr__("match")(*args, return_rule=return_rule, **kwargs)
        return self._rule, self._view_args.copy()

    def __getattr__(self, name: str) -> Any:
        return getattr(Flask.create_url_adapter(self._app, self._request), name)


class LazyFlask(Flask):
    request_class: type[Request] = LazyRequest

    def __init__(self, import_name: str) -> None:
        super().__init__(import_name, static_folder=None)
        self._match_cached = lru_cache(maxsize=64)(self._match_rule)

    def _match_rule(self, method: str, path: str) -> tuple[Rule, dict[str, Any]] | None:
        adapter = self.url_map.bind("", path_info=path, default_method=method)
        if not (path.isascii() and adapter.test()):
            return None
        rule, view_args = adapter.match(return_rule=True)
        return None if rule.redirect_to else (rule, dict(view_args))

    def wsgi_app(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if (
            _cv_app.get(None)
            or self.teardown_appcontext_funcs
            or signals.appcontext_pushed.receivers
            or signals.appcontext_tearing_down.receivers
            or signals.appcontext_popped.receivers
        ):
            return super().wsgi_app(environ, start_response)
        token = _cv_app.set(AppContext(self))  # Flask then pushes none, and sends no signals
        try:
            return super().wsgi_app(environ, start_response)
        finally:
            _cv_app.reset(token)

    def request_context(self, environ: WSGIEnvironment) -> RequestContext:
        if not issubclass(base := self.request_class, BufferedRequest):  # set by the user
            self.request_class = type(base.__name__, (BufferedRequest, base), {})
        is_default = self.session_interface is Flask.session_interface
        has_session = self.config["SECRET_KEY"] or not is_default
        return RequestContext(self, environ, None, None if has_session else _NULL_SESSION)

    def make_response(self, rv: Any) -> Response:
        if type(rv) is LazyResponse:
            return self.response_class(rv.body, rv.status, rv.headers)
        return super().make_response(rv)

    def create_url_adapter(self, request: Request | None) -> MapAdapter | None:
        if not (self.config["SERVER_NAME"] or self.config["TRUSTED_HOSTS"]):
            if request is None:  # an application context has an adapter only with SERVER_NAME
                return None
            if match := self._match_cached(request.method, request.environ.get("PATH_INFO", "")):
                return _LazyAdapter(self, request, match)  # type: ignore[return-value]
        return super().create_url_adapter(request)

    def full_dispatch_request(self) -> Any:
        if (
            self.before_request_funcs
            or self.after_request_funcs
            or self.url_value_preprocessors
            or signals.request_started.receivers
            or signals.request_finished.receivers
        ):
            return super().full_dispatch_request()
        try:
            response: Any = self.dispatch_request()
        except Exception as error:
            return self.finalize_request(self.handle_user_exception(error))
        context = _cv_request.get()
        if (
            type(response) is LazyResponse
            and self.response_class is Response
            and context._session is _NULL_SESSION
            and not context._after_request_functions
        ):
            return response
        return self.finalize_request(response)

    def do_teardown_request(self, *error: Any) -> None:
        if self.teardown_request_funcs or signals.request_tearing_down.receivers:
            super().do_teardown_request(*error)
