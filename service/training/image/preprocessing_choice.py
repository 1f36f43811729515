"""Select the network, the preprocessing and the channel count for an image data set."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

import cv2
import numpy as np

from service.datasets.images import ImageExample
from service.errors import ServiceError
from service.preprocessing.decoding.decoder import DecodedImage
from service.preprocessing.specs import ImageSpec
from service.preprocessing.transforms.image import SEGMENTERS, ImageTransform
from service.runtime.arrays import Array

SPECS = {
    "sign": ImageSpec(kind="sign", size=24),
    "ink": ImageSpec(kind="ink", size=24),
    "resize": ImageSpec(kind="resize"),
}
SAMPLE_SIZE = 300
MAX_SMALL_SIDE = 40  # pixels; LeNet's input keeps nearly all the detail of such an image
MAX_PAPER_CLUTTER = 14, 25  # of `_measure_clutter`; newsprint has 4 and 7, waste on a board 3, 28
MAX_INK_COVERAGE = 0.3  # of the input; handwriting covers about 0.2, and Fashion-MNIST 0.4
MIN_STROKE_RATE = 0.8  # the fraction of images that must segment into strokes
MIN_SEPARABILITY = 0.25  # of segmented classes, from chance (0) to perfect accuracy (1)
TOLERANCE = 0.04  # segmentation wins a near tie, as it generalises to other backgrounds


def _measure_clutter(image: DecodedImage) -> tuple[float, float]:
    """Return the texture of the background, and the spread of its colour, in grey levels."""
    pixels = cv2.resize(image.pixels, (64, 64), interpolation=cv2.INTER_AREA)
    background = np.atleast_3d(cv2.medianBlur(pixels, 21)).astype(int)  # without thin strokes
    texture = np.median(abs(np.atleast_3d(pixels) - background).max(2))
    chroma = background - background.mean(2, keepdims=True)  # a shadow changes it little
    return float(texture), float(np.ptp(chroma, axis=(0, 1)).max())


def _score_preprocessing(
    kind: str, images: Sequence[DecodedImage], labels: Array
) -> tuple[float, float]:
    """Return the fraction of images that resemble one character, and the 1-NN accuracy."""
    transform = ImageTransform(SPECS[kind], 1 if kind in SEGMENTERS else 3)
    points = np.zeros((len(images), transform.background.size), np.float32)
    has_strokes = []
    for point, image in zip(points, images, strict=True):
        with suppress(ServiceError):  # a blank image
            result = transform.prepare(image)
            point[:] = result.array.ravel()
            is_sparse = (point > 0.2).mean() < MAX_INK_COVERAGE
            has_strokes.append(bool(is_sparse) and not result.uncertain_reason)
    distances = (points * points).sum(1) - 2 * points @ points.T
    np.fill_diagonal(distances, np.inf)
    return sum(has_strokes) / len(images), float((labels[distances.argmin(1)] == labels).mean())


def _choose_segmenter(images: Sequence[DecodedImage], labels: Array) -> str | None:
    """Prefer `sign`. It removes boxes and rings, so `ink` is next where those are the subject.

    Segmentation discards colour, position and size. So it is selected only for strokes on a plain
    background, and only if the classes stay as separable as they are after a resize.
    """
    if (np.median(list(map(_measure_clutter, images)), 0) > MAX_PAPER_CLUTTER).any():
        return None
    scores = {kind: _score_preprocessing(kind, images, labels) for kind in SPECS}
    ink_rate, _ = scores["ink"]  # not `sign`, which finds strokes in any texture
    chance = 1 / len(set(labels))
    min_accuracy = (
        max(accuracy for _, accuracy in scores.values()) - TOLERANCE - len(labels) ** -0.5
    )
    min_accuracy = max(min_accuracy, chance + MIN_SEPARABILITY * (1 - chance))
    for kind in SEGMENTERS:
        rate, accuracy = scores[kind]
        if MIN_STROKE_RATE < ink_rate < rate + TOLERANCE and accuracy >= min_accuracy:
            return kind
    return None


def choose_preprocessing(
    examples: Sequence[ImageExample], kind: str, backbone: str | None, rng: np.random.Generator
) -> tuple[ImageSpec | None, Literal[1, 3], str]:
    """Return LeNet's preprocessing or None for a backbone, the channel count, and the reason."""
    if backbone not in (None, "none"):
        return None, 3, "--backbone is set"
    if kind in SEGMENTERS:
        return SPECS[kind], 1, "--preprocessing is set"
    images = []
    labels = []
    for index in rng.permutation(len(examples))[:SAMPLE_SIZE].tolist():
        with suppress(ServiceError, OSError):  # reported later, by `load_examples`
            images.append(examples[index].decode())
            labels.append(examples[index].label)
    if kind == "auto" and images and (segmenter := _choose_segmenter(images, np.array(labels))):
        return SPECS[segmenter], 1, "the images are written signs"
    is_large = sum(max(image.pixels.shape) > MAX_SMALL_SIDE for image in images) > len(images) / 2
    if kind == "auto" and not backbone and is_large:
        return None, 3, "the images are photos"
    chromas = (np.ptp(np.atleast_3d(image.pixels), axis=2) for image in images)
    has_colour = sum((chroma > 24).mean() > 0.002 for chroma in chromas) > 0.02 * len(images)
    reason = "--backbone or --preprocessing selects it" if is_large else "the images are small"
    return SPECS["resize"], 3 if has_colour else 1, reason
