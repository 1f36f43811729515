"""The frozen `sign` preprocessing: segment one glyph without its border, and detect a second."""

from collections.abc import Sequence
from math import inf, sqrt

import cv2
import numpy as np

from service.preprocessing.pixels import (
    binarise_image,
    crop_image,
    downsample_image,
    is_uniform,
    make_blank_image_error,
)
from service.preprocessing.segmentation import glyph as glyphs
from service.preprocessing.segmentation.components import MAX_COMPONENTS, MAX_GAP
from service.preprocessing.segmentation.glyph import DILATION_SIDE, INK_THRESHOLD, Glyph
from service.preprocessing.segmentation.unet import segment_sign
from service.runtime.arrays import Array, Box

# The size of the U-Net's input, in pixels:
MIN_AREA = 3_000
CROP_AREA = 5_000  # for an image of up to MAX_CROP_AREA, which the glyph mostly fills
DEFAULT_AREA = 9_400
HIGH_RESOLUTION_AREA = 70_000  # a retry, for a tiny glyph
MAX_UNET_SIDE = 448
REFINEMENT_SIDE = 64  # a second pass, on a crop of REFINEMENT_CONTEXT times the glyph's side
REFINEMENT_CONTEXT = 1.8
MIN_UNREFINED_SIDE = 28  # a glyph segmented at this size needs no second pass
MAX_CROP_AREA = 14_000
SECOND_CHARACTER_THRESHOLD = 0.4  # on the U-Net's probability
COARSE_SECOND_CHARACTER_THRESHOLD = 0.8  # in a pass that was then refined
# Seven-segment displays:
MAX_SEGMENT_GAP = 0.7  # fraction of the group's side; a gap can be almost one segment long
MIN_SEGMENT_COUNT = 3
MIN_SEGMENT_SCORE = 128  # of the U-Net's 255
MAX_UNLIT_CONTRAST = 0.35  # fraction of the lit segments' contrast
# Uniform backgrounds:
FAINT_THRESHOLD = 0.08  # fraction of the peak; a second character may be this faint
MIN_BORDERLESS_HEIGHT = 0.88  # fraction of the height of all ink; a bordered glyph is shorter
MAX_SINGLE_ASPECT = 1.05  # a wider component may be two touching digits
MAX_TRAILING_HEIGHT = 0.3  # fraction of the glyph's height, as for the detached bar of a 5
MIN_RING_FILL = 0.72  # contour area over that of its minimum rectangle; a circle has 0.79
MIN_BOX_FILL = 0.87
MIN_BORDER_ASPECT = 0.3
MIN_RING_ASPECT = 0.88
MIN_RULING_FILL = 0.6  # fraction of a row or column that is ink, and of the ink in such lines


def extract_sign(pixels: Array, size: int) -> glyphs.Extraction:
    if (image_side := max(pixels.shape[:2])) < glyphs.MIN_GLYPH_SIDE:
        raise make_blank_image_error()
    if not (foreground := glyphs.subtract_background(pixels, inf)):
        glyph = _segment_by_unet(pixels)
    elif image_side <= glyphs.THUMBNAIL_SIDE:
        glyph = _crop_all_ink(*foreground, is_thumbnail=True) or _segment_by_unet(pixels)
    else:
        glyph = _segment_on_uniform_background(pixels, *foreground)
    if (side := max(glyph.ink.shape)) > 2 * DILATION_SIDE:
        ink, factor = downsample_image(glyph.ink, DILATION_SIDE / side)
        glyph = glyph._replace(ink=ink, stroke_width=glyph.stroke_width / factor)
    return glyphs.normalise_glyph(glyph, size)


