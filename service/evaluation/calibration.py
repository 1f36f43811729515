"""Fit the softmax temperature and the `uncertain` thresholds to held-out predictions."""

import numpy as np

from service.runtime.arrays import Array
from service.store.version import Calibration

MIN_VALIDATION_ITEMS = 30  # fewer cannot select an epoch, or justify a temperature below 1
TARGET_ACCURACY = 0.95  # of the held-out answers that are not flagged
# A model that reaches TARGET_ACCURACY without flagging still flags its least confident
# MIN_FLAGGED_FRACTION, with that quantile clipped to CONFIDENCE_RANGE.
MIN_FLAGGED_FRACTION = 0.012
CONFIDENCE_RANGE = (0.6, 0.95)
MAX_FLOOR_WITH_FAMILIARITY = 0.8  # that output already flags the atypical items
# The false positive rate of out-of-distribution detection grows with the fraction that the model
# must flag anyway: those items mostly have a low confidence too, so few more are flagged in all.
UNFAMILIAR_PER_FLAGGED = 0.7
UNFAMILIAR_FRACTION_RANGE = (0.05, 0.1)
MIN_FAMILIARITY_ITEMS = 10  # the minimum of fewer scores would flag over 10% of valid input
MIN_RARE_RECALL = 0.65  # a higher recall would misclassify too many items of common classes
MIN_RARE_ITEMS = 5
UNVALIDATED_TEMPERATURE = 5  # a network fitted to a few items is overconfident on every input


def _log_softmax(logits: Array) -> Array:
    return np.asarray(logits - np.logaddexp.reduce(logits, 1, keepdims=True))


def softmax(logits: Array) -> Array:
    return np.asarray(np.exp(_log_softmax(logits)))


def _fit_temperature(logits: Array, targets: Array) -> float:
    """Return the temperature that minimises the cross-entropy of `logits` (items, classes)."""
    smoothing = 1 / (len(targets) + 2)  # without it, 100% accuracy drives the temperature to 0

    def compute_loss(temperature: float) -> float:
        log_probabilities = _log_softmax(logits / temperature)
        target_term = log_probabilities[np.arange(len(targets)), targets].mean()
        return float(-(1 - smoothing) * target_term - smoothing * log_probabilities.mean())

    min_temperature = 0.25 if len(targets) >= MIN_VALIDATION_ITEMS else 1
    candidates: list[float] = np.geomspace(min_temperature, 10, 150).tolist()
    return round(min(candidates, key=compute_loss), 4)


def fit_rare_class_bias(logits: Array, targets: Array, class_weights: Array) -> Array:
    """Return the smallest logit bias that gives rare classes MIN_RARE_RECALL or the others' recall.

    Oversampling is not enough: the network memorises the repeated items, and still assigns new
    ones to a common class.
    """
    direction = np.log(class_weights)
    is_rare = class_weights[targets] > 1
    if is_rare.sum() < MIN_RARE_ITEMS or is_rare.all():
        return np.zeros_like(direction)
    for scale in np.linspace(0, 5, 101):
        is_correct = (logits + scale * direction).argmax(1) == targets
        if is_correct[is_rare].mean() >= min(MIN_RARE_RECALL, is_correct[~is_rare].mean()):
            break
    return np.asarray(scale * direction)


def _fit_min_confidence(confidence: Array, is_correct: Array, max_floor: float = 1) -> float:
    """Return the lowest threshold above which the predictions reach TARGET_ACCURACY."""
    order = np.argsort(-confidence, kind="stable")
    # The calibrated confidence estimates the same accuracy, and is less noisy on few items.
    accuracy = np.cumsum((is_correct + confidence)[order] / 2) / np.arange(1, len(order) + 1)
    threshold = confidence[order][accuracy >= TARGET_ACCURACY].min(initial=1)
    floor = min(np.quantile(confidence, MIN_FLAGGED_FRACTION), max_floor)
    return round(float(np.clip(max(threshold, floor), *CONFIDENCE_RANGE)), 4)


def fit_calibration(logits: Array, targets: Array, familiarity: Array | None = None) -> Calibration:
    """Return the temperature and thresholds for held-out `logits` (items, classes)."""
    if not len(targets):
        return Calibration(temperature=UNVALIDATED_TEMPERATURE)
    temperature = _fit_temperature(logits, targets)
    confidence = softmax(logits / temperature).max(1)
    is_correct = logits.argmax(1) == targets
    min_confidence = _fit_min_confidence(confidence, is_correct)
    calibration = Calibration(temperature=temperature, min_confidence=min_confidence)
    if familiarity is not None and len(targets) >= MIN_FAMILIARITY_ITEMS:
        flagged_fraction = np.mean(confidence < min_confidence)
        fraction = np.clip(flagged_fraction * UNFAMILIAR_PER_FLAGGED, *UNFAMILIAR_FRACTION_RANGE)
        calibration.min_familiarity = float(np.quantile(familiarity, fraction))
        # Errors that `unfamiliar` already flags must not also raise `min_confidence`.
        familiar = familiarity >= calibration.min_familiarity
        calibration.min_confidence = _fit_min_confidence(
            confidence[familiar], is_correct[familiar], MAX_FLOOR_WITH_FAMILIARITY
        )
    return calibration
