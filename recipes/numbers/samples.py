"""Evaluation images of numbers, from writers and fonts that are held out of training."""

import io
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from recipes.digits.glyphs import GlyphSampler
from recipes.digits.strokes import DIGIT_STYLES, rasterise_paths, sample_style_paths
from recipes.numbers import typefaces
from recipes.numbers.fields import Field
from recipes.numbers.layout import DIGIT_HEIGHT, paste_mask
from recipes.numbers.scenes import FormCamera, warp_field
from service.runtime.arrays import Array, Box

PAD_SIZE = (1120, 420)  # of the playground's drawing pad, in pixels
PAD_PEN_WIDTH = 18


class PageCamera(FormCamera):
    desk_probability = 0.3

    def _draw_background(self, image: Array, relative_size: float, contrast: float) -> None:
        if self._frame_mask.any():
            image *= 1 - self._frame_mask[..., None] * contrast * self._rng.uniform(0.4, 1)
        elif self._rng.random() < 0.8:
            self._draw_rulings(image, relative_size, contrast)


def render_page_photo(field: Field, glyphs: GlyphSampler) -> bytes:
    """Return a JPEG of a page, of which `field` is a small, slightly rotated part."""
    rng = glyphs.rng
    size = (800, 600) if rng.random() < 0.6 else (600, 800)
    left, top, right, bottom = field.bounds
    scale = min(rng.uniform(0.6, 2.2), rng.uniform(0.6, 0.85) * size[0] / (right - left))
    centre = ((left + right) / 2, (top + bottom) / 2)
    matrix = np.eye(3)
    matrix[:2] = cv2.getRotationMatrix2D(centre, rng.uniform(-7, 7), scale)
    free_space = np.array(size) - scale * np.array([right - left, 4 * DIGIT_HEIGHT])
    matrix[:2, 2] += np.array(size) / 2 - centre + free_space * rng.uniform(-0.35, 0.35, 2)
    warped = warp_field(field, matrix, size)
    digit_height = DIGIT_HEIGHT * scale
    camera = PageCamera(glyphs, warped.frame_mask, digit_height)
    pixels = camera.capture_image(warped.ink, digit_height / max(size))
    _, jpeg = cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))
    return jpeg.tobytes()


def render_printed_amounts(font_directory: Path, count: int) -> Iterator[tuple[bytes, str]]:
    """Yield (PNG file, text) pairs, rendered by Pillow at font sizes from 16 to 72."""
    rng = np.random.default_rng(0)
    families = typefaces.find_font_families(font_directory, typefaces.HELD_OUT_FONTS)
    for _ in range(count):
        font = ImageFont.truetype(typefaces.sample_font_path(families, rng), rng.uniform(16, 72))
        amount = 10 ** rng.uniform(-1, 7)
        text = format(amount, rng.choice([",.2f", ",.2f", ".2f", ",.0f", "06.0f"]))
        if rng.random() < 0.4:
            text = text.translate(str.maketrans(".,", ",."))
        if rng.random() < 0.15:
            text = "-" + text
        left, top, right, bottom = font.getbbox(text)
        margin_x, margin_y = rng.uniform(0.05, 0.7, 2) * font.size
        size = (round(right - left + 2 * margin_x), round(bottom - top + 2 * margin_y))
        light = int(rng.integers(190, 256))
        dark = int(rng.integers(90))
        is_dark_on_light = rng.random() < 0.85
        image = Image.new("L", size, light if is_dark_on_light else dark)
        position = (round(margin_x - left), round(margin_y - top))
        ImageDraw.Draw(image).text(position, text, dark if is_dark_on_light else light, font)
        file = io.BytesIO()
        image.save(file, "PNG")
        yield file.getvalue(), text


def draw_pad_number(text: str, rng: np.random.Generator) -> tuple[bytes, list[Box]]:
    """Return a PNG of `text` on the pad, with each 1 a plain stroke, and the digits' boxes."""
    pad_width, pad_height = PAD_SIZE
    height = rng.uniform(130, min(280, 0.8 * pad_width / len(text)))
    spacing = height * rng.uniform(0.1, 0.3)
    masks = []
    for digit in text:
        paths = sample_style_paths(rng, DIGIT_STYLES[int(digit)])
        if digit == "1":
            paths = [np.array([[rng.normal(0, 0.04), 0], [0, 1]])]
        masks.append(rasterise_paths(paths, round(height * rng.uniform(0.9, 1)), PAD_PEN_WIDTH))
    x = rng.uniform(0, max(0, pad_width - sum(mask.shape[1] + spacing for mask in masks)))
    top = rng.uniform(10, pad_height - height - 3 * PAD_PEN_WIDTH)
    ink = np.zeros((pad_height, pad_width), np.uint8)
    boxes = []
    for mask in masks:
        layer = np.zeros_like(ink)
        paste_mask(layer, mask, x, top + rng.uniform(-10, 10))
        left, y, width, box_height = cv2.boundingRect(layer)
        boxes.append((left, y, width, box_height))
        ink |= layer
        x += mask.shape[1] + spacing - PAD_PEN_WIDTH
    return cv2.imencode(".png", 255 - ink)[1].tobytes(), boxes
