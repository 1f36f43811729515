"""In-process classification, without a server."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Unpack

from service.batching import classify_in_batches
from service.errors import InvalidError, ServiceError
from service.inference.job import Job, Result
from service.inference.model import Model
from service.inference.scheduler import Scheduler
from service.preprocessing.limits import Limits
from service.schemas import Answer, ModelIdentity, OptionKeywords, Options
from service.store.catalog import Store

Input = str | bytes | Path  # a text, or an image file


class Classifier:
    """One version of a model, on the CPU. `version` defaults to the active one."""

    def __init__(
        self, name: str, version: int | None = None, store: Path | str | None = None
    ) -> None:
        self.model = Model(Store(Path(store) if store else None).locate_version(name, version))
        self._scheduler = Scheduler()

    def classify(self, item: Input, **options: Unpack[OptionKeywords]) -> Answer:
        """Return the same result as the server, or raise a `ServiceError` with its `code`."""
        (outcome,) = self.classify_all([item], **options)
        if isinstance(outcome, ServiceError):
            raise outcome
        return outcome

    def classify_all(
        self, items: Iterable[Input], **options: Unpack[OptionKeywords]
    ) -> Iterator[Answer | ServiceError]:
        """Classify any number of items, in order. An invalid item yields its error."""
        validated = Options(**options)
        self.model.task.check_options(validated)
        identity: ModelIdentity = {"model": self.model.name, "version": self.model.version}
        for key, loaded in identity.items():
            if (requested := getattr(validated, key)) not in (None, loaded):
                detail = f"{key}: this Classifier has {loaded!r}. Create another for {requested!r}."
                raise InvalidError("invalid_request", detail)

        def run_batch(batch: list[str | bytes]) -> list[Result]:
            return self._scheduler.run_job(Job(self.model, batch, validated, Limits()))

        results = classify_in_batches(items, self.model.kind, run_batch)
        return (row if isinstance(row, ServiceError) else {**identity, **row} for row in results)
