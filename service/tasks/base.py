"""The interface of a task: the stages from a request item to its prediction."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from math import exp, floor
from typing import Any, ClassVar

import numpy as np

from service.errors import InvalidError
from service.preprocessing.numerals import check_format
from service.preprocessing.transforms import ModelInput
from service.runtime.arrays import Array
from service.schemas import Options, Prediction, UncertainReason
from service.store.version import ModelArtifacts

OutputRow = Sequence[Array]  # one item's slice of each of `Task.output_names`
Forward = Callable[[Sequence[Array]], list[OutputRow]]


class Task(ABC):
    """The stages run in this order: `decode`, `prepare`, the engine's forward pass, `predict`."""

    decode: Callable[..., Any]  # takes an item, the request's `Limits`, and any `crop` by keyword
    prepare: Callable[[Any], ModelInput]  # takes the result of `decode`
    min_length: int | None = None  # of the input's last axis, if its size varies
    has_free_labels: ClassVar = False  # whether a label is request content instead of a class name

    def __init__(self, artifacts: ModelArtifacts) -> None:
        self.architecture = artifacts.manifest.architecture
        self.labels = artifacts.manifest.labels
        self.calibration = artifacts.manifest.calibration
        self.output_names = ["output"]
        if self.calibration.min_familiarity is not None:
            self.output_names.append("familiarity")

    def check_options(self, options: Options) -> None:
        """Raise if `crop` or `format` does not apply to this model, or `format` is malformed."""
        if options.crop and self.architecture.task == "text":
            raise InvalidError("invalid_request", "crop: applies only to an image model.")
        if options.format is not None:
            if not self.has_free_labels:
                raise InvalidError("invalid_request", "format: applies only to a number model.")
            try:
                check_format(options.format)
            except ValueError as error:
                raise InvalidError("invalid_request", f"format: {error}") from None

    @abstractmethod
    def estimate_seconds(self, item: Any) -> float:
        """Estimate the CPU time of all stages for `item`; infinity if it cannot be bounded."""

    @abstractmethod
    def make_probe_inputs(self, rng: np.random.Generator) -> list[Array]:
        """Make random inputs for an engine's parity check. The first two have the same shape."""

    @abstractmethod
    def explain(
        self, item: Any, prepared: ModelInput, layers: dict[str, Array], forward: Forward
    ) -> Any:
        """Attribute the prediction to parts of `item`, given the activations in `layers`."""

    def predict(self, row: OutputRow, prepared: ModelInput, options: Options) -> Prediction:
        """Apply a temperature-scaled softmax to one logit per class, rounded to six decimals."""
        # NumPy would save 2 µs per item in a batch, but add 30 µs to a single-item request.
        logits = row[0].tolist()
        max_logit = max(logits)
        temperature = self.calibration.temperature
        weights = [exp((logit - max_logit) / temperature) for logit in logits]
        scale = 1e6 / sum(weights)
        ranking = sorted(range(len(logits)), key=logits.__getitem__, reverse=True)[: options.top_k]
        probabilities = {
            self.labels[index]: floor(weights[index] * scale + 0.5) / 1e6 for index in ranking
        }
        reason = prepared.uncertain_reason
        min_familiarity = self.calibration.min_familiarity
        if not reason and min_familiarity is not None and row[1] < min_familiarity:
            reason = "unfamiliar"
        return self.build_prediction(probabilities, reason, options)

    def build_prediction(
        self, probabilities: dict[str, float], reason: UncertainReason | None, options: Options
    ) -> Prediction:
        """Predict the first label of `probabilities`, which must be in descending order."""
        label, confidence = next(iter(probabilities.items()))
        threshold = options.min_confidence
        if confidence < (self.calibration.min_confidence if threshold is None else threshold):
            reason = reason or "low_confidence"
        prediction: Prediction = {
            "label": label,
            "confidence": confidence,
            "uncertain": reason is not None,
            "probabilities": probabilities,
        }
        if reason:
            prediction["uncertain_reason"] = reason
        return prediction
