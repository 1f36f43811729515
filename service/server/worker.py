"""The gunicorn worker: loads the application, runs the event loop and drains it on a signal."""

import asyncio
import ctypes
import faulthandler
import gc
import os
import shutil
import signal
import socket
import sys
import time
from itertools import compress
from pathlib import Path
from typing import Any, NoReturn

from gunicorn.arbiter import Arbiter
from gunicorn.util import import_app
from gunicorn.workers.base import Worker

from service import logs
from service.errors import InvalidError, ServiceError
from service.runtime import allocator
from service.settings import Settings

TICK_SECONDS = 0.1  # between checks of deadlines and signals
IDLE_GRACE_SECONDS = 0.5  # an idle connection may send one more request this long after the drain
GC_THRESHOLD = 20_000  # objects; at the default, a batch's waiting requests are scanned repeatedly
GIL_SWITCH_SECONDS = 0.0005  # at the default, the offload thread delays each loop iteration by 5 ms
SHUTDOWN_TIMEOUT_SECONDS = 8  # for requests still in flight after the drain
LOAD_RETRY_SECONDS = 5  # between load attempts, while other workers serve
MIN_FREE_BYTES = 256 * 2**10  # for metric files: a new page on a full tmpfs raises SIGBUS
MAX_WORKERS = 1024
MAX_ERROR_BYTES = 4096
MAX_HEARTBEAT_SECONDS = 0.5  # a worker with an older heartbeat is excluded from the mean
MIN_EXCESS_COUNT = 2  # rebalance only this far above the mean,
MIN_EXCESS_FRACTION = 0.15  # and by at least this fraction of it


class Scoreboard(ctypes.Structure):
    """Shared memory of the master and the workers. The arrays have a slot for each worker."""

    _fields_ = (
        ("is_stopping", ctypes.c_bool),
        ("load_error", ctypes.c_char * MAX_ERROR_BYTES),  # set by a worker that cannot start
        ("heartbeats", ctypes.c_double * MAX_WORKERS),  # 0 unless the worker accepts connections
        ("connection_counts", ctypes.c_int * MAX_WORKERS),
    )

    def report_connections(self, slot: int, connection_count: int) -> int:
        """Record a worker's active connections, and return how many it should close.

        The first worker to wake may accept a whole burst, and a replacement starts with none.
        """
        self.heartbeats[slot] = now = time.monotonic()
        self.connection_counts[slot] = connection_count
        heartbeats = self.heartbeats[:]  # few of the slots are in use
        slots = compress(zip(self.connection_counts[:], heartbeats, strict=True), heartbeats)
        counts = [count for count, heartbeat in slots if now - heartbeat < MAX_HEARTBEAT_SECONDS]
        mean = sum(counts) / len(counts)
        excess = connection_count - mean
        return int(excess) if excess >= max(MIN_EXCESS_COUNT, MIN_EXCESS_FRACTION * mean) else 0


