"""The model versions that a worker has loaded, synchronised with the store."""

import threading
from collections.abc import Mapping
from pathlib import Path

from service import metrics
from service.errors import InvalidError, NotFoundError, ServiceError
from service.inference.model import Model, Signature, compute_signature
from service.logs import log
from service.schemas import InputKind
from service.store.catalog import Store

MAX_INACTIVE_BYTES = 128 * 2**20  # the stored size of all inactive versions that stay loaded


class Registry:
    """Requests read it without a lock: an update replaces each dictionary atomically."""

    def __init__(self, store: Store, required: Mapping[InputKind, str]) -> None:
        """Load every active version, and raise if a required model has no loadable version."""
        self.store = store
        self._required = {name: kind for kind, name in required.items()}
        self.active_models: dict[str, Model] = {}
        self.versions: dict[str, dict[int, Path]] = {}
        self._inactive: dict[tuple[str, int], Model] = {}
        self._failures: dict[Path, tuple[Signature, str]] = {}  # with the reason
        self._lock = threading.Lock()
        self.refresh_models()
        for name in required.values():
            if name not in self.active_models:
                _, reason = self._failures[store.locate_version(name)]
                raise InvalidError("broken_version", reason)

    def get_loaded_model(self, name: str, version: int | None) -> Model | None:
        """Return a version if it is in memory, or None if `load_model` is needed."""
        active = self.active_models.get(name)
        if active and (version is None or version == active.version):
            return active
        if version is None or name not in self.versions:
            names = ", ".join(self.active_models)
            raise NotFoundError("unknown_model", f"Unknown model {name!r}. Available: {names}.")
        return self._inactive.get((name, version))

    def load_model(self, name: str, version: int | None) -> Model:
        with self._lock:
            if model := self.get_loaded_model(name, version):
                return model
            try:
                directory = self.store.locate_version(name, version)
            except OSError as error:
                raise NotFoundError("broken_version", f"{name}: {error.strerror}.") from error
            if not (model := self._try_load_version(directory)):
                _, reason = self._failures[directory]
                raise NotFoundError("broken_version", reason)
            entries = [*self._inactive.items(), ((name, model.version), model)]
            while entries[1:] and sum(kept.size_bytes for _, kept in entries) > MAX_INACTIVE_BYTES:
                del entries[0]
            self._inactive = dict(entries)
            return model

    def refresh_models(self) -> None:
        with self._lock:
            previous = self.active_models
            active = {}
            versions = {}
            for name in sorted({*self.store.list_names(), *previous}):
                model = previous.get(name)
                try:
                    versions[name] = self.store.list_versions(name)
                    fallback = model if name in self._required else None
                    model = self._select_version(name) or fallback
                    self._failures.pop(self.store.root / name, None)
                except OSError as error:  # keep serving: unreadable does not mean removed
                    versions[name] = self.versions.get(name, {})
                    self._log_failure(self.store.root / name, (), name, f"{name}: {error}")
                if model:
                    active[name] = model
            self.active_models = active
            self.versions = versions
            self._inactive = {
                key: model
                for key, model in self._inactive.items()
                if model.signature == compute_signature(model.directory)
            }
        for name in previous | active:
            if (new := active.get(name)) is not previous.get(name):
                metrics.MODEL_VERSION.labels(name).set(new.version if new else 0)
                if new:
                    log.info("model loaded", model=name, version=new.version)
                else:
                    log.info("model removed", model=name)

    def _select_version(self, name: str) -> Model | None:
        """Prefer the pinned or newest version, then the serving one, then the next that loads."""
        serving = self.active_models.get(name)
        for directory in self.store.list_candidates(name):
            if serving and serving.signature == compute_signature(directory):
                return serving
            if loaded := self._try_load_version(directory):
                return loaded
            if serving and serving.version in self.store.list_versions(name):
                return serving
        return None

    def _try_load_version(self, directory: Path) -> Model | None:
        name = directory.parent.name
        signature = compute_signature(directory)
        if directory in self._failures and self._failures[directory][0] == signature:
            return None
        # A version of another kind would move the model to another endpoint and break its clients.
        serving = self.active_models.get(name)
        kind = serving.kind if serving else self._required.get(name)
        try:
            model = Model(directory)
            if kind and kind != model.kind:
                detail = f"{name} version {directory.name} is not of kind {kind}."
                raise InvalidError("wrong_model_kind", detail)
            return model
        except ServiceError as error:
            self._log_failure(directory, signature, name, str(error))
            return None

    def _log_failure(self, path: Path, signature: Signature, name: str, reason: str) -> None:
        """Log and count a failure once, until `signature` or `reason` changes."""
        if self._failures.get(path) != (signature, reason):
            self._failures[path] = signature, reason
            metrics.RELOAD_FAILURES.labels(name).inc()
            log.error("version refused", reason=reason)
