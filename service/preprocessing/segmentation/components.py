"""Measure the connected components of a binary mask, and select those of the main glyph."""

from collections.abc import Sequence
from math import hypot
from typing import NamedTuple

import cv2
import numpy as np

from service.runtime.arrays import Array, Box

# Fractions of the glyph's longer side:
MAX_GAP = 0.3  # to a detached stroke of the same glyph, like the bar of a 5
MAX_NOISE_GAP = 0.08  # to a component that is clipped, or smaller than MAX_NOISE_SIDE
MAX_NOISE_SIDE = 0.15
MIN_SECOND_HEIGHT = 0.62  # fraction of the glyph's height; a taller component is a second character
MIN_NEIGHBOUR_HEIGHT = 0.3  # the same, for a smaller character on the glyph's line
MIN_SEGMENT_SIDE = 0.4  # fraction of the main component's side, for a display's segments
MAX_BAR_PERIMETER = 3.3  # over the component's side; a line has 2, and a square 4
MAX_COMPONENTS = 40  # bounds the time spent on noise


class ComponentGroup(NamedTuple):
    box: Box
    mask: Array | None  # the selected components within `box`; None if the image has only one
    perimeter: float  # in pixels; about twice the length of the strokes
    has_second_character: bool = False
    has_small_neighbour: bool = False


class Components(NamedTuple):
    contours: Sequence[Array]
    perimeters: Array
    starts: Array  # (count, 2): left, top
    ends: Array  # (count, 2): right, bottom
    is_clipped: Array  # by the image's edge
    scores: Array  # highest for a long, central, unclipped component


class _Component(NamedTuple):
    contour: Array
    perimeter: float
    is_clipped: bool
    left: int
    top: int
    right: int
    bottom: int

    @property
    def side(self) -> int:
        return max(self.right - self.left, self.bottom - self.top)

    @property
    def is_bar(self) -> bool:
        return self.perimeter < MAX_BAR_PERIMETER * self.side

    def is_taller_than(self, height: float) -> bool:
        return not self.is_clipped and self.bottom - self.top > height


def measure_components(contours: Sequence[Array], mask: Array, max_count: int) -> Components:
    contours = sorted(contours, key=len, reverse=True)[:max_count]
    perimeters = np.array([cv2.arcLength(contour, True) + 1 for contour in contours])
    boxes = np.array([cv2.boundingRect(contour) for contour in contours])
    starts = boxes[:, :2]
    ends = starts + boxes[:, 2:]
    is_clipped = ((starts <= 0) | (ends >= mask.shape[::-1])).any(1)
    centre_distances = np.hypot(*((starts + ends) / mask.shape[::-1] - 1).T)
    scores = perimeters * np.where(is_clipped, 0.4, 1) * (1 - 0.35 * centre_distances)
    return Components(contours, perimeters, starts, ends, is_clipped, scores)


def select_components(mask: Array, max_segment_gap: float) -> ComponentGroup | None:
    """Return the top-scoring component with those near it, or None if `mask` is empty."""
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    if not contours:
        return None
    if len(contours) == 1:
        x, y, width, height = cv2.boundingRect(contours[0])
        return ComponentGroup((x, y, width, height), None, cv2.arcLength(contours[0], True))

    table = measure_components(contours, mask, MAX_COMPONENTS)
    main_index = int(table.scores.argmax())
    is_clipped = table.is_clipped & ~table.is_clipped[main_index]  # a tight crop clips them all
    # For so few components, plain Python is several times as fast as NumPy.
    columns = table.perimeters, is_clipped, *table.starts.T, *table.ends.T
    parts = list(map(_Component, table.contours, *(column.tolist() for column in columns)))
    main = parts.pop(main_index)
    group, others, box = _grow_group(main, parts, max_segment_gap)
    x, y, width, height = box
    min_height = MIN_SECOND_HEIGHT * height
    adjacent = [part for part in group if min(part.right, main.right) <= max(part.left, main.left)]
    candidates = others + adjacent if main.is_taller_than(min_height) else others
    has_second = any(part.is_taller_than(min_height) for part in candidates)
    perimeter = sum(part.perimeter for part in group)
    has_second |= sum(part.perimeter for part in others if not part.is_clipped) > perimeter
    on_line = (part for part in others if y < (part.top + part.bottom) / 2 < y + height)
    has_neighbour = any(part.is_taller_than(MIN_NEIGHBOUR_HEIGHT * height) for part in on_line)
    filled = np.zeros((height, width), np.uint8)
    cv2.drawContours(filled, [part.contour for part in group], -1, 255, cv2.FILLED, offset=(-x, -y))
    dilated = cv2.dilate(filled, np.ones((3, 3), np.uint8))  # keeps antialiased edges
    return ComponentGroup(box, dilated, perimeter, has_second, has_neighbour)


def _grow_group(
    main: _Component, parts: list[_Component], max_segment_gap: float
) -> tuple[list[_Component], list[_Component], Box]:
    """Add nearby `parts` to `main` until none is left. Return the group, the others and its box."""
    group = [main]
    while True:
        left = min(part.left for part in group)
        top = min(part.top for part in group)
        right = max(part.right for part in group)
        bottom = max(part.bottom for part in group)
        side = max(right - left, bottom - top)
        others: list[_Component] = []
        for part in parts:
            x_gap = max(0, part.left - right, left - part.right)
            y_gap = max(0, part.top - bottom, top - part.bottom)
            is_segment = main.is_bar and part.is_bar and part.side >= MIN_SEGMENT_SIDE * main.side
            is_noise = part.is_clipped or part.side < MAX_NOISE_SIDE * side
            max_gap = MAX_NOISE_GAP if is_noise else max_segment_gap if is_segment else MAX_GAP
            (group if hypot(x_gap, y_gap) <= max_gap * side else others).append(part)
        if len(others) == len(parts):
            return group, others, (left, top, right - left, bottom - top)
        parts = others
