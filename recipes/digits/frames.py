"""Frames around a character: boxes, rings, grid lines and filled panels.

Each function draws into the uint8 `mask`. `half_size` is the (x, y) distance from `centre` to the
frame's inner edge, in pixels.
"""

from itertools import pairwise

import cv2
import numpy as np

from recipes.digits.scene_spec import SceneSpec
from recipes.numbers.layout import draw_polyline
from service.runtime.arrays import Array

UNIT_SQUARE = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1], [-1, -1]], float)
# Line width over box height. With thicker lines, a narrow empty box looks like a seven-segment 0.
MAX_NARROW_BOX_LINE_WIDTH = 0.03


def draw_frame(
    mask: Array, spec: SceneSpec, centre: Array, content_size: Array, rng: np.random.Generator
) -> None:
    """Draw `spec.frame` around content of `content_size` (width, height) at `centre`."""
    is_empty = spec.content == "empty"
    scale = rng.uniform(1.02, 1.3) if rng.random() < 0.25 else rng.uniform(1.3, 2.3)
    if is_empty:
        scale = rng.uniform(0.9, 1.8)
    size = content_size[1] * scale * np.array([rng.uniform(0.5, 1.3), 1])
    half_size = np.maximum(content_size * 1.15, size) / 2
    if spec.frame != "box" or rng.random() < 0.4:  # nearly square
        half_size = np.full(2, half_size.max()) * rng.uniform(0.97, 1.1, 2)
    if spec.frame in ("ring", "panel"):
        half_size = np.maximum(half_size, np.hypot(*content_size) * 0.5)
    centre = centre + (half_size - content_size / 2) * rng.normal(0, 0.25, 2).clip(-0.9, 0.9)
    match spec.frame:
        case "box":
            _draw_box(mask, centre, half_size, rng, is_empty=is_empty)
        case "ring":
            _draw_ring(mask, centre, half_size, rng)
        case "grid":
            _draw_grid(mask, centre, half_size, rng)
        case "panel":
            _draw_panel(mask, centre, half_size, rng)


def _sample_outline(rng: np.random.Generator, roundness: float) -> Array:
    """Return a unit superellipse: a square at `roundness` 0, a circle at 1."""
    angles = np.linspace(0, 2 * np.pi, 65) + np.pi / 4
    circle = np.c_[np.cos(angles), np.sin(angles)]
    path = np.sign(circle) * np.abs(circle) ** roundness if roundness else UNIT_SQUARE
    if rng.random() < 0.25:  # hand-drawn: distorted, and open if it is a circle
        path = path + 0.04 * np.sin(path @ rng.normal(0, 2, (2, 2)) + rng.uniform(0, 7, 2))
        omitted_count = rng.integers(4)
        if roundness > 0.9:
            path = path[: len(path) - omitted_count]
    return np.asarray(path)


def _draw_box(
    mask: Array, centre: Array, half_size: Array, rng: np.random.Generator, *, is_empty: bool
) -> None:
    half_width, half_height = half_size
    line_width = 2 * half_height * np.exp(rng.uniform(np.log(0.008), np.log(0.16)))
    if is_empty and half_width < 0.72 * half_height:
        line_width = min(line_width, 2 * half_height * MAX_NARROW_BOX_LINE_WIDTH)
    line_offset = half_size + line_width / 2
    variate = rng.random()
    if variate < 0.4:  # sharp corners, which a polyline would round
        for offset, intensity in (half_size + max(1, line_width), 255), (half_size, 0):
            corners = np.rint(centre + UNIT_SQUARE * offset).astype(np.int32)
            cv2.fillConvexPoly(mask, corners, intensity)
    elif variate < 0.46:  # a cell of a comb field, open at the top
        top = rng.uniform(-1, 0.5)
        path = np.array([[-1, top], [-1, 1], [1, 1], [1, top]])
        draw_polyline(mask, centre + line_offset * path, line_width / 2)
    elif variate < 0.52:  # dashed
        path = np.vstack([np.linspace(start, end, 12) for start, end in pairwise(UNIT_SQUARE)])
        for dash in (centre + line_offset * path).reshape(-1, 2, 2):
            draw_polyline(mask, dash, line_width / 3)
    else:
        path = _sample_outline(rng, rng.choice([0, rng.uniform(0.1, 0.3)]))
        draw_polyline(mask, centre + line_offset * path, line_width)
    if rng.random() < 0.15:  # adjacent boxes in a row
        pitch = 2 * line_offset[0] + rng.choice([0, half_width * rng.uniform(0.2, 0.6)])
        for side in -1, 1:
            draw_polyline(mask, centre + (side * pitch, 0) + line_offset * UNIT_SQUARE, line_width)


def _draw_ring(mask: Array, centre: Array, half_size: Array, rng: np.random.Generator) -> None:
    line_width = 2 * half_size[1] * np.exp(rng.uniform(np.log(0.008), np.log(0.11)))
    draw_polyline(mask, centre + (half_size + line_width / 2) * _sample_outline(rng, 1), line_width)


def _draw_grid(mask: Array, centre: Array, half_size: Array, rng: np.random.Generator) -> None:
    """Draw the borders of a table cell, which extend past its corners."""
    base_width = 2 * half_size[1] * rng.uniform(0.01, 0.05)
    half_length = 2 * max(mask.shape)
    for normal in np.eye(2):
        for side in -1, 1:
            line_width = base_width * (rng.uniform(1.5, 3.5) if rng.random() < 0.35 else 1)
            midpoint = centre + side * normal * (half_size + line_width / 2)
            half_vector = (normal[::-1] + rng.normal(0, 0.015, 2)) * half_length
            if rng.random() < 0.93:
                endpoints = [midpoint - half_vector, midpoint + half_vector]
                draw_polyline(mask, endpoints, line_width, rng.uniform(150, 255))


def _draw_panel(mask: Array, centre: Array, half_size: Array, rng: np.random.Generator) -> None:
    """Fill a disc or a tile, from which the caller subtracts the character."""
    outline = centre + 1.15 * half_size * _sample_outline(rng, rng.choice([0, 0.2, 1]))
    cv2.fillPoly(mask, [np.rint(outline).astype(np.int32)], 255, cv2.LINE_AA)
