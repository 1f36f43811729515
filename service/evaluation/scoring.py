"""Read labelled test data, classify it, and build the report of `convserve evaluate`."""

from bisect import insort
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from service.datasets.images import ImageExample, read_examples
from service.datasets.records import SkippedItems, TableFormat
from service.datasets.texts import normalise_label, stream_rows
from service.evaluation import metrics
from service.local import Classifier
from service.preprocessing.numerals import matches_label
from service.store.version import Manifest
from service.terminal import print_status

MAX_LISTED_MISTAKES = 10
MISTAKE_KEYS = "item", "label", "predicted", "confidence"  # for the first fields of ScoredItem

type LabelledItem = tuple[str | ImageExample, str, str]  # the item, its label and its location


class HeldOutPrediction(NamedTuple):
    """An item, and the prediction of a network that was not trained on it."""

    item: str | ImageExample
    label: str
    predicted: str


class ScoredItem(NamedTuple):
    location: str
    label: str
    predicted: str = ""
    confidence: float = 0
    is_eligible: bool = False  # neither refused, nor uncertain for a reason other than confidence
    refusal: str = ""


def get_classes(manifest: Manifest) -> list[str]:
    """Return the labels; none for a number model, which predicts sequences such as "007"."""
    return [] if manifest.architecture.task == "number" else manifest.labels


def is_match(predicted: str, label: str, classes: list[str]) -> bool:
    return predicted == label if classes else matches_label(predicted, label)


def stream_labelled_items(
    manifest: Manifest, path: Path, table_format: TableFormat, skipped: SkippedItems
) -> Iterator[LabelledItem]:
    """Yield test data, with labels in the model's spelling. Unusable rows go to `skipped`."""
    items: Iterable[LabelledItem]
    if manifest.kind == "image":
        items = ((image, image.label, image.location) for image in read_examples(path, "test"))
    else:
        rows = stream_rows(path, table_format, skipped)
        items = ((row.text, row.label, f"{row.location}: {row.text[:100]}") for row in rows)
    classes = get_classes(manifest)
    spellings = {normalise_label(label): label for label in classes}
    item_count = 0
    for item, label, location in items:
        is_exact = not classes or label in classes
        if spelling := label if is_exact else spellings.get(normalise_label(label)):
            item_count += 1
            yield item, spelling, location
        else:
            skipped.add(location, f"the model has no label {label!r}; it has {classes[:20]}")
    skipped.check_and_report(item_count)


def score_items(
    classifier: Classifier, items: Sequence[LabelledItem], **options: Any
) -> Iterator[ScoredItem]:
    inputs = (item if isinstance(item, str) else item.get_input() for item, _, _ in items)
    # At a threshold of 0, `uncertain` is set only for the reasons that no threshold changes.
    answers = classifier.classify_all(inputs, top_k=1, min_confidence=0, **options)
    for (_, label, location), answer in zip(items, answers, strict=True):
        if isinstance(answer, Exception):
            yield ScoredItem(location, label, refusal=str(answer))
        else:
            is_eligible = not answer["uncertain"]
            yield ScoredItem(location, label, answer["label"], answer["confidence"], is_eligible)


def build_report(
    results: Iterable[ScoredItem], classes: list[str], threshold: float
) -> dict[str, Any]:
    """Return the JSON object of `evaluate`. A refused item is named, and counts as an error."""
    indices = {label: index for index, label in enumerate(classes)}
    mistakes: list[ScoredItem] = []

    def encode_result(result: ScoredItem) -> tuple[float, ...]:
        location, label, predicted, confidence, is_eligible, refusal = result
        is_correct = is_match(predicted, label, classes)
        if refusal:
            print_status(f"Refused {location}: {refusal}")
        elif not is_correct:
            insort(mistakes, result, key=lambda mistake: -mistake.confidence)
            del mistakes[MAX_LISTED_MISTAKES:]
        pair = indices.get(label, -1), indices.get(predicted, -1)
        return *pair, confidence, is_correct, predicted == label, is_eligible, not refusal

    table = np.fromiter(map(encode_result, results), "i4,i4,f8,?,?,?,?")  # 20 bytes for each item
    columns = (table[name] for name in table.dtype.names or ())
    targets, predictions, confidence, is_correct, is_exact, is_eligible, is_accepted = columns
    is_certain = is_eligible & (confidence >= threshold)
    accepted = confidence[is_accepted], is_correct[is_accepted]
    report: dict[str, Any] = {
        "items": len(table),
        "refused": int(np.sum(~is_accepted)),
        "accuracy": float(is_correct.mean()),
        "calibration_error": metrics.compute_calibration_error(*accepted),
        "uncertain_share": float(np.mean(is_accepted & ~is_certain)),
        "accuracy_when_certain": metrics.compute_mean(is_correct[is_certain]),
        "thresholds": metrics.score_thresholds(confidence, is_correct, is_eligible, threshold),
        "classes": {},
        "confusion": [],  # indexed by true class, then by predicted class; without refusals
        "reliability": metrics.compute_reliability(*accepted),
        "worst_mistakes": [dict(zip(MISTAKE_KEYS, entry, strict=False)) for entry in mistakes],
    }
    if not classes:  # separators that a label omits are errors here
        report["exact_accuracy"] = float(is_exact.mean())
    for label, index in indices.items():
        is_target = targets == index
        counts = np.bincount(predictions[is_target & is_accepted], minlength=len(classes))
        report["confusion"].append(counts.tolist())
        report["classes"][label] = {
            "precision": metrics.compute_mean(is_correct[predictions == index]),
            "recall": metrics.compute_mean(is_correct[is_target]),
            "items": int(is_target.sum()),
        }
    return report
