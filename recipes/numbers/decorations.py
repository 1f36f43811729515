"""Marks around a field's text: handwritten annotations, and the form's printed lines.

Each function draws into a uint8 mask, and updates `bounds` (left, top, right, bottom) in place.
"""

import numpy as np

from recipes.digits.strokes import interpolate_spline
from recipes.numbers.layout import (
    CANVAS_HEIGHT,
    DIGIT_HEIGHT,
    DIGIT_TOP,
    SIDE_MARGIN,
    draw_polyline,
)
from service.runtime.arrays import Array


def draw_annotations(
    ink: Array, bounds: Array, stroke_width: int, rng: np.random.Generator
) -> None:
    """Randomly draw an underline, and a cross or filler lines as on a cheque."""
    left, _, right, _ = bounds

    def draw_spline(knots: object, intensity: float, width: float) -> None:
        path = interpolate_spline(np.asarray(knots, float))
        draw_polyline(ink, path, width, intensity)
        np.minimum(bounds[:2], path.min(0), out=bounds[:2])
        np.maximum(bounds[2:], path.max(0), out=bounds[2:])

    is_short = right - left < 3.5 * DIGIT_HEIGHT
    if rng.random() < (0.35 if is_short else 0.06):  # underline
        start, end = np.array([left, right]) + rng.normal(0, 0.3 * DIGIT_HEIGHT, 2)
        ys = DIGIT_TOP + DIGIT_HEIGHT * (rng.uniform(1.1, 1.7) + rng.normal(0, 0.07, 3))
        knots = np.c_[np.linspace(start, end, 3), ys]
        draw_spline(knots, rng.uniform(130, 255), stroke_width + int(rng.integers(3)))
    if rng.random() < (0.3 if is_short else 0.01):  # cross
        positions = [  # x in pixels, y in digit heights
            (right + 18, 0.6),
            (right + 15, 1),
            (right + 5, 1.5),
            (left - 22, 0.4),
            ((left + right) / 2, 1.7),
        ]
        x, y = positions[rng.choice(5, p=[0.35, 0.2, 0.2, 0.1, 0.15])]
        centre = rng.normal((x, DIGIT_TOP + y * DIGIT_HEIGHT), 6)
        rotation = rng.uniform(0, np.pi)
        radius = rng.uniform(9, 27)
        intensity = rng.uniform(60, 210)
        for angle in rotation, rotation + rng.normal(np.pi / 2, 0.25):
            vector = radius * rng.uniform(0.7, 1.3) * np.array([np.cos(angle), np.sin(angle)])
            endpoints = [centre - vector, centre + vector * rng.uniform(0.6, 1.3)]
            draw_spline(endpoints, intensity, min(stroke_width, 3))
    elif rng.random() < 0.1:  # filler lines
        is_double = rng.random() < 0.35
        is_leading = rng.random() < 0.2
        length = DIGIT_HEIGHT * (rng.uniform(0.3, 1) if is_double else rng.uniform(1.3, 2.5))
        distances = np.linspace(0, length, 5) + rng.uniform(3, 15)
        xs = left - distances if is_leading else right + distances
        mean_y = DIGIT_TOP + DIGIT_HEIGHT * rng.uniform(0.3, 0.9)
        ys = mean_y + rng.normal(0, rng.choice([1, 1, 5]), 5)
        ys -= distances * rng.normal(0.05, 0.08)
        line_spacing = stroke_width + rng.uniform(4, 9)
        for y_offset in (0, line_spacing) if is_double else (0,):
            draw_spline(np.c_[xs, ys + y_offset], 255, stroke_width * 0.8)


def draw_form_lines(mask: Array, bounds: Array, rng: np.random.Generator) -> None:
    """Randomly draw a baseline, a line above the text, and a cell border, box or ring."""
    left, top, right, bottom = bounds
    line_width = rng.uniform(1, 3.4)
    canvas_width = mask.shape[1]
    if rng.random() < 0.3:
        y = DIGIT_TOP + DIGIT_HEIGHT * rng.uniform(0.88, 1.3)
        draw_polyline(mask, [(0, y), (canvas_width, y + rng.normal(0, 2))], line_width)
    if rng.random() < 0.04:
        y = top - rng.uniform(0, 12)
        draw_polyline(mask, [(0, y), (canvas_width, y)], line_width)
    padding = DIGIT_HEIGHT * rng.uniform(0.1, 0.6, 4)
    padded_bounds = bounds + padding * (-1, -1, 1, 1)
    variate = rng.random()
    if variate < 0.12:  # a vertical border
        side_index = 2 if variate < 0.1 else 0  # right or left
        x = padded_bounds[side_index]
        draw_polyline(mask, [(x, 0), (x + rng.normal(0, 2), CANVAS_HEIGHT)], line_width * 1.3)
        bounds[side_index] = x
        bounds[1::2] = top - 14, bottom + 14  # in a tighter crop, the border would look like a 1
    elif variate < 0.16:  # a box
        draw_polyline(mask, padded_bounds[[[0, 1], [2, 1], [2, 3], [0, 3], [0, 1]]], line_width)
        bounds[:] = padded_bounds
    elif variate < 0.2 and right - left < 2 * DIGIT_HEIGHT:  # a ring
        centre = np.array([left + right, top + bottom]) / 2
        radius = np.hypot(right - left, bottom - top) / 2 + padding[0] / 2
        angles = np.linspace(0, 2 * np.pi, 30)
        draw_polyline(mask, centre + radius * np.c_[np.cos(angles), np.sin(angles)], line_width)
        bounds[:2] = centre - radius
        bounds[2:] = centre + radius


def draw_character_boxes(
    mask: Array, bounds: Array, box_count: int, pitch: int, rng: np.random.Generator
) -> None:
    """Draw a row of closed boxes, open-topped boxes or comb cells, `pitch` pixels apart."""
    top = DIGIT_TOP - DIGIT_HEIGHT * rng.uniform(0.05, 0.5)
    bottom = DIGIT_TOP + DIGIT_HEIGHT * rng.uniform(1.05, 1.45)
    inset = rng.choice([0, 0, 2, 3, 5])
    line_width = rng.uniform(1, 3.4)
    variate = rng.random()
    is_closed = variate < 0.8
    is_comb = variate >= 0.85
    side_top = bottom - DIGIT_HEIGHT * 0.35 if is_comb else top
    for index in range(box_count):
        left = SIDE_MARGIN + index * pitch + inset
        right = SIDE_MARGIN + (index + 1) * pitch - inset
        corners = [(left, side_top), (left, bottom), (right, bottom), (right, side_top)]
        if is_closed:
            corners.append(corners[0])
        draw_polyline(mask, corners, line_width)
    bounds[:] = SIDE_MARGIN - 2, top - 2, SIDE_MARGIN + box_count * pitch + 2, bottom + 2
