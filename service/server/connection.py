"""One HTTP/1.1 connection: request pipelining, size limits and deadlines."""

import asyncio
import io
import socket
from collections import deque
from typing import TYPE_CHECKING, Any, cast
from wsgiref.types import WSGIEnvironment

from service import errors
from service.api import environ as keys
from service.server.parser import RequestParser

if TYPE_CHECKING:
    from service.server.dispatch import Dispatcher

MIN_UPLOAD_RATE = 2_000  # bytes per second
MIN_DOWNLOAD_RATE = 100_000  # bytes per second
LINGER_SECONDS = 10  # many clients read an early error response only after sending the whole body
MAX_STALL_SECONDS = 2  # of a client reading a response, while other responses need the buffer
MAX_SMALL_BODY_BYTES = 65_536  # accepted even if the worker's buffers are full
_STATUS_PREFIX = b"HTTP/1.1 "


class Exchange:
    """One request and its response."""

    def __init__(
        self, environ: WSGIEnvironment, body: bytes, keep_alive: bool, client: "Connection"
    ) -> None:
        environ["wsgi.input"] = io.BytesIO(body)
        self.environ = environ
        self.keep_alive = keep_alive
        self.client = client
        self.request_bytes = len(body)
        self.head = self.body = b""  # of the response; `head` starts at the status code

    def start_response(self, status: str, headers: list[tuple[str, str]], _: Any = None) -> Any:
        """Flask never uses WSGI's legacy `write` callable, so none is returned."""
        self.status = status
        self.headers = headers


