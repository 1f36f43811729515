"""One OpenTelemetry span for each request, exported over OTLP/HTTP without request content."""

import os
import re
from collections.abc import Sequence
from typing import Any

from flask import request
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.instrumentation.flask import FlaskInstrumentor
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult
from opentelemetry.trace import Span, Status

from service.api import environ as keys
from service.api.app import App

_SEMCONV_VARIABLE = "OTEL_SEMCONV_STABILITY_OPT_IN"
# An allowlist, as the instrumentation also records the URL, client address and exception messages.
_ALLOWED_ATTRIBUTE = re.compile(
    r"convserve\.|error\.type|network\.protocol\.version"
    r"|http\.(route|method|status_code|request\.method|response\.status_code)$"
)


class _RedactingExporter(OTLPSpanExporter):
    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        return super().export([_redact_span(span) for span in spans])


def _redact_span(span: ReadableSpan) -> ReadableSpan:
    attributes = span.attributes or {}
    allowed = {key: value for key, value in attributes.items() if _ALLOWED_ATTRIBUTE.match(key)}
    return ReadableSpan(
        span.name if "http.route" in allowed else span.name.partition(" ")[0],
        span.context,
        span.parent,
        span.resource,
        allowed,
        kind=span.kind,
        status=Status(span.status.status_code),
        start_time=span.start_time,
        end_time=span.end_time,
        instrumentation_scope=span.instrumentation_scope,
    )


def _annotate_span(span: Span | None, _status: str, _headers: Any) -> None:
    if span is None:
        return
    span.set_attribute("convserve.request_id", request.environ[keys.REQUEST_ID])
    if error_code := request.environ.get(keys.ERROR_CODE):
        span.set_attribute("convserve.error_code", error_code)
    if job := request.environ.get(keys.JOB):
        span.set_attribute("convserve.model", job.model.name)
        span.set_attribute("convserve.version", job.model.version)
        span.set_attribute("convserve.items", len(job.items))
        span.set_attribute("convserve.batch_size", job.batch_size)


def export_spans(app: App) -> None:
    # The stable HTTP attribute names are opt-in. A user's `http/dup` takes precedence.
    os.environ[_SEMCONV_VARIABLE] = f"http,{os.getenv(_SEMCONV_VARIABLE, '')}"
    resource = Resource.create()
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": "convserve"}))
    provider = TracerProvider(resource=resource)
    provider.add_span_processor(BatchSpanProcessor(_RedactingExporter()))
    FlaskInstrumentor.instrument_app(app, response_hook=_annotate_span, tracer_provider=provider)
    app.service.cleanup.callback(provider.shutdown)
