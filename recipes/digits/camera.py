"""Simulated phone photos of an ink mask: ruled paper, page edges, shadows, blur and noise."""

from abc import ABC, abstractmethod

import cv2
import numpy as np

from recipes.digits.glyphs import GlyphSampler
from service.runtime.arrays import Array

PEN_COLOURS = (
    (20, 20, 25),
    (25, 35, 130),
    (40, 60, 190),
    (190, 30, 45),
    (90, 90, 95),
    (20, 120, 60),
)
RULING_COLOURS = ((70, 90, 170), (60, 65, 120), (110, 110, 115), (90, 160, 200), (70, 130, 130))
MARGIN_COLOUR = (200, 70, 80)


def apply_pigment(image: Array, coverage: Array, colour: tuple[int, int, int] | Array) -> None:
    """Multiply `image` in place by the RGB `colour`, weighted by `coverage` (0 to 1)."""
    absorption = 1 - np.asarray(colour, np.float32) / 255
    image *= cv2.merge([1 - coverage * channel for channel in absorption])


class Camera(ABC):
    """Renders uint8 RGB images of the shape of `frame_mask`, the form's printed lines (0 to 1).

    In all methods, `image` is float32 RGB reflectance and is modified in place, `contrast` is the
    opacity of the ink, and `relative_size` is a character's height over the image's longer side.
    """

    desk_probability: float  # that the page's edge and the desk are visible
    max_noise_levels = (0.01, 0.02, 0.07)  # relative to `contrast`; each photo samples one

    def __init__(
        self, glyphs: GlyphSampler, frame_mask: Array, max_blur_sigmas: tuple[float, float, float]
    ) -> None:
        self._glyphs = glyphs
        self._rng = glyphs.rng
        self._frame_mask = frame_mask
        self._max_blur_sigmas = max_blur_sigmas  # in pixels; each photo samples one
        height, width = frame_mask.shape
        self._shape = height, width
        self._y, self._x = np.mgrid[:height, :width].astype(np.float32) / max(height, width)

    def capture_image(self, ink: Array, relative_size: float) -> Array:
        """Return a photo, or occasionally a scan, of `ink` (0 to 1)."""
        rng = self._rng
        if rng.random() < 0.08:
            return self.render_scan(ink)
        tint = rng.uniform(0.88, 1, 3) if rng.random() < 0.85 else rng.uniform(0.5, 1, 3)
        image = np.ones((*self._shape, 3), np.float32)
        contrast = rng.uniform(0.55, 1) if rng.random() < 0.75 else rng.uniform(0.15, 0.55)
        self._draw_background(image, relative_size, contrast)
        if rng.random() < 0.15:
            bleed_through = self._render_bleed_through(relative_size)
            image *= 1 - bleed_through[..., None] * contrast * rng.uniform(0.03, 0.15)
        fading = rng.uniform(0, 0.3) * np.abs(self._sample_smooth_noise(rng.integers(4, 60)))
        pressure = (1 - fading).clip(0.3, 1)
        colour = self._sample_pen_colour() if rng.random() < 0.85 else rng.uniform(0, 190, 3)
        apply_pigment(image, ink * pressure * contrast, colour)
        if rng.random() < 0.13:  # chalk on a board, or a negative
            image = 1 - image * rng.uniform(0.6, 0.95)
        image *= tint.astype(np.float32)
        if rng.random() < self.desk_probability:
            self._draw_desk(image, ink)
        return self._simulate_sensor(image * self._sample_illumination()[..., None], contrast)

    @abstractmethod
    def render_scan(self, ink: Array) -> Array:
        """Return `ink` on a uniform background, as in a scan or a screenshot."""

    @abstractmethod
    def _draw_background(self, image: Array, relative_size: float, contrast: float) -> None:
        """Draw what is printed on the paper, including `frame_mask`."""

    def _sample_pen_colour(self) -> tuple[int, int, int]:
        return PEN_COLOURS[int(self._rng.integers(len(PEN_COLOURS)))]

    def _sample_smooth_noise(self, grid_size: int | np.integer) -> Array:
        """Return a square grid of Gaussian noise, upsampled to the image's shape."""
        noise = self._rng.standard_normal((grid_size, grid_size), np.float32)
        return cv2.resize(noise, self._shape[::-1], interpolation=cv2.INTER_CUBIC)

    def _render_bleed_through(self, relative_size: float) -> Array:
        """Return a mirrored, blurred scribble (0 to 1): writing on the back of the page."""
        rng = self._rng
        glyph = self._glyphs.sample_scribble()
        image_shape = np.array(self._shape)
        scale = relative_size * (image_shape / glyph.shape).min()
        shape = np.maximum(2, np.array(glyph.shape) * scale)
        glyph = cv2.resize(glyph, shape.astype(int)[::-1].tolist(), interpolation=cv2.INTER_AREA)
        top_left = (image_shape - shape) * rng.beta(2, 2, 2)
        matrix = cv2.getRotationMatrix2D((shape[::-1] / 2).tolist(), rng.normal(0, 5), 1)
        matrix[:, 2] += top_left[::-1]
        ink = cv2.warpAffine(glyph, matrix, self._shape[::-1]) / np.float32(max(1, glyph.max()))
        return cv2.GaussianBlur(ink[:, ::-1], (0, 0), 2)

    def _draw_rulings(self, image: Array, relative_size: float, max_opacity: float) -> None:
        """Draw lined, squared, Seyes or dotted paper, with rotation, perspective and warping."""
        rng = self._rng
        long_side = max(self._shape)
        slope = rng.normal(0, 0.05) if rng.random() < 0.85 else rng.uniform(-0.5, 0.5)
        depth = 1 + rng.normal(0, 0.07) * self._x + rng.normal(0, 0.07) * self._y
        warp = self._sample_smooth_noise(3) * rng.uniform(0, 0.006)
        page_coordinates = [
            (self._y + slope * self._x) / depth + warp,
            (self._x - slope * self._y) / depth + warp,
        ]
        if rng.random() < 0.2:
            page_coordinates.reverse()
        spacing = max(0.035, relative_size * np.exp(rng.uniform(np.log(0.2), np.log(1.3))))
        line_width = max(1.0, spacing * long_side * rng.uniform(0.015, 0.07))
        offsets = rng.random(2)

        def render_lines(axis: int, period: float, thickness: float = 1) -> Array:
            """`period` is a multiple of `spacing`, and `thickness` of `line_width`."""
            phase = page_coordinates[axis] / np.float32(spacing * period)
            phase = phase + np.float32(offsets[axis] / period)
            distance = np.abs(phase - np.rint(phase)) * np.float32(spacing * period * long_side)
            return np.asarray((np.float32(line_width * thickness / 2 + 0.7) - distance).clip(0, 1))

        variate = rng.random()
        coverage = render_lines(0, 1)
        if variate < 0.3:  # squared
            coverage = np.maximum(coverage, render_lines(1, 1))
        elif variate < 0.65:  # Seyes
            major_period = int(rng.choice([4, 5]))
            major = np.maximum(render_lines(0, 4, 1.5), render_lines(1, major_period, 1.5))
            minor = np.maximum(coverage, render_lines(1, 1)) if rng.random() < 0.3 else coverage
            coverage = np.maximum(minor * rng.uniform(0.3, 0.8), major)
        elif variate < 0.7:  # dotted
            coverage = render_lines(0, 1, 2) * render_lines(1, rng.choice([0.15, 1]), 2)
        if rng.random() < 0.2:  # the rulings stop at a margin
            coverage *= (page_coordinates[rng.integers(2)] - rng.random()) * rng.choice([-1, 1]) > 0
        coverage *= (1 + 0.12 * self._sample_smooth_noise(rng.integers(3, 40))).clip(0.4, 1.2)
        base_colour = RULING_COLOURS[rng.integers(len(RULING_COLOURS))]
        colour = np.add(base_colour, rng.normal(0, 15, 3)).clip(0, 255)
        apply_pigment(image, coverage * np.float32(max_opacity * rng.uniform(0.12, 0.8)), colour)
        if rng.random() < 0.25:  # a single or double margin line
            centre_distance = np.abs(page_coordinates[1] - rng.random()) * long_side
            distance = np.abs(centre_distance - rng.choice([0, line_width * 1.5]))
            coverage = (line_width + 0.3 - distance).clip(0, 1) * rng.uniform(0.3, 0.9)
            apply_pigment(image, coverage, MARGIN_COLOUR)

    def _draw_desk(self, image: Array, ink: Array) -> None:
        """Draw the desk beyond up to four page edges, none of which crosses `ink`."""
        rng = self._rng
        colour = (rng.uniform(0.05, 1) * rng.uniform(0.5, 1, 3)).astype(np.float32)
        texture = 1 + rng.uniform(0, 0.15) * self._sample_smooth_noise(rng.integers(3, 50))
        desk = texture[..., None] * colour
        for quadrant in rng.permutation(4)[: rng.choice([1, 1, 2, 4])]:
            angle = quadrant * np.pi / 2 + rng.normal(0, 0.08)
            projection = self._x * np.float32(np.cos(angle)) + self._y * np.float32(np.sin(angle))
            ink_end = projection[ink > 0.1].max(initial=projection.mean())
            page_end = np.float32(ink_end + (projection.max() - ink_end) * rng.uniform(0.3, 1))
            edge_distance = (projection - page_end) * max(self._shape)
            image += (desk - image) * (edge_distance - 2).clip(0, 1)[..., None]
            edge_shadow = (2 - np.abs(edge_distance - 2)).clip(0, 1)
            image *= 1 - edge_shadow[..., None] * rng.uniform(0, 0.5)

    def _sample_illumination(self) -> Array:
        rng = self._rng
        gain: Array = 1 + rng.uniform(0, 0.1) * self._sample_smooth_noise(rng.integers(2, 5))
        gain *= 1 + rng.normal(0, 0.2) * (self._x - 0.5) + rng.normal(0, 0.2) * (self._y - 0.5)
        if rng.random() < 0.35:  # the shadow of a hand or of the phone
            shadow = (self._sample_smooth_noise(rng.integers(2, 4)) * rng.uniform(1, 25)).clip(0, 1)
            gain *= 1 - shadow * rng.uniform(0.1, 0.55)
        if rng.random() < 0.2:  # creases
            amplitude = rng.uniform(0, 0.04)
            gain *= 1 + amplitude * np.abs(self._sample_smooth_noise(rng.integers(4, 14)))
        return np.asarray(gain * rng.uniform(0.45, 1.05), np.float32)

    def _simulate_sensor(self, radiance: Array, contrast: float) -> Array:
        """Apply blur, sharpening, noise, 8-bit quantisation and JPEG compression."""
        rng = self._rng
        sigma = rng.uniform(0.3, rng.choice(self._max_blur_sigmas))
        image: Array = cv2.GaussianBlur(radiance, (0, 0), sigma)
        if rng.random() < 0.35:  # unsharp masking, as phones apply it
            image += (image - cv2.GaussianBlur(image, (0, 0), 1.5)) * rng.uniform(0.3, 1.5)
        noise_level = contrast * rng.uniform(0.002, rng.choice(self.max_noise_levels))
        noise = self._sample_smooth_noise(int(max(self._shape) / rng.uniform(1, 3)))
        image += noise[..., None] * noise_level
        if rng.random() < 0.2:  # dust
            image[rng.random(self._shape) < 0.0006] *= rng.uniform(0.4, 0.9)
        pixels = cv2.convertScaleAbs(image.clip(0, 1), alpha=255)
        if rng.random() < 0.15:
            pixels = cv2.merge([cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)] * 3)
        if rng.random() < 0.5:
            quality = int(rng.integers(50, 95))
            _, jpeg = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])
            pixels = np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR))
        return pixels
