"""Render a field as a scan or a photo."""

from typing import NamedTuple

import cv2
import numpy as np

from recipes.digits.camera import Camera
from recipes.digits.glyphs import GlyphSampler
from recipes.numbers.alignment import Scene
from recipes.numbers.fields import Field
from recipes.numbers.layout import DIGIT_HEIGHT, DIGIT_TOP
from service.preprocessing.segmentation import line_crop
from service.runtime.arrays import Array

MIN_CORRELATION = 0.5  # of the extracted and the true ink; below it, the capture is retried
MAX_CAPTURE_ATTEMPTS = 3
DISTANT_PROBABILITY = 0.04  # that the writing is a small part of the image


class FormCamera(Camera):
    """Adds a form's lines and a cheque's security pattern. `digit_height` is in pixels."""

    desk_probability = 0.04
    max_noise_levels = (0.005, 0.015, 0.04)

    def __init__(self, glyphs: GlyphSampler, frame_mask: Array, digit_height: float) -> None:
        max_blur_sigmas = (0.4, 0.3 + digit_height / 70, 0.3 + digit_height / 28)
        super().__init__(glyphs, frame_mask, max_blur_sigmas)
        self._digit_height = digit_height

    def render_scan(self, ink: Array) -> Array:
        grey = 1 - np.maximum(ink, self._frame_mask * self._rng.uniform(0.3, 1))
        grey = grey if self._rng.random() < 0.7 else 1 - grey
        return cv2.cvtColor(cv2.convertScaleAbs(grey, alpha=255), cv2.COLOR_GRAY2RGB)

    def _sample_smooth_noise(self, grid_size: int | np.integer) -> Array:
        """Match the grid's aspect ratio to the image's, so that the noise stays isotropic."""
        grid_shape = [max(2, int(grid_size * side / max(self._shape))) for side in self._shape]
        noise = self._rng.standard_normal(grid_shape, np.float32)
        return cv2.resize(noise, self._shape[::-1], interpolation=cv2.INTER_CUBIC)

    def _draw_background(self, image: Array, relative_size: float, contrast: float) -> None:
        rng = self._rng
        variate = rng.random()
        if variate < 0.18:
            self._draw_rulings(image, relative_size, contrast * 0.9)
        elif variate < 0.48:
            pattern = self._sample_security_pattern()
            image *= 1 - pattern[..., None] * (contrast * rng.uniform(0.05, 0.32))
        image *= 1 - self._frame_mask[..., None] * min(1, contrast * rng.uniform(0.25, 1.1))

    def _sample_security_pattern(self) -> Array:
        """Return one or two warped gratings, or a halftone pattern, from 0 to 1."""
        rng = self._rng
        period = max(2.5, self._digit_height * rng.uniform(0.08, 0.3)) / max(self._shape)
        rotation = rng.normal(0, rng.choice([0.1, 0.8]))
        warp_amplitude = rng.choice([0, 1, 3]) * rng.random()
        angles = (rotation, rotation + rng.normal(1.3, 0.4))
        gratings = []
        for angle in angles[: rng.integers(1, 3)]:
            projection = self._y * np.float32(np.cos(angle)) + self._x * np.float32(np.sin(angle))
            warp = self._sample_smooth_noise(rng.integers(3, 7)) * np.float32(warp_amplitude)
            phase = projection / np.float32(period) + warp
            gratings.append(np.sin(phase * np.float32(np.pi)) ** 2)
        if rng.random() < 0.3:
            return np.asarray(1 - gratings[0] * gratings[-1])
        return np.asarray(np.maximum(gratings[0], gratings[-1]) ** int(rng.integers(1, 4)))


class WarpedField(NamedTuple):
    ink: Array  # 0 to 1
    frame_mask: Array  # 0 to 1
    span_points: Array  # (3, 2 * characters): the ends of `Field.spans`, homogeneous coordinates


def warp_field(field: Field, matrix: Array, size: tuple[int, int]) -> WarpedField:
    """Apply the field's slant and the 3x3 affine `matrix`. `size` is (width, height)."""
    centre_y = DIGIT_TOP + DIGIT_HEIGHT / 2
    shear = np.array([[1, -field.slant, field.slant * centre_y], [0, 1, 0], [0, 0, 1]])
    antialiasing_sigma = max(0.6, 0.45 / np.hypot(*matrix[1, :2]))

    def warp_mask(mask: Array, mask_matrix: Array) -> Array:
        blurred = cv2.GaussianBlur(mask, (5, 5), antialiasing_sigma)
        return cv2.warpAffine(blurred, mask_matrix[:2], size)

    ink = warp_mask(field.ink, matrix @ shear)
    frame_mask = warp_mask(field.frame_mask, matrix)
    xs = field.spans.ravel()
    return WarpedField(
        ink=np.minimum(1, ink / np.float32(max(60, 0.85 * ink.max()))),
        frame_mask=frame_mask / np.float32(max(100, frame_mask.max())),
        span_points=matrix @ np.stack([xs, np.full_like(xs, centre_y), np.ones_like(xs)]),
    )


def capture_field(field: Field, glyphs: GlyphSampler) -> Scene:
    """Photograph or scan `field`, and crop it with random margins."""
    rng = glyphs.rng
    is_distant = rng.random() < (DISTANT_PROBABILITY if field.text else 0.5)
    scale = rng.uniform(0.2, 0.5) if is_distant else rng.uniform(0.38, 1.1)
    digit_height = DIGIT_HEIGHT * scale
    matrix = np.eye(3)
    matrix[:2] = cv2.getRotationMatrix2D((0, 0), rng.normal(0, rng.choice([0.5, 2.5])), scale)
    matrix[:, 0] *= np.exp(rng.normal(0, 0.1))
    corners = matrix[:2, :2] @ field.bounds[[[0, 2, 0, 2], [1, 1, 3, 3]]]
    margins = rng.uniform(-0.05, rng.choice([0.1, 0.25, 0.6]), (2, 2)) * DIGIT_HEIGHT * scale
    margins[:, 0] += (abs(field.slant) * 0.4 + 0.05) * DIGIT_HEIGHT * scale
    if rng.random() < 0.1:  # the wider margins of a line that was detected in a photo
        margins[:, 0] += 0.9 * DIGIT_HEIGHT * scale
    if is_distant:
        margins += rng.uniform(0.3, 2.5, (2, 2)) * digit_height
    top_left = corners.min(1) - margins[0]
    bottom_right = corners.max(1) + margins[1]
    matrix[:2, 2] = -top_left
    width, height = np.maximum(8, bottom_right - top_left).astype(int).tolist()
    warped = warp_field(field, matrix, (width, height))
    relative_size = min(0.9, digit_height / max(width, height))
    camera = FormCamera(glyphs, warped.frame_mask, digit_height)
    for _ in range(MAX_CAPTURE_ATTEMPTS):
        grey = cv2.cvtColor(camera.capture_image(warped.ink, relative_size), cv2.COLOR_RGB2GRAY)
        if not field.text or _is_legible(grey, np.maximum(warped.ink, warped.frame_mask / 2)):
            break
    return Scene(grey, field.text, warped.span_points)


def _is_legible(grey: Array, expected_ink: Array) -> bool:
    """Return whether the ink extracted from `grey` correlates with `expected_ink`."""
    actual_ink = line_crop.compute_ink_map(grey)
    actual = actual_ink.ravel() - np.float32(actual_ink.mean())
    expected = expected_ink.ravel() - np.float32(expected_ink.mean())
    norm_product = np.sqrt((actual @ actual) * (expected @ expected))
    return bool(actual @ expected > MIN_CORRELATION * norm_product)
