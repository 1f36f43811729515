"""The application factory, for `convserve serve` and for any other WSGI server."""

from contextvars import ContextVar
from os import getenv

import cv2

from service import logs, metrics
from service.api.app import App
from service.api.state import Service
from service.runtime.devices import detect_devices
from service.settings import Settings

# `convserve serve` sets this, so that a factory's `create_app()` gets its flags and device.
worker_defaults = ContextVar[tuple[Settings | None, str | None]]("defaults", default=(None, None))


def create_app(settings: Settings | None = None, device: str | None = None) -> App:
    """Load the models and return the Flask application. `settings` defaults to CONVSERVE_*."""
    default_settings, default_device = worker_defaults.get()
    settings = settings or default_settings or Settings.from_environment()
    cv2.setNumThreads(0)  # parallelism comes from the worker processes
    logs.configure_logging(settings.log_level, settings.log_format, metrics.DROPPED_LOG_LINES.inc)
    device = device or default_device or detect_devices(settings.device, quick=True)[0]
    app = App(Service(settings, device))
    enable_tracing_if_configured(app)
    return app


def _get_otlp_setting(name: str) -> str | None:
    return getenv(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or getenv(f"OTEL_EXPORTER_OTLP_{name}")


def enable_tracing_if_configured(app: App) -> None:
    """Follow the OTEL_* variables. Unusable ones only warn: a cluster may set them in every pod."""
    default_exporter = "otlp" if _get_otlp_setting("ENDPOINT") else "none"
    exporter = (getenv("OTEL_TRACES_EXPORTER") or default_exporter).strip().lower()
    protocol = (_get_otlp_setting("PROTOCOL") or "http/protobuf").strip().lower()
    if exporter == "none":
        return
    if (exporter, protocol) != ("otlp", "http/protobuf"):
        message = "no spans are exported, as only `otlp` over `http/protobuf` is supported"
        logs.log.warning(message, exporter=exporter, protocol=protocol)
        return
    try:
        from service.api.spans import export_spans
    except ModuleNotFoundError:
        logs.log.warning("no spans are exported, as the `otel` extra is not installed")
        return
    export_spans(app)
