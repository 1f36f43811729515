"""The characters of a scene: handwritten, printed and seven-segment digits, and non-digits."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from recipes.digits.glyphs import GLYPH_SIZE, Glyph, GlyphSampler, crop_to_ink
from recipes.digits.letters import CENTRE_STEM_NINE_STYLES, LETTER_STYLES
from recipes.digits.strokes import rasterise_paths, sample_style_paths
from recipes.numbers import typefaces
from recipes.numbers.styles import CURSIVE_STYLES
from recipes.numbers.typefaces import FontRenderer, SegmentRenderer, find_font_families
from service.runtime.arrays import Array

NO_DIGIT = -1
PRINTED_NON_DIGITS = "ABCDEFGHJKLMNPQRTUVWXYaacdeefhkmnprtuvwxy#*+=%@&?"
# Most printed digits use Helvetica, Arial or a similar typeface, so these are oversampled.
COMMON_FONTS = {
    "fonts-liberation": "LiberationSans-Regular* LiberationSans-Bold.*",
    "fonts-open-sans": "OpenSans-Regular* OpenSans-Semibold.*",
    "fonts-urw-base35": "NimbusSans-Regular* NimbusSans-Bold.*",
}
COMMON_FONT_WEIGHT = 4
LIT_THRESHOLD = 128  # a display's unlit segments have a lower intensity


class Sign(NamedTuple):
    ink: Array  # uint8
    digit: int
    unlit_segments: Array | None = None  # visible in the image, but not in the stroke mask


type SignSource = Callable[[], Sign]


class SignSampler:
    def __init__(self, glyphs: GlyphSampler, font_directory: Path) -> None:
        self.glyphs = glyphs
        self.rng = glyphs.rng
        self._print_fonts = typefaces.find_print_families(font_directory)
        self._print_fonts += find_font_families(font_directory, COMMON_FONTS) * COMMON_FONT_WEIGHT
        self._script_fonts = find_font_families(font_directory, typefaces.SCRIPT_FONTS)
        self._display_fonts = find_font_families(font_directory, typefaces.DISPLAY_FONTS)

    def sample_handwritten_digit(self) -> Sign:
        samplers = (
            self.glyphs.sample_pen_digit,
            self._sample_cursive_digit,
            self.glyphs.sample_scanned_digit,
            self.glyphs.sample_mnist_digit,
        )
        glyph = samplers[self.rng.choice(4, p=(0.3, 0.15, 0.28, 0.27))]()
        return Sign(glyph.ink, glyph.digit)

    def sample_straight_one(self) -> Sign:
        """Return a 1 that is a single straight stroke."""
        path = np.array([[0, 0], [self.rng.choice([0, self.rng.normal(-0.03, 0.08)]), 1]])
        return Sign(crop_to_ink(rasterise_paths([path], GLYPH_SIZE, self.rng.uniform(1, 26))), 1)

    def create_font_source(self) -> SignSource:
        """Return a source of digits that all use one randomly chosen font."""
        families = self._script_fonts if self.rng.random() < 0.08 else self._print_fonts
        renderer = FontRenderer(families, self.rng)

        def sample_sign() -> Sign:
            digit = self._sample_label()
            return Sign(renderer.render_character(str(digit)).mask, digit)

        return sample_sign

    def create_display_source(self) -> SignSource:
        """Return a source of digits that all use one randomly chosen seven-segment display."""
        rng = self.rng
        uses_font = rng.random() < 0.2
        renderer = FontRenderer(self._display_fonts, rng) if uses_font else SegmentRenderer(rng)
        unlit_opacity = rng.uniform(0.05, 0.3) if rng.random() < 0.4 and not uses_font else 0

        def sample_sign() -> Sign:
            digit = self._sample_label()
            mask = renderer.render_character(str(digit)).mask
            is_lit = cv2.dilate((mask > LIT_THRESHOLD).astype(np.uint8), np.ones((3, 3), np.uint8))
            ink = mask * is_lit
            if not unlit_opacity:
                return Sign(crop_to_ink(ink), digit)
            all_segments = renderer.render_character("8").mask
            return Sign(ink, digit, cv2.convertScaleAbs(all_segments, alpha=unlit_opacity))

        return sample_sign

    def sample_letter(self) -> Sign:
        rng = self.rng
        if rng.random() < 0.4:
            families = self._script_fonts if rng.random() < 0.4 else self._print_fonts
            renderer = FontRenderer(families, rng)
            character = rng.choice(list(PRINTED_NON_DIGITS))
            return Sign(renderer.render_character(character).mask, NO_DIGIT)
        stretch = (rng.uniform(1, 1.4), 1)
        paths = sample_style_paths(rng, LETTER_STYLES[rng.choice(list(LETTER_STYLES))])
        ink = rasterise_paths([path * stretch for path in paths], GLYPH_SIZE, rng.uniform(3, 24))
        return Sign(crop_to_ink(ink), NO_DIGIT)

    def sample_scribble(self) -> Sign:
        return Sign(self.glyphs.sample_scribble(), NO_DIGIT)

    def _sample_label(self) -> int:
        return int(self.rng.integers(10))

    def _sample_cursive_digit(self) -> Glyph:
        digit = self._sample_label()
        has_centre_stem = digit == 9 and self.rng.random() < 0.7
        styles = CENTRE_STEM_NINE_STYLES if has_centre_stem else CURSIVE_STYLES[digit]
        paths = sample_style_paths(self.rng, styles)
        ink = rasterise_paths(paths, GLYPH_SIZE, self.rng.uniform(2, 16))
        return Glyph(crop_to_ink(ink), digit)
