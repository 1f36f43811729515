"""Synthetic test images for `digits`: framed and seven-segment digits, extra marks, empty boxes.

This generator shares no drawing code with the recipe's, which excludes its writers and fonts.
"""

import io
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageFilter, ImageFont, ImageOps

from benchmarks.samples import LabelledImage, encode_image
from recipes.numbers.typefaces import LIT_SEGMENTS, SEGMENT_ENDPOINTS

type Mask = Image.Image  # mode L, white foreground on black

DIGIT_HEIGHT = 120  # pixels, before `_render_mask` rescales the image
NON_DIGIT_LETTERS = "aAcCeEfFhHkKLmMnNPrRtTuUvVwWxXyY"  # none resembles a digit


class SyntheticDigitGenerator:
    """Draws from `fonts` and from `scans`, which are image files paired with their digit."""

    def __init__(self, scans: list[tuple[bytes, int]], fonts: list[Path], seed: int = 0) -> None:
        self._scans = scans
        self._fonts = fonts
        self._rng = np.random.default_rng(seed)

    def get_single_digit_factories(self) -> dict[str, Callable[[], LabelledImage]]:
        """Return, by category, factories of images that hold exactly one digit."""
        return {
            "in a box": lambda: self._draw_framed_digit(is_circle=False),
            "in a circle": lambda: self._draw_framed_digit(is_circle=True),
            "seven segments": self._draw_seven_segment_digits,
            "a 9 with a hanging stem": self._draw_centre_stem_nine,
            "a 1 as high as its canvas": self._draw_full_height_one,
        }

    def get_invalid_image_factories(self) -> dict[str, Callable[[], LabelledImage]]:
        """Return, by category, factories of images that the model should flag or refuse."""
        return {
            "a second digit, smaller or fainter": self._draw_digit_pair,
            "two digits in segments": lambda: self._draw_seven_segment_digits(2),
            "a point before the digit": lambda: self._draw_prefixed_digit("."),
            "a minus before the digit": lambda: self._draw_prefixed_digit("-"),
            "an empty box": self._draw_empty_box,
            "a printed letter": self._draw_letter,
        }

    def _sample_int(self, low: float, high: float) -> int:
        return round(self._rng.uniform(low, high))

    def _rasterise_text(self, text: str) -> Mask:
        mask = Image.new("L", (5 * DIGIT_HEIGHT, 3 * DIGIT_HEIGHT))
        font_path = self._fonts[self._rng.integers(len(self._fonts))]
        font = ImageFont.truetype(font_path, 1.4 * DIGIT_HEIGHT)
        ImageDraw.Draw(mask).text((DIGIT_HEIGHT, DIGIT_HEIGHT // 2), text, 255, font)
        return mask.crop(mask.getbbox())

    def _sample_digit(self) -> tuple[Mask, str]:
        """Return the mask and the label of a printed or handwritten digit."""
        if self._rng.random() < 0.35:
            label = str(self._rng.integers(10))
            return self._rasterise_text(label), label
        file, digit = self._scans[self._rng.integers(len(self._scans))]
        mask = ImageOps.autocontrast(ImageOps.invert(Image.open(io.BytesIO(file)).convert("L")))
        mask = mask.point(lambda level: 2 * level - 60)
        return ImageOps.contain(mask.crop(mask.getbbox()), (DIGIT_HEIGHT, DIGIT_HEIGHT)), str(digit)

    def _render_mask(self, mask: Mask, label: str = "") -> LabelledImage:
        """Simulate a scan or photo: margins, rotation, blur, colours, shading, noise and JPEG."""
        rng = self._rng
        mask = ImageOps.expand(mask, tuple(self._sample_int(6, 70) for _ in range(4)))
        mask = mask.rotate(rng.normal(0, 1.5), Image.Resampling.BILINEAR)
        mask = ImageOps.scale(mask, rng.uniform(0.4, 1.4))
        mask = mask.filter(ImageFilter.GaussianBlur(rng.random()))
        background = rng.uniform(190, 255) - rng.uniform(0, 20, 3)
        foreground = rng.uniform(0, 90, 3)
        if rng.random() < 0.15:  # an emissive display
            background = foreground / 3
            foreground = rng.permutation([255, 200 * rng.random(), 40])
        pixels = background + np.asarray(mask)[..., None] / 255 * (foreground - background)
        if rng.random() < 0.5:
            pixels *= np.linspace(rng.uniform(0.6, 1), rng.uniform(0.8, 1), mask.width)[:, None]
            pixels += rng.normal(0, rng.uniform(1, 6), (mask.height, mask.width, 1))
        quality = self._sample_int(70, 95)
        file = encode_image(pixels.clip(0, 255).astype(np.uint8), "JPEG", quality=quality)
        return LabelledImage(file, label)

    def _draw_letter(self) -> LabelledImage:
        return self._render_mask(self._rasterise_text(self._rng.choice(list(NON_DIGIT_LETTERS))))

    def _draw_framed_digit(self, *, is_circle: bool) -> LabelledImage:
        digit, label = self._sample_digit()
        stroke_width = self._sample_int(2, 16)
        height = self._sample_int(1.2 * DIGIT_HEIGHT, 2.2 * DIGIT_HEIGHT)
        width = max(digit.width + 20, self._sample_int(0.65 * height, 1.1 * height))
        if is_circle:
            width = height = max(height, round(np.hypot(*digit.size)) + 6)
        mask = Image.new("L", (width + 2 * stroke_width, height + 2 * stroke_width))
        mask.paste(digit, ((mask.width - digit.width) // 2, (mask.height - digit.height) // 2))
        draw = ImageDraw.Draw(mask)
        draw_frame = draw.ellipse if is_circle else draw.rectangle
        draw_frame((0, 0, mask.width - 1, mask.height - 1), outline=255, width=stroke_width)
        return self._render_mask(mask, label)

    def _draw_empty_box(self) -> LabelledImage:
        height = self._sample_int(60, 180)
        interior = Image.new("L", (self._sample_int(0.5 * height, 1.6 * height), height))
        return self._render_mask(ImageOps.expand(interior, self._sample_int(1, 7), 255))

    def _draw_seven_segment_digits(self, count: int = 1) -> LabelledImage:
        rng = self._rng
        stroke_width = self._sample_int(7, 20)
        digit_width = self._sample_int(50, 75)
        segment_gap = stroke_width * rng.uniform(0.3, 0.9)
        pitch = digit_width + stroke_width + self._sample_int(10, 40)
        unlit_level = self._sample_int(15, 55) if rng.random() < 0.4 else 0
        mask = Image.new("L", (count * pitch + 40, DIGIT_HEIGHT + 2 * stroke_width))
        label = "".join(map(str, rng.integers(10, size=count)))
        for index, digit in enumerate(label):
            lit_segments = rng.choice(LIT_SEGMENTS[digit])
            origin = (20 + index * pitch, stroke_width)
            for name, endpoints in SEGMENT_ENDPOINTS.items():
                points = endpoints * (digit_width, DIGIT_HEIGHT) + origin
                points += np.sign(endpoints[::-1] - endpoints) * segment_gap
                level = 255 if name in lit_segments else unlit_level
                ImageDraw.Draw(mask).line(points.ravel().tolist(), level, stroke_width)
        shear = rng.uniform(0, 0.15)
        matrix = (1, shear, -shear * DIGIT_HEIGHT / 2, 0, 1, 0)
        return self._render_mask(mask.transform(mask.size, Image.Transform.AFFINE, matrix), label)

    def _draw_centre_stem_nine(self) -> LabelledImage:
        stroke_width = self._sample_int(3, 12)
        loop_width = self._sample_int(45, 80)
        loop_height = self._sample_int(45, 65)
        mask = Image.new("L", (loop_width + 1, DIGIT_HEIGHT))
        draw = ImageDraw.Draw(mask)
        draw.ellipse((0, 0, loop_width, loop_height), outline=255, width=stroke_width)
        top_x = loop_width * self._rng.uniform(0.45, 0.7)
        bottom_x = top_x + self._sample_int(-15, 5)
        draw.line((top_x, loop_height - stroke_width, bottom_x, DIGIT_HEIGHT), 255, stroke_width)
        return self._render_mask(mask, "9")

    def _draw_full_height_one(self) -> LabelledImage:
        side = self._sample_int(100, 560)
        top_x = side * self._rng.uniform(0.35, 0.65)
        slant = self._rng.choice([0, self._rng.normal(0, 0.04)])
        canvas = Image.new("L", (side, side), 255)
        endpoints = (top_x, 0.03 * side, top_x + slant * side, 0.97 * side)
        ImageDraw.Draw(canvas).line(endpoints, 0, self._sample_int(2, side / 12))
        return LabelledImage(encode_image(canvas), "1")

    def _draw_digit_pair(self) -> LabelledImage:
        """Draw two digits, of which one is smaller, lower in contrast, or both."""
        rng = self._rng
        first, _ = self._sample_digit()
        second, _ = self._sample_digit()
        variant = rng.random()
        if variant < 0.7:
            second = ImageOps.scale(second, rng.uniform(0.4, 0.9))
        if variant > 0.35:
            gain = Image.new("L", second.size, self._sample_int(70, 190))
            second = ImageChops.multiply(second, gain)
        gap = self._sample_int(3, 90)
        mask = Image.new("L", (first.width + gap + second.width, max(first.height, second.height)))
        left, right = (first, second) if rng.random() < 0.7 else (second, first)
        for digit, x in (left, 0), (right, left.width + gap):
            mask.paste(digit, (x, self._sample_int(0, mask.height - digit.height)))
        return self._render_mask(mask)

    def _draw_prefixed_digit(self, prefix: str) -> LabelledImage:
        """Draw a digit after `prefix`, which is "-" or "."."""
        if self._rng.random() < 0.5:
            return self._render_mask(self._rasterise_text(f"{prefix}{self._rng.integers(10)}"))
        digit, _ = self._sample_digit()
        dot_size = self._sample_int(8, 18)
        prefix_width = self._sample_int(30, 70) if prefix == "-" else dot_size
        gap = self._sample_int(6, 45)
        mask = ImageOps.expand(digit, (prefix_width + gap, 0, 0, 0))
        draw = ImageDraw.Draw(mask)
        if prefix == "-":
            y = mask.height * self._rng.uniform(0.4, 0.65)
            draw.line((0, y, prefix_width, y), 255, dot_size // 2)
        else:
            draw.ellipse((0, mask.height - dot_size - 1, dot_size, mask.height - 1), 255)
        return self._render_mask(mask)
