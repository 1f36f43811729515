"""Digit templates for handwriting: skeletons (points on the centre line), and original masks."""

import cv2
import numpy as np

from recipes.digits.glyphs import GlyphSampler
from recipes.digits.strokes import DIGIT_STYLES, sample_style_paths
from recipes.numbers.layout import DIGIT_HEIGHT
from recipes.numbers.styles import CURSIVE_STYLES
from service.runtime.arrays import Array

THINNING_SIZE = 64  # pixels; large enough that the skeleton has no gaps at `DIGIT_HEIGHT`


def _build_thinning_tables() -> list[Array]:
    """Return a lookup table for each pass of Zhang-Suen thinning (1984).

    A table maps a pixel's 8 neighbours, encoded by `_NEIGHBOUR_BITS`, to 1 if the pixel is kept.
    """
    neighbours = (np.arange(256)[:, None] >> np.arange(8)) & 1  # clockwise from north
    is_removable = (np.roll(neighbours, -1, 1) > neighbours).sum(1) == 1
    is_removable &= (neighbours.sum(1) >= 3) & (neighbours.sum(1) <= 6)
    north, east, south, west = neighbours[:, ::2].T
    kept_by_pass = east & south & (north | west), north & west & (east | south)
    return [(~is_removable | (is_kept > 0)).astype(np.uint8) for is_kept in kept_by_pass]


_THINNING_TABLES = _build_thinning_tables()
_NEIGHBOUR_BITS = np.array([[128, 1, 2], [64, 0, 4], [32, 16, 8]], np.float32)


def extract_skeleton(mask: Array) -> Array:
    """Return (x, y) points on the centre line of `mask`, sorted from top left to bottom right."""
    scale = THINNING_SIZE / max(mask.shape)
    size = [max(1, round(side * scale)) for side in mask.shape[::-1]]
    ink = np.pad(cv2.resize(mask, size, interpolation=cv2.INTER_AREA) > 90, 2).astype(np.uint8)
    previous_count = -1
    while (pixel_count := cv2.countNonZero(ink)) != previous_count:
        previous_count = pixel_count
        for table in _THINNING_TABLES:
            ink &= np.asarray(cv2.LUT(cv2.filter2D(ink, -1, _NEIGHBOUR_BITS), table), np.uint8)
    points = np.argwhere(ink)[:, ::-1]
    return np.asarray(points[np.argsort(points @ (2, 1))])


def resample_paths(paths: list[Array], spacing: float) -> Array:
    """Return points at intervals of `spacing` in arc length along `paths`, in stroke order."""
    points = []
    for path in paths:
        arc_lengths = np.append(0, np.hypot(*np.diff(path, axis=0).T).cumsum())
        positions = np.arange(0, arc_lengths[-1] + spacing, spacing)
        points.append(np.stack([np.interp(positions, arc_lengths, axis) for axis in path.T], 1))
    return np.vstack(points)


def normalise_skeleton(points: Array) -> Array:
    """Centre `points`, scale them to height 1, and remove most of the slant: a writer adds one."""
    points = points - (points.min(0) + points.max(0)) / 2
    points /= max(np.ptp(points[:, 1]), np.ptp(points[:, 0]) / 1.5, 1e-6)
    x, y = (points - points.mean(0)).T
    points[:, 0] -= 0.6 * np.clip(x @ y / (y @ y + 1e-6), -0.6, 0.6) * points[:, 1]
    return np.asarray(points, np.float32)


class DigitTemplates:
    """About `count` templates, indexed by digit. Only real handwriting has a mask."""

    def __init__(self, glyphs: GlyphSampler, count: int) -> None:
        rng = glyphs.rng
        self.skeletons: list[list[Array]] = [[] for _ in range(10)]
        self.masks: list[list[Array]] = [[] for _ in range(10)]
        for _ in range(count):
            variate = rng.random()
            if variate < 0.42:
                digit = int(rng.integers(10))
                styles = CURSIVE_STYLES if variate < 0.3 else DIGIT_STYLES
                points = resample_paths(sample_style_paths(rng, styles[digit]), 0.12)
                self.skeletons[digit].append(normalise_skeleton(points))
            elif variate < 0.8:
                self._add_glyph(*glyphs.sample_mnist_digit())
            else:
                self._add_glyph(*glyphs.sample_scanned_digit())

    def _add_glyph(self, mask: Array, digit: int) -> None:
        if not mask.size or len(points := extract_skeleton(mask)) <= THINNING_SIZE / 2:
            return
        self.skeletons[digit].append(normalise_skeleton(points))
        width = np.clip(mask.shape[1] * DIGIT_HEIGHT // len(mask), 2, 2 * DIGIT_HEIGHT)
        resized = cv2.resize(mask, (width, DIGIT_HEIGHT), interpolation=cv2.INTER_AREA)
        self.masks[digit].append(resized)