class LoopWorker(Worker):  # type: ignore[misc]
    """The master sets the annotated attributes before the fork."""

    settings: Settings
    scoreboard: Scoreboard
    slot: int
    device: str
    retiring = False  # other workers take over, so the replica stays ready
    outdated = False  # only in the master's copy: a replacement is due
    _drain_deadline = float("inf")

    def init_signals(self) -> None:
        super().init_signals()
        signal.signal(signal.SIGHUP, lambda *_: setattr(self, "retiring", True))
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)

    def load_wsgi(self) -> None:
        self.notify()  # the master's worker timeout starts at the first heartbeat
        # libpng and libjpeg write warnings to fd 2. Redirect it; `sys.stderr` keeps a duplicate.
        sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
        faulthandler.enable()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        _share_metrics(Path(self.cfg.worker_tmp_dir), self.slot)
        try:
            from service.api.app import App
            from service.wsgi import create_app, worker_defaults

            worker_defaults.set((self.settings, self.device))
            factory = create_app
            if self.settings.app:
                sys.path.append(str(Path.cwd()))
                factory = import_app(self.settings.app)
            self.wsgi = factory if isinstance(factory, App) else factory()
            if not isinstance(self.wsgi, App):
                raise InvalidError("bad_app", "--app must return the result of `create_app()`.")
        except Exception as error:
            self._handle_load_error(str(error) if isinstance(error, ServiceError) else repr(error))

    def run(self) -> None:
        from service.server.dispatch import Dispatcher  # imports NumPy, so only after the fork

        self._service = self.wsgi.service
        listener = self.sockets[0].sock
        self._dispatcher = Dispatcher(self.wsgi, listener)
        sys.setswitchinterval(GIL_SWITCH_SECONDS)
        allocator.enable_buffer_reuse()
        gc.freeze()  # exclude the long-lived objects loaded so far from collections
        gc.set_threshold(GC_THRESHOLD)
        self._dispatcher.loop.run_until_complete(self._serve_connections(listener))
        self._service.close()
        _exit_process(int(self._service.has_failed))

    def handle_quit(self, *_: Any) -> None:
        _exit_process(0)

    def _is_stopping(self) -> bool:
        # A signal delivered just after the fork is lost, so the scoreboard carries it too.
        return not self.alive or self.scoreboard.is_stopping

    async def _serve_connections(self, listener: socket.socket) -> None:
        dispatcher = self._dispatcher
        self._check_signals()  # a signal may have arrived while the models loaded
        if self._service.is_ready:
            logs.log.info("ready", pid=os.getpid())
        while time.monotonic() < self._drain_deadline and not self.retiring:
            dispatcher.loop.add_reader(listener, dispatcher.accept_connections)  # also after EMFILE
            count = len(dispatcher.active_connections)
            dispatcher.excess_count = self.scoreboard.report_connections(self.slot, count)
            dispatcher.active_connections.clear()
            await self._run_tick()

        self.scoreboard.heartbeats[self.slot] = 0
        dispatcher.closing = True
        dispatcher.loop.remove_reader(listener)
        if self._is_stopping():
            dispatcher.accept_connections()  # no other worker will accept the backlog
        listener.close()
        # Each connection now closes after its next response, or at `idle_deadline` if it is idle.
        grace_seconds = self.settings.drain_seconds if self.retiring else 0
        idle_deadline = time.monotonic() + max(IDLE_GRACE_SECONDS, grace_seconds)
        deadline = idle_deadline + SHUTDOWN_TIMEOUT_SECONDS
        await self._run_tick()  # the accepted sockets become connections
        while dispatcher.connections and time.monotonic() < deadline:
            await self._run_tick()
            if time.monotonic() > idle_deadline:
                for connection in list(dispatcher.connections):
                    connection.close_if_idle()
        dispatcher.flush_records()

    async def _run_tick(self) -> None:
        await asyncio.sleep(TICK_SECONDS)
        self._check_signals()
        self._dispatcher.check_deadlines()
        if self._service.scheduler.get_busy_seconds() < self.settings.stuck_seconds:
            self.notify()

    def _check_signals(self) -> None:
        has_failed = self._service.has_failed or os.getppid() != self.ppid
        if has_failed or self._is_stopping():
            seconds = 0 if has_failed else self.settings.drain_seconds
            if not self._dispatcher.closing:
                logs.log.info("draining", seconds=seconds)
            self._service.is_ready = False
            self._dispatcher.closing = True
            self._drain_deadline = min(self._drain_deadline, time.monotonic() + seconds)

    def _handle_load_error(self, reason: str) -> NoReturn:
        """Stop the server, unless other workers still serve the models that they loaded."""
        if not any(self.scoreboard.heartbeats):
            self.scoreboard.load_error = os.fsencode(reason)[:MAX_ERROR_BYTES]
            _exit_process(Arbiter.WORKER_BOOT_ERROR)
        logs.log.error("worker cannot load", reason=reason, retry_seconds=LOAD_RETRY_SECONDS)
        retry_time = time.monotonic() + LOAD_RETRY_SECONDS
        while time.monotonic() < retry_time and not self._is_stopping():
            self.notify()
            time.sleep(0.1)
        _exit_process(1)


def _exit_process(status: int) -> NoReturn:
    logs.drain_queue()
    os._exit(status)  # a busy or hung thread must not delay the exit


def has_free_space(directory: Path) -> bool:
    return shutil.disk_usage(directory).free >= MIN_FREE_BYTES


def _share_metrics(directory: Path, slot: int) -> None:
    """Name the files by slot, not by pid, so that a replacement continues the same counters."""
    from prometheus_client import values

    shared_class = values.MultiProcessValue(lambda: slot)  # type: ignore[no-untyped-call]

    def create_value(*args: Any, **kwargs: Any) -> Any:
        value_class = shared_class if has_free_space(directory) else values.MutexValue  # unexported
        return value_class(*args, **kwargs)

    values.ValueClass = create_value
