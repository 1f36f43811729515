"""Convert a horizontal crop of one text line to an ink map of LINE_HEIGHT rows."""

from itertools import groupby
from typing import NamedTuple

import cv2
import numpy as np

from service.preprocessing.specs import LINE_HEIGHT
from service.runtime.arrays import Array

MAX_CROP_HEIGHT = 100  # pixels; a shorter image is one field, and needs no U-Net unless tilted
WIDTH_STEP = 8  # widths are rounded to a multiple, so that more lines can share a batch
MAX_WIDTH = 1024  # bounds the time spent on a very long crop
WORKING_HEIGHT = 72  # enough to trim a loose crop and keep LINE_HEIGHT rows
SHORT_ASPECT = 3.0  # a shorter crop is stretched, or narrow digits would share a logit column
STRETCH = 0.35  # fraction of the difference from SHORT_ASPECT that is added
# Fractions of the text height:
MAX_STROKE_WIDTH = 0.4  # anything wider is a shadow
Y_MARGIN = 0.13
X_MARGIN = 0.2
MIN_OTHER_LINE_HEIGHT = 0.6
MAX_OVERSHOOT = 0.25  # of a single stroke, above or below the others
# Fractions of the ink map's peak:
DARK_THRESHOLD = 0.7
STROKE_THRESHOLD = 0.35
FAINT_THRESHOLD = 0.17
MAX_DIGIT_CROSSINGS = 2  # strokes that a row of a single digit crosses
MIN_ROW_ENERGY = 0.33  # fraction of the highest edge energy of any row
DARK_INK_BIAS = 1.15  # a prior for dark ink, as light ink is rarer


