"""Group connected components into text lines, and fit a rotated box to the main line."""

from itertools import compress
from typing import NamedTuple

import cv2
import numpy as np

from service.preprocessing.pixels import binarise_image
from service.preprocessing.segmentation.components import Components, measure_components
from service.preprocessing.segmentation.line_crop import make_affine_matrix
from service.runtime.arrays import Array

MIN_HEIGHT = 4  # pixels; a shorter line is noise
STROKE_SCORE = 64  # of the U-Net's 255
CONFIDENT_SCORE = 160
MAX_COMPONENTS = 160  # 20 seven-segment digits; bounds the time spent on noise
MAX_OTHER_PERIMETER = 0.7  # fraction of the line's perimeter; more than this is other text
# Multiples of the text height:
MAX_WORD_GAP = 2.5  # horizontally, between components of one line
MAX_STROKE_GAP = 0.25  # in any direction, between components of one character
MAX_POINT_SIDE = 0.3  # a smaller component joins a line only within MAX_POINT_GAP
MAX_POINT_GAP = 0.7
MIN_OTHER_HEIGHT = 0.55  # a taller component outside the line is other text
MIN_TILT_ASPECT = 2.5  # the angle of a shorter line cannot be estimated
# The border of a form field or display panel, which the U-Net mistakes for text:
CANNY_THRESHOLDS = 30, 70
MIN_BORDER_AREA = 300  # pixels
MIN_BORDER_FILL = 0.88  # contour area over that of its minimum rectangle; an ellipse has 0.79
MIN_BORDER_ASPECT = 0.9  # a narrower hole may be the inside of a 0
TOLERANCE = 0.25  # fraction of the border's height; its own lines lie outside the hole


def make_corner_matrix(width: float, height: float) -> Array:
    return np.array([[0, width, width, 0], [0, 0, height, height], [1, 1, 1, 1]])


class RotatedBox(NamedTuple):
    centre: Array  # x, y
    length: float
    height: float
    angle: float  # radians, clockwise
    has_inline_text: bool = False  # other text, further along the same line
    has_other_line: bool = False  # other text, above or below

    def make_crop_matrix(self, width: float, height: float, scale: float) -> Array:
        """Return the 3x3 matrix from a deskewed, centred crop of that size to the image."""
        cos = np.cos(self.angle) / scale
        sin = np.sin(self.angle) / scale
        rotation = np.array([[cos, -sin, self.centre[0]], [sin, cos, self.centre[1]], [0, 0, 1]])
        return np.asarray(rotation @ make_affine_matrix(-width / 2, -height / 2))

    def compute_corners(self) -> Array:
        """Return the corners in homogeneous coordinates, with shape (3, 4)."""
        to_image = self.make_crop_matrix(self.length, self.height, 1)
        return np.asarray(to_image @ make_corner_matrix(self.length, self.height))

    def apply_matrix(self, matrix: Array) -> "RotatedBox":
        scale = np.hypot(*matrix[:2, 0])
        centre = matrix[:2] @ np.append(self.centre, 1)
        angle = self.angle + np.arctan2(matrix[1, 0], matrix[0, 0])
        scaled = self._replace(length=self.length * scale, height=self.height * scale)
        return scaled._replace(centre=centre, angle=angle)


def find_main_line(strokes: Array) -> RotatedBox | None:
    """Return the box of the top-scoring line in the U-Net output `strokes`, if there is one."""
    if strokes.max() < CONFIDENT_SCORE:
        return None
    mask = binarise_image(strokes, STROKE_SCORE)
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    table = measure_components(contours, mask, MAX_COMPONENTS)
    heights = (table.ends - table.starts)[:, 1]
    line_ids = _assign_line_ids(table, heights)
    is_selected = line_ids == np.argmax(np.bincount(line_ids, table.scores))
    points = np.vstack(list(compress(table.contours, is_selected)))[:, 0] + 0.5
    box = _fit_box(points, 0)
    if box.length > MIN_TILT_ASPECT * heights[is_selected].max():
        x, y = (points - points.mean(0)).T
        box = min(box, _fit_box(points, np.arctan2(x @ y, x @ x)), key=lambda fit: fit.height)
    if box.height < MIN_HEIGHT or box.length < 1:
        return None
    is_other = ~is_selected & ~(table.is_clipped & ~table.is_clipped[is_selected].all())
    max_perimeter = MAX_OTHER_PERIMETER * table.perimeters[is_selected].sum()
    if table.perimeters[is_other].sum() <= max_perimeter:
        is_other &= heights > MIN_OTHER_HEIGHT * heights[is_selected].max()
    offsets = (table.starts + table.ends)[is_other] / 2 - box.centre
    is_off_line = np.abs(offsets @ (-np.sin(box.angle), np.cos(box.angle))) > box.height
    return box._replace(has_inline_text=not is_off_line.all(), has_other_line=any(is_off_line))


def _assign_line_ids(table: Components, heights: Array) -> Array:
    """Return, for each component, the lowest index among the components of its line."""
    # Shape (count, count, 2): the x and y gaps of each pair, negative where they overlap.
    gaps = np.maximum(table.starts[:, None], table.starts)
    gaps -= np.minimum(table.ends[:, None], table.ends)
    max_heights = np.maximum.outer(heights, heights)
    sides = (table.ends - table.starts).max(1)
    is_point = np.minimum.outer(sides, sides) < MAX_POINT_SIDE * max_heights
    is_linked = gaps[..., 0] <= np.where(is_point, MAX_POINT_GAP, MAX_WORD_GAP) * max_heights
    is_linked &= -gaps[..., 1] >= 0.4 * np.minimum.outer(heights, heights)
    is_linked |= gaps.max(2) <= MAX_STROKE_GAP * max_heights
    line_ids = np.arange(len(heights))
    while ((lowest_ids := np.where(is_linked, line_ids, len(heights)).min(1)) < line_ids).any():
        line_ids = lowest_ids
    return line_ids


def _fit_box(points: Array, angle: float) -> RotatedBox:
    axes = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    rotated = axes @ points.T
    length, height = np.ptp(rotated, axis=1) + 1
    return RotatedBox((rotated.min(1) + rotated.max(1)) / 2 @ axes, length, height, angle)


def find_enclosing_border(grey: Array, box: RotatedBox) -> RotatedBox | None:
    """Return the interior of the smallest closed rectangle that contains `box`, if any."""
    edges = cv2.dilate(cv2.Canny(grey, *CANNY_THRESHOLDS), np.ones((2, 2), np.uint8))
    borders = []
    for contour in cv2.findContours(edges, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]:
        area = cv2.contourArea(contour, oriented=True)  # positive only for a hole
        if area < MIN_BORDER_AREA or area < box.length * box.height / 2:
            continue
        centre, size, degrees = cv2.minAreaRect(contour)
        turns = round(degrees / 90)
        length, height = size[::-1] if turns % 2 else size
        border = RotatedBox(np.add(centre, 0.5), length, height, np.radians(degrees - 90 * turns))
        if area > MIN_BORDER_FILL * length * height and length > MIN_BORDER_ASPECT * height:
            corners = np.linalg.solve(border.make_crop_matrix(0, 0, 1), box.compute_corners())[:2]
            if (np.abs(corners).max(1) < np.array([length, height]) / 2 + TOLERANCE * height).all():
                borders.append(border)
    return min(borders, key=lambda border: border.length * border.height, default=None)
