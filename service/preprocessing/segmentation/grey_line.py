"""The `grey_line` preprocessing: scale a text line, and normalise its contrast."""

import cv2
import numpy as np

from service.preprocessing.pixels import downsample_image
from service.preprocessing.segmentation.line_crop import (
    LineCrop,
    compute_line_geometry,
    make_affine_matrix,
)
from service.runtime.arrays import Array

BACKGROUND_LEVEL = 128  # of a normalised line, in which ink is higher
LEVELS_PER_DEVIATION = 32
INPUT_SCALE = 1 / 64  # from levels to the network's input
TRIM_HEIGHT = 48  # pixels; margins are measured at one to two times this height
# Fractions of the peak edge energy of any row or column:
MAX_BACKGROUND_ENERGY = 0.2  # what all of them share, up to this, is noise or a ruling
MIN_CORE_ENERGY = 0.24  # a row of digits has many vertical edges; an underline has few
MIN_ROW_ENERGY = 0.03
MIN_COLUMN_ENERGY = 0.01  # low, so that a faded digit at either end is kept
# Fractions of the text height:
MAX_OVERSHOOT = 0.2  # of a single stroke, beyond the core rows
X_MARGIN = 0.3
Y_MARGIN = 0.12  # tells a plain 1, which ends, from a border
REGION_MARGINS = np.array([16, 4])  # x and y, in pixels of a located line, which may lack a plain 1
SMOOTHING_SIGMA = 0.6  # pixels; suppresses a cheque's security pattern and a printer's dots
WINDOW = 33  # pixels over which the background and the contrast are estimated
GLOBAL_VARIANCE_WEIGHT = 0.25  # limits the amplification of an empty stretch of the line
MIN_VARIANCE = 1.0  # of quantisation noise, in squared grey levels
LIGHT_INK_SKEWNESS = -0.8  # below it, a line is inverted; the network can read either polarity


def _find_span(edges: Array, fraction: float) -> tuple[int, int]:
    """Return the start and end of the rows whose energy exceeds the background by `fraction`."""
    energies = np.einsum("yx,yx->y", edges, edges)
    low, peak, _, _ = cv2.minMaxLoc(energies)
    (rows,) = (energies >= min(low, MAX_BACKGROUND_ENERGY * peak) + fraction * peak).nonzero()
    return int(rows[0]), int(rows[-1]) + 1


def _trim_margins(grey: Array) -> tuple[Array, int, int]:
    """Return `grey` without its empty margins, and the left and top of what remains."""
    small, factor = downsample_image(grey, TRIM_HEIGHT / len(grey))
    dx, dy = (gradient.astype(np.float32) for gradient in cv2.spatialGradient(small))
    top, bottom = _find_span(dx, MIN_ROW_ENERGY)
    core_top, core_bottom = _find_span(dx, MIN_CORE_ENERGY)
    overshoot = round(MAX_OVERSHOOT * (core_bottom - core_top))
    top = max(top, core_top - overshoot)
    bottom = min(bottom, core_bottom + overshoot)
    left, right = _find_span(np.vstack([dx[top:bottom], dy[top:bottom]]).T, MIN_COLUMN_ENERGY)
    height = max(bottom - top, min(small.shape) / 8)  # a dash or a dot is not magnified
    x_margin = X_MARGIN * height
    y_margin = (0.5 + Y_MARGIN) * height - (bottom - top) / 2
    bounds = left - x_margin, top - y_margin, right + x_margin, bottom + y_margin
    left, top, right, bottom = (max(0, round(value * factor)) for value in bounds)
    return grey[top:bottom, left:right], left, top


def normalise_line(grey: Array) -> LineCrop:
    """Trim `grey`, scale it to the line height, and standardise it over a sliding window."""
    content, left, top = _trim_margins(grey)
    size, to_image = compute_line_geometry(content, left, top)
    # Linear interpolation is several times faster, and aliases little down to 0.6 times the size.
    interpolation = cv2.INTER_AREA if to_image[1, 1] > 1 / 0.6 else cv2.INTER_LINEAR
    scaled = cv2.resize(content.astype(np.float32), size, interpolation=interpolation)
    scaled = cv2.GaussianBlur(scaled, (3, 3), SMOOTHING_SIGMA)
    detail = cv2.blur(scaled, (WINDOW, WINDOW)) - scaled
    squares = detail * detail
    variances = cv2.blur(cv2.reduce(squares, 0, cv2.REDUCE_AVG), (WINDOW, 1))
    variance = cv2.mean(variances)[0] + MIN_VARIANCE
    is_light = np.vdot(squares, detail) < LIGHT_INK_SKEWNESS * detail.size * variance**1.5
    gain = -LEVELS_PER_DEVIATION if is_light else LEVELS_PER_DEVIATION
    detail *= gain / np.sqrt(variances + GLOBAL_VARIANCE_WEIGHT * variance + MIN_VARIANCE)
    ink = cv2.convertScaleAbs(np.maximum(detail + BACKGROUND_LEVEL, 0))
    return LineCrop(ink, to_image, variance**0.5)


def normalise_region(grey: Array, located: LineCrop) -> LineCrop:
    """Deskew and normalise the part of `grey` around a line that the U-Net `located`."""
    scales = np.hypot(*located.to_image[:2, :2])  # undone, so that the warp does not alias
    to_image = located.to_image @ make_affine_matrix(*-REGION_MARGINS, *1 / scales)
    size = np.ceil((located.ink.shape[::-1] + 2 * REGION_MARGINS) * scales).astype(int).tolist()
    flags = cv2.WARP_INVERSE_MAP | cv2.INTER_LINEAR
    region = cv2.warpAffine(grey, to_image[:2], size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    return normalise_line(region).apply_matrix(to_image)


def convert_to_input(ink: Array) -> Array:
    return (ink.astype(np.float32) - BACKGROUND_LEVEL) * INPUT_SCALE
