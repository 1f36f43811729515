"""Decode untrusted images in a child process, with a memory limit and a timeout.

A few bytes can make a decoder use gigabytes or minutes, in more ways than validation can cover.
"""

import atexit
import marshal
import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from signal import SIGABRT, SIGALRM, SIGBUS, SIGFPE, SIGILL, SIGSEGV
from time import monotonic
from typing import Any

from service.errors import UnavailableError
from service.preprocessing.decoding import sandbox_main
from service.preprocessing.decoding.sandbox_main import Reply, Target
from service.preprocessing.limits import Limits
from service.settings import MAX_PIXELS

BASE_BYTES = 56 * 2**20
BYTES_PER_PIXEL = 7  # with BASE_BYTES, 507 MB at the default pixel limit
GRACE_SECONDS = 3  # beyond the child's own timeout, which does not cover its start
_CRASH_SIGNALS = SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV
_CHILD_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
    # glibc then releases the buffers of a huge image, and reuses those of a typical photo.
    "MALLOC_MMAP_THRESHOLD_": str(12 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(24 * 2**20),
}


class _Sandbox:
    """One child process, started on first use and restarted after it exits."""

    def reset_state(self) -> None:
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None

    def decode_file(self, file: bytes, limits: Limits, target: Target) -> Reply:
        """A failure that `file` did not cause raises `UnavailableError`."""
        timeout = limits.get_remaining_seconds()
        max_bytes = BASE_BYTES + BYTES_PER_PIXEL * max(limits.max_pixels, MAX_PIXELS)
        request = timeout, file, limits.get_remaining_pixels(), max_bytes, tuple(target)
        with self._lock, suppress(OSError):  # no descriptor or memory is free, or the child hangs
            for _ in range(2):  # a crash is attributed to the file only if it recurs
                child = self._ensure_child()
                start_time = monotonic()
                reply = self._send_request(request, timeout + GRACE_SECONDS)
                limits.sandbox_seconds += (seconds := monotonic() - start_time)
                if reply:
                    return reply
                if -child.returncode == SIGALRM and seconds >= timeout:
                    return {"error": "timeout"}
                if -child.returncode not in _CRASH_SIGNALS:
                    break
            else:
                return {"error": "damaged"}
        raise UnavailableError("engine_failed", "The image decoder is unavailable. Try again.")

    def _send_request(self, request: tuple[Any, ...], timeout: float) -> Reply | None:
        """Return None if the child exits. Raise `TimeoutError` if it stops responding."""
        reply: Reply | None = None
        try:
            with suppress(ConnectionError, EOFError, ValueError):
                self._socket.settimeout(timeout)
                self._socket.sendall(marshal.dumps(request))
                reply = marshal.load(self._reader)  # unlike pickle, it runs no code
        finally:
            if reply is None:  # also if interrupted: the next caller must not read this reply
                self.stop_child()
        return reply

    def _ensure_child(self) -> subprocess.Popen[bytes]:
        if self._child is None or self._child.poll() is not None:
            self.stop_child()
            self._socket, child_socket = socket.socketpair()  # unlike a pipe, it has a timeout
            with child_socket:
                child_socket.setblocking(True)  # overrides a host's `socket.setdefaulttimeout`
                self._child = subprocess.Popen(
                    [sys.executable, "-P", sandbox_main.__file__],
                    stdin=child_socket.fileno(),
                    stdout=child_socket.fileno(),
                    stderr=subprocess.DEVNULL,  # keeps libpng's warnings out of the JSON log
                    env=os.environ | _CHILD_ENVIRONMENT,
                    process_group=0,  # only the parent gets Ctrl-C; its exit closes the socket
                )
            self._reader = self._socket.makefile("rb")
        return self._child

    def stop_child(self) -> None:
        if child := self._child:
            self._child = None
            with self._socket, self._reader, child:
                child.kill()


_sandbox = _Sandbox()
_sandbox.reset_state()
os.register_at_fork(after_in_child=_sandbox.reset_state)
atexit.register(_sandbox.stop_child)
decode_file = _sandbox.decode_file
