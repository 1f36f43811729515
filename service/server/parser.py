"""Parses a byte stream into WSGI requests. It adds the validation that httptools lacks."""

from functools import lru_cache
from typing import TYPE_CHECKING, Literal
from urllib.parse import unquote
from wsgiref.types import WSGIEnvironment

import httptools

from service.errors import HeadersTooLargeError, ServiceError, UnreadableError

if TYPE_CHECKING:
    from service.server.connection import Connection

MAX_HEAD_BYTES = 65_536  # of the URL, the headers and the trailers


class _UnsupportedCodingError(ServiceError):
    status = 501


@lru_cache(maxsize=256)
def _get_environ_key(name: bytes) -> str | None:
    if b"_" in name or len(name) > 256:  # WSGI would confuse Content_Length with Content-Length
        return None
    key = name.decode("latin-1").upper().replace("-", "_")
    return key if key in ("CONTENT_TYPE", "CONTENT_LENGTH") else f"HTTP_{key}"


class RequestParser:
    """Calls the handler's `on_head`, `on_body` and `on_end`, which may raise a ServiceError."""

    def __init__(self, handler: "Connection", base_environ: WSGIEnvironment) -> None:
        self._handler = handler
        self._base_environ = self.environ = base_environ
        self._parser = httptools.HttpRequestParser(self)
        self.phase: Literal["idle", "head", "body"] = "idle"
        self._url = b""
        self._keep_alive = False
        self._head_bytes = 0
        self._buffered_bytes = 0  # fed since the last callback: httptools buffers a partial header

    def feed_data(self, data: bytes | memoryview) -> None:
        """Parse `data`. After a ServiceError, the parser must not be fed again."""
        self._buffered_bytes += len(data)
        while data:
            try:
                self._parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                data = memoryview(data)[upgrade.args[0] :]
                self._decline_upgrade()
            except httptools.HttpParserError as error:
                if isinstance(error.__context__, ServiceError):
                    raise error.__context__ from None
                raise UnreadableError("bad_http", "The request is not valid HTTP/1.1.") from None
        if self.phase != "idle" or self._buffered_bytes:
            self._check_head_size()

    def get_partial_environ(self) -> WSGIEnvironment:
        """Return the environ of an incomplete request, for its error response."""
        if self.phase == "idle":
            self.environ = self._base_environ.copy()
        self._add_request_line()
        return self.environ.copy()  # the parser must not retain the application's additions

    def close(self) -> None:
        del self._parser, self._handler  # break the reference cycles

    def _decline_upgrade(self) -> None:
        """Continue after an Upgrade header, at which httptools stops. Java's client sends one.

        A new parser reads the body, after a synthetic head with the same framing.
        """
        framing = f"Content-Length: {self.environ.get('CONTENT_LENGTH', 0)}"
        if encoding := self.environ.get("HTTP_TRANSFER_ENCODING"):
            framing = f"Transfer-Encoding: {encoding}"
        self._parser = httptools.HttpRequestParser(self)
        self.feed_data(f"POST / HTTP/1.1\r\n{framing}\r\n\r\n".encode("latin-1"))

    def _add_request_line(self) -> None:
        environ = self.environ
        if "REQUEST_METHOD" in environ:
            return
        path, _, environ["QUERY_STRING"] = self._url.decode("latin-1").partition("?")
        if not path.startswith("/"):  # the absolute form, which proxies may send
            path = "/" + "".join(path.split("/", 3)[3:])
        environ["PATH_INFO"] = unquote(path, "latin-1") if "%" in path else path
        environ["REQUEST_METHOD"] = self._parser.get_method().decode() if self._url else "GET"

    def _check_head_size(self) -> None:
        if self._head_bytes > MAX_HEAD_BYTES or self._buffered_bytes > MAX_HEAD_BYTES:
            detail = f"The URL and headers exceed the limit of {MAX_HEAD_BYTES:,} bytes."
            raise HeadersTooLargeError("headers_too_large", detail)

    # httptools callbacks. A head in the "body" phase is `_decline_upgrade`'s, and is ignored.

    def on_message_begin(self) -> None:
        if self.phase == "idle":
            self.phase = "head"
            self.environ = self._base_environ.copy()
            self._head_bytes = 0

    def on_url(self, url: bytes) -> None:
        if self.phase == "head":
            self._url += url
            self._head_bytes += len(url)
            self._buffered_bytes = 0

    def on_header(self, name: bytes, value: bytes) -> None:
        self._head_bytes += len(name) + len(value) + 4  # with ": " and CRLF
        self._buffered_bytes = 0
        if self.phase == "head" and (key := _get_environ_key(name)):  # drops trailers
            text = value.decode("latin-1").rstrip(" \t")
            if key in self.environ:
                text = self.environ[key] + ("; " if key == "HTTP_COOKIE" else ", ") + text
            self.environ[key] = text

    def on_headers_complete(self) -> None:
        if self.phase != "head":
            return
        self._add_request_line()
        environ = self.environ
        version = self._parser.get_http_version()
        if version != "1.1":
            environ["SERVER_PROTOCOL"] = "HTTP/1.0"
        if "," in environ.get("HTTP_HOST", "," if version == "1.1" else ""):
            raise UnreadableError("bad_http", "A request needs exactly one Host header.")
        if environ["REQUEST_METHOD"] == "CONNECT":
            raise UnreadableError("bad_http", "CONNECT is not supported.")
        coding = environ.get("HTTP_TRANSFER_ENCODING")
        if coding and coding.lower().endswith("chunked") and coding.lower() != "chunked":
            detail = "The only supported Transfer-Encoding is chunked."
            raise _UnsupportedCodingError("unsupported_encoding", detail)
        self.phase = "body"
        # An HTTP/1.0 proxy may have framed a chunked body differently (RFC 9112, section 6.1).
        self._keep_alive = self._parser.should_keep_alive() and (version == "1.1" or not coding)
        self._handler.on_head(environ)

    def on_body(self, chunk: bytes) -> None:
        self._buffered_bytes = 0
        self._handler.on_body(chunk)

    def on_message_complete(self) -> None:
        if not self._parser.should_upgrade():
            self._buffered_bytes = 0
            self._check_head_size()
            self.phase = "idle"
            self._handler.on_end(self.environ, self._keep_alive)
            self.environ = self._base_environ  # an idle connection retains nothing of a request
            self._url = b""
