"""Out-of-distribution ink masks (uint8), which LeNet is trained to classify as no digit."""

import cv2
import numpy as np

from recipes.digits.glyphs import GlyphSampler, crop_to_ink
from service.runtime.arrays import Array


def render_digit_pair(glyphs: GlyphSampler) -> Array:
    """Render two digits side by side, touching or apart."""
    rng = glyphs.rng
    canvas = np.zeros((110, 420), np.uint8)
    sample_glyph = glyphs.sample_mnist_digit if rng.random() < 0.5 else glyphs.sample_digit
    left = 0
    for _ in range(2):
        ink = sample_glyph().ink
        height = int(rng.uniform(80, 100))
        width = min(150, max(4, ink.shape[1] * height // ink.shape[0]))
        top = rng.integers(10)
        region = canvas[top : top + height, left : left + width]
        np.maximum(region, cv2.resize(ink, (width, height)), out=region)
        left += max(width + int(rng.uniform(-5, 30)), 30)
    return crop_to_ink(canvas)


def render_blot(rng: np.random.Generator) -> Array:
    """Render a filled, textured polygon, which resembles the silhouette of an object."""
    canvas = np.zeros((64, 64), np.uint8)
    vertex_count = rng.integers(5, 14)
    angles = np.sort(rng.uniform(0, 2 * np.pi, vertex_count))
    radii = rng.uniform(14, 30, (vertex_count, 1))
    vertices = np.stack([np.cos(angles), np.sin(angles)], 1) * radii
    cv2.fillPoly(canvas, [(vertices * rng.uniform(0.6, 1, 2) + 32).astype(np.int32)], 255)
    for _ in range(rng.integers(4)):
        x, y = rng.integers(4, 34, 2)
        canvas[y : y + rng.integers(12, 40), x : x + rng.integers(12, 30)] = 255
    if rng.random() < 0.4:  # mirror symmetry
        canvas |= canvas[:, ::-1]
    texture = cv2.resize(rng.random(rng.integers(2, 30, 2).tolist()), (64, 64))
    return np.asarray(canvas * (1 - rng.uniform(0, 1) * texture), np.uint8)


def render_noise(rng: np.random.Generator) -> Array:
    uniform = rng.random(rng.integers(7, 40, 2).tolist())
    is_binary = rng.random() < 0.5
    noise = uniform > rng.uniform(0.5, 0.8) if is_binary else uniform ** rng.uniform(1, 4)
    interpolation = (cv2.INTER_NEAREST, cv2.INTER_LINEAR)[rng.integers(2)]
    return cv2.resize((noise * 255).astype(np.uint8), (64, 64), interpolation=interpolation)


def render_empty_box(rng: np.random.Generator) -> Array:
    interior = np.zeros((100, rng.integers(72, 150)), np.uint8)
    return np.pad(interior, rng.integers(3, 16), constant_values=255)
