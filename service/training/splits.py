"""Encode labels, split items into training and validation rows, and weight rare classes."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from service.errors import InvalidError
from service.runtime.arrays import Array
from service.terminal import print_status

FOLD_COUNT = 5
MAX_CROSS_VALIDATED_ITEMS = 3_000  # distinct ones; a larger set gets one holdout, which is faster
VALIDATION_FRACTION = 0.1
MAX_VALIDATION_ITEMS = 6_000
TOLERATED_IMBALANCE = 3  # a smaller ratio is not reweighted; its square or more is fully balanced


class Split(NamedTuple):
    """Row indices. Either `folds` partition `training`, or `validation` is disjoint from it."""

    training: Array
    validation: Array = np.zeros(0, int)
    folds: Sequence[Array] = ()


def encode_labels(labels: Sequence[str]) -> tuple[list[str], Array]:
    """Return the sorted class names, and each item's class index."""
    classes = sorted(set(labels), key=lambda label: label.zfill(20) if label.isdigit() else label)
    if len(classes) < 2:
        detail = f"Every item has the label {classes[0]!r}. A classifier needs two or more."
        raise InvalidError("bad_data", detail)
    if len(classes) > max(20, len(labels) / 2):
        detail = f"{len(labels):,} items have {len(classes):,} labels. Is that the label column?"
        raise InvalidError("bad_data", detail)
    rarest = Counter(labels).most_common()[:-13:-1]  # a mistyped label appears among these
    listing = ", ".join(f"{label!r} {count:,}" for label, count in rarest)
    print_status(f"{len(classes)} classes, from the rarest: {listing}")
    class_indices = {label: index for index, label in enumerate(classes)}
    return classes, np.array([class_indices[label] for label in labels])


def group_duplicates(keys: Iterable[Hashable]) -> Array:
    """Return each item's group: the index of the first item with the same key."""
    first_indices: dict[Hashable, int] = {}
    return np.array([first_indices.setdefault(key, index) for index, key in enumerate(keys)])


def _rank_groups(targets: Array, groups: Array, rng: np.random.Generator) -> Array:
    """Return each item's group rank in a shuffle sorted by class: any stride of it is stratified.

    The only group of a class gets -1 and is never held out, as no network could then predict it.
    """
    order = rng.permutation(np.unique(groups))
    order = order[np.argsort(targets[order], kind="stable")]
    order = order[np.bincount(targets[order])[targets[order]] > 1]
    ranks = np.full(len(targets), -1)
    ranks[order] = np.arange(len(order))
    return np.asarray(ranks[groups])


def make_holdout_split(
    targets: Array, groups: Array, rng: np.random.Generator, fraction: float, max_items: int
) -> Split:
    """Hold out a stratified `fraction` of the groups, reduced to give about `max_items` items."""
    ranks = _rank_groups(targets, groups, rng)
    fraction = min(fraction, max_items / len(targets))
    is_held_out = (ranks >= 0) & (np.floor((ranks + 1) * fraction) > np.floor(ranks * fraction))
    return Split(np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out))


def make_folds(targets: Array, groups: Array, rng: np.random.Generator) -> list[Array]:
    """Return the rows of up to FOLD_COUNT stratified folds. No group is divided."""
    ranks = _rank_groups(targets, groups, rng)
    indices = np.where(ranks >= 0, ranks % FOLD_COUNT, -1)
    return [np.flatnonzero(indices == index) for index in range(indices.max() + 1)]


def make_split(
    targets: Array,
    groups: Array,
    rng: np.random.Generator,
    validation_count: int = 0,
    always_cross_validate: bool = False,
) -> Split:
    """Validate on the last `validation_count` rows; without any, cross-validate or hold out."""
    training = np.arange(len(targets) - validation_count)
    validation = np.flatnonzero(groups >= len(training))
    if leak_count := validation_count - len(validation):
        print_status(f"Left out {leak_count:,} validation items that duplicate training items.")
    if len(validation):
        return Split(training, validation)
    targets = targets[training]
    groups = groups[training]
    group_count = len(np.unique(groups))
    if duplicate_count := len(groups) - group_count:
        print_status(f"{duplicate_count:,} items are duplicates; no split separates them.")
    if group_count > MAX_CROSS_VALIDATED_ITEMS and not always_cross_validate:
        return make_holdout_split(targets, groups, rng, VALIDATION_FRACTION, MAX_VALIDATION_ITEMS)
    return Split(training, folds=make_folds(targets, groups, rng))


def compute_class_weights(targets: Array, class_count: int) -> Array:
    """Return the weight of an item of each class: 1, or more if the class is rare."""
    counts = np.bincount(targets, minlength=class_count)
    imbalance = counts.max() / counts.clip(1)
    return np.where(counts, np.clip((imbalance / TOLERATED_IMBALANCE) ** 2, 1, imbalance), 1)


def oversample_rows(rows: Array, targets: Array) -> Array:
    """Repeat each row by its class weight."""
    weights = compute_class_weights(targets[rows], targets.max() + 1)
    return np.repeat(rows, weights.round().astype(int)[targets[rows]])
