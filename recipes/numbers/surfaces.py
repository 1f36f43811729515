"""Generate photos of print: receipts, labels, the drums of a meter, and displays."""

import string
from pathlib import Path

import cv2
import numpy as np

from recipes.numbers import texts, typefaces
from recipes.numbers.alignment import Scene
from recipes.numbers.fields import Field, create_field
from recipes.numbers.layout import (
    CANVAS_HEIGHT,
    DIGIT_HEIGHT,
    DIGIT_TOP,
    SIDE_MARGIN,
    CharacterRenderer,
    paste_mask,
    render_text,
)
from recipes.numbers.optics import View, photograph_surface, sample_clutter, sample_smooth_noise
from recipes.numbers.printers import ReceiptRenderer, add_print_defects, vary_stroke_weight
from recipes.numbers.typefaces import FontRenderer, SegmentRenderer
from service.preprocessing.numerals import GAP
from service.runtime.arrays import Array

RECEIPT_VIEW = View(1.5, 0.02, 0.008, (0.55, 1.3), (-0.03, 0.55), (14, 46), 0.15, 0.02)
LABEL_VIEW = View(10, 0.12, 0.04, (0.5, 1.25), (-0.1, 0.4), (10, 44), 0.4, 0.12)
METER_VIEW = View(1.3, 0.04, 0.008, (0.75, 1.25), (-0.1, 0.3), (17, 44), 0.35, 0.35)
DISPLAY_VIEW = View(1.5, 0.04, 0.005, (0.8, 1.2), (-0.08, 0.35), (18, 50), 0.45, 0.65)
SCREEN_VIEW = View(1, 0.01, 0.002, (0.6, 1.15), (0.05, 0.9), (20, 50), 0.02, 0)
SMALL_PRINT = string.ascii_letters + string.digits + " " * 8
MAX_DRUM_OFFSET = 0.47  # of the distance between a drum's digits; the nearer one is the label


def capture_clean_field(field: Field, rng: np.random.Generator) -> Scene:
    return photograph_surface(1 - field.ink * np.float32(1 / 255), field, SCREEN_VIEW, rng)


