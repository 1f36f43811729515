"""The frozen `line` preprocessing: locate one text line in an image, deskew it and crop it."""

import cv2
import numpy as np

from service.preprocessing.pixels import (
    MIN_CONTRAST,
    binarise_image,
    convert_to_grey,
    downsample_image,
    make_blank_image_error,
)
from service.preprocessing.segmentation import line_crop, rotated_box
from service.preprocessing.segmentation.line_crop import LineCrop, make_affine_matrix
from service.preprocessing.segmentation.rotated_box import RotatedBox, make_corner_matrix
from service.preprocessing.segmentation.unet import segment_strokes
from service.runtime.arrays import Array
from service.schemas import UncertainReason

MIN_SIDE = 700  # of the decoded image; a long or small number needs more pixels than one digit
MAX_CROP_TILT = 0.55  # the correlation of x and y over its ink
# The size of the U-Net's input, in pixels:
DEFAULT_AREA = 20_000
HIGH_RESOLUTION_AREA = 90_000  # a retry, for tiny text
MAX_REFINEMENT_AREA = 30_000  # a second pass, on a crop around the line
MAX_UNET_SIDE = 640
BORDER_SEARCH_SIDE = 200  # pixels; the least image side at which borders are detected
MAX_TEXT_HEIGHT = 0.75  # fraction of a border's height; a taller box is the border itself
BORDER_INSET = 0.03  # fraction of a border's height, which excludes its lines
# Text heights, in pixels:
MIN_LEGIBLE_HEIGHT = 8
MIN_UNREFINED_HEIGHT = 22  # a line segmented at this height needs no second pass
REFINEMENT_HEIGHT = 24
CROP_HEIGHT = 36
# Multiples of the text height:
X_MARGIN = 1.2  # includes a decimal point or minus sign that the U-Net missed
Y_MARGIN = 0.3  # tells a ruling, which continues, from a stroke
MAX_END_ENERGY = 0.5  # edge energy at either end of a crop, as a fraction of its mean


def extract_line(pixels: Array) -> tuple[LineCrop, UncertainReason | None]:
    if min(pixels.shape[:2]) <= rotated_box.MIN_HEIGHT:
        raise make_blank_image_error()
    is_field = len(pixels) <= line_crop.MAX_CROP_HEIGHT
    crop = line_crop.crop_grey_image(convert_to_grey(pixels)) if is_field else None
    if crop is None or _is_tilted(crop.ink):
        crop = _extract_from_photo(pixels)
    if crop.contrast < MIN_CONTRAST:
        raise make_blank_image_error()
    if np.hypot(*crop.to_image[:2, 1]) * len(crop.ink) < MIN_LEGIBLE_HEIGHT:
        return crop, "too_small"
    return crop, "several_marks" if crop.has_other_text else None


def _is_tilted(ink: Array) -> bool:
    moments = cv2.moments(binarise_image(ink, 128), binaryImage=True)
    xx, xy, yy = (moments[name] for name in ("mu20", "mu11", "mu02"))
    return xx > rotated_box.MIN_TILT_ASPECT**2 * yy and xy * xy > MAX_CROP_TILT**2 * xx * yy


def _extract_from_photo(pixels: Array) -> LineCrop:
    box, strokes, strokes_to_image = _locate_line(pixels)
    small, factor = downsample_image(pixels, BORDER_SEARCH_SIDE / max(pixels.shape[:2]))
    small_box = box.apply_matrix(make_affine_matrix(0, 0, 1 / factor, 1 / factor))
    border = rotated_box.find_enclosing_border(convert_to_grey(small), small_box)
    has_other_text = box.has_inline_text or box.has_other_line
    if not (border and (has_other_text or box.height > MAX_TEXT_HEIGHT * border.height * factor)):
        return _crop_line(pixels, box, strokes, strokes_to_image)
    border = border.apply_matrix(make_affine_matrix(0, 0, factor, factor))
    interior, to_image = _crop_rotated_box(pixels, border, -BORDER_INSET, -BORDER_INSET, 1)
    crop = _crop_line(interior, *_locate_line(interior)).apply_matrix(to_image)
    if not has_other_text:
        return crop
    # The other text may have been only the border: erase the field, and search again.
    field = border._replace(length=border.length + border.height, height=2 * border.height)
    _, strokes, strokes_to_image = _segment_at_scale(pixels, DEFAULT_AREA)
    strokes = _fill_polygon(strokes, strokes_to_image, field.compute_corners(), 0)
    has_other_text = crop.has_other_text or rotated_box.find_main_line(strokes) is not None
    return crop._replace(has_other_text=has_other_text)


