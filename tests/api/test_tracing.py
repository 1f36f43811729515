import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import requests
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from benchmarks.servers import Replica
from service import logs
from service.wsgi import enable_tracing_if_configured
from tests.server.clients import make_text_request, send_concurrently


@pytest.fixture
def collector():
    bodies = []

    class CollectorHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), CollectorHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}", bodies
        server.shutdown()


def test_each_batched_request_exports_one_redacted_span(collector, monkeypatch):
    url, bodies = collector
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", url)
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "service.name=tickets")
    traceparent_headers = [
        f"traceparent: 00-{index:032x}-{index:016x}-01" for index in range(1, 65)
    ]
    with Replica(drain_seconds=0) as server:
        send_concurrently(
            server, [make_text_request("secretword", "", parent) for parent in traceparent_headers]
        )
        requests.post(f"{server.url}/classify/text?model=secretword", json={"text": "a"})
        requests.get(f"{server.url}/secretword", headers={"User-Agent": "secretword"})
        server.process.terminate()  # pending spans are exported on shutdown
        assert server.process.wait(30) == 0
    assert not any(b"secretword" in body or b"127.0.0.1" in body for body in bodies)
    groups = [
        group
        for body in bodies
        for group in ExportTraceServiceRequest.FromString(body).resource_spans
    ]
    resource = {pair.key: pair.value.string_value for pair in groups[0].resource.attributes}
    assert resource["service.name"] == "tickets"
    spans = [span for group in groups for scope in group.scope_spans for span in scope.spans]
    child_spans = [span for span in spans if span.parent_span_id]
    ids = sorted(
        (int.from_bytes(span.trace_id), int.from_bytes(span.parent_span_id)) for span in child_spans
    )
    assert ids == [(index, index) for index in range(1, 65)]
    batch_sizes = set()
    for span in child_spans:
        attributes = {pair.key: pair.value for pair in span.attributes}
        assert span.name == "POST /classify/text"
        assert attributes["convserve.model"].string_value == "sentiment"
        assert attributes["http.response.status_code"].int_value == 200
        assert attributes["http.request.method"].string_value == "POST"
        assert not {"http.method", "http.status_code"} & set(attributes)
        batch_sizes.add(attributes["convserve.batch_size"].int_value)
    assert max(batch_sizes) > 1
    assert "GET" in {span.name for span in spans}


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("OTEL_TRACES_EXPORTER", "zipkin"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"),
        ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/json"),
    ],
)
def test_unsupported_setting_is_logged(collector, monkeypatch, capfd, variable, value):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector[0])
    monkeypatch.setenv(variable, value)
    logs.configure_logging("info", "json")
    enable_tracing_if_configured(None)
    logs.drain_queue()
    output = capfd.readouterr().out
    assert "no spans are exported" in output
    assert value in output
