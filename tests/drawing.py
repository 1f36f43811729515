"""Test images, rendered in Pillow's built-in font, which no shipped model was trained on."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont


def draw_mask(text="6", size=(120, 120), height=80, at=None):
    """Render `text` white on black, centred at the (x, y) position `at`."""
    image = Image.new("L", size)
    at = at or (size[0] / 2, size[1] / 2)
    ImageDraw.Draw(image).text(at, text, 255, ImageFont.load_default(height), anchor="mm")
    return image


def draw_text(ink=(20, 20, 20), paper=(255, 255, 255), **layout):
    mask = draw_mask(**layout)
    return Image.composite(
        Image.new("RGB", mask.size, ink), Image.new("RGB", mask.size, paper), mask
    )


def simulate_photo(image, shade=0.5, grain=5):
    """Darken the left edge by the fraction `shade`, and add Gaussian noise of sigma `grain`."""
    pixels = np.asarray(image, float) * np.linspace(1 - shade, 0.95, image.width)[:, None]
    pixels += np.random.default_rng(0).normal(0, grain, (*pixels.shape[:2], 1))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def add_ruling(image, gap, squared=False):
    """Add horizontal lines every `gap` pixels, and with `squared`, vertical lines too."""
    pixels = np.asarray(image, float)
    pixels[7::gap] *= (0.6, 0.7, 0.9)
    if squared:
        pixels[:, 7::gap] *= (0.6, 0.7, 0.9)
    return Image.fromarray(pixels.astype(np.uint8))
