"""Generate form fields that hold a number, other text or nothing."""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from recipes.digits.glyphs import GlyphSampler
from recipes.numbers import typefaces
from recipes.numbers.decorations import draw_annotations, draw_character_boxes, draw_form_lines
from recipes.numbers.handwriting import HandwritingRenderer
from recipes.numbers.layout import (
    DIGIT_HEIGHT,
    DIGIT_TOP,
    SIDE_MARGIN,
    CharacterRenderer,
    RenderedText,
    paste_mask,
    render_text,
)
from recipes.numbers.templates import DigitTemplates
from recipes.numbers.texts import (
    add_handwritten_notation,
    add_printed_notation,
    derive_label,
    sample_non_number,
    sample_number,
)
from recipes.numbers.typefaces import FontRenderer, SegmentRenderer, find_font_families
from service.preprocessing.numerals import OTHER
from service.runtime.arrays import Array


class Field(NamedTuple):
    ink: Array  # the writing, uint8
    frame_mask: Array  # the form's printed lines, uint8
    text: str
    spans: Array  # (len(text), 2): left and right x of each character, at half the digit height
    bounds: Array  # left, top, right and bottom of the content that a crop must include
    slant: float


class FieldGenerator:
    def __init__(self, glyphs: GlyphSampler, font_directory: Path, template_count: int) -> None:
        self._rng = glyphs.rng
        self._templates = DigitTemplates(glyphs, template_count)
        self._print_fonts = typefaces.find_line_families(font_directory)
        self._script_fonts = find_font_families(font_directory, typefaces.SCRIPT_FONTS)

    def generate_field(self) -> Field:
        rng = self._rng
        variate = rng.random()
        if variate < 0.05:
            return self._generate_text_field()
        if variate < 0.065:
            return self._generate_multiline_field()
        if variate < 0.095:
            return self._generate_empty_field()
        return self.generate_filled_field(sample_number(rng), self.sample_renderer())

    def generate_drawing(self) -> Field:
        """Return a number as drawn on a touch screen, often with a 1 at either end."""
        rng = self._rng
        text = rng.choice(["{}", "{}", "1{}", "{}1", "1"], p=[0.2, 0.2, 0.25, 0.27, 0.08])
        renderer = HandwritingRenderer(self._templates, rng, is_neat=True)
        return self._render_field(text.format(sample_number(rng).replace(" ", "")), renderer)

    def sample_renderer(self) -> CharacterRenderer:
        variate = self._rng.random()
        if variate < 0.83:
            return HandwritingRenderer(self._templates, self._rng)
        if variate < 0.86:
            return FontRenderer(self._script_fonts, self._rng)
        if variate < 0.99:
            return FontRenderer(self._print_fonts, self._rng)
        return SegmentRenderer(self._rng)

    def generate_filled_field(self, text: str, renderer: CharacterRenderer) -> Field:
        """Render the number `text`, with random affixes, annotations and form lines."""
        rng = self._rng
        if rng.random() < 0.08 and not isinstance(renderer, SegmentRenderer):
            return self._generate_boxed_field(text, renderer)
        is_handwritten = isinstance(renderer, HandwritingRenderer)
        if is_handwritten:
            text = add_handwritten_notation(text, rng)
        elif isinstance(renderer, FontRenderer):
            text = add_printed_notation(text, rng)
        field = self._render_field(text, renderer)
        if is_handwritten:
            draw_annotations(field.ink, field.bounds, renderer.stroke_width, rng)
        draw_form_lines(field.frame_mask, field.bounds, rng)
        return field

    def _render_field(self, text: str, renderer: CharacterRenderer, pitch: int = 0) -> Field:
        slant = 0 if pitch else renderer.slant  # characters in cells are upright
        return create_field(render_text(text, renderer, self._rng, pitch), text, slant)

    def _generate_boxed_field(self, text: str, renderer: CharacterRenderer) -> Field:
        """Render each character in its own box. Boxes at either end may be empty."""
        rng = self._rng
        text = " " * rng.choice([0, 0, 0, 1]) + text + " " * rng.choice([0, 0, 1, 2])
        pitch = int(DIGIT_HEIGHT * rng.uniform(0.95, 1.7))
        field = self._render_field(text, renderer, pitch)
        draw_character_boxes(field.frame_mask, field.bounds, len(text), pitch, rng)
        return field

    def _generate_text_field(self) -> Field:
        """Return a non-number: a word, scribbles, or digits mixed with other characters."""
        rng = self._rng
        families = self._script_fonts if rng.random() < 0.35 else self._print_fonts
        renderer: CharacterRenderer = FontRenderer(families, rng)
        text = sample_non_number(rng)
        if rng.random() < 0.15:
            renderer = HandwritingRenderer(self._templates, rng)
            text = OTHER * rng.integers(1, 4)
        field = self._render_field(text, renderer)
        draw_form_lines(field.frame_mask, field.bounds, rng)
        return field

    def _generate_multiline_field(self) -> Field:
        """Stack two or three numbers, scale them to one line's height, and label them `OTHER`."""
        rng = self._rng
        renderer = self.sample_renderer()
        line_count = rng.choice([2, 2, 3])
        lines = [render_text(sample_number(rng), renderer, rng) for _ in range(line_count)]
        line_spacing = DIGIT_HEIGHT * rng.uniform(1.2, 1.9)
        canvas = np.zeros((8 * DIGIT_HEIGHT, max(line.mask.shape[1] for line in lines)), np.uint8)
        for index, line in enumerate(lines):
            paste_mask(canvas, line.mask, 0, index * line_spacing)
        x, y, width, height = cv2.boundingRect(canvas)
        scaled_width = max(8, width * DIGIT_HEIGHT // height)
        crop = canvas[y : y + height, x : x + scaled_width * height // DIGIT_HEIGHT]
        mask = cv2.resize(crop, (scaled_width, DIGIT_HEIGHT))
        mask = np.pad(mask, ((DIGIT_TOP, DIGIT_HEIGHT), (SIDE_MARGIN, SIDE_MARGIN)))
        spans = np.array([[SIDE_MARGIN, SIDE_MARGIN + scaled_width]])
        return create_field(RenderedText(mask, spans), OTHER, renderer.slant)

    def _generate_empty_field(self) -> Field:
        rng = self._rng
        renderer = HandwritingRenderer(self._templates, rng)
        if rng.random() < 0.5:
            return self._generate_boxed_field(" " * rng.integers(1, 5), renderer)
        field = self._render_field(" ", renderer, int(DIGIT_HEIGHT * rng.uniform(1, 4)))
        field.bounds[2] += DIGIT_HEIGHT * rng.uniform(0, 2)
        draw_form_lines(field.frame_mask, field.bounds, rng)
        return field


def create_field(rendered: RenderedText, text: str, slant: float) -> Field:
    x, y, width, height = cv2.boundingRect(rendered.mask)
    bounds = np.array([x, y, x + width, y + height], float)
    if height < DIGIT_HEIGHT / 2:  # blank, or punctuation only
        right = rendered.spans[-1, 1] + DIGIT_HEIGHT
        bounds = np.array([SIDE_MARGIN, DIGIT_TOP, right, DIGIT_TOP + DIGIT_HEIGHT], float)
    label, indices = derive_label(text)
    frame_mask = np.zeros_like(rendered.mask)
    return Field(rendered.mask, frame_mask, label, rendered.spans[indices], bounds, slant)
