"""Cancellation, long jobs and request lifetime, in a server that runs a custom `--app`."""

import json
import shutil
import socket
from contextlib import ExitStack, contextmanager

import pytest
import requests

from benchmarks.load import make_batch_call
from benchmarks.servers import Balancer, Replica, wait_until
from tests.server.clients import (
    make_text_request,
    open_connection,
    read_response,
    read_until_eof,
    send_concurrently,
    sum_metric,
)

HEAVY_REQUEST = make_text_request("awful " * 9000)


@pytest.fixture(scope="module")
def server():
    factory = "tests.server.custom_app:create_custom_app"
    with Replica(
        app=factory, max_batch=100, queue_seconds=600, max_buffered_bytes=2**23
    ) as replica:
        yield replica


def get_state(server):
    return requests.get(f"{server.url}/state").json()


@contextmanager
def block_thread(server):
    with open_connection(server, b"GET /block HTTP/1.1\r\nHost: a\r\n\r\n") as connection:
        wait_until(lambda: get_state(server)["is_busy"])
        yield
        assert server.get_status("/unblock") == 200
        assert read_response(connection).status == 200


def test_custom_app_keeps_hooks_settings_and_batching(server):
    before = sum_metric(server, "convserve_forward_batch_size_count")
    responses = send_concurrently(server, [make_text_request("good")] * 20)
    assert {(r.status, r.headers["X-Custom"]) for r in responses} == {(200, "added")}
    assert sum_metric(server, "convserve_forward_batch_size_count") - before < 20
    call = make_batch_call(["good"] * 101)
    assert server.get_status(call.path, call.body) == 413


def test_middleware_response_gets_a_content_length(server):
    response = requests.get(f"{server.url}/denied", timeout=10)
    assert (response.status_code, response.headers["Content-Length"]) == (403, "6")


def test_response_buffer_is_released_when_middleware_copies_the_environ(server):
    assert [server.get_status("/large") for _ in range(8)] == [200] * 8


def test_idle_connections_retain_no_request(server):
    light_request = make_text_request("good")
    raw_requests = light_request, HEAVY_REQUEST, make_text_request(" "), light_request[:20] + b"\0"
    with ExitStack() as stack:
        for raw_request in raw_requests:
            read_response(stack.enter_context(open_connection(server, raw_request)))
        expected = {"is_busy": False, "job_count": 0, "exchange_count": 1}  # the /state request
        wait_until(lambda: get_state(server) == expected, timeout=10)


def test_work_is_cancelled_after_a_close_but_not_after_a_half_close(server):
    before = sum_metric(server, "convserve_predictions_total")
    with ExitStack() as stack:
        with block_thread(server):
            half_closed = stack.enter_context(open_connection(server, HEAVY_REQUEST))
            half_closed.shutdown(socket.SHUT_WR)
            open_connection(server, HEAVY_REQUEST).close()
            wait_until(lambda: sum_metric(server, "convserve_requests_total", status="503") == 1)
        assert read_until_eof(half_closed).startswith(b"HTTP/1.1 200 OK\r\n")
    assert sum_metric(server, "convserve_predictions_total") == before + 1


@pytest.mark.skipif(not shutil.which("haproxy"), reason="haproxy is not installed")
def test_balancer_forwards_a_disconnect(server):
    with Balancer(server, server) as balancer, block_thread(server):
        with open_connection(balancer, HEAVY_REQUEST):
            wait_until(lambda: get_state(server)["job_count"] == 1)
        wait_until(lambda: get_state(server)["job_count"] == 0)


def test_long_job_yields_and_keeps_its_results_in_order(server):
    texts = [("good " if index % 3 else "awful ") * 400 for index in range(15)]
    texts[7] = " "  # rejected
    long_request = make_batch_call(texts, "?explain").serialise_request()
    long_request = long_request.replace(b"Host", b"X-Request-ID: long\r\nHost", 1)
    with ExitStack() as stack:
        with block_thread(server):
            long_client = stack.enter_context(open_connection(server, long_request))
            wait_until(lambda: get_state(server)["job_count"] == 1)
            short_client = stack.enter_context(open_connection(server, HEAVY_REQUEST))
            wait_until(lambda: get_state(server)["job_count"] == 2)
        short_id = read_response(short_client).headers["X-Request-ID"]
        results = json.loads(read_response(long_client).body)["results"]
    expected = ["positive" if index % 3 else "negative" for index in range(15)]
    expected[7] = None
    assert [result.get("label") for result in results] == expected
    wait_until(lambda: '"long"' in server.read_output())
    request_ids = [event["request_id"] for event in server.read_events("request")]
    assert request_ids.index(short_id) < request_ids.index("long")


def test_errors_outside_the_application_do_not_stop_responses(server):
    assert server.get_status("/fail-once") == 200
    assert server.get_status("/healthz?header=%E2%82%AC") == 500  # not Latin-1
    assert server.get_status("/classify/text", b"text=good") == 200
