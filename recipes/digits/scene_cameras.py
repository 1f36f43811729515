"""The cameras that render single-character scenes."""

import cv2
import numpy as np

from recipes.digits.camera import PEN_COLOURS, Camera, apply_pigment
from recipes.digits.glyphs import GlyphSampler
from service.runtime.arrays import Array


class SceneCamera(Camera):
    desk_probability = 0.18

    def __init__(self, glyphs: GlyphSampler, frame_mask: Array, max_blur: float) -> None:
        super().__init__(glyphs, frame_mask, (0.5, 0.3 + max_blur / 3, 0.3 + max_blur))

    def render_scan(self, ink: Array) -> Array:
        rng = self._rng
        is_tinted = rng.random() < 0.3
        background = rng.uniform(150, 255, 3) if is_tinted else np.full(3, rng.uniform(190, 255))
        foreground = np.multiply(self._sample_pen_colour(), rng.uniform(0, 1))
        if rng.random() < 0.3:  # light on dark, as on an LED display
            background = (255 - background) / 2
            led_colour = rng.permutation([255, *rng.uniform(0, 255, 2)])
            foreground = led_colour if rng.random() < 0.6 else np.full(3, 255)
        sharp_coverage = np.maximum(ink, self._frame_mask * min(1, rng.uniform(0.3, 2)))
        sigma = rng.uniform(0.2, self._max_blur_sigmas[1])
        coverage: Array = cv2.GaussianBlur(sharp_coverage, (0, 0), sigma)
        coverage += rng.standard_normal(coverage.shape, np.float32) * rng.choice([0, 0, 0.01, 0.03])
        pixels = (background + coverage[..., None] * (foreground - background)).clip(0, 255)
        return np.asarray(pixels, np.uint8)

    def _draw_background(self, image: Array, relative_size: float, contrast: float) -> None:
        rng = self._rng
        may_be_ruled = not self._frame_mask.any() or rng.random() < 0.15
        if may_be_ruled and rng.random() < 0.6:
            self._draw_rulings(image, relative_size, min(1, contrast * 1.3))
        if rng.random() < 0.1:  # a patch of different brightness
            top, left = (rng.random(2) * self._shape * rng.integers(2, size=2)).astype(int)
            image[top:, left:] *= 1 + contrast * rng.uniform(-0.15, 0.15)
        colour = PEN_COLOURS[0] if rng.random() < 0.6 else self._sample_pen_colour()
        apply_pigment(image, self._frame_mask * min(1, contrast * rng.uniform(0.4, 1.5)), colour)


class CellCamera(SceneCamera):
    """A table cell is a small part of a page, so its illumination is nearly uniform."""

    desk_probability = 0
    max_noise_levels = (0.005, 0.015, 0.04)

    def _sample_illumination(self) -> Array:
        gain = super()._sample_illumination()
        return np.asarray(gain.mean() + (gain - gain.mean()) * self._rng.random() ** 3)
