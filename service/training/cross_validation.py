"""Train a classifier, and score and calibrate it on items that it did not train on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from service.datasets.images import ImageExample
from service.datasets.texts import LabelledText
from service.errors import InvalidError
from service.evaluation import calibration
from service.evaluation.label_audit import check_labels, cross_validate_texts
from service.evaluation.metrics import report_validation
from service.evaluation.scoring import HeldOutPrediction
from service.export.publish import TrainingResult
from service.models.out_of_distribution import OutOfDistributionScorer
from service.runtime.arrays import Array
from service.store.version import Manifest
from service.training.loop import TrainingOptions
from service.training.splits import Split, compute_class_weights, make_folds

FOLD_EPOCH_FRACTION = 0.4  # of the default epochs, where a shorter run estimates the score well


class Predictions(NamedTuple):
    rows: Array
    logits: Array
    familiarity: Array  # zeros if the network has no such output


def _concatenate_predictions(parts: Sequence[Predictions]) -> Predictions:
    return Predictions(*(np.concatenate(column) for column in zip(*parts, strict=True)))


class Learner[Network: nn.Module](ABC):
    """Trains networks on subsets of one labelled data set, given as arrays of row indices."""

    def __init__(self, targets: Array, options: TrainingOptions) -> None:
        self.targets = targets
        self.options = options
        self.device = options.device
        self.rng = options.seed_generators()
        self.epoch_count = 0  # of the most recently trained network

    @abstractmethod
    def train_network(self, split: Split, title: str, *, is_fold: bool) -> Network:
        """Return a network in eval mode. That of a fold is only scored, never published."""

    @abstractmethod
    def iterate_batches(self, rows: Array) -> Iterator[tuple[Array, Tensor]]:
        """Yield batches of `rows`, in any order, each with its inputs on the device."""

    @torch.no_grad()
    def predict_rows(self, network: nn.Module, rows: Array) -> Predictions:
        parts = []
        for batch, inputs in self.iterate_batches(rows):
            outputs = network(inputs)
            familiarity = outputs.get("familiarity", torch.zeros(len(batch))).cpu().numpy()
            parts.append(Predictions(batch, outputs["output"].cpu().numpy(), familiarity))
        return _concatenate_predictions(parts)

    def create_scorer(self, network: nn.Module, rows: Array) -> Callable[[], float] | None:
        """Return the metric that selects the epoch: accuracy, as rare-class recall is noisy."""

        def compute_accuracy() -> float:
            predictions = self.predict_rows(network, rows)
            return float((predictions.logits.argmax(1) == self.targets[predictions.rows]).mean())

        return compute_accuracy if len(rows) >= calibration.MIN_VALIDATION_ITEMS else None


def train_and_validate[Network: nn.Module](
    learner: Learner[Network],
    split: Split,
    groups: Array,
    items: Sequence[LabelledText | ImageExample],
    manifest: Manifest,
) -> TrainingResult:
    """Train the final network, and complete `manifest` from held-out predictions."""
    labels = manifest.labels
    parts = [Predictions(np.zeros(0, int), np.zeros((0, len(labels))), np.zeros(0))]
    for number, fold in enumerate(split.folds, 1):
        title = f"Cross-validating, fold {number} of {len(split.folds)}"
        fold_split = Split(np.setdiff1d(split.training, fold))
        network = learner.train_network(fold_split, title, is_fold=True)
        parts.append(learner.predict_rows(network, fold))
    network = learner.train_network(split, "Training", is_fold=False)
    if len(split.validation):
        parts.append(learner.predict_rows(network, split.validation))
    if isinstance(scorer := network.familiarity, OutOfDistributionScorer):
        update = {"prototypes": len(scorer.prototypes)}
        manifest.architecture = manifest.architecture.model_copy(update=update)
    manifest.recipe.update(items=len(split.training), folds=len(split.folds))
    if learner.epoch_count:
        manifest.recipe["epochs"] = learner.epoch_count

    rows, logits, familiarity = _concatenate_predictions(parts)
    if not np.isfinite(logits).all():
        raise InvalidError("bad_weights", "Training diverged: the logits hold NaN or infinity.")
    targets = learner.targets[rows]
    class_weights = compute_class_weights(learner.targets[split.training], len(labels))
    bias = calibration.fit_rare_class_bias(logits, targets, class_weights)
    output_bias = network.get_parameter("output.bias")
    output_bias.data += torch.from_numpy(bias).to(output_bias)
    logits += bias
    fitted = calibration.fit_calibration(logits, targets, familiarity if scorer else None)
    manifest.calibration = fitted
    predicted = logits.argmax(1)
    confidence = calibration.softmax(logits / fitted.temperature).max(1)
    is_familiar = fitted.min_familiarity is None or familiarity >= fitted.min_familiarity
    group_count = len(np.unique(groups[rows]))
    report_validation(manifest, predicted == targets, confidence, group_count, targets, is_familiar)
    contents = [item.text if isinstance(item, LabelledText) else item for item in items]
    held_out = [
        HeldOutPrediction(contents[row], items[row].label, labels[index])
        for row, index in zip(rows, predicted, strict=True)
    ]

    # A TextCNN memorises wrong labels, so its predictions for its training rows would hide them.
    if manifest.kind == "text" and not split.folds:
        folds = make_folds(learner.targets, groups, learner.rng)
        all_logits = cross_validate_texts(list(map(str, contents)), learner.targets, folds)
    else:
        in_sample = learner.predict_rows(network, np.arange(len(items)))
        all_logits = in_sample.logits[np.argsort(in_sample.rows)] / fitted.temperature
        all_logits[rows] = logits / fitted.temperature  # held-out predictions take precedence
    checks = check_labels(items, labels, all_logits, groups)
    network.to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    trained_on = [contents[row] for row in split.training]
    return TrainingResult(network, manifest, [], held_out, trained_on, checks)
