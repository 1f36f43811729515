"""Lay out rendered characters on one text line."""

from typing import NamedTuple, Protocol

import cv2
import numpy as np

from service.runtime.arrays import Array

DIGIT_HEIGHT = 40  # pixels
DIGIT_TOP = DIGIT_HEIGHT  # the canvas row of a digit's top edge
CANVAS_HEIGHT = 3 * DIGIT_HEIGHT
SIDE_MARGIN = 3 * DIGIT_HEIGHT  # blank pixels before and after the text
THIN_SPACE = "\u2009"  # too narrow to be labelled as a gap


class RenderedCharacter(NamedTuple):
    mask: Array  # uint8
    y_offset: float  # of the mask's top edge, in pixels below `DIGIT_TOP`
    side_bearing: float  # spacing on either side, in pixels; negative for overlap
    pen_endpoints: Array | None = None  # (2, 2): the pen-down and pen-up (x, y) in the mask


class CharacterRenderer(Protocol):
    """One writer, font or display."""

    stroke_width: int  # pixels
    slant: float  # horizontal shear
    ligature_probability: float  # that a stroke joins a character to the previous one

    def render_character(self, character: str) -> RenderedCharacter: ...


class RenderedText(NamedTuple):
    mask: Array
    spans: Array  # (characters, 2): left and right x


def paste_mask(canvas: Array, mask: Array, x: float, y: float) -> None:
    left = max(0, round(x))
    top = max(0, round(y))
    region = canvas[top : top + mask.shape[0], left : left + mask.shape[1]]
    np.maximum(region, mask[: region.shape[0], : region.shape[1]], out=region)


def draw_polyline(canvas: Array, points: object, width: float, intensity: float = 255) -> None:
    """Draw an anti-aliased line through the (x, y) `points`, with 1/16 pixel precision."""
    fixed_points = (np.asarray(points) * 16).astype(np.int32)
    thickness = max(1, round(width))
    cv2.polylines(canvas, [fixed_points], False, intensity, thickness, cv2.LINE_AA, shift=4)


def render_text(
    text: str, renderer: CharacterRenderer, rng: np.random.Generator, pitch: int = 0
) -> RenderedText:
    """Render `text`. A nonzero `pitch` centres each character in a cell of that many pixels."""
    glyphs = [renderer.render_character(character) for character in text]
    spans = []
    cursor = float(SIDE_MARGIN)
    for index, glyph in enumerate(glyphs):
        width = glyph.mask.shape[1]
        if pitch:
            left = SIDE_MARGIN + (index + 0.5 + rng.normal(0, 0.05)) * pitch - width / 2
        else:
            left = cursor + glyph.side_bearing
        spans.append((left, left + width))
        cursor = left + max(width + glyph.side_bearing, width / 2)

    canvas = np.zeros((CANVAS_HEIGHT, round(cursor) + pitch + SIDE_MARGIN), np.uint8)
    previous_pen_up = None
    for character, glyph, (left, _) in zip(text, glyphs, spans, strict=True):
        top = DIGIT_TOP + glyph.y_offset
        paste_mask(canvas, glyph.mask, left, top)
        if glyph.pen_endpoints is None:
            previous_pen_up = None
            continue
        pen_down, pen_up = glyph.pen_endpoints + np.array([left, top])
        ligature_probability = renderer.ligature_probability * (3 if character == "0" else 1)
        if previous_pen_up is not None and not pitch and rng.random() < ligature_probability:
            midpoint = (previous_pen_up + pen_down) / 2 + rng.normal((0, 2), 2)
            ligature = [previous_pen_up, midpoint, pen_down]
            draw_polyline(canvas, ligature, renderer.stroke_width * 0.6, rng.uniform(110, 255))
        previous_pen_up = pen_up
    return RenderedText(canvas, np.array(spans))
