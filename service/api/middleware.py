"""Request ids, access logs and request metrics, recorded in bulk after the responses are sent."""

import re
import secrets
import threading
from collections import defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from time import perf_counter
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from werkzeug.routing import Rule

from service import logs, metrics
from service.api import environ as keys
from service.inference.job import Batch

_REQUEST_ID = re.compile(r"[!-~]{1,200}")
_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")

_Event = dict[str, Any]
_Counts = dict[tuple[Any, ...], int]  # keyed by (metric, *label values)
# These hold bodies and results, so `update_counters` reduces them to numbers after the response.
_new_requests = deque[tuple[WSGIEnvironment, Rule | None, str, float]]()
_new_batches = deque[Batch]()
_log_events: list[_Event] = []
_lock = threading.Lock()
record_batch = _new_batches.append


def instrument_requests(app: WSGIApplication) -> WSGIApplication:
    id_prefix = secrets.token_hex(6)
    id_counter = count(1)

    def handle_request(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        arrival_time = environ.get(keys.ARRIVAL_TIME) or perf_counter()
        request_id = environ.get("HTTP_X_REQUEST_ID")
        if not (request_id and _REQUEST_ID.fullmatch(request_id)):
            request_id = f"{id_prefix}-{next(id_counter):x}"
        environ[keys.REQUEST_ID] = request_id

        def record_response(status: str, headers: Any, exc_info: Any = None) -> Any:
            rule = getattr(environ["werkzeug.request"], "url_rule", None)
            _new_requests.append((environ, rule, status[:3], perf_counter() - arrival_time))
            return start_response(status, [*headers, ("X-Request-ID", request_id)], exc_info)

        response = app(environ, record_response)
        if keys.ARRIVAL_TIME not in environ:  # the event-loop worker flushes in bulk instead
            flush_records()
        return response

    return handle_request


def update_counters() -> None:
    """Count the finished requests, and release them. This never raises."""
    with _lock:
        counts: _Counts = defaultdict(int)
        while _new_requests:
            environ, rule, status, latency_seconds = _new_requests.popleft()
            route = rule.rule if rule else "unmatched"  # the path itself is user input
            _log_events.append(_make_log_event(environ, route, status, latency_seconds))
            counts[metrics.REQUESTS, route, status] += 1
            metrics.pending_observations[metrics.LATENCY, route].append(latency_seconds)
        while _new_batches:
            _observe_batch(_new_batches.popleft(), counts)
        try:
            for series_key, increment in counts.items():
                metrics.get_series(*series_key).inc(increment)
        except Exception as error:  # such as no free descriptor for a new metrics file
            logs.log.error("metrics dropped", reason=repr(error))


def flush_records() -> None:
    """Update the counters and histograms, and write the access log. This never raises."""
    update_counters()
    with _lock:
        with suppress(Exception):  # `update_counters` reports the cause
            logs.log_requests(_log_events)
            for series_key, values in metrics.pending_observations.items():
                metrics.observe_values(metrics.get_series(*series_key), values)
        _log_events.clear()
        metrics.pending_observations.clear()


def _make_log_event(environ: WSGIEnvironment, route: str, status: str, seconds: float) -> _Event:
    event = {
        "event": "request",
        "request_id": environ[keys.REQUEST_ID],
        "method": environ["REQUEST_METHOD"],
        "route": route,
        "status": int(status),
        "ms": int(seconds * 1e6) / 1000,
    }
    if code := environ.get(keys.ERROR_CODE):
        event["code"] = code
    if job := environ.pop(keys.JOB, None):
        event["model"] = job.model.name
        event["items"] = len(job.items)
    if (header := environ.get("HTTP_TRACEPARENT")) and (match := _TRACEPARENT.match(header)):
        event["trace_id"] = match[1]
    return event


def _observe_batch(batch: Batch, counts: _Counts) -> None:
    model = batch.model
    jobs = [job for job in batch.jobs if not job.error]
    pending = metrics.pending_observations
    pending[metrics.REQUEST_SIZE, model.name] += [len(job.items) for job in jobs]
    pending[metrics.STAGES, model.name, "parse"] += [job.parse_seconds for job in jobs]
    for stage, seconds in batch.stage_seconds.items():
        pending[metrics.STAGES, model.name, stage] += [seconds] * len(jobs)
    predictions = [result for job in jobs for result in job.results if isinstance(result, dict)]
    if predictions:
        pending[metrics.FORWARD_SIZE, model.name].append(jobs[0].batch_size)
        confidences = [prediction["confidence"] for prediction in predictions]
        pending[metrics.CONFIDENCE, model.name, model.version] += confidences
    for prediction in predictions:
        label = "" if model.task.has_free_labels else prediction["label"]
        counts[metrics.PREDICTIONS, model.name, model.version, label] += 1
        if reason := prediction.get("uncertain_reason"):
            counts[metrics.UNCERTAIN, model.name, model.version, reason] += 1
