"""Receipt printers: their bitmap fonts, and the defects of their print heads."""

import cv2
import numpy as np

from recipes.numbers.layout import DIGIT_HEIGHT, RenderedCharacter
from recipes.numbers.optics import sample_smooth_noise
from recipes.numbers.typefaces import FontFamily, FontRenderer
from service.runtime.arrays import Array

# Variants of each digit in a 5x7 matrix. A character is one row's five bits, in base 32.
DOT_MATRIX_DIGITS = {
    "0": ["ehjlphe", "ehhhhhe", "4ahhha4", "ehhlhhe"],
    "1": ["4c4444e", "4ck444v", "4c44444"],
    "2": ["eh1248v", "eh168gv", "eh1eggv"],
    "3": ["v2421he", "eh161he", "u11e11u"],
    "4": ["26aiv22", "26aiiv2"],
    "5": ["vgu11he", "vggu11u"],
    "6": ["68guhhe", "ehguhhe", "egguhhe"],
    "7": ["v124888", "v124444", "vh12444", "v11248g"],
    "8": ["ehhehhe"],
    "9": ["ehhf12c", "ehhf1he", "ehhf11e"],
    ".": ["00000cc", "0000004"],
    ",": ["0000cc48", "00000c48"],
    "-": ["000v000", "000e000"],
    " ": ["0000000"],
}


class ReceiptRenderer(FontRenderer):
    """Renders a font, at times monospaced, as a coarse bitmap, or as a matrix of dots."""

    def __init__(self, families: list[FontFamily], rng: np.random.Generator) -> None:
        super().__init__(families, rng)
        self._rng = rng
        self.slant = 0.0
        self._variant = rng.integers(12, size=256)  # by code point
        self._is_dot_matrix = rng.random() < 0.14
        self._row_count = rng.integers(9, 22) if rng.random() < 0.35 else 0  # of a digit's bitmap
        self._dot_size = rng.uniform(0.7, 1.5)  # relative to the dot pitch
        self._has_square_point = rng.random() < 0.3
        self._point_size = rng.integers(5, 11, 2)
        digit = super().render_character("0")
        advance = digit.mask.shape[1] + 2 * digit.side_bearing
        if self._is_dot_matrix:
            advance = DIGIT_HEIGHT * rng.uniform(0.8, 1)
        self._advance = advance if self._is_dot_matrix or rng.random() < 0.45 else 0
        self._point_shift = rng.uniform(0, 0.3) * advance * (rng.random() < 0.4)

    def render_character(self, character: str) -> RenderedCharacter:
        rendered = super().render_character(character)
        if self._is_dot_matrix and character in DOT_MATRIX_DIGITS:
            rendered = self._render_dots(character)
        elif character == "." and self._has_square_point:
            mask = np.full(
                self._point_size.clip(0, self._point_size[1] + 2).tolist(), 255, np.uint8
            )
            rendered = rendered._replace(mask=mask, y_offset=DIGIT_HEIGHT - len(mask))
        elif self._row_count and min(rendered.mask.shape) > 3:
            height, width = rendered.mask.shape
            scale = self._row_count / DIGIT_HEIGHT
            size = max(1, round(width * scale)), max(1, round(height * scale))
            cells = cv2.resize(rendered.mask, size, interpolation=cv2.INTER_AREA)
            cells = (cells > 0.4 * cells.max()) * np.uint8(255)
            mask = cv2.resize(cells, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
            rendered = rendered._replace(mask=mask)
        if not self._advance:
            return rendered
        if character in ".,":  # many printers set it at the left of its cell
            padding = ((0, 0), (0, round(self._point_shift)))
            rendered = rendered._replace(mask=np.pad(rendered.mask, padding))
        return rendered._replace(side_bearing=max(0, self._advance - rendered.mask.shape[1]) / 2)

    def _render_dots(self, character: str) -> RenderedCharacter:
        variants = DOT_MATRIX_DIGITS[character]
        rows = variants[self._variant[ord(character)] % len(variants)]
        pitch = DIGIT_HEIGHT / 7
        mask = np.zeros((round(pitch * len(rows)) + 2, round(pitch * 5) + 2), np.uint8)
        radius = round(8 * pitch * self._dot_size)  # in 1/16 pixels
        for y, row in enumerate(rows):
            for x, bit in enumerate(f"{int(row, 32):05b}"):
                if bit == "1":
                    centre = round(16 * pitch * (x + 0.6)), round(16 * pitch * (y + 0.6))
                    cv2.circle(mask, centre, radius, 255, cv2.FILLED, cv2.LINE_AA, 4)
        return RenderedCharacter(mask, -1, 0)


def vary_stroke_weight(ink: Array, rng: np.random.Generator, max_gain: float) -> Array:
    """Return uint8 `ink` as coverage from 0 to 1, with bolder or thinner and rougher strokes."""
    coverage: Array = cv2.GaussianBlur(ink.astype(np.float32), (0, 0), rng.uniform(0.6, 1.5))
    coverage /= max(60, coverage.max())
    if rng.random() < 0.4:
        roughness = sample_smooth_noise(ink.shape, rng.uniform(2, 5), rng) * rng.uniform(0, 0.3)
        coverage *= 1 + roughness
    threshold = 0.48 - rng.uniform(-0.17, max_gain)
    return np.asarray(((coverage - threshold) / threshold * 1.2 + 0.5).clip(0, 1))


def add_print_defects(coverage: Array, rng: np.random.Generator) -> Array:
    """Apply dead heating elements, uneven fading and paper slip to `coverage` (0 to 1)."""
    height, width = coverage.shape
    if rng.random() < 0.3:
        dead_columns: Array = rng.random(int(width)) < rng.uniform(0.01, 0.12)
        streaks = np.convolve(dead_columns, np.ones(int(rng.integers(1, 4))), "same").clip(0, 1)
        coverage *= 1 - streaks * rng.uniform(0.5, 1)
    if rng.random() < 0.15:
        coverage *= 1 - (rng.random((height, 1)) < rng.uniform(0.03, 0.25)) * rng.uniform(0.3, 1)
    for probability, cell_size in (0.4, rng.uniform(15, 60)), (0.4, rng.uniform(2, 7)):
        if rng.random() < probability:
            fading = sample_smooth_noise(coverage.shape, cell_size, rng) * rng.uniform(0.1, 0.45)
            coverage *= (0.8 + fading).clip(0.25 if cell_size > 10 else 0, 1)
    if rng.random() < 0.1:
        row = rng.integers(height)
        coverage[row:] = np.roll(coverage[row:], rng.integers(-2, 3), 1)
    return coverage
