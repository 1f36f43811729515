"""A fault of the decoder process is the server's, unless the file causes it."""

import errno
import signal
import socket

import pytest

from benchmarks.samples import encode_image
from service.errors import InvalidError, UnavailableError
from service.preprocessing import limits
from service.preprocessing.decoding import sandbox
from service.preprocessing.decoding.decoder import decode_image
from service.preprocessing.limits import Limits
from tests import drawing

FILE = encode_image(drawing.draw_text(), "GIF")


def decode_file(file=FILE):
    return decode_image(file, Limits()).pixels


@pytest.fixture
def send_signals(monkeypatch):
    """Deliver one of the given signals to the child just before each request."""
    decode_file()
    send_request = sandbox._sandbox._send_request
    pending_signals = []

    def send_signal_and_request(*arguments):
        if pending_signals:
            sandbox._sandbox._child.send_signal(pending_signals.pop())
        return send_request(*arguments)

    monkeypatch.setattr(sandbox._sandbox, "_send_request", send_signal_and_request)
    return pending_signals.extend


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGUSR1, signal.SIGALRM])
def test_signal_is_a_server_error(send_signals, number):
    send_signals([number])
    with pytest.raises(UnavailableError):
        decode_file()
    assert decode_file().size


def test_only_a_recurring_crash_is_attributed_to_the_file(send_signals):
    send_signals([signal.SIGSEGV])
    assert decode_file().size
    send_signals([signal.SIGSEGV] * 2)
    with pytest.raises(InvalidError, match="damaged"):
        decode_file()


@pytest.mark.parametrize("padding", [0, 4_000_000], ids=["reading", "writing"])
def test_stopped_child_times_out(send_signals, monkeypatch, padding):
    send_signals([signal.SIGSTOP])
    with monkeypatch.context() as patch:
        patch.setattr(limits, "MAX_SECONDS", 0.05)
        patch.setattr(sandbox, "GRACE_SECONDS", 0)
        with pytest.raises(UnavailableError):
            decode_file(FILE + bytes(padding))
    assert decode_file().size


def test_failure_to_start_the_child_is_a_server_error(monkeypatch):
    def raise_error(*_, **__):
        raise OSError(errno.EMFILE, "Too many open files")

    sandbox._sandbox.stop_child()
    monkeypatch.setattr(socket, "socketpair", raise_error)
    with pytest.raises(UnavailableError):
        decode_file()


def test_waiting_for_the_decoder_does_not_count(monkeypatch):
    class SlowLock:
        def __enter__(self):
            clock[0] += 100

        def __exit__(self, *_):
            pass

    clock = [0]
    monkeypatch.setattr(sandbox, "monotonic", lambda: clock[0])
    monkeypatch.setattr(sandbox._sandbox, "_lock", SlowLock())
    request_limits = Limits()
    decode_image(FILE, request_limits)
    assert request_limits.get_remaining_seconds() == limits.MAX_SECONDS
