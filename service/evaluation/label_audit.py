"""Rank a data set's items by the probability that their labels are wrong."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from service.datasets.images import ImageExample
from service.datasets.texts import LabelledText
from service.evaluation.calibration import fit_calibration, softmax
from service.runtime.arrays import Array

MAX_TEXT_LENGTH = 1_000  # characters; bounds the memory of the n-gram matrix
SMOOTHING = 0.1  # of naive Bayes; 0.01 to 0.1 find about equally many errors


class LabelCheck(NamedTuple):
    """One row of `train --report`. The field names are its columns."""

    item: str  # a file, or a table and a line
    label: str
    label_probability: float
    predicted: str
    confidence: float
    conflicts_with: str  # a copy of the item that has another label, or ""
    text: str  # "" for an image


def cross_validate_texts(texts: list[str], targets: Array, folds: Sequence[Array]) -> Array:
    """Return calibrated out-of-fold logits from naive Bayes, which takes seconds on a large set."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.naive_bayes import MultinomialNB

    vectoriser = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 4), sublinear_tf=True)
    features = vectoriser.fit_transform(text[:MAX_TEXT_LENGTH] for text in texts)
    logits = np.eye(targets.max() + 1)[targets]  # an item in no fold keeps its label
    for fold in folds:
        rows = np.setdiff1d(np.arange(len(texts)), fold)
        model = MultinomialNB(alpha=SMOOTHING, fit_prior=False)
        model.partial_fit(features[rows], targets[rows], np.unique(targets))
        logits[fold] = model.predict_log_proba(features[fold])
    return np.asarray(logits / fit_calibration(logits, targets).temperature)


def check_labels(
    items: Sequence[LabelledText | ImageExample], classes: list[str], logits: Array, groups: Array
) -> list[LabelCheck]:
    """Return a check for each item, likeliest errors first. Copies share a value of `groups`."""
    copies: dict[int, dict[str, str]] = defaultdict(dict)  # locations by group, then by label
    for item, group in zip(items, groups, strict=True):
        copies[group].setdefault(item.label, item.location)
    checks = []
    for item, group, probabilities in zip(items, groups, softmax(logits), strict=True):
        conflicts = (copy for label, copy in copies[group].items() if label != item.label)
        check = LabelCheck(
            item=item.location,
            label=item.label,
            label_probability=float(f"{probabilities[classes.index(item.label)]:.4g}"),
            predicted=classes[probabilities.argmax()],
            confidence=round(float(probabilities.max()), 4),
            conflicts_with=next(conflicts, ""),
            text=item.text if isinstance(item, LabelledText) else "",
        )
        checks.append(check)
    return sorted(checks, key=lambda check: check.label_probability)