def _segment_on_uniform_background(pixels: Array, ink: Array, peak: float) -> Glyph:
    """Threshold a scan or drawing; run the U-Net only if it may hold more than one bare glyph."""
    x, y, width, height = cv2.boundingRect(binarise_image(ink, peak * FAINT_THRESHOLD))
    if glyph := _crop_all_ink(crop_image(ink, (x, y, width, height)), peak, is_thumbnail=False):
        tolerance = 4 + max(width, height) // 16  # pixels of antialiasing and JPEG ringing
        is_complete = max(height - len(glyph.ink), width - glyph.ink.shape[1]) <= tolerance
        is_clipped = min(x, y, ink.shape[1] - x - width, len(ink) - y - height) == 0
        if is_complete and not (is_clipped and _is_ruling(glyph.ink)):
            return glyph.translate_box(x, y)
    region = _expand_box((x, y, width, height), round(0.3 * max(width, height)) + 4)
    glyph = _segment_by_unet(crop_image(pixels, region))
    if thresholded := glyphs.crop_glyph(ink, peak, MAX_SEGMENT_GAP):
        *_, unet_height = glyph.box
        if MIN_BORDERLESS_HEIGHT < unet_height / len(thresholded.ink) < 1 / MIN_BORDERLESS_HEIGHT:
            # The U-Net removed no border, so prefer the thresholded pixels to its mask.
            return thresholded._replace(has_second_character=glyph.has_second_character)
    return glyph.translate_box(*region[:2])


def _crop_all_ink(ink: Array, peak: float, *, is_thumbnail: bool) -> Glyph | None:
    """Return all ink as one glyph, or None if it may include a border or a second character."""
    mask = binarise_image(ink, peak * INK_THRESHOLD)
    x, y, width, height = cv2.boundingRect(mask)
    box = x, y, width, height
    ink = cv2.threshold(crop_image(ink, box), peak * INK_THRESHOLD / 2, 0, cv2.THRESH_TOZERO)[1]
    if is_thumbnail and cv2.connectedComponents(mask)[0] == 2:  # the background, and one component
        return Glyph(ink, box, inf, False)  # a thumbnail's strokes need no dilation
    if not is_thumbnail and width > MAX_SINGLE_ASPECT * height:
        return None
    contours = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    if len(contours) > MAX_COMPONENTS or not _is_one_character(contours):
        return None
    if _may_be_border(max(contours, key=cv2.contourArea), crop_image(mask, box)):
        return None
    perimeter = sum(cv2.arcLength(contour, True) for contour in contours)
    return Glyph(ink, box, glyphs.estimate_stroke_width(ink, perimeter), False)


def _is_one_character(contours: Sequence[Array]) -> bool:
    """Return whether each contour is just above, below or inside the tallest, or trails it."""
    boxes = sorted(map(cv2.boundingRect, contours), key=lambda box: box[3])  # by height
    left, top, width, height = boxes.pop()
    max_gap = MAX_GAP * max(width, height)
    for x, y, other_width, other_height in boxes:
        is_trailing = other_height < MAX_TRAILING_HEIGHT * height and y < top + max_gap
        is_aligned = x + other_width * 0.75 <= left + width or is_trailing
        gap = max(x - left - width, top - y - other_height, y - top - height)
        if x + other_width / 2 < left or not is_aligned or gap > max_gap:
            return False
    return True


def _is_ruling(ink: Array) -> bool:
    """Return whether `ink` is mostly horizontal and vertical lines, like the corner of a box."""
    mask = ink > 0
    lines = (mask.mean(1, keepdims=True) > MIN_RULING_FILL) | (mask.mean(0) > MIN_RULING_FILL)
    return bool(lines[mask].mean() > MIN_RULING_FILL)