def _fill_polygon(canvas: Array, canvas_to_image: Array, corners: Array, value: int) -> Array:
    """Fill the polygon whose `corners` are given in image coordinates."""
    points = np.rint(np.linalg.solve(canvas_to_image, corners)[:2].T).astype(np.int32)
    return cv2.fillConvexPoly(canvas, points, value)


def _crop_line(pixels: Array, box: RotatedBox, strokes: Array, strokes_to_image: Array) -> LineCrop:
    region, to_image = _crop_rotated_box(pixels, box, X_MARGIN, Y_MARGIN, CROP_HEIGHT / box.height)
    strokes = _warp_image(strokes, strokes_to_image, to_image, region.shape[1::-1])
    ink = _erase_rulings(line_crop.compute_ink_map(_project_colours(region, strokes)), strokes)
    # Outside the image, the region only replicates the edge pixels.
    image_corners = make_corner_matrix(pixels.shape[1], pixels.shape[0])
    ink &= _fill_polygon(np.zeros_like(ink), to_image, image_corners, 255)
    margin = round(len(ink) * Y_MARGIN / (1 + 2 * Y_MARGIN))
    text_rows = ink[margin:-margin]
    bounds = line_crop.find_ink_bounds(text_rows)._replace(top=margin, bottom=len(ink) - margin)
    crop = line_crop.crop_ink_map(ink, bounds).apply_matrix(to_image)
    has_other_text = box.has_inline_text or box.has_other_line or _is_line_truncated(text_rows)
    return crop._replace(has_other_text=has_other_text)


def _is_line_truncated(ink: Array) -> bool:
    """Return whether text fills the margin at either end, as when the U-Net missed part of it."""
    energies = np.square(cv2.Sobel(ink, cv2.CV_32F, 1, 0, ksize=1)).sum(0)
    end_width = len(ink) * 2 // 3
    end_energy = max(energies[:end_width].mean(), energies[-end_width:].mean())
    return bool(end_energy > MAX_END_ENERGY * energies.mean())


def _locate_line(pixels: Array) -> tuple[RotatedBox, Array, Array]:
    """Return the line's box, the U-Net output, and the matrix from that output to the image."""
    area = pixels.shape[0] * pixels.shape[1]
    coarse, strokes, matrix = _segment_at_scale(pixels, min(area, DEFAULT_AREA))
    if coarse is None and area > DEFAULT_AREA:
        coarse, strokes, matrix = _segment_at_scale(pixels, min(area, HIGH_RESOLUTION_AREA))
    if coarse is None:
        raise make_blank_image_error()
    box = coarse.apply_matrix(matrix)
    if coarse.height >= MIN_UNREFINED_HEIGHT:
        return box, strokes, matrix
    box = _extend_box(box, pixels.shape[1])
    region, to_image = _crop_rotated_box(pixels, box, 0, 1.25, REFINEMENT_HEIGHT / box.height)
    area = region.shape[0] * region.shape[1]
    fine, strokes, matrix = _segment_at_scale(region, min(area, MAX_REFINEMENT_AREA))
    if fine is None:
        raise make_blank_image_error()
    fine = fine._replace(has_other_line=fine.has_other_line or box.has_other_line)
    return fine.apply_matrix(to_image @ matrix), strokes, to_image @ matrix


def _extend_box(box: RotatedBox, image_width: int) -> RotatedBox:
    """Lengthen `box` for the second pass, as the first misses much of a long line."""
    is_long = box.has_inline_text or box.length > 2 * box.height
    radius = image_width if is_long else box.length / 2 + 4 * box.height
    left = max(0, box.centre[0] - radius)
    right = min(image_width, box.centre[0] + radius)
    offset = ((left + right) / 2 - box.centre[0]) * np.array([1, np.tan(box.angle)])
    return box._replace(centre=box.centre + offset, length=max(right - left, box.length))


