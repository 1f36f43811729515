"""Short runs of benchmarks/fault_injection.py, and checks of the files in deploy/."""

import re
import shutil
import subprocess

import pytest
from prometheus_client import Counter, Gauge, Histogram

from benchmarks import fault_injection
from benchmarks.servers import ROOT, Balancer, Process, find_free_port, wait_until
from service import metrics
from tests.server.clients import make_text_request, open_connection, read_response


def require_program(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


@require_program("haproxy")
def test_rolling_restart_fails_no_request():
    assert fault_injection.run_rolling_restart(drain_seconds=2).keys() == {200}


@require_program("haproxy")
def test_killing_a_worker_and_a_replica_fails_no_request():
    assert fault_injection.run_worker_kills(workers=1).keys() == {200}


@require_program("haproxy")
def test_balancer_blocks_every_encoding_of_the_metrics_path(server):
    with Balancer(server, server) as balancer:
        for path in "/metrics", "//metrics", "/%2Fmetrics", "/%6detrics", "http://a/metrics":
            with open_connection(
                balancer, f"GET {path} HTTP/1.1\r\nHost: a\r\n\r\n".encode()
            ) as client:
                assert read_response(client).status == 404, path


@require_program("haproxy")
def test_balancer_header_timeout_does_not_apply_to_the_body(server, tmp_path):
    shipped = (ROOT / "deploy/haproxy.cfg").read_text()
    config, count = re.subn(r"timeout http-request \w+", "timeout http-request 1s", shipped)
    assert count == 1
    (tmp_path / "haproxy.cfg").write_text(config)
    port = find_free_port()
    ports = {"BIND": port, "REPLICA_1": server.port, "REPLICA_2": server.port}
    env = {name: f"127.0.0.1:{number}" for name, number in ports.items()}
    with Process(["haproxy", "-f", str(tmp_path / "haproxy.cfg")], port, env) as balancer:
        wait_until(lambda: balancer.get_status("/readyz") == 200)
        with open_connection(balancer, make_text_request("good")[:-1]) as upload:
            with open_connection(balancer, b"POST / HTTP/1.1\r\n") as stalled:
                assert read_response(stalled).status == 408
            upload.sendall(b"d")
            assert read_response(upload).status == 200


def test_model_swaps_fail_no_request_and_leak_no_memory():
    outcomes, megabytes = fault_injection.run_model_swaps(count=16, reload_seconds=0.1)
    assert outcomes.keys() == {200}
    assert min(megabytes[-4:]) < max(megabytes[:6]) * 1.15


@require_program("promtool")
def test_alert_rules_are_valid():
    command = ["promtool", "check", "rules", ROOT / "deploy/alerts.yaml"]
    assert subprocess.run(command, capture_output=True).returncode == 0


def test_alert_rules_refer_to_exported_metrics_and_buckets():
    rules = (ROOT / "deploy/alerts.yaml").read_text()
    suffixes = {Counter: ["_total"], Gauge: [""], Histogram: ["_bucket", "_sum", "_count"]}
    exported = {
        metric.describe()[0].name + suffix
        for metric in vars(metrics).values()
        for suffix in suffixes.get(type(metric), [])
    }
    referenced = set(re.findall(r"convserve_\w+", rules))
    assert referenced
    assert referenced <= exported
    assert float(re.search(r"\[5m\]\)\)\) > ([\d.]+)", rules)[1]) in metrics.LATENCY_BUCKETS
    assert "job=" not in rules