class Connection(asyncio.Protocol):
    def __init__(self, dispatcher: "Dispatcher", client_address: tuple[str, int]) -> None:
        self._dispatcher = dispatcher
        self._settings = dispatcher.settings
        address = {"REMOTE_ADDR": client_address[0], "REMOTE_PORT": str(client_address[1])}
        self._parser = RequestParser(self, dispatcher.base_environ | address)
        self._deadline = dispatcher.now + self._settings.read_seconds
        self._chunks: list[bytes] = []
        self._body_bytes = 0  # of the request being received
        self._unsent_bytes = 0  # of the response, when writing was paused
        self._queue = deque[Exchange]()  # complete requests behind the one in flight
        self._in_flight = self._expects_continue = self._received_eof = False
        self._status_prefix = _STATUS_PREFIX  # empty while it has been sent in advance
        self._rejected = False  # after a protocol error or a limit, further input is discarded

    # asyncio.Protocol callbacks

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(0)  # any unsent byte triggers `pause_writing`
        self._dispatcher.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._dispatcher.connections.discard(self)
        self._dispatcher.active_connections.discard(self)
        self._clear_queue()
        self._dispatcher.request_bytes -= self._body_bytes
        self._dispatcher.response_bytes -= self._unsent_bytes
        self._chunks.clear()
        self._parser.close()

    def eof_received(self) -> bool:
        """Stay open for outstanding responses: some clients half-close after the request.

        Only a write tells them from clients that have disconnected, which reply with RST.
        """
        self._received_eof = True
        if self._in_flight:
            self._transport.write(self._status_prefix)
            self._status_prefix = b""
        return self._in_flight or bool(self._queue)

    def data_received(self, data: bytes) -> None:
        if self._rejected:
            return
        if self._parser.phase == "idle" and not self._unsent_bytes:  # a request begins
            self._deadline = self._dispatcher.now + self._settings.read_seconds
        try:
            self._parser.feed_data(data)
        except errors.ServiceError as error:
            self._reject_request(error)
        self._process_queue()

    def pause_writing(self) -> None:
        self._unsent_bytes = self._last_size = max(1, self._transport.get_write_buffer_size())
        self._last_write_time = self._dispatcher.now
        self._dispatcher.response_bytes += self._unsent_bytes
        timeout = self._settings.read_seconds + self._unsent_bytes / MIN_DOWNLOAD_RATE
        self._deadline = self._dispatcher.now + timeout

    def resume_writing(self) -> None:
        self._dispatcher.response_bytes -= self._unsent_bytes
        self._unsent_bytes = 0
        self._reset_deadline()
        self._process_queue()

    # RequestParser callbacks

    def on_head(self, environ: WSGIEnvironment) -> None:
        settings = self._settings
        self._deadline = self._dispatcher.now + settings.read_seconds
        if int(environ.get("CONTENT_LENGTH", "").lstrip("0") or 0) > settings.max_body_bytes:
            raise errors.make_body_too_large_error(settings.max_body_bytes)
        is_over_limit = len(self._dispatcher.connections) > settings.max_connections
        if is_over_limit and environ["REQUEST_METHOD"] == "POST":  # health probes still pass
            raise errors.make_overloaded_error("connections")
        if expect := environ.get("HTTP_EXPECT"):
            is_http_11 = environ["SERVER_PROTOCOL"] == "HTTP/1.1"
            self._expects_continue = is_http_11 and expect.lower() == "100-continue"

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        self._body_bytes += len(chunk)
        self._dispatcher.request_bytes += len(chunk)
        extended = self._deadline + len(chunk) / MIN_UPLOAD_RATE
        self._deadline = min(extended, self._dispatcher.now + self._settings.read_seconds)
        if self._body_bytes > self._settings.max_body_bytes:
            raise errors.make_body_too_large_error(self._settings.max_body_bytes)
        buffered_bytes = self._dispatcher.request_bytes + self._dispatcher.response_bytes
        is_full = buffered_bytes > self._settings.max_buffered_bytes
        if is_full and self._body_bytes > MAX_SMALL_BODY_BYTES:
            raise errors.make_overloaded_error("large uploads in progress")

    def on_end(self, environ: WSGIEnvironment, keep_alive: bool) -> None:
        """The body stays counted in the dispatcher's `request_bytes` until the response."""
        self._queue.append(Exchange(environ, b"".join(self._chunks), keep_alive, self))
        self._chunks.clear()
        self._body_bytes = 0
        self._expects_continue = False

    # Called by the dispatcher and the worker

    def is_closed(self) -> bool:
        if self._received_eof and not self._transport.is_closing():
            client = self._transport.get_extra_info("socket")  # no longer polled
            if client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                self._transport.abort()
        return self._transport.is_closing()  # true one iteration before `connection_lost`

    def send_response(self, exchange: Exchange) -> None:
        self._in_flight = False
        if not self._transport.is_closing():
            self._write_response(exchange)
            self._process_queue()

    def check_deadline(self, now: float) -> None:
        if self._unsent_bytes:
            if (buffer_size := self._transport.get_write_buffer_size()) < self._last_size:
                self._last_size = buffer_size
                self._last_write_time = now
            is_stalled = now - self._last_write_time > MAX_STALL_SECONDS
            if is_stalled and self._dispatcher.is_buffer_full:
                self._transport.abort()
        if now < self._deadline or self._in_flight:
            return
        if self._parser.phase == "idle" or self._rejected or self._unsent_bytes or self.is_closed():
            self._transport.abort()
        else:
            self._reject_request(errors.TooSlowError("too_slow", "The request timed out. Retry."))
            self._process_queue()

    def close_if_idle(self) -> None:
        is_idle = self._parser.phase == "idle" or self._rejected
        if is_idle and not (self._in_flight or self._queue):
            self._transport.close()

    def _reject_request(self, error: errors.ServiceError) -> None:
        """Queue a request that the application answers with `error`, and stop parsing."""
        environ = self._parser.get_partial_environ()
        environ[keys.REJECTION_ERROR] = error
        self._rejected = True
        self._dispatcher.request_bytes -= self._body_bytes
        self._chunks.clear()
        self.on_end(environ, keep_alive=False)

    def _process_queue(self) -> None:
        """Submit complete requests in order, and pause reading while any is queued."""
        if not (self._in_flight or self._unsent_bytes):
            if self._queue and not self.is_closed():
                self._in_flight = True
                self._dispatcher.submit_request(self._queue.popleft())
            elif self._expects_continue and not self.is_closed():
                self._expects_continue = False
                self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if self._queue:
            self._transport.pause_reading()
        elif not self._transport.is_reading() and not self._received_eof:
            self._transport.resume_reading()

    def _clear_queue(self) -> None:
        while self._queue:
            self._dispatcher.request_bytes -= self._queue.pop().request_bytes

    def _reset_deadline(self) -> None:
        is_idle = self._parser.phase == "idle"
        timeout = self._settings.keep_alive_seconds if is_idle else self._settings.read_seconds
        self._deadline = self._dispatcher.now + (LINGER_SECONDS if self._rejected else timeout)

    def _write_response(self, exchange: Exchange) -> None:
        keep_alive = exchange.keep_alive
        if keep_alive and not self._queue:  # every request that was read gets a response
            keep_alive = not self._received_eof and (
                self._parser.phase != "idle" or self._dispatcher.grant_keep_alive(self)
            )
        connection = b"keep-alive" if keep_alive else b"close"
        self._reset_deadline()
        self._transport.write(
            b"%b%b\r\nDate: %b\r\nConnection: %b\r\n\r\n%b"
            % (self._status_prefix, exchange.head, self._dispatcher.date, connection, exchange.body)
        )
        self._status_prefix = _STATUS_PREFIX
        if keep_alive:
            return
        self._clear_queue()
        if self._rejected and not self._received_eof and not self.is_closed():
            self._transport.write_eof()  # closing with unread input sends RST, losing the response
        else:
            self._transport.close()
