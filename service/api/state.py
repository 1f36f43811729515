"""The state that all views of a worker share: settings, model registry and scheduler."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from time import perf_counter
from typing import Any, cast
from weakref import WeakSet

from flask import request

from service.api import environ as keys
from service.api.lazy_flask import BufferedRequest
from service.api.middleware import record_batch
from service.inference.job import Item, Job
from service.inference.model import Model
from service.inference.registry import Registry
from service.inference.scheduler import Scheduler
from service.logs import log
from service.preprocessing.limits import Limits
from service.runtime import allocator
from service.schemas import InputKind, Options
from service.settings import Settings
from service.store.catalog import Store

# Unwraps Flask's `request` proxy, which does a context lookup on every attribute access.
get_current_request: Callable[[], BufferedRequest] = cast(Any, request)._get_current_object


class Service:
    def __init__(self, settings: Settings, device: str) -> None:
        """Load the models. A thread then adds GPU engines and polls the store until `close`."""
        self.settings = settings
        self.default_model_names: dict[InputKind, str] = {
            "image": settings.image_model,
            "text": settings.text_model,
        }
        self.registry = Registry(Store(settings.store), self.default_model_names)
        self.scheduler = Scheduler(settings.queue_seconds, record_batch)
        self.is_ready = True
        self.has_failed = False
        self._closed = threading.Event()
        self.cleanup = ExitStack()
        self.cleanup.callback(self._closed.set)
        self.close = self.cleanup.close
        threading.Thread(target=self._poll_store, args=[device], daemon=True).start()

    def get_model(self, name: str, version: int | None = None) -> Model:
        model = self.registry.get_loaded_model(name, version)
        return model or self.scheduler.offload_work(lambda: self.registry.load_model(name, version))

    def create_job(
        self, model: Model, items: Sequence[Item], options: Options, start_time: float
    ) -> Job:
        """Create the current request's job. Parsing began at perf_counter() `start_time`."""
        limits = Limits(self.settings.max_pixels, self.settings.max_characters)
        job = get_current_request().environ[keys.JOB] = Job(model, items, options, limits)
        job.parse_seconds = perf_counter() - start_time
        return job

    def _poll_store(self, device: str) -> None:
        attempted_models = WeakSet[Model]()
        while True:
            for model in list(self.registry.active_models.values()):
                if device != "cpu" and model not in attempted_models:
                    attempted_models.add(model)
                    _add_gpu_engine(model, device)
            allocator.release_free_memory()
            if self._closed.wait(self.settings.reload_seconds):
                return
            try:
                self.registry.refresh_models()
            except OSError as error:
                log.error("store unreadable", reason=str(error))
            try:
                for model in self.registry.active_models.values():
                    model.check_health()
            except Exception as error:
                log.error("device failed", reason=repr(error))
                self.is_ready = False
                self.has_failed = True  # only a new process gets a new CUDA context
                return


def _add_gpu_engine(model: Model, device: str) -> None:
    """The model runs on the CPU until this returns, and stays there if it fails."""
    try:
        model.add_gpu(device)
        log.info("model on GPU", model=model.name, version=model.version, device=device)
    except Exception as error:
        log.warning("GPU not used", model=model.name, reason=repr(error))
