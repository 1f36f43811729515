"""The frozen `ink` preprocessing: segment one glyph, and render it white on black."""

import cv2
import numpy as np

from service.preprocessing.pixels import crop_image, is_uniform, make_blank_image_error
from service.preprocessing.segmentation import glyph as glyphs
from service.preprocessing.segmentation.glyph import INK_THRESHOLD, THUMBNAIL_SIDE, Glyph
from service.preprocessing.segmentation.unet import segment_strokes
from service.runtime.arrays import Array

# The longer side of the U-Net's input, in pixels:
MIN_SIDE = 64
DEFAULT_SIDE = 160
HIGH_RESOLUTION_SIDE = 384  # a retry, for a tiny glyph
REFINEMENT_SIDE = 96  # a second pass, on a crop around the glyph
MIN_UNREFINED_SIDE = 40  # a glyph segmented at this size needs no second pass


def extract_ink(pixels: Array, size: int) -> glyphs.Extraction:
    if max(pixels.shape[:2]) < glyphs.MIN_GLYPH_SIDE:
        raise make_blank_image_error()
    return glyphs.normalise_glyph(_segment_by_threshold(pixels) or _segment_by_unet(pixels), size)


def _segment_by_threshold(pixels: Array) -> Glyph | None:
    """The fast path, for scans and drawings on a uniform background."""
    if not (foreground := glyphs.subtract_background(pixels, THUMBNAIL_SIDE)):
        return None
    ink, peak = foreground
    glyph = glyphs.crop_glyph(ink, peak)
    if not glyph or max(ink.shape) <= THUMBNAIL_SIDE:
        return glyph
    x, y, width, height = glyph.box
    ink_area = cv2.countNonZero(glyph.ink)
    is_large = min(width, height) > max(THUMBNAIL_SIDE / 2, max(width, height) / 2.5)
    if is_large and ink_area > 0.9 * width * height:
        # A filled rectangle is a sheet on a desk or a letterboxed photo: search inside it.
        return _segment_by_unet(crop_image(pixels, glyph.box)).translate_box(x, y)
    # A large faint area may be the real glyph, next to darker noise or inside a border.
    faint_area = np.count_nonzero((ink > peak * INK_THRESHOLD / 2) & (ink <= peak * INK_THRESHOLD))
    return glyph if faint_area < ink_area and not _is_border(glyph.ink) else None


def _is_border(ink: Array) -> bool:
    """Return whether strokes cover all four edges of `ink`, as a form field's border does."""
    depth = max(2, min(ink.shape) // 16)
    edges = (ink[:depth], ink[-depth:], ink.T[:depth], ink.T[-depth:])
    return min(ink.shape) > THUMBNAIL_SIDE and all(edge.any(0).mean() > 0.95 for edge in edges)


def _segment_by_unet(pixels: Array) -> Glyph:
    """Run the U-Net on the whole image, and again on a crop if the glyph is small."""
    if is_uniform(pixels):
        raise make_blank_image_error()
    side = max(pixels.shape[:2])
    coarse = _segment_at_scale(pixels, min(max(side, MIN_SIDE), DEFAULT_SIDE))
    if coarse is None and side > DEFAULT_SIDE:
        coarse = _segment_at_scale(pixels, min(side, HIGH_RESOLUTION_SIDE))
    if coarse is None:
        raise make_blank_image_error()
    if max(coarse.ink.shape) >= MIN_UNREFINED_SIDE or side <= MIN_SIDE:
        return coarse
    x, y, width, height = coarse.box
    radius = max(round(0.9 * max(width, height)), side // 20)
    left = max(0, x + width // 2 - radius)
    top = max(0, y + height // 2 - radius)
    crop = crop_image(pixels, (left, top, 2 * radius, 2 * radius))
    if not (fine := _segment_at_scale(crop, REFINEMENT_SIDE)):
        raise make_blank_image_error()
    has_second = fine.has_second_character or coarse.has_second_character
    return fine.translate_box(left, top)._replace(has_second_character=has_second)


def _segment_at_scale(pixels: Array, side: int) -> Glyph | None:
    return glyphs.detect_glyph(segment_strokes(pixels, side), pixels)