def _may_be_border(contour: Array, mask: Array) -> bool:
    """Return whether `contour` is a box, or a ring with content. An empty ring is a 0."""
    short_side, long_side = sorted(cv2.minAreaRect(contour)[1])
    if short_side <= MIN_BORDER_ASPECT * long_side:
        return False
    fill = cv2.contourArea(contour) / (short_side * long_side)
    if not MIN_RING_FILL < fill <= MIN_BOX_FILL:
        return fill > MIN_BOX_FILL
    height, width = mask.shape
    has_content = bool(mask[height // 3 : -height // 3, width // 3 : -width // 3].any())
    # Content may touch its ring, so one component counts too if it is rounder than any digit.
    is_circle = short_side > MIN_RING_ASPECT * long_side
    return has_content and (is_circle or cv2.connectedComponents(mask)[0] > 2)


def _segment_by_unet(pixels: Array) -> Glyph:
    """Run the U-Net on the whole image, and again on a crop if the glyph is small."""
    area = pixels.shape[0] * pixels.shape[1]
    unet_area = DEFAULT_AREA if area > MAX_CROP_AREA else min(max(area, MIN_AREA), CROP_AREA)
    glyph, probability = _segment_at_scale(pixels, unet_area)
    if glyph is None and area > 2 * DEFAULT_AREA and not is_uniform(pixels):
        glyph, probability = _segment_at_scale(pixels, min(area, HIGH_RESOLUTION_AREA))
    if glyph is None:
        raise make_blank_image_error()
    if max(glyph.ink.shape) >= MIN_UNREFINED_SIDE:
        return glyph._replace(has_second_character=probability > SECOND_CHARACTER_THRESHOLD)
    has_second = probability > COARSE_SECOND_CHARACTER_THRESHOLD
    x, y, width, height = glyph.box
    radius = round(max(REFINEMENT_CONTEXT / 2 * max(width, height), sqrt(area) / 20))
    region = _expand_box((x + width // 2, y + height // 2, 0, 0), radius)
    crop = crop_image(pixels, region)
    scale = REFINEMENT_SIDE / (2 * radius)
    glyph, probability = _segment_at_scale(crop, crop.shape[0] * crop.shape[1] * scale**2)
    if glyph is None:
        raise make_blank_image_error()
    has_second |= probability > SECOND_CHARACTER_THRESHOLD
    return glyph.translate_box(*region[:2])._replace(has_second_character=has_second)


def _segment_at_scale(pixels: Array, area: float) -> tuple[Glyph | None, float]:
    """Segment at about `area` pixels. Also return the probability of a second character."""
    short_side, long_side = sorted(pixels.shape[:2])
    side = min(round(sqrt(area * long_side / short_side)), MAX_UNET_SIDE)
    strokes, probability = segment_sign(pixels, side)
    glyph = glyphs.detect_glyph(strokes, pixels, MAX_SEGMENT_GAP)
    if not (glyph and glyph.group):
        return None, probability
    if glyph.has_second_character or glyph.group.has_small_neighbour:
        probability = 1.0
    segment_count = cv2.connectedComponents(binarise_image(glyph.ink, MIN_SEGMENT_SCORE))[0] - 1
    if glyph.group.mask is not None and segment_count >= MIN_SEGMENT_COUNT:
        _erase_unlit_segments(crop_image(strokes, glyph.group.box), crop_image(pixels, glyph.box))
        glyph = glyphs.detect_glyph(strokes, pixels, MAX_SEGMENT_GAP) or glyph
    return glyph, probability


def _erase_unlit_segments(strokes: Array, pixels: Array) -> None:
    """Zero, in place, the `strokes` whose contrast in `pixels` is far below the 80th percentile."""
    is_stroke = strokes > MIN_SEGMENT_SCORE
    if is_stroke.all() or not pixels.size:
        return
    colours = np.atleast_3d(cv2.resize(pixels, strokes.shape[::-1])).astype(np.float32)
    contrast = np.abs(colours - colours[~is_stroke].mean(0)).sum(2)
    contrast = cv2.dilate(contrast, np.ones((3, 3), np.uint8))
    lit_contrast = np.sort(contrast[is_stroke])[-1 - is_stroke.sum() // 5]
    strokes[contrast < MAX_UNLIT_CONTRAST * lit_contrast] = 0


def _expand_box(box: Box, margin: int) -> Box:
    """Add `margin` pixels on each side, keeping the left and top non-negative."""
    x, y, width, height = box
    left = max(0, x - margin)
    top = max(0, y - margin)
    return left, top, x + width + margin - left, y + height + margin - top
