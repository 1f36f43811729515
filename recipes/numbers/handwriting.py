"""A simulated writer, who draws digit skeletons from every source with one pen."""

import cv2
import numpy as np

from recipes.digits.strokes import interpolate_spline, sample_scribble_paths
from recipes.numbers.layout import DIGIT_HEIGHT, THIN_SPACE, RenderedCharacter
from recipes.numbers.templates import DigitTemplates, normalise_skeleton, resample_paths
from service.preprocessing.numerals import GAP, OTHER, STROKE
from service.runtime.arrays import Array

# Historical and fast handwriting extends these digits above or below the line.
ASCENDING_DIGITS = "68"
DESCENDING_DIGITS = "34579"
STROKE_WIDTH_PROBABILITIES = (0.07, 0.2, 0.27, 0.22, 0.14, 0.07, 0.03)  # of 1 to 7 pixels

PLAIN_ONE = np.c_[np.zeros(80), np.linspace(-0.5, 0.5, 80)]


class HandwritingRenderer:
    """Skeleton points and `centre_y` are in digit heights; `bearing` is in pixels."""

    def __init__(
        self, templates: DigitTemplates, rng: np.random.Generator, *, is_neat: bool = False
    ) -> None:
        self._templates = templates
        self._rng = rng
        self.stroke_width = int(rng.choice(np.arange(1, 8), p=STROKE_WIDTH_PROBABILITIES))
        self.slant = float(np.clip(rng.normal(0.22, 0.26), -0.3, 0.95))
        self.ligature_probability = rng.uniform(0, 0.35) if rng.random() < 0.4 else 0.0
        self._uses_masks = rng.random() < 0.12  # pastes real handwriting instead of redrawing it
        self._width_scale = np.exp(rng.normal(0.12, 0.27)) * (0.9 + self.stroke_width / 30)
        self._mean_bearing = DIGIT_HEIGHT * rng.uniform(-0.04, rng.choice([0.05, 0.12, 0.25]))
        self._jitter = rng.uniform(0.3, 1.3)
        self._zero_scale = rng.uniform(0.5, 0.9) if rng.random() < 0.4 else 1.0
        self._max_extension = rng.uniform(0, 0.4) if rng.random() < 0.35 else 0.0
        self._baseline_drift = rng.normal(0, 0.025)  # per character
        self._baseline_offset = 0.0
        self._nib_kernel = self._sample_nib_kernel()
        self._has_plain_ones = rng.random() < 0.25
        if is_neat or rng.random() < 0.25:  # upright and separate, as on a form or a touch screen
            self.slant = rng.normal(0, 0.06)
            self.ligature_probability = 0.0
            self._width_scale = np.exp(rng.normal(-0.05, 0.2))
            self._mean_bearing = DIGIT_HEIGHT * rng.uniform(0.03, 0.3)
            self._has_plain_ones = rng.random() < 0.6

    def render_character(self, character: str) -> RenderedCharacter:
        rng = self._rng
        bearing = self._mean_bearing + rng.normal(0, 0.035 * DIGIT_HEIGHT * self._jitter)
        self._baseline_offset = np.clip(self._baseline_offset + self._baseline_drift, -0.2, 0.2)
        if character in (GAP, THIN_SPACE):
            relative_width = rng.uniform(0.8, 1.8) if character == GAP else rng.uniform(0.05, 0.4)
            width = int(DIGIT_HEIGHT * relative_width)
            return RenderedCharacter(np.zeros((1, width), np.uint8), 0, 0)
        if character == OTHER:
            paths = sample_scribble_paths(rng)
            points = resample_paths(paths, np.ptp(np.vstack(paths)) / 80)
            return self._render_skeleton(normalise_skeleton(points), 0.5, bearing)
        if character.isdigit():
            return self._render_digit(character, bearing)
        bearing = max(bearing, 0) + DIGIT_HEIGHT * rng.uniform(0.02, 0.14)
        return self._render_punctuation(character, bearing)

    def _sample_nib_kernel(self) -> Array:
        """Return the elliptical dilation kernel of a round or a broad nib."""
        rng = self._rng
        width = self.stroke_width
        kernel = np.zeros((width + 2, width + 2), np.uint8)
        aspect = rng.uniform(0.2, 0.7) if rng.random() < 0.4 else 1
        centre = (width + 1) / 2
        cv2.ellipse(kernel, ((centre, centre), (width, width * aspect), rng.normal(-25, 25)), 1, -1)
        return kernel

    def _render_digit(self, character: str, bearing: float) -> RenderedCharacter:
        rng = self._rng
        height = np.exp(rng.normal(0, 0.09 * self._jitter))
        centre_y = 0.5 + self._baseline_offset + rng.normal(0, 0.05 * self._jitter)
        if character == "0":
            height *= self._zero_scale
            centre_y += (1 - self._zero_scale) * rng.uniform(-0.1, 0.5)
        elif character in ASCENDING_DIGITS + DESCENDING_DIGITS:
            extension = self._max_extension * rng.random()
            height += extension
            centre_y += -extension / 2 if character in ASCENDING_DIGITS else extension / 2
        templates = self._templates.masks if self._uses_masks else self._templates.skeletons
        candidates = templates[int(character)]
        template = candidates[rng.integers(len(candidates))]
        if character == "1":
            bearing = max(bearing, 0.03 * DIGIT_HEIGHT) + rng.uniform(0, 0.1) * DIGIT_HEIGHT
            if self._has_plain_ones and not self._uses_masks:
                template = PLAIN_ONE
        elif character in "457" and rng.random() < 0.3:  # horizontal strokes overlap neighbours
            bearing -= rng.uniform(0, 0.12) * DIGIT_HEIGHT
        if self._uses_masks:
            mask = cv2.resize(template, None, fx=height * self._width_scale, fy=height)
            return RenderedCharacter(mask, (centre_y - height / 2) * DIGIT_HEIGHT, bearing)

        # A sinusoidal warp, then an affine transform.
        noise = rng.normal(0, 1, (4, 2)).astype(np.float32)
        frequencies = 3 * noise[:2]
        phases = 3 * noise[2]
        width_noise, shear_noise = noise[3]
        points = template + np.sin(template @ frequencies + phases) * 0.045 * self._jitter
        width = self._width_scale * np.exp(0.12 * width_noise) * height**0.6
        matrix = np.array([[width, rng.normal(0, 0.07)], [0.09 * shear_noise, height]])
        return self._render_skeleton(points @ matrix, centre_y, bearing)

    def _render_punctuation(self, character: str, bearing: float) -> RenderedCharacter:
        rng = self._rng
        if character in "()":
            bulge = rng.uniform(0.15, 0.3) * (1 if character == ")" else -1)
            knots = np.array([[0, 0], [bulge, 0.5], [0, 1]]) * rng.uniform(1.25, 1.6)
            points = resample_paths([interpolate_spline(knots)], 0.015)
            centre_y = rng.normal(0.5, 0.05)
        elif character in ("-", STROKE):
            endpoints = np.array([[0, 0], [rng.uniform(0.3, 0.7), rng.normal(-0.02, 0.04)]])
            points = resample_paths([endpoints], 0.015)
            centre_y = rng.normal(0.52, 0.08)
        elif character == ",":
            length = rng.uniform(0.22, 0.5) + self.stroke_width / DIGIT_HEIGHT / 2
            knots = np.array([[0, 0], [rng.normal(0, 0.1), 0.5], [rng.normal(-0.3, 0.15), 1]])
            points = resample_paths([interpolate_spline(knots * length)], 0.015)
            centre_y = rng.normal(1.02, 0.06)
        else:
            points = rng.normal(0, rng.uniform(0.01, 0.028), (10, 2))
            centre_y = rng.normal(0.93, 0.06) if rng.random() < 0.9 else rng.uniform(0.55, 0.9)
        points -= (points.min(0) + points.max(0)) / 2
        rendered = self._render_skeleton(points, centre_y + self._baseline_offset, bearing)
        return rendered._replace(pen_endpoints=None)  # punctuation has no ligatures

    def _render_skeleton(self, points: Array, centre_y: float, bearing: float) -> RenderedCharacter:
        """Plot `points` with varying pen pressure, and dilate them by the nib."""
        rng = self._rng
        padding = self.stroke_width // 2 + 1
        origin = points.min(0)
        pixels = ((points - origin) * DIGIT_HEIGHT + padding + 0.5).astype(np.intp)
        mask = np.zeros(pixels.max(0)[::-1] + padding + 1, np.uint8)
        fading = 1 + np.sin(points @ rng.normal(0, 4, 2) + rng.uniform(0, 7))
        mask[pixels[:, 1], pixels[:, 0]] = 255 - fading * rng.uniform(0, 55) * self._jitter
        y_offset = (centre_y + origin[1]) * DIGIT_HEIGHT - padding
        mask = cv2.dilate(mask, self._nib_kernel)
        return RenderedCharacter(mask, y_offset, bearing, pixels[[0, -1]])
