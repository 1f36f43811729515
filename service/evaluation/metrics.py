"""Accuracy and calibration metrics, and the validation scores that a run records and prints."""

import sys
from typing import Any

import numpy as np

from service.evaluation.calibration import MIN_VALIDATION_ITEMS
from service.runtime.arrays import Array
from service.store.version import Manifest
from service.terminal import print_status

RELIABILITY_BIN_COUNT = 15
INTERVAL_Z_SCORE = 1.96  # of a two-sided 95% interval
TABULATED_THRESHOLDS = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
MAX_LISTED_CLASSES = 12
MIN_USEFUL_ANSWERED_SHARE = 0.3  # below it, the run says how to get fewer flagged answers


def compute_mean(values: Array) -> float | None:
    return float(values.mean()) if len(values) else None


def format_percent(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2%}"


def score_thresholds(
    confidence: Array, is_correct: Array, is_eligible: Array | bool, default: float
) -> list[dict[str, Any]]:
    """Score the unflagged items at several thresholds. An ineligible item is always flagged."""
    rows = []
    for threshold in sorted({*TABULATED_THRESHOLDS, default}):
        is_answered = (confidence >= threshold) & is_eligible
        row = {"min_confidence": threshold, "answered_share": float(is_answered.mean())}
        rows.append({**row, "accuracy": compute_mean(is_correct[is_answered])})
    return rows


def format_thresholds(rows: list[dict[str, Any]], default: float) -> str:
    lines = ["min_confidence  answered  accuracy"]
    for threshold, share, accuracy in (row.values() for row in rows):
        note = "  (the model's own)" if threshold == default else ""
        lines.append(f"{threshold:<14g}  {share:>8.2%}  {format_percent(accuracy):>8}{note}")
    return "\n".join(lines)


def compute_reliability(confidence: Array, is_correct: Array) -> list[dict[str, Any]]:
    """Return the mean confidence and accuracy of each non-empty, equal-width confidence bin."""
    bins = np.minimum((confidence * RELIABILITY_BIN_COUNT).astype(int), RELIABILITY_BIN_COUNT - 1)
    return [
        {
            "items": int(in_bin.sum()),
            "confidence": float(confidence[in_bin].mean()),
            "accuracy": float(is_correct[in_bin].mean()),
        }
        for in_bin in (bins == index for index in np.unique(bins))
    ]


def compute_calibration_error(confidence: Array, is_correct: Array) -> float:
    """Return the expected calibration error: the mean gap between confidence and accuracy."""
    bins = compute_reliability(confidence, is_correct)
    gaps = (entry["items"] * abs(entry["confidence"] - entry["accuracy"]) for entry in bins)
    return float(sum(gaps) / max(1, len(is_correct)))


def compute_wilson_interval(accuracy: float, item_count: int) -> tuple[float, float]:
    """Return the 95% interval of an accuracy measured on `item_count` independent items."""
    correction = INTERVAL_Z_SCORE**2 / item_count
    centre = (accuracy + correction / 2) / (1 + correction)
    margin = (correction * (accuracy * (1 - accuracy) + correction / 4)) ** 0.5 / (1 + correction)
    return max(0, centre - margin), min(1, centre + margin)


def compute_validation_scores(is_correct: Array, confidence: Array | None = None) -> dict[str, Any]:
    """Return `Manifest.scores` for held-out items. `confidence` adds the calibration error."""
    scores: dict[str, float] = {"items": len(is_correct)}
    if len(is_correct):
        scores["accuracy"] = float(is_correct.mean())
        if confidence is not None:
            scores["calibration_error"] = compute_calibration_error(confidence, is_correct)
    return {f"validation_{name}": round(value, 4) for name, value in scores.items()}


def report_validation(
    manifest: Manifest,
    is_correct: Array,
    confidence: Array,
    distinct_count: int,  # of the held-out items, with duplicates counted once
    targets: Array | None = None,  # class indices; None for free-form labels
    is_familiar: Array | bool = True,
) -> None:
    """Set `manifest.scores` from held-out predictions, under `manifest.calibration`."""
    manifest.scores = scores = compute_validation_scores(is_correct, confidence)
    if distinct_count < MIN_VALIDATION_ITEMS:
        print_status(f"Only {distinct_count} distinct items were held out: too few to score well.")
    if not distinct_count:
        return
    accuracy = scores["validation_accuracy"]
    lower, upper = compute_wilson_interval(accuracy, distinct_count)
    print_status(
        f"Accuracy on {len(is_correct):,} held-out items: {accuracy:.1%} "
        f"(95% interval {lower:.1%} to {upper:.1%})."
    )
    threshold = manifest.calibration.min_confidence
    answered_share = np.mean((confidence >= threshold) & is_familiar)
    print_status(f"{1 - answered_share:.1%} of them are flagged uncertain.")
    rows = score_thresholds(confidence, is_correct, is_familiar, threshold)
    print(format_thresholds(rows, threshold), file=sys.stderr)
    if answered_share < MIN_USEFUL_ANSWERED_SHARE:
        advice = "Add examples, check the labels, or merge classes that overlap."
        hint = " For photos, use a --backbone." if manifest.preprocessing.kind == "resize" else ""
        print_status(f"Most answers will be flagged. {advice}{hint}")
    if targets is None:
        return
    recalls = {index: float(is_correct[targets == index].mean()) for index in np.unique(targets)}
    scores["validation_baseline"] = round(float(np.bincount(targets).max() / len(targets)), 4)
    scores["validation_mean_recall"] = round(sum(recalls.values()) / len(recalls), 4)
    listing = ", ".join(
        f"{manifest.labels[index]!r} {recalls[index]:.0%} of {np.sum(targets == index):,}"
        for index in sorted(recalls, key=recalls.__getitem__)[:MAX_LISTED_CLASSES]
    )
    print_status(f"Majority baseline: {scores['validation_baseline']:.1%}.")
    print_status(f"Mean recall: {scores['validation_mean_recall']:.1%}. The lowest: {listing}.")
