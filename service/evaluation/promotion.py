"""The decision to activate a new version, or to hold it until `models activate`."""

import hashlib
from collections.abc import Iterable, Sequence
from itertools import takewhile
from math import sqrt
from pathlib import Path

import numpy as np

from service.datasets.images import ImageExample
from service.errors import ServiceError
from service.evaluation.metrics import INTERVAL_Z_SCORE
from service.evaluation.scoring import HeldOutPrediction, get_classes, is_match, score_items
from service.local import Classifier
from service.preprocessing.tokenizer import split_words
from service.runtime.arrays import Array
from service.store.catalog import FINGERPRINT_FILE, Store
from service.store.version import Manifest
from service.terminal import print_status

HASH_BYTES = 4  # too short to identify a text; a collision only excludes one item from a comparison
Z_SCORE = 2.33  # one-sided 1%: the rate at which an equally accurate candidate is rejected
MIN_ACCURACY_DROP = 0.03  # another seed or split can cause a smaller drop
MAX_MEMORISATION_GAIN = 0.25  # about the largest training-validation gap of a useful model
SEQUENCE_CHANCE_LEVEL = 0.1  # sequences have no classes; the easiest to guess is a single digit
MIN_ITEM_COUNT = 20  # a smaller sample cannot rank two models


def _hash_item(item: str | ImageExample) -> bytes:
    if isinstance(item, str):
        data = " ".join(split_words(item)).encode()
    else:
        data = item.read_file() if isinstance(item.source, Path) else item.source.tobytes()
    return hashlib.sha256(data).digest()[:HASH_BYTES]


def compute_fingerprints(items: Iterable[str | ImageExample]) -> bytes:
    """Return the concatenated hashes that a version stores of its training items."""
    return b"".join(sorted(set(map(_hash_item, items))))


def mark_unseen(directory: Path, items: Sequence[str | ImageExample]) -> list[bool]:
    """Return for each item whether the version in `directory` is known not to be trained on it."""
    path = directory / FINGERPRINT_FILE
    data = path.read_bytes() if path.exists() else b""
    hashes = {data[offset : offset + HASH_BYTES] for offset in range(0, len(data), HASH_BYTES)}
    return [bool(hashes) and _hash_item(item) not in hashes for item in items]


def _compute_weights(labels: Array) -> Array:
    """Give every class the same total weight, so that the loss of a rare class is detected."""
    _, indices, counts = np.unique(labels, return_inverse=True, return_counts=True)
    return np.asarray(1 / counts[indices] / len(counts))


def compute_recall_gain(labels: Array, candidate: Array, baseline: Array) -> tuple[float, float]:
    """Return the gain in mean recall, and its margin of error, from two `is_correct` arrays."""
    weighted = _compute_weights(labels) * (candidate.astype(int) - baseline)
    return float(weighted.sum()), max(MIN_ACCURACY_DROP, Z_SCORE * float(np.linalg.norm(weighted)))


def is_above_chance(labels: Array, is_correct: Array) -> bool:
    """Return whether the mean recall is significantly higher than that of guessing."""
    weights = _compute_weights(labels)
    chance = 1 / len(set(labels)) if len(set(labels)) > 1 else SEQUENCE_CHANCE_LEVEL
    margin = INTERVAL_Z_SCORE * sqrt(chance * (1 - chance)) * np.linalg.norm(weights)
    return bool(weights @ is_correct > chance + margin)


def describe_regression(
    labels: Array, candidate: Array, baseline: Array, is_unseen: Array, scores: dict[str, float]
) -> str | None:
    """Return the evidence that the candidate is significantly worse, or None.

    The baseline has memorised its training items, so only those in `is_unseen` count against the
    candidate. `scores` are the baseline's own, from its manifest.
    """
    gain, margin = compute_recall_gain(labels[is_unseen], candidate[is_unseen], baseline[is_unseen])
    if gain < -margin:
        return f"mean recall {gain:+.1%} on {is_unseen.sum():,} items that neither was trained on"
    if is_unseen.sum() < MIN_ITEM_COUNT:
        gain, margin = compute_recall_gain(labels, candidate, baseline)
    if gain >= 0:
        return None  # a lower accuracy than the recorded one then means harder data
    if not (recorded_count := scores.get("validation_items")):
        return f"mean recall {gain:+.1%}" if gain < -margin - MAX_MEMORISATION_GAIN else None
    # A two-proportion z-test, as the recorded accuracy is from another sample.
    recorded = scores["validation_accuracy"]
    pooled = (candidate.sum() + recorded * recorded_count) / (len(candidate) + recorded_count)
    standard_error = sqrt(pooled * (1 - pooled) * (1 / len(candidate) + 1 / recorded_count))
    if recorded - candidate.mean() <= max(MIN_ACCURACY_DROP, Z_SCORE * standard_error):
        return None
    return f"accuracy {candidate.mean():.1%} on {len(candidate):,} items, against {recorded:.1%}"


def _load_baseline(store: Store, name: str) -> Classifier | None:
    """Load the version that a server would serve, unless that is a shipped one."""
    for directory in takewhile(store.is_user_version, store.list_candidates(name)):
        try:
            return Classifier(name, int(directory.name), store.root)
        except ServiceError as error:
            print_status(f"Cannot compare with {error}")
    return None


def get_hold_reason(
    store: Store, name: str, manifest: Manifest, held_out: Sequence[HeldOutPrediction]
) -> str | None:
    """Return why a new version must not become active, or None."""
    if manifest.recipe.get("guessed") and not held_out:
        return (
            "Its activation or pooling was only guessed. To check them, import it again with "
            "--check DATA; if you know them, with --activation and --pooling."
        )
    classes = get_classes(manifest)
    labels = np.array([entry.label if classes else "" for entry in held_out])
    is_correct = np.array([is_match(entry.predicted, entry.label, classes) for entry in held_out])
    if held_out and not is_above_chance(labels, is_correct):
        return "It is not significantly better than guessing. Check the labels, or add examples."
    if not (baseline := _load_baseline(store, name)):
        return None
    version = baseline.model.version
    if dropped := [label for label in baseline.model.labels if label not in manifest.labels]:
        return f"It drops labels that version {version} has: {', '.join(map(repr, dropped[:10]))}."
    if not held_out:
        print_status(f"No validation items: only the labels were compared with version {version}.")
        return None
    results = score_items(baseline, [(item, label, "") for item, label, _ in held_out])
    was_correct = np.array([is_match(row.predicted, row.label, classes) for row in results])
    unseen = mark_unseen(store.locate_version(name, version), [entry.item for entry in held_out])
    scores = baseline.model.manifest.scores
    evidence = describe_regression(labels, is_correct, was_correct, np.array(unseen), scores)
    return evidence and f"It is significantly worse than version {version}: {evidence}."
