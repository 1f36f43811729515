"""Steps shared by the `ink` and `sign` preprocessings. An ink map is uint8, with background 0."""

from typing import NamedTuple

import cv2
import numpy as np

from service.preprocessing.pixels import MIN_CONTRAST, binarise_image, convert_to_grey, crop_image
from service.preprocessing.segmentation.components import MAX_GAP, ComponentGroup, select_components
from service.runtime.arrays import Array, Box
from service.schemas import UncertainReason

THUMBNAIL_SIDE = 40  # pixels; in an image this small, strokes often touch the border
INK_THRESHOLD = 0.25  # fraction of the ink map's peak
MIN_PEAK_SCORE = 160  # of the U-Net's 255; a weaker detection is discarded
MIN_GLYPH_SIDE = 7  # pixels; a smaller component is noise
MAX_ASPECT = 1.7  # width over height; a wider glyph is several characters
MIN_STROKE_WIDTH = 0.06  # fraction of the glyph's side; thinner strokes are dilated
TARGET_STROKE_WIDTH = 0.085  # to this fraction
DILATION_SIDE = 96  # pixels; the glyph's side during dilation

Extraction = tuple[Array, Box, UncertainReason | None]


class Glyph(NamedTuple):
    ink: Array  # cropped to the glyph
    box: Box  # in the coordinates of the searched image
    stroke_width: float  # in pixels of `ink`
    has_second_character: bool
    group: ComponentGroup | None = None  # None if all ink in the image belongs to the glyph

    def translate_box(self, x_offset: int, y_offset: int) -> "Glyph":
        x, y, width, height = self.box
        return self._replace(box=(x + x_offset, y + y_offset, width, height))


def estimate_stroke_width(ink: Array, perimeter: float) -> float:
    return 2 * cv2.countNonZero(ink) / (perimeter + 1)


def normalise_glyph(glyph: Glyph, size: int) -> Extraction:
    """Return the ink scaled to a longer side of `size`, its box, and any uncertain reason."""
    ink = glyph.ink
    if glyph.stroke_width < MIN_STROKE_WIDTH * (side := max(ink.shape)):
        ink = _dilate_strokes(ink, TARGET_STROKE_WIDTH - glyph.stroke_width / side)
    resized = _resize_longer_side(ink, size)
    if glyph.has_second_character or ink.shape[1] / ink.shape[0] > MAX_ASPECT:
        return resized, glyph.box, "several_marks"
    return resized, glyph.box, "too_small" if side < MIN_GLYPH_SIDE else None


def _resize_longer_side(ink: Array, side: int) -> Array:
    height, width = ink.shape
    scale = side / max(height, width)
    size = round(width * scale) or 1, round(height * scale) or 1
    return cv2.resize(ink, size, None, 0, 0, cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR)


def _dilate_strokes(ink: Array, fraction: float) -> Array:
    """Widen strokes by `fraction` of the glyph's side, so that thin ones survive downscaling."""
    radius = max(1, round(fraction * DILATION_SIDE / 2))
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1, 2 * radius + 1))
    return cv2.dilate(np.pad(_resize_longer_side(ink, DILATION_SIDE), radius), kernel)


def crop_glyph(ink: Array, peak: float, max_segment_gap: float = MAX_GAP) -> Glyph | None:
    """Crop an ink map, whose full scale is `peak`, to its main group of components."""
    threshold = peak * INK_THRESHOLD
    if not (group := select_components(binarise_image(ink, threshold), max_segment_gap)):
        return None
    ink = cv2.threshold(crop_image(ink, group.box), threshold / 2, 0, cv2.THRESH_TOZERO)[1]
    ink = ink if group.mask is None else ink & group.mask
    stroke_width = estimate_stroke_width(ink, group.perimeter)
    return Glyph(ink, group.box, stroke_width, group.has_second_character, group)


def detect_glyph(strokes: Array, pixels: Array, max_segment_gap: float = MAX_GAP) -> Glyph | None:
    """Return the glyph in the U-Net output `strokes`, with its box scaled to `pixels`."""
    glyph = crop_glyph(strokes, 255, max_segment_gap)
    if not glyph or max(glyph.ink.shape) < MIN_GLYPH_SIDE or glyph.ink.max() < MIN_PEAK_SCORE:
        return None
    scale = max(pixels.shape[:2]) / max(strokes.shape)
    x, y, width, height = (round(value * scale) for value in glyph.box)
    return glyph._replace(box=(x, y, max(1, width), max(1, height)))


def subtract_background(pixels: Array, max_side: float) -> tuple[Array, float] | None:
    """Return the ink map and its peak, or None unless the image's border is uniform.

    In an image of up to `max_side` pixels, strokes may cross a pure white or black border.
    """
    grey = convert_to_grey(pixels)
    # As bytes, a constant border costs a fraction of what NumPy's concatenate and sort do.
    data = grey.tobytes()
    width = grey.shape[1]
    border = data[:width] + data[-width:] + data[::width] + data[width - 1 :: width]
    if border.count(border[0]) < len(border):
        border = np.sort(np.frombuffer(border, np.uint8), kind="stable").tobytes()
    background = border[len(border) // 2]
    spread = border[-1] - border[0]
    quintile = border[-1 - len(border) // 5 if background > 3 else len(border) // 5]
    is_pure = not 3 < background < 252 and quintile == background and max(grey.shape) <= max_side
    if spread > 255 * INK_THRESHOLD / 2 and not is_pure:  # too uneven for any peak
        return None
    ink = cv2.absdiff(grey, (background, 0, 0, 0)) if background else grey  # type: ignore[call-overload]
    peak = cv2.minMaxLoc(ink)[1]
    is_uniform = is_pure or spread <= peak * INK_THRESHOLD / 2
    return (ink, peak) if is_uniform and peak >= 3 * MIN_CONTRAST else None
