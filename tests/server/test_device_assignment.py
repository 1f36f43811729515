"""The assignment of workers and batches to GPUs. These tests need no GPU."""

import sys

import pytest
import requests

from benchmarks.servers import Process, find_free_port, wait_until
from service.runtime import devices


def test_workers_fill_gpus_evenly_then_use_the_cpu():
    gpus = {"cuda:0": 8 * 10**9, "cuda:1": 4 * 10**9}
    assigned = []
    for _ in range(8):
        assigned.append(devices.assign_worker_device(gpus, assigned))
    assert assigned == ["cuda:0", "cuda:1"] * 2 + ["cuda:0"] * 2 + ["cpu"] * 2
    del assigned[1]
    assert devices.assign_worker_device(gpus, assigned) == "cuda:1"


@pytest.mark.parametrize(
    ("probe", "timeout", "expected"),
    [
        ("raise SystemExit('the driver is too old')", 60, "the driver is too old"),
        ("import time; time.sleep(60)", 0.1, "the driver did not respond within 0.1 s"),
    ],
)
def test_unusable_gpu_is_logged(monkeypatch, probe, timeout, expected):
    warnings = []
    monkeypatch.setattr(devices, "_DRIVER_FILES", ["/"])
    monkeypatch.setattr(devices, "_DRIVER_PROBE", probe)
    monkeypatch.setattr(devices, "PROBE_SECONDS", timeout)
    monkeypatch.setattr(devices.log, "warning", lambda _, reason: warnings.append(reason))
    assert devices.detect_devices("auto", quick=True) == ["cpu"]
    assert warnings == [expected]


def test_only_large_batches_run_on_the_gpu_and_off_the_loop(text, seven):
    port = find_free_port()
    command = [sys.executable, "-m", "tests.server.mock_gpu_cli", "serve", "--port", str(port)]
    with Process([*command, "--workers", "1"], port) as server:
        wait_until(lambda: "sentiment" in [e["model"] for e in server.read_events("model on GPU")])
        assert "no kernel image" in server.read_events("GPU not used")[0]["reason"]
        assert requests.post(f"{server.url}/classify/image", seven).json()["label"] == "7"
        for word_count in 50, 500, 4000, 5000:
            body = {"text": "good " * word_count}
            answer = requests.post(f"{server.url}/classify/text", json=body).json()
            assert answer["confidence"] == pytest.approx(text(json=body).json()["confidence"], 1e-5)
        wait_until(lambda: 4000 in [event["length"] for event in server.read_events("GPU batch")])
        batches = {(event["length"], event["on_loop"]) for event in server.read_events("GPU batch")}
        assert {50, 500, 4000, 5000} & {length for length, _ in batches} == {500, 4000}
        assert not any(on_loop for _, on_loop in batches)