class Bounds(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int


class LineCrop(NamedTuple):
    ink: Array  # uint8 of shape (LINE_HEIGHT, width); background is 0, and the peak 255
    to_image: Array  # the 3x3 affine matrix from `ink` to the image
    contrast: float  # the peak before normalisation, in grey levels
    has_other_text: bool = False  # outside the crop

    def apply_matrix(self, matrix: Array) -> "LineCrop":
        return LineCrop(self.ink, matrix @ self.to_image, self.contrast, self.has_other_text)


def make_affine_matrix(x: float, y: float, x_scale: float = 1, y_scale: float = 1) -> Array:
    return np.array([[x_scale, 0, x], [0, y_scale, y], [0, 0, 1]])


def _resize_line(pixels: Array, width: int, height: int) -> Array:
    # Linear interpolation is several times faster, and skips no pixel down to half the size.
    interpolation = cv2.INTER_AREA if pixels.shape[0] > 2 * height else cv2.INTER_LINEAR
    return cv2.resize(pixels, (width, height), interpolation=interpolation)


def compute_ink_map(grey: Array) -> Array:
    """Return each pixel's difference from the local background, for dark or light ink."""
    kernel_side = max(5, round(MAX_STROKE_WIDTH * len(grey))) | 1
    operation = cv2.MORPH_BLACKHAT if _is_dark_on_light(grey) else cv2.MORPH_TOPHAT
    return cv2.morphologyEx(grey, operation, np.ones((kernel_side, kernel_side), np.uint8))


def _is_dark_on_light(grey: Array) -> bool:
    """Return whether pixels deviate further below their local median than above it."""
    step = max(1, round(len(grey) / 16))
    sample = np.ascontiguousarray(grey[::step, ::step])
    median = cv2.medianBlur(sample, 7)
    dark_deviation = cv2.norm(cv2.subtract(median, sample))
    return DARK_INK_BIAS * dark_deviation >= cv2.norm(cv2.subtract(sample, median))


def find_ink_bounds(ink: Array) -> Bounds:
    """Return the bounds of the text, ignoring rulings that cross the whole crop."""
    left, right = _find_span((ink - ink.min(1, keepdims=True)).max(0), FAINT_THRESHOLD)
    ink = ink - ink.min(0, keepdims=True)
    row_peaks = ink.max(1)
    ink_top, ink_bottom = _find_span(row_peaks, STROKE_THRESHOLD)
    # A row of digits has many vertical edges. An underline or a stray mark has few.
    edges = cv2.Sobel(ink, cv2.CV_32F, 1, 0, ksize=1)
    energies = np.convolve(np.einsum("yx,yx->y", edges, edges), (1, 1, 1))[1:-1]
    top, bottom = _find_span(energies - energies.min(), MIN_ROW_ENERGY)
    overshoot = round(MAX_OVERSHOOT * (bottom - top))
    top = max(ink_top, top - overshoot)
    bottom = min(ink_bottom, bottom + overshoot) + 1
    # Extend the bounds so as not to cut a dark stroke, or any stroke of a single digit.
    peak = row_peaks.item(row_peaks.argmax())
    is_stroke = ink[energies.argmax()] >= STROKE_THRESHOLD * peak
    crossing_count = int(is_stroke[0]) + np.count_nonzero(is_stroke[1:] > is_stroke[:-1])
    threshold = DARK_THRESHOLD if crossing_count > MAX_DIGIT_CROSSINGS else STROKE_THRESHOLD
    is_dark = (row_peaks >= threshold * peak).tolist()
    while top > 0 and is_dark[top] and is_dark[top - 1]:
        top -= 1
    while bottom < len(ink) and is_dark[bottom - 1] and is_dark[bottom]:
        bottom += 1
    if bottom - top < min(ink.shape) / 8:  # a dash or a dot is not magnified
        return Bounds(left, 0, right + 1, len(ink))
    return Bounds(left, top, right + 1, bottom)


def _find_span(profile: Array, fraction: float) -> tuple[int, int]:
    """Return the first and last index at which `profile` reaches `fraction` of its peak."""
    (indices,) = (profile >= fraction * profile.item(profile.argmax())).nonzero()
    return int(indices[0]), int(indices[-1])


def compute_line_geometry(crop: Array, left: int, top: int) -> tuple[tuple[int, int], Array]:
    """Return the size to which `crop` is scaled, and the matrix from there to the image."""
    height, width = crop.shape
    aspect = width / height + STRETCH * max(0, SHORT_ASPECT - width / height)
    line_width = min(MAX_WIDTH, WIDTH_STEP * round(LINE_HEIGHT * aspect / WIDTH_STEP))
    to_image = make_affine_matrix(left, top, width / line_width, height / LINE_HEIGHT)
    return (line_width, LINE_HEIGHT), to_image


def crop_ink_map(ink: Array, bounds: Bounds) -> LineCrop:
    """Crop `ink` to `bounds` plus margins, and scale it to LINE_HEIGHT rows and a peak of 255."""
    x_margin = round(X_MARGIN * (bounds.bottom - bounds.top))
    y_margin = round(Y_MARGIN * (bounds.bottom - bounds.top))
    padded = cv2.copyMakeBorder(ink, y_margin, y_margin, x_margin, x_margin, cv2.BORDER_CONSTANT)
    left, top, right, bottom = bounds
    crop = padded[top : bottom + 2 * y_margin, left : right + 2 * x_margin]
    size, to_image = compute_line_geometry(crop, left - x_margin, top - y_margin)
    crop = _resize_line(crop, *size)
    contrast = cv2.minMaxLoc(crop)[1]
    return LineCrop(cv2.convertScaleAbs(crop, alpha=255 / max(contrast, 1)), to_image, contrast)


def _has_other_line(ink: Array, bounds: Bounds, contrast: float) -> bool:
    """Return whether dark text of a similar height lies above or below `bounds`."""
    min_row_count = round(MIN_OTHER_LINE_HEIGHT * (bounds.bottom - bounds.top))
    if max(bounds.top, len(ink) - bounds.bottom) < min_row_count:
        return False
    rulings = cv2.dilate(ink, np.ones((1, 5), np.uint8)).min(0)  # vertical, or slightly tilted
    is_dark = (np.maximum(ink, rulings) - rulings).max(1) >= DARK_THRESHOLD * contrast
    is_dark[bounds.top : bounds.bottom] = False
    return any(dark and len(list(run)) >= min_row_count for dark, run in groupby(is_dark.tolist()))


def crop_grey_image(grey: Array) -> LineCrop:
    height, width = grey.shape
    if (scale := WORKING_HEIGHT / height) < 1:
        grey = _resize_line(grey, max(1, round(width * scale)), WORKING_HEIGHT)
    ink = compute_ink_map(grey)
    bounds = find_ink_bounds(ink)
    crop = crop_ink_map(ink, bounds)
    if _has_other_line(ink, bounds, crop.contrast):
        crop = crop._replace(has_other_text=True)
    if scale < 1:
        crop = crop.apply_matrix(make_affine_matrix(0, 0, width / grey.shape[1], 1 / scale))
    return crop
