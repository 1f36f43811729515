import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import requests
import torch

from benchmarks.load import Traffic, make_text_call
from benchmarks.servers import CONVSERVE, Replica, wait_until
from service.settings import Settings
from tests.server.clients import sum_metric

TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"
no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")


def get_startup_error(*flags):
    result = subprocess.run(
        [CONVSERVE, "serve", "--port", "0", *flags], capture_output=True, text=True, timeout=60
    )
    assert result.returncode == 1
    assert '"ready"' not in result.stdout
    assert "Traceback" not in result.stdout
    (line,) = result.stderr.splitlines()
    return line


@no_gpu
def test_cuda_without_a_gpu_prints_one_error_line():
    assert "needs a usable GPU" in get_startup_error("--device", "cuda")


def test_initial_load_failure_prints_one_error_line(store):
    (store.locate_version("textbook") / "graph.onnx").write_bytes(b"corrupt")
    flags = "--store", store.root, "--text-model", "textbook", "--workers", "2"
    assert "graph.onnx" in get_startup_error(*flags)


def test_invalid_settings_print_one_error_line(server):
    assert "already in use" in get_startup_error("--port", str(server.port))
    assert "API keys" in get_startup_error("--api-keys", "")
    assert "create_app()" in get_startup_error("--workers", "1", "--app", "builtins:dict")
    assert "max_batch" in get_startup_error("--max-batch", "many")


@no_gpu
def test_cpu_worker_loads_no_torch_and_opens_no_connection(server, image, seven):
    assert image(seven, params="explain").ok
    (worker,) = server.list_workers()
    assert not [mapping.path for mapping in worker.memory_maps() if "libtorch" in mapping.path]
    assert {connection.laddr.port for connection in worker.net_connections()} == {server.port}
    assert server.read_events("listening")[0]["device"] == "cpu"


def test_hung_worker_is_replaced():
    with Replica(device="cpu") as server:
        (worker,) = server.list_workers()
        worker.suspend()
        wait_until(lambda: worker.status() == psutil.STATUS_STOPPED)
        # Backdate gunicorn's heartbeat file: a short timeout would also limit the load time.
        descriptors = Path(f"/proc/{worker.pid}/fd").iterdir()
        (heartbeat,) = (path for path in descriptors if "wgunicorn" in path.readlink().name)
        expired = time.monotonic() - Settings().stuck_seconds
        os.utime(heartbeat, (expired, expired))
        assert server.get_status("/classify/text", b"text=good") == 200
        assert len({event["pid"] for event in server.read_events("ready")}) == 2


def test_counters_aggregate_over_workers_and_survive_a_restart():
    with Replica(workers=2) as server:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda _: server.get_status("/classify/text", b"text=good"), range(100)))
        wait_until(lambda: sum_metric(server, "convserve_batch_size_count") == 100)
        server.list_workers()[0].kill()
        wait_until(lambda: len(server.read_events("ready")) == 3)
        for _ in range(6):
            assert sum_metric(server, "convserve_requests_total", route="/classify/text") == 100
            assert sum_metric(server, "convserve_predictions_total", label="positive") == 100
        assert sum_metric(server, "convserve_stage_seconds_count", stage="forward") == 100
        assert sum_metric(server, "convserve_model_version", model="digits") == 2
        assert sum_metric(server, "convserve_confidence_count", model="sentiment") == 100
        maps = server.list_workers()[0].memory_maps()
        (metrics_directory,) = {
            Path(mapping.path).parent for mapping in maps if mapping.path.endswith(".db")
        }
        assert len(list(metrics_directory.glob("counter_*.db"))) == 2


def test_connections_are_rebalanced_to_an_idle_worker():
    with Replica(workers=2) as server:
        first, second = server.list_workers()
        second.suspend()
        with Traffic(server, [make_text_call("good")], 16) as traffic:
            wait_until(lambda: len(first.net_connections()) > 16)
            second.resume()
            wait_until(lambda: len(second.net_connections()) > 6)
        assert traffic.outcomes.keys() == {200}


def test_log_has_request_ids_and_no_request_content(server, text):
    headers = {"X-Request-ID": 'order-"17"', "traceparent": f"00-{TRACE_ID}-00f067aa0ba902b7-01"}
    text(json={"text": "a", "secretword": 1}, params={"model": "secretword"})
    requests.get(f"{server.url}/secretword")
    response = text(json={"text": "secretword"}, headers=headers)
    assert response.headers["X-Request-ID"] == 'order-"17"'
    wait_until(lambda: TRACE_ID in server.read_output())
    (line,) = (
        event for event in server.read_events("request") if event.get("trace_id") == TRACE_ID
    )
    assert (line["request_id"], line["status"], line["model"]) == ('order-"17"', 200, "sentiment")
    assert "secretword" not in server.read_output() + requests.get(f"{server.url}/metrics").text
