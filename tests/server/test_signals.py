"""Signal handling, and worker failures during startup and shutdown."""

import signal
import sys

import requests

from benchmarks.load import Traffic, make_text_call
from benchmarks.servers import CONVSERVE, Process, Replica, find_free_port, wait_until
from service.logs import MAX_BACKLOG_BYTES
from tests.server.clients import (
    make_text_request,
    open_connection,
    read_response,
    read_until_eof,
    sum_metric,
)


def test_sigterm_fails_readiness_and_keeps_serving_during_the_drain():
    with Replica(drain_seconds=600) as server:
        server.process.terminate()
        wait_until(lambda: server.get_status("/readyz") == 503)
        assert server.get_status("/classify/text", b"text=good") == 200
        server.list_workers()[0].send_signal(signal.SIGINT)  # ends the drain
        assert server.process.wait(30) == 0


def test_sigterm_completes_requests_in_flight():
    head = make_text_request("good", "", "Expect: 100-continue")[:-4]
    with Replica(drain_seconds=0) as server:
        with open_connection(server) as idle, open_connection(server, head) as in_flight:
            assert in_flight.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
            server.process.terminate()
            assert idle.recv(1) == b""  # closed at the end of the drain
            in_flight.sendall(b"good")
            assert read_response(in_flight).status == 200
        assert server.process.wait(30) == 0


def test_sigterm_during_model_loading_is_not_lost():
    server = Replica(drain_seconds=1)
    try:
        wait_until(server.list_workers)
        (worker,) = server.list_workers()
        worker.suspend()
        with open_connection(server, b"GET /readyz HTTP/1.1\r\nHost: a\r\n\r\n") as probe:
            server.process.terminate()
            master = server.list_processes()[0]
            wait_until(lambda: not master.net_connections())  # the shutdown has begun
            worker.resume()
            assert read_response(probe).status == 503
        assert server.process.wait(30) == 0
    finally:
        server.__exit__()


def test_sigint_exits_without_a_drain():
    with Replica(drain_seconds=600) as server:
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(20) == 0


def test_sighup_replaces_workers_and_fails_no_request():
    with Replica(workers=2) as server, Traffic(server, [make_text_call("good")]) as traffic:
        old_workers = set(server.list_workers())
        server.process.send_signal(signal.SIGUSR2)
        server.process.send_signal(signal.SIGHUP)
        probe_statuses = set()
        wait_until(
            lambda: (
                probe_statuses.add(server.get_status("/readyz"))
                or not old_workers & {*server.list_workers()}
            )
        )
        assert len(server.list_workers()) == 2
        assert len(server.read_events("listening")) == 1
    assert probe_statuses == traffic.outcomes.keys() == {200}


def test_worker_load_failure_leaves_other_workers_serving(store):
    graph = store.locate_version("textbook") / "graph.onnx"
    original = graph.read_bytes()
    with Replica(store=store.root, text_model="textbook", workers=2) as server:
        graph.write_bytes(b"corrupt")
        server.list_workers()[0].kill()
        wait_until(lambda: server.read_events("worker cannot load"))
        assert server.get_status("/classify/text", b"text=good") == 200
        graph.write_bytes(original)
        wait_until(lambda: len(server.read_events("ready")) == 3)


def test_device_failure_fails_requests_then_replaces_the_worker(tmp_path):
    port = find_free_port()
    fault_file = tmp_path / "fault"
    env = {"FAULT_FILE": str(fault_file), "CONVSERVE_WORKERS": "1", "CONVSERVE_DEVICE": "cpu"}
    command = [sys.executable, "-m", "tests.server.faulty_engine_cli", "serve", "--port", str(port)]
    with Process(command, port, env) as server:
        wait_until(lambda: server.get_status("/readyz") == 200)
        fault_file.write_text("MainThread")
        failed = requests.post(f"{server.url}/classify/text", json={"text": "good"})
        assert (failed.status_code, failed.json()["code"]) == (503, "engine_failed")
        wait_until(lambda: "injected device fault" in server.read_output())
        fault_file.write_text("Thread-")  # the health check's thread, which loading does not use
        wait_until(lambda: '"device failed"' in server.read_output())
        fault_file.unlink()
        wait_until(lambda: len(server.read_events("ready")) == 2)
        assert server.get_status("/classify/text", b"text=good") == 200


def test_blocked_log_reader_drops_lines_and_no_requests():
    port = find_free_port()
    command = ["sh", "-c", f"{CONVSERVE} serve --workers 1 --port {port} | sleep 300"]
    with Process(command, port) as server:
        wait_until(lambda: server.get_status("/readyz") == 200)
        probe = b"GET /healthz HTTP/1.1\r\nHost: a\r\nX-Request-ID: %b\r\n\r\n" % (b"a" * 200)
        burst = probe * 499 + probe.replace(b"Host", b"Connection: close\r\nHost")
        for _ in range(MAX_BACKLOG_BYTES // (500 * 250)):
            with open_connection(server, burst) as connection:
                assert read_until_eof(connection).count(b"HTTP/1.1 200") == 500
        assert sum_metric(server, "convserve_dropped_log_lines_total") > 0
        server.list_processes()[1].send_signal(signal.SIGINT)
        wait_until(lambda: [p.name() for p in server.list_processes()[1:]] == ["sleep"])


def test_server_runs_with_standard_streams_closed():
    port = find_free_port()
    command = ["sh", "-c", f"exec {CONVSERVE} serve --workers 1 --port {port} <&- >&- 2>&-"]
    with Process(command, port) as server:
        wait_until(lambda: server.get_status("/classify/text", b"text=good") == 200)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(20) == 0


def test_native_libraries_do_not_write_to_the_log(server, seven):
    for corrupt in seven[:50] + bytes(9) + seven[59:], b"II*\0\x08\0\0\0\x01\0" + bytes(99):
        assert server.get_status("/classify/image", corrupt) in (415, 422)
    assert all(line.startswith("{") for line in server.read_output().splitlines())