def _segment_at_scale(pixels: Array, area: int) -> tuple[RotatedBox | None, Array, Array]:
    """As `_locate_line`, in one pass at `area` pixels. The box is in the output's coordinates."""
    height, width = pixels.shape[:2]
    side = min(MAX_UNET_SIDE, round(max(height, width) * (area / height / width) ** 0.5))
    strokes = segment_strokes(downsample_image(pixels, side / max(height, width))[0], side)
    scale = max(height, width) / max(strokes.shape)
    return rotated_box.find_main_line(strokes), strokes, make_affine_matrix(0, 0, scale, scale)


def _crop_rotated_box(
    pixels: Array, box: RotatedBox, x_margin: float, y_margin: float, scale: float
) -> tuple[Array, Array]:
    """Return the deskewed crop, with margins in units of `box.height`, and its matrix."""
    length = box.length + 2 * x_margin * box.height
    scale = min(scale, 2 * line_crop.MAX_WIDTH / length)
    size = round(length * scale), max(8, round(box.height * (1 + 2 * y_margin) * scale))
    to_image = box.make_crop_matrix(*size, scale)
    corners = to_image[:2] @ make_corner_matrix(*size)
    left, top = corners.min(1).clip(0).astype(int)
    right, bottom = corners.max(1).astype(int)
    region, factor = downsample_image(pixels[top : bottom + 2, left : right + 2], scale / 1.2)
    region_to_image = make_affine_matrix(left, top, factor, factor)
    return _warp_image(region, region_to_image, to_image, size), to_image


def _warp_image(
    source: Array, source_to_image: Array, target_to_image: Array, size: tuple[int, ...]
) -> Array:
    matrix = np.linalg.solve(target_to_image, source_to_image)
    # OpenCV has integer coordinates at pixel centres; these matrices have them at pixel corners.
    matrix = make_affine_matrix(-0.5, -0.5) @ matrix @ make_affine_matrix(0.5, 0.5)
    return cv2.warpAffine(source, matrix[:2], size, borderMode=cv2.BORDER_REPLICATE)


def _erase_rulings(ink: Array, strokes: Array) -> Array:
    """Erase straight lines that cross all of `ink`, except where the U-Net found `strokes`."""
    height, width = (length | 1 for length in ink.shape)
    rulings = np.zeros_like(ink)
    for line_shape, dilation_shape in ((1, width), (3, 1)), ((height, 1), (1, 3)):
        dilated = cv2.dilate(ink, np.ones(dilation_shape, np.uint8))  # tolerates a slight tilt
        lines = cv2.morphologyEx(dilated, cv2.MORPH_OPEN, np.ones(line_shape, np.uint8))
        rulings = np.maximum(rulings, lines)
    return cv2.subtract(ink, cv2.multiply(rulings, 255 - strokes, scale=1 / 255))


def _project_colours(pixels: Array, strokes: Array) -> Array:
    """Convert to grey with a matched filter, which best separates the ink from the rulings."""
    is_ink = (strokes > rotated_box.CONFIDENT_SCORE).ravel()
    if pixels.ndim == 2 or not is_ink.any():
        return convert_to_grey(pixels)
    detail = cv2.subtract(cv2.blur(pixels, (21, 21)), pixels, dtype=cv2.CV_32F).reshape(-1, 3)
    dilated = cv2.dilate(strokes, np.ones((7, 7), np.uint8))
    background = detail[dilated.ravel() < rotated_box.STROKE_SCORE]
    covariance = background.T @ background / max(1, len(background))
    ridge = (0.05 * np.trace(covariance) + 2) * np.eye(3)
    weights = np.linalg.solve(covariance + ridge, detail[is_ink].mean(0))
    weights /= np.abs(weights).sum() + 1e-9
    return cv2.transform(pixels, np.append(weights, -255 * weights.clip(max=0).sum())[None])
