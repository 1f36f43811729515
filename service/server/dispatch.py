"""Accepts connections, and calls the WSGI application for each request, in its own greenlet."""

import socket
import sys
import time
from collections import deque
from contextvars import Context
from email.utils import formatdate
from functools import partial
from wsgiref.types import WSGIEnvironment

import uvloop

from service.api import environ as keys
from service.api import middleware
from service.api.app import App
from service.inference.scheduler import spawn_waiter
from service.logs import log
from service.server.connection import Connection, Exchange

FLUSH_DELAY_SECONDS = 0.02  # logs and histograms are written in bulk, this long after a request
MAX_ACCEPTS_PER_ITERATION = 256
MAX_REQUESTS_PER_ITERATION = 64  # a larger batch adds latency and no throughput
MAX_ITERATION_SECONDS = 0.01  # spent starting requests before the loop polls its sockets again


class Dispatcher:
    """The state that one worker's connections share. Every method runs on the event loop."""

    def __init__(self, app: App, listener: socket.socket) -> None:
        self._app = app.__call__  # a direct method call leaves less C stack for a greenlet to copy
        self.loop = uvloop.new_event_loop()
        self._listener = listener
        listener.setblocking(False)
        self.settings = app.service.settings
        self._scheduler = app.service.scheduler
        self._scheduler.attach_loop(self.loop, self._schedule_iteration)
        self.base_environ: WSGIEnvironment = {
            "SERVER_NAME": listener.getsockname()[0],
            "SERVER_PORT": str(listener.getsockname()[1]),
            "SERVER_PROTOCOL": "HTTP/1.1",
            "SCRIPT_NAME": "",
            "wsgi.version": (1, 0),
            "wsgi.url_scheme": "http",
            "wsgi.errors": sys.stderr,
            "wsgi.input_terminated": True,
            "wsgi.multithread": True,
            "wsgi.multiprocess": True,
            "wsgi.run_once": False,
            keys.CAN_BUFFER: self._can_buffer_response,
        }
        self.connections: set[Connection] = set()
        self.active_connections: set[Connection] = set()  # with a response since the last tick
        self.excess_count = 0  # connections to close, so that they move to other workers
        self.closing = False
        self.request_bytes = self.response_bytes = 0  # buffered in memory
        self.is_buffer_full = False  # whether a response did not fit since the last tick
        self._pending = deque[Exchange]()
        self._completed = deque[Exchange]()
        self._iteration_scheduled = self._batch_deferred = self._flush_scheduled = False
        self._context = Context()  # by default, callbacks would inherit and retain a request's
        self.check_deadlines()

    def check_deadlines(self) -> None:
        """Also refresh `now` and `date`, which are cached between ticks."""
        self.now = time.monotonic()
        self.date = formatdate(usegmt=True).encode()
        for connection in list(self.connections):
            connection.check_deadline(self.now)
        self.is_buffer_full = False
        self._scheduler.shed_requests()

    def accept_connections(self) -> None:
        """Empty the backlog. uvloop's server accepts one per iteration, which starves clients."""
        for _ in range(MAX_ACCEPTS_PER_ITERATION):
            try:
                client, address = self._listener.accept()
            except BlockingIOError:
                return
            except ConnectionError:
                continue
            except OSError:  # out of descriptors: pause until the next tick
                self.loop.remove_reader(self._listener)
                return
            # The loop holds this task until the transport is ready, which needs no I/O.
            self.loop.create_task(self._open_connection(client, address))

    async def _open_connection(self, client: socket.socket, address: tuple[str, int]) -> None:
        try:
            await self.loop.connect_accepted_socket(partial(Connection, self, address), client)
        except OSError:  # the client has disconnected
            client.close()

    def grant_keep_alive(self, client: Connection) -> bool:
        """Return whether a connection may stay open after its response."""
        if self.closing or self.excess_count:
            self.excess_count = max(0, self.excess_count - 1)
            return False
        self.active_connections.add(client)
        return True

    def submit_request(self, exchange: Exchange) -> None:
        """Queue a request. Its client's `send_response` may be called before this returns."""
        exchange.environ[keys.ARRIVAL_TIME] = time.perf_counter()
        self._pending.append(exchange)
        self._scheduler.has_one_client = len(self.connections) == 1
        if self._scheduler.has_one_client and not self._iteration_scheduled:
            self._run_iteration()
        else:
            self._schedule_iteration()

    def flush_records(self) -> None:
        self._flush_scheduled = False
        middleware.flush_records()

    def _schedule_iteration(self) -> None:
        if not self._iteration_scheduled:
            self._iteration_scheduled = True
            self.loop.call_soon(self._run_iteration, context=self._context)

    def _run_iteration(self) -> None:
        """Start the pending requests, run their batch, and send the completed responses."""
        self._iteration_scheduled = has_jobs = True
        try:
            deadline = time.perf_counter() + MAX_ITERATION_SECONDS
            for _ in range(request_count := min(len(self._pending), MAX_REQUESTS_PER_ITERATION)):
                exchange = self._pending.popleft()
                spawn_waiter(partial(self._call_app, exchange), exchange.client.is_closed)
                if time.perf_counter() > deadline:
                    break
            # Poll the sockets once more, so that requests that arrived meanwhile join this batch.
            self._batch_deferred = request_count > 1 and not (self._pending or self._batch_deferred)
            has_jobs = self._batch_deferred or self._scheduler.run_queued_jobs()
            if self._completed:
                self._send_responses()
        except Exception as error:  # the next iteration continues with the remaining requests
            log.error("iteration failed", error=type(error).__name__)
        self._iteration_scheduled = False
        if self._pending or self._completed or has_jobs:
            self._schedule_iteration()

    def _call_app(self, exchange: Exchange) -> None:
        try:
            chunks = self._app(exchange.environ, exchange.start_response)
            exchange.body = b"".join(chunks)
            if hasattr(chunks, "close"):
                chunks.close()
            head = "\r\n".join([exchange.status, *map(": ".join, exchange.headers)])
            # A stream or a middleware's response may lack it, and the client would wait for more.
            if "\ncontent-length:" not in head.lower() and head[:3] not in ("204", "304"):
                head += f"\r\nContent-Length: {len(exchange.body)}"
            exchange.head = head.encode("latin-1")
        except Exception as error:  # from a teardown hook, a stream or an invalid header
            log.error("request failed", error=type(error).__name__)
            exchange.head = b"500 Internal Server Error\r\nContent-Length: 0"
            exchange.body = b""
        self.response_bytes += len(exchange.body)
        self._completed.append(exchange)
        self._schedule_iteration()

    def _can_buffer_response(self, size: int) -> bool:
        """Limit unread responses to half of `max_buffered_bytes`, so that uploads still fit."""
        fits = self.response_bytes <= max(0, self.settings.max_buffered_bytes / 2 - size)
        self.is_buffer_full |= not fits
        return fits

    def _send_responses(self) -> None:
        while self._completed:
            exchange = self._completed.popleft()
            self.request_bytes -= exchange.request_bytes
            self.response_bytes -= len(exchange.body)  # the connection counts what stays unsent
            exchange.client.send_response(exchange)
        if not self._flush_scheduled:
            self._flush_scheduled = True
            self.loop.call_later(FLUSH_DELAY_SECONDS, self.flush_records)
        middleware.update_counters()  # immediately, so a scrape includes every response sent
