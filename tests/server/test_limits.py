"""Timeouts, size limits and load shedding."""

import json
import re
import select
import socket
import struct
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
import requests

from benchmarks.load import Traffic, make_image_call, make_text_call
from benchmarks.resource_exhaustion import FAST_CALL_FACTORIES
from benchmarks.samples import encode_image, make_photo
from benchmarks.servers import Replica, wait_until
from tests.drawing import draw_text
from tests.server.clients import (
    make_text_request,
    open_connection,
    read_response,
    read_until_eof,
    send_concurrently,
    sum_metric,
)

PARTIAL_HEAD = b"POST /classify/text HTTP/1.1\r\nHost: a\r\nContent-Type: text/plain\r\n"
VALID_REQUEST = PARTIAL_HEAD + b"Content-Length: 4\r\n\r\ngood"


@pytest.fixture(scope="module")
def strict_server():
    with Replica(read_seconds=1, max_body_bytes=3_000_000) as server:
        yield server


@pytest.fixture(scope="module")
def cpu_server(tiny_store):
    """No timeout expires during a test, and no CUDA context adds to the memory."""
    with Replica(store=tiny_store.root, device="cpu", read_seconds=600) as server:
        yield server


@pytest.fixture(scope="module")
def small_buffer_server():
    with Replica(max_buffered_bytes=16 * 2**20, read_seconds=600, queue_seconds=600) as server:
        yield server


def read_status(connection):
    return read_response(connection).status


@pytest.mark.parametrize(
    "data", [PARTIAL_HEAD, VALID_REQUEST[:-1], b"PO"], ids=["head", "body", "method"]
)
def test_stalled_request_gets_408(strict_server, data):
    with open_connection(strict_server, data) as connection:
        assert read_status(connection) == 408


def test_silent_connection_is_closed(strict_server):
    with open_connection(strict_server) as connection:
        assert read_until_eof(connection) == b""


def test_keep_alive_outlasts_the_read_timeout(strict_server):
    with open_connection(strict_server, VALID_REQUEST) as connection:
        assert read_status(connection) == 200
        for _ in range(2):  # two read deadlines also outlast gunicorn's default keep-alive
            with open_connection(strict_server) as silent:
                assert read_until_eof(silent) == b""
        connection.sendall(VALID_REQUEST)
        assert read_status(connection) == 200


def test_stalled_uploads_do_not_block_other_requests(cpu_server):
    with ExitStack() as stack:
        uploads = [
            stack.enter_context(open_connection(cpu_server, VALID_REQUEST[:-2])) for _ in range(500)
        ]
        assert cpu_server.get_status("/classify/text", b"text=good") == 200
        for upload in uploads:  # all were still open
            upload.sendall(VALID_REQUEST[-2:])
        assert {read_status(upload) for upload in uploads} == {200}


@pytest.mark.parametrize("chunked", [False, True])
def test_client_receives_413_for_an_oversized_body(strict_server, chunked):
    body = (bytes(10**6) for _ in range(30)) if chunked else bytes(30 * 10**6)
    response = requests.post(f"{strict_server.url}/classify/image", body)
    assert (response.status_code, response.json()["code"]) == (413, "body_too_large")


def test_buffered_uploads_are_capped(small_buffer_server):
    head = b"POST /classify/image HTTP/1.1\r\nHost: a\r\nContent-Length: 9000001\r\n\r\n"
    incomplete = head + bytes(9_000_000)  # the buffer holds one of these, but not two
    with (
        open_connection(small_buffer_server, incomplete) as first,
        open_connection(small_buffer_server, incomplete) as second,
    ):
        (rejected,), _, _ = select.select([first, second], [], [], 60)
        assert read_status(rejected) == 503
        accepted = second if rejected is first else first
        accepted.sendall(b"\0")
        assert read_status(accepted) == 415  # it reached the image decoder


def test_hung_decoder_sheds_only_heavy_requests(seven):
    gif = make_image_call(encode_image(draw_text(), "GIF"))
    with Replica(queue_seconds=0.2, stuck_seconds=4) as server:
        assert server.get_status(gif.path, gif.body) == 200
        (decoder,) = server.list_workers()[0].children()
        decoder.suspend()
        with open_connection(server, gif.serialise_request()):
            assert server.get_status("/classify/image", seven) == 200
            shed = requests.post(server.url + gif.path, gif.body)
            assert (shed.json()["code"], shed.headers["Retry-After"]) == ("overloaded", "1")
            wait_until(lambda: len(server.read_events("ready")) == 2)  # the worker is replaced
        with suppress(psutil.NoSuchProcess):
            decoder.kill()
        assert server.get_status(gif.path, gif.body) == 200


def test_concurrent_requests_share_a_forward_pass_with_unchanged_results(server, text):
    texts = [f"{'dull ' * (n % 5)}{'fine ' * (n % 7)}film" for n in range(150)]
    texts[3] = " "  # rejected
    texts[4] = "awful " * 9_000  # offloaded
    before = sum_metric(server, "convserve_forward_batch_size_count")
    responses = send_concurrently(server, list(map(make_text_request, texts)))
    assert sum_metric(server, "convserve_forward_batch_size_count") - before < 15
    for data, response in zip(texts, responses, strict=True):
        together = json.loads(response.body)
        alone = text(json={"text": data}).json()
        assert together.get("probabilities") == pytest.approx(alone.get("probabilities"), abs=2e-6)


def test_unread_responses_leave_buffer_space_for_uploads(small_buffer_server):
    server = small_buffer_server
    maps = make_text_request("a " * 4000, "?feature_maps")
    upload = encode_image(make_photo(1000, 1000), "BMP")
    with ExitStack() as stack:
        unread = [stack.enter_context(open_connection(server, maps)) for _ in range(8)]
        statuses = [int(client.recv(12, socket.MSG_PEEK)[9:]) for client in unread]
        assert 0 < statuses.count(200) < 5
        assert set(statuses) == {200, 503}
        assert server.get_status("/classify/image", upload) == 200
        # Stalled readers are disconnected when another response needs the buffer.
        wait_until(
            lambda: server.get_status("/classify/text?feature_maps", b"text=" + b"a+" * 4000) == 200
        )


def test_only_probes_pass_over_max_connections():
    with Replica(max_connections=3) as server, ExitStack() as stack:
        for _ in range(3):
            assert read_status(stack.enter_context(open_connection(server, VALID_REQUEST))) == 200
        assert server.get_status("/classify/text", b"text=good") == 503
        assert server.get_status("/healthz") == 200
        stack.close()
        wait_until(lambda: server.get_status("/classify/text", b"text=good") == 200)


@pytest.mark.parametrize("case", FAST_CALL_FACTORIES)
def test_expensive_request_completes_in_bounded_memory(cpu_server, case):
    call = FAST_CALL_FACTORIES[case]()
    expected = [200] if "hex ids" in case else range(400, 500)
    assert cpu_server.get_status(call.path, call.body, call.content_type) in expected
    for process in cpu_server.list_processes():
        process_status = Path(f"/proc/{process.pid}/status").read_text()
        peak_kilobytes = int(re.search(r"VmHWM:\s+(\d+)", process_status)[1])
        assert peak_kilobytes < 500_000


def test_connection_resets_do_not_affect_other_clients(server):
    calls = [make_text_call("good")]
    with Traffic(server, calls) as traffic:
        for data in [VALID_REQUEST, VALID_REQUEST * 3, b"nonsense"] * 300:
            with open_connection(server, data) as client:
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    assert traffic.outcomes.keys() == {200}
    assert '"level":"error"' not in server.read_output()
