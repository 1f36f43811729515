"""Health probes, Prometheus metrics and model descriptions."""

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from service import metrics
from service.api import middleware
from service.api.lazy_flask import LazyResponse
from service.api.state import Service
from service.errors import UnavailableError
from service.inference.model import Model
from service.schemas import Health, ModelDetail, ModelList, ModelSummary


def get_health(service: Service) -> Health:
    return Health(live=True, ready=service.is_ready)


def check_readiness(service: Service) -> Health:
    if not service.is_ready:
        raise UnavailableError("not_ready", "This replica is shutting down. Use another.")
    return get_health(service)


def get_metrics(_service: Service) -> LazyResponse:
    middleware.flush_records()
    return LazyResponse(metrics.render_metrics(), {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


def summarize_model(service: Service, model: Model) -> ModelSummary:
    return {
        "name": model.name,
        "kind": model.kind,
        "version": model.version,
        "versions": list(service.registry.versions.get(model.name) or [model.version]),
        "default": model.name == service.default_model_names[model.kind],
        "device": model.device,
        "labels": model.labels,
    }


def list_models(service: Service) -> ModelList:
    models = service.registry.active_models.values()
    return {"models": [summarize_model(service, model) for model in models]}


def describe_model(service: Service, name: str) -> ModelDetail:
    model = service.get_model(name)
    layers = model.manifest.architecture.describe_layers()
    return {
        **summarize_model(service, model),
        "architecture": model.manifest.architecture.model_dump(),
        "preprocessing": model.manifest.preprocessing.model_dump(),
        "scores": model.manifest.scores,
        "parameters": sum(layer["parameters"] for layer in layers),
        "layers": layers,
    }