class PrintGenerator:
    def __init__(self, font_directory: Path, rng: np.random.Generator) -> None:
        self._rng = rng
        self._fonts = typefaces.find_line_families(font_directory)
        self._grotesque_fonts = typefaces.find_font_families(
            font_directory, typefaces.GROTESQUE_FONTS
        )
        self._display_fonts = typefaces.find_font_families(font_directory, typefaces.DISPLAY_FONTS)

    def generate_receipt(self) -> Scene:
        rng = self._rng
        variate = rng.random()
        if variate < 0.05:
            text = texts.sample_non_number(rng)
        else:
            number = texts.sample_amount(rng) if variate < 0.7 else texts.sample_number(rng)
            text = texts.add_printed_notation(number, rng)
        renderer = ReceiptRenderer(self._fonts, rng)
        rendered = render_text(text, renderer, rng)
        if "." in text[1:] and rng.random() < 0.15:  # a faded or missing point
            left, right = rendered.spans[text.rindex(".")].astype(int)
            opacity = rng.uniform(0.4, 0.7) * (rng.random() < 0.5)
            rendered.mask[:, left : right + 1] = rendered.mask[:, left : right + 1] * opacity
            text = text if opacity else GAP.join(text.rsplit(".", 1))
        field = create_field(rendered, text, 0)
        for direction in -1, 1:  # adjacent lines, of which a crop shows only the edge
            if rng.random() < 0.12:
                line = texts.sample_amount(rng) if rng.random() < 0.6 else "-" * 9
                distance = rng.uniform(1.3, 1.7) if line[-1].isdigit() else rng.uniform(0.75, 1.1)
                self._paste_text(field.ink, line, renderer, 1, direction * distance)
        coverage = add_print_defects(vary_stroke_weight(field.ink, rng, 0.22), rng)
        contrast = rng.uniform(0.6, 1) if rng.random() < 0.6 else rng.uniform(0.15, 0.6)
        if rng.random() < 0.15:  # specks
            specks = sample_smooth_noise(coverage.shape, rng.uniform(2, 4), rng)
            coverage = np.maximum(coverage, (specks - rng.uniform(2.1, 3)).clip(0, 0.5) * 1.5)
        if rng.random() < 0.06:  # a pen stroke or a crease
            start, end = rng.uniform(0, coverage.shape[::-1], (2, 2)).astype(int).tolist()
            line_mask = cv2.line(np.zeros_like(coverage), start, end, 1, int(rng.integers(1, 3)))
            coverage = np.maximum(coverage, line_mask * rng.uniform(0.2, 0.7))
        return photograph_surface(1 - contrast * coverage, field, RECEIPT_VIEW, rng)

    def generate_document(self) -> Scene:
        """Return clean print, as on a screen or a statement, with many gaps and negatives."""
        rng = self._rng
        renderer_class = ReceiptRenderer if rng.random() < 0.3 else FontRenderer
        field = self._render_field(texts.sample_notation(rng), renderer_class(self._fonts, rng))
        return capture_clean_field(field, rng)

    def generate_label(self) -> Scene:
        """Return a race bib, a price tag or a sign, with small print and its surroundings."""
        rng = self._rng
        variate = rng.random()
        if variate < 0.04:
            text = texts.sample_non_number(rng)
        elif variate < 0.2:
            text = texts.add_printed_notation(texts.sample_number(rng), rng)
        else:
            text = texts.sample_digits(rng, rng.choice([1, 2, 3, 3, 4, 4, 4, 5, 5, 6]))
        families = self._grotesque_fonts if rng.random() < 0.3 else self._fonts
        field = self._render_field(text, FontRenderer(families, rng))
        coverage = vary_stroke_weight(field.ink, rng, 0.33)
        small_print = np.zeros_like(field.ink)
        for direction in -1, 1:
            if rng.random() < 0.4:
                scale = rng.uniform(0.2, 0.5)
                line = "".join(rng.choice(list(SMALL_PRINT), rng.integers(3, 14)))
                distance = direction * (0.5 + scale * 0.6 + rng.uniform(0.08, 0.3))
                self._paste_text(small_print, line, FontRenderer(self._fonts, rng), scale, distance)
        coverage = np.maximum(coverage, small_print * np.float32(rng.uniform(0.4, 1) / 255))
        paper = rng.uniform(0.35, 1)
        ink = paper * rng.uniform(0.03, 0.7)
        if rng.random() < 0.2:
            paper, ink = ink, paper
        surface = paper + (ink - paper) * coverage
        if rng.random() < 0.75:
            padding = (0.04 + rng.random(4) ** 2 * 0.8) * DIGIT_HEIGHT * (-1, -1, 1, 1)
            surface = self._surround(
                surface, field.bounds + padding, paper * rng.uniform(0.3, 1.6) ** 2
            )
        if rng.random() < 0.3:  # the label curves away from the light
            xs = np.arange(surface.shape[1], dtype=np.float32)
            xs = (xs - xs.mean()) / (field.bounds[2] - field.bounds[0]) + rng.normal(0, 0.2)
            surface *= (1 - rng.uniform(0.5, 2.5) * xs**2).clip(0.25, 1)
        return photograph_surface(surface, field, LABEL_VIEW, rng)

    def generate_meter(self) -> Scene:
        """Return a row of drums, of which some are turned part of the way to the next digit."""
        rng = self._rng
        count = rng.choice([3, 4, 5, 5, 5, 6, 6, 7, 8])
        significant_count = rng.integers(1, count + 1) if rng.random() < 0.6 else count
        text = texts.sample_digits(rng, significant_count).zfill(count)
        renderer = FontRenderer(self._fonts, rng)
        pitch = round(renderer.render_character("0").mask.shape[1] * rng.uniform(1.3, 2.1))
        spacing = DIGIT_HEIGHT * rng.uniform(1.12, 1.5)
        ink = np.zeros((CANVAS_HEIGHT, count * pitch + 2 * SIDE_MARGIN), np.uint8)
        lefts = SIDE_MARGIN + pitch * np.arange(count)
        offsets = rng.normal(rng.normal(0, 0.04), rng.uniform(0.01, 0.08), count)
        for index in range(1, rng.choice([0, 1, 1, 1, 2, 3]) + 1):
            offsets[-index] = rng.uniform(-MAX_DRUM_OFFSET, MAX_DRUM_OFFSET)
        direction = 1 if rng.random() < 0.8 else -1
        for digit, left, offset in zip(text, lefts, offsets, strict=True):
            for step in -1, 0, 1:
                mask = renderer.render_character(str((int(digit) + direction * step) % 10)).mask
                y = DIGIT_TOP + (step + offset) * spacing
                paste_mask(ink, mask[max(0, round(-y)) :], left + (pitch - mask.shape[1]) / 2, y)
        surface = 1 - vary_stroke_weight(ink, rng, 0.15) * rng.uniform(0.5, 0.95)
        is_inverted = np.full(count, rng.random() < 0.25)
        if rng.random() < 0.15:  # the decimals have another colour
            is_inverted[-rng.integers(1, 3) :] ^= True
        for left in lefts[is_inverted]:
            surface[:, left : left + pitch] = 1.1 - surface[:, left : left + pitch]
        self._draw_dividers(surface, [*lefts, lefts[-1] + pitch], pitch)
        half_height = DIGIT_HEIGHT * rng.uniform(0.58, 0.95)
        distances = (np.arange(CANVAS_HEIGHT, dtype=np.float32) - CANVAS_HEIGHT / 2) / half_height
        shading = 1 - rng.uniform(0, 0.45) * (distances + rng.normal(0, 0.3)) ** 2
        surface *= shading.clip(0.2, 1)[:, None]
        centre = CANVAS_HEIGHT / 2
        bounds = np.array([lefts[0], centre - half_height, lefts[-1] + pitch, centre + half_height])
        surface = self._draw_bezel(surface, bounds)
        spans = np.c_[lefts + 0.2 * pitch, lefts + 0.8 * pitch]
        return photograph_surface(surface, Field(ink, ink, text, spans, bounds, 0), METER_VIEW, rng)

    def generate_display(self) -> Scene:
        """Return a seven-segment LCD or LED display behind glass."""
        rng = self._rng
        text = texts.sample_amount(rng) if rng.random() < 0.5 else texts.sample_number(rng)
        text = text.replace(GAP, "") if rng.random() < 0.97 else ""
        text = " " * rng.choice([0, 0, 1, 2]) + text
        renderer: CharacterRenderer = SegmentRenderer(rng, min_width=0.27)
        if rng.random() < 0.3:
            renderer = FontRenderer(self._display_fonts, rng)
        if isinstance(renderer, FontRenderer) or rng.random() < 0.8:
            text = text.replace(",", ".")  # few displays have a comma
        field = self._render_field(text or " ", renderer)
        field.bounds[0] = max(20, field.bounds[0] - rng.uniform(0, 1.5) ** 2 * DIGIT_HEIGHT)
        coverage = field.ink * np.float32(1 / 255)
        if rng.random() < 0.2:  # LEDs, with their glow
            glow = cv2.GaussianBlur(coverage, (0, 0), rng.uniform(1.5, 4)) * rng.uniform(0, 1)
            surface = np.minimum(1, rng.uniform(0.03, 0.25) + coverage + glow)
        else:
            if rng.random() < 0.25:  # the shadow of the segments on the reflector
                shadow = np.roll(coverage, rng.integers(-3, 4, 2).tolist(), (0, 1)) * rng.uniform(
                    0.1, 0.4
                )
                coverage = np.maximum(coverage, shadow)
            surface = (1 - coverage * rng.uniform(0.35, 0.95)) * rng.uniform(0.4, 0.9)
        if rng.random() < 0.7:
            padding = rng.uniform(0.04, [0.6, 0.3, 0.6, 0.3]) * DIGIT_HEIGHT * (-1, -1, 1, 1)
            surface = self._draw_bezel(surface, field.bounds + padding)
            if rng.random() < 0.6:
                field.bounds[:] += padding
        return photograph_surface(surface, field, DISPLAY_VIEW, rng)

    def generate_clutter(self) -> Scene:
        """Return a photo without any writing."""
        field = self._render_field(" " * self._rng.integers(1, 6), SegmentRenderer(self._rng))
        surface = sample_clutter(field.ink.shape, self._rng)
        return photograph_surface(surface, field, LABEL_VIEW, self._rng)

    def _render_field(self, text: str, renderer: CharacterRenderer) -> Field:
        return create_field(render_text(text, renderer, self._rng), text, renderer.slant)

    def _paste_text(
        self, ink: Array, text: str, renderer: CharacterRenderer, scale: float, distance: float
    ) -> None:
        """Paste `text` with its centre `distance` digit heights below that of the number."""
        mask = render_text(text, renderer, self._rng).mask[:, SIDE_MARGIN:]
        x = SIDE_MARGIN + self._rng.uniform(-1, 1) * DIGIT_HEIGHT
        y = CANVAS_HEIGHT / 2 * (1 - scale) + distance * DIGIT_HEIGHT
        matrix = np.array([[scale, 0, x], [0, scale, y]])
        np.maximum(ink, cv2.warpAffine(cv2.blur(mask, (2, 2)), matrix, ink.shape[::-1]), out=ink)

    def _surround(self, surface: Array, bounds: Array, brightness: float) -> Array:
        """Return `surface` within `bounds`, and clutter around it."""
        left, top, right, bottom = bounds.clip(0).astype(int)
        image = sample_clutter(surface.shape, self._rng) * np.float32(brightness)
        image[top:bottom, left:right] = surface[top:bottom, left:right]
        return image

    def _draw_bezel(self, surface: Array, bounds: Array) -> Array:
        """Return `surface` behind a window at `bounds`, whose edge casts a shadow."""
        rng = self._rng
        left, top, right, bottom = bounds.clip(0).astype(int).tolist()
        window = np.zeros_like(surface)
        window[top:bottom, left:right] = 1
        shadow = cv2.blur(window, rng.integers(2, 16, 2).tolist())
        housing = rng.uniform(0.02, 0.4) if rng.random() < 0.55 else rng.uniform(0.4, 1)
        image: Array = housing + (surface * (1 - rng.random() * (1 - shadow)) - housing) * window
        if rng.random() < 0.6:
            thickness = int(rng.integers(1, 6))
            corners = (left - thickness, top - thickness), (right + thickness, bottom + thickness)
            cv2.rectangle(image, *corners, rng.random() ** 2, thickness)
        return image

    def _draw_dividers(self, surface: Array, xs: list[int], pitch: int) -> None:
        """Draw the slits between drums, and the teeth of their gears."""
        rng = self._rng
        level = rng.uniform(0, 0.7) if rng.random() < 0.85 else 1
        max_width = max(2, round(pitch * rng.uniform(0.03, 0.2)))
        has_teeth = rng.random() < 0.5
        for x in xs:
            width = rng.integers(max_width // 2, max_width + 1)
            left = x - width // 2
            surface[:, left : left + width] = level + rng.normal(0, 0.06)
            if has_teeth and rng.random() < 0.7:
                period = rng.integers(14, 45)
                is_tooth = (np.arange(len(surface)) + rng.integers(period)) % period < period / 2
                start = left + rng.choice([-4, -3, width, width + 1])
                surface[is_tooth, start : start + rng.integers(2, 4)] = level * rng.random()
