"""Logging to standard output: JSON lines, or a console format at a terminal.

A background thread writes, so a blocked log reader causes dropped lines, never blocked requests.
"""

import atexit
import logging
import os
import select
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NoReturn

import structlog
from pydantic_core import to_json
from structlog.typing import EventDict, Processor

MAX_BACKLOG_BYTES = 4 * 2**20  # about 20,000 requests
_LEVELS = {name.lower(): number for name, number in logging.getLevelNamesMapping().items()}


class _LogWriter:
    def __init__(self) -> None:
        self.console: Processor | None = None
        self.level = logging.INFO
        self.on_drop: Callable[[int], None] = lambda _lines: None
        self.reset_state()

    def reset_state(self) -> None:
        self._lock = threading.RLock()  # a finaliser or a signal handler may log too
        self._queue = SimpleQueue[bytes]()  # of whole lines; an empty entry ends the thread
        self._thread = threading.Thread()
        self._queued_bytes = self._written_bytes = 0

    def write_events(self, level: str, events: Sequence[EventDict]) -> None:
        if not events or _LEVELS[level] < self.level:
            return
        timestamp = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        with self._lock, suppress(ValueError, RuntimeError):  # cannot render, or start the thread
            if self._queued_bytes - self._written_bytes > MAX_BACKLOG_BYTES:
                self.on_drop(len(events))
                return
            if not self._thread.is_alive():
                self._thread = threading.Thread(target=self._write_queue, daemon=True)
                self._thread.start()
            data = b"".join([self._render_event(event, level, timestamp) for event in events])
            self._queued_bytes += len(data)
            self._queue.put(data)

    def _render_event(self, event: EventDict, level: str, timestamp: str) -> bytes:
        event["level"] = level
        event["timestamp"] = timestamp
        if self.console:
            return f"{self.console(None, level, event)!s}\n".encode()
        return to_json(event, fallback=str) + b"\n"

    def _write_queue(self) -> None:
        max_chunk_bytes = MAX_BACKLOG_BYTES if Path("/dev/fd/1").is_file() else select.PIPE_BUF
        while data := self._queue.get():
            size = len(data)
            with suppress(OSError):  # keep serving if standard output is closed
                while data:  # a pipe write of up to PIPE_BUF is atomic, so workers' lines never mix
                    end = data.rfind(b"\n", 0, max_chunk_bytes) + 1 or data.index(b"\n") + 1
                    data = data[os.write(1, data[:end]) :]
            self._written_bytes += size

    def drain_queue(self) -> None:
        """Before the process exits, wait up to one second for queued lines to be written."""
        if self._thread.is_alive():
            self._queue.put(b"")
            self._thread.join(1)

    def write_event(self, _logger: Any, level: str, event: EventDict) -> NoReturn:
        """The last processor of structlog's chain."""
        self.write_events(level, [event])
        raise structlog.DropEvent


_writer = _LogWriter()
os.register_at_fork(after_in_child=_writer.reset_state)
atexit.register(_writer.drain_queue)
log_requests = partial(_writer.write_events, "info")  # bypasses structlog's processors, for speed
drain_queue = _writer.drain_queue
log: structlog.typing.FilteringBoundLogger = structlog.wrap_logger(
    structlog.ReturnLogger(),
    [structlog.processors.format_exc_info, _writer.write_event],
    structlog.make_filtering_bound_logger(logging.NOTSET),
)


def configure_logging(
    level: str, log_format: str, on_drop: Callable[[int], None] | None = None
) -> None:
    _writer.level = _LEVELS[level]
    _writer.on_drop = on_drop or _writer.on_drop
    is_terminal = os.isatty(1)
    if log_format == "console" or (log_format == "auto" and is_terminal):
        _writer.console = structlog.dev.ConsoleRenderer(colors=is_terminal, sort_keys=False)


class _ForwardingHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        log.log(record.levelno, record.getMessage(), logger=record.name, exc_info=record.exc_info)


def capture_library_logs() -> None:
    """Route the warnings of gunicorn and other libraries to `log`."""
    logging.basicConfig(handlers=[_ForwardingHandler()], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
