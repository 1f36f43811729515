"""Prometheus metrics, summed over all workers through files in PROMETHEUS_MULTIPROC_DIR."""

import os
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import prometheus_client as prometheus
from prometheus_client import Counter, Gauge, Histogram, multiprocess

_DECADES = 10_000, 1_000, 100, 10  # each has buckets at 1, 2.5 and 5, from 100 µs
LATENCY_BUCKETS = (*(step / divisor for divisor in _DECADES for step in (1, 2.5, 5)), 1, 2.5, 10)
SIZE_BUCKETS = (1, 4, 16, 64, 256, 1024)
CONFIDENCE_BUCKETS = (0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


def _make_histogram(name: str, text: str, buckets: Sequence[float], *labels: str) -> Histogram:
    return Histogram(f"convserve_{name}", text, labels, buckets=buckets)


REQUESTS = Counter("convserve_requests", "Completed requests.", ["route", "status"])
PREDICTIONS = Counter("convserve_predictions", "Classified items.", ["model", "version", "label"])
UNCERTAIN = Counter("convserve_uncertain", "Uncertain items.", ["model", "version", "reason"])
LATENCY = _make_histogram("request_seconds", "Request latency.", LATENCY_BUCKETS, "route")
STAGES = _make_histogram("stage_seconds", "Latency by stage.", LATENCY_BUCKETS, "model", "stage")
REQUEST_SIZE = _make_histogram("batch_size", "Items in a request.", SIZE_BUCKETS, "model")
FORWARD_SIZE = _make_histogram(
    "forward_batch_size", "Items per forward pass.", SIZE_BUCKETS, "model"
)
CONFIDENCE = _make_histogram("confidence", "Confidence.", CONFIDENCE_BUCKETS, "model", "version")
DROPPED_LOG_LINES = Counter("convserve_dropped_log_lines", "Log lines dropped on backlog.")
RELOAD_FAILURES = Counter("convserve_reload_failures", "Failed version loads.", ["model"])
MODEL_VERSION = Gauge(
    "convserve_model_version",
    "The active version; the lowest, while workers differ.",
    ["model"],
    multiprocess_mode="livemin",
)

# Values to observe at the next flush, by histogram and labels. Calling `observe` for each
# would be a third of a request's cost.
pending_observations = defaultdict[tuple[Any, ...], list[float]](list)


@cache
def get_series(metric: Counter | Histogram, *labels: object) -> Any:
    """`labels` takes a lock and builds strings, so each series is looked up once."""
    return metric.labels(*labels)


def observe_values(histogram: Histogram, values: Iterable[float]) -> None:
    """The library has no bulk form of `observe`, so this adds to its buckets directly."""
    samples = sorted(values)
    previous_count = 0
    histogram._sum.inc(sum(samples))
    for bound, bucket in zip(histogram._upper_bounds, histogram._buckets, strict=True):
        if (cumulative_count := bisect_right(samples, bound)) > previous_count:
            bucket.inc(cumulative_count - previous_count)
            previous_count = cumulative_count


def render_metrics() -> bytes:
    if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
        return prometheus.generate_latest()
    registry = prometheus.CollectorRegistry()
    multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    return prometheus.generate_latest(registry)
