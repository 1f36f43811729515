"""Photograph a printed surface in grey: perspective, surroundings, lighting and the sensor."""

from typing import NamedTuple

import cv2
import numpy as np

from recipes.numbers.alignment import Scene
from recipes.numbers.fields import Field
from recipes.numbers.layout import DIGIT_HEIGHT, DIGIT_TOP
from service.runtime.arrays import Array


class View(NamedTuple):
    """The distribution of one kind of photo. Lengths are in digit heights, unless in pixels."""

    rotation: float  # standard deviation, in degrees
    shear: float  # standard deviation
    bend: float  # standard deviation of a smooth displacement
    x_scales: tuple[float, float]
    margins: tuple[float, float]
    pixel_heights: tuple[float, float]  # of a digit
    shading: float  # the largest standard deviation of the log illumination
    glare: float  # the probability of reflections


def sample_log_uniform(bounds: tuple[float, float], rng: np.random.Generator) -> float:
    return float(np.exp(rng.uniform(*np.log(bounds))))


def sample_smooth_noise(
    shape: tuple[int, ...], cell_size: float, rng: np.random.Generator
) -> Array:
    """Return Gaussian noise that is correlated over `cell_size` pixels."""
    noise = rng.standard_normal([2 + int(side / cell_size) for side in shape], np.float32)
    return cv2.resize(noise, shape[::-1], interpolation=cv2.INTER_CUBIC)


def sample_clutter(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Return overlapping shapes from 0 to 1, which have the edge statistics of a natural scene."""
    height, width = shape
    clutter = np.full(shape, rng.random(), np.float32)
    for _ in range(rng.integers(2, 6 + 3 * width // height)):
        centre = rng.random(2) * (width, height)
        points = (
            centre + rng.normal(0, 1, (rng.integers(3, 7), 2)) * rng.uniform(0.05, 0.6, 2) * height
        )
        cv2.fillConvexPoly(clutter, cv2.convexHull(points.astype(np.int32)), rng.random())
    clutter += sample_smooth_noise(shape, rng.uniform(3, 25), rng) * rng.uniform(0, 0.15)
    return cv2.GaussianBlur(clutter.clip(0, 1), (0, 0), rng.uniform(0.5, 2.5))


def photograph_surface(surface: Array, field: Field, view: View, rng: np.random.Generator) -> Scene:
    """Crop a photo of `surface`, a reflectance from 0 to 1, around `field.bounds`."""
    left, top, right, bottom = field.bounds
    aspect = (right - left) / DIGIT_HEIGHT
    angle = rng.normal(0, view.rotation * rng.choice([0.4, 1, 1.5]))
    max_angle = np.degrees(np.arctan(1.5 / max(aspect, 2.5)))  # or the digits would be too small
    matrix = np.eye(3)
    matrix[:2] = cv2.getRotationMatrix2D((0, 0), float(np.clip(angle, -max_angle, max_angle)), 1)
    x_scale = sample_log_uniform(view.x_scales, rng)
    shear = rng.normal(0, view.shear) - field.slant
    perspective = rng.normal(0, view.shear * 1.5 / (right - left + DIGIT_HEIGHT))
    matrix = matrix @ np.array([[x_scale, shear, 0], [0, 1, 0], [perspective, 0, 1]])
    matrix = matrix @ np.array(
        [[1, 0, -(left + right) / 2], [0, 1, -(top + bottom) / 2], [0, 0, 1]]
    )
    corners = matrix @ np.array([[left, right] * 2, [top, top, bottom, bottom], [1] * 4])
    corners = corners[:2] / corners[2]
    low, high = view.margins
    margins = rng.uniform(low, rng.uniform(max(0, low), high), (2, 2)) * DIGIT_HEIGHT
    origin = corners.min(1) - margins[0]
    size = np.maximum(8, corners.max(1) + margins[1] - origin).astype(int)
    matrix = np.array([[1, 0, -origin[0]], [0, 1, -origin[1]], [0, 0, 1]]) @ matrix
    image = cv2.warpPerspective(surface, matrix, size.tolist(), borderMode=cv2.BORDER_REPLICATE)

    grid: Array = np.indices(image.shape, np.float32)
    for coordinates in grid[::-1]:
        displacement = sample_smooth_noise(image.shape, rng.uniform(35, 120), rng)
        coordinates += displacement * (rng.uniform(0, 1.7) * view.bend * DIGIT_HEIGHT)
    image = cv2.remap(image, grid[1], grid[0], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    image = _illuminate(image, view, rng)
    scale = sample_log_uniform(view.pixel_heights, rng) / DIGIT_HEIGHT
    scale = max(scale, 0.2 / x_scale)  # narrow digits need pixels to be legible
    grey = _simulate_sensor(image, np.maximum(6, size * scale).astype(int).tolist(), rng)

    xs = field.spans.ravel()
    points = matrix @ np.stack(
        [xs, np.full_like(xs, DIGIT_TOP + DIGIT_HEIGHT / 2), np.ones_like(xs)]
    )
    points /= points[2]
    points[:2] *= (grey.shape[::-1] / size)[:, None]
    return Scene(grey, field.text, points)


def _illuminate(image: Array, view: View, rng: np.random.Generator) -> Array:
    shape = image.shape
    contrast = 3 * float(image.std())
    shading = sample_smooth_noise(shape, rng.uniform(25, 150), rng)
    if rng.random() < 0.25:  # a shadow or a fold, with an edge
        shading = np.tanh(shading * rng.uniform(2, 12))
    image = image * np.exp(shading * (rng.uniform(0, view.shading) * min(1, 2 * contrast)))
    if rng.random() < view.glare:
        reflection = sample_clutter(shape, rng)
        if rng.random() < 0.6:  # only a part of the glass reflects
            reflection *= sample_smooth_noise(shape, rng.uniform(30, 90), rng).clip(0, 1)
        image += reflection * (contrast * rng.uniform(0.1, rng.choice([0.6, 1.8])))
    if rng.random() < view.glare / 3:  # scratches
        for _ in range(rng.integers(1, 5)):
            start = rng.random(2) * shape[::-1]
            points = (start + rng.normal(0, 7, (4, 2)).cumsum(0)).astype(np.int32)
            cv2.polylines(image, [points], False, float(image.max()) * rng.uniform(0.6, 1.2))
    return np.asarray(image)


def _simulate_sensor(image: Array, size: list[int], rng: np.random.Generator) -> Array:
    """Apply blur, sampling at `size`, sharpening, noise, exposure and JPEG compression."""
    if rng.random() < 0.12:  # motion blur
        image = cv2.blur(image, rng.permutation([1, rng.integers(2, 7)]).tolist())
    image = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.3, rng.choice([0.5, 0.8, 1.2, 2.2])))
    image = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
    if rng.random() < 0.3:
        image = image + (image - cv2.GaussianBlur(image, (0, 0), 1.3)) * rng.uniform(0.3, 1.5)
    noise_level = float(image.std()) * rng.uniform(0, rng.choice([0.03, 0.1, 0.3]))
    image = image + sample_smooth_noise(image.shape, rng.uniform(1, 2), rng) * noise_level
    exposure = rng.uniform(0.8, 1.1) if rng.random() < 0.7 else rng.uniform(0.2, 0.8)
    image = (image * (exposure / max(0.5, image.max()))).clip(0, 1) ** rng.uniform(0.7, 1.3)
    grey = cv2.convertScaleAbs(image, alpha=255)
    if rng.random() < 0.6:
        _, jpeg = cv2.imencode(".jpg", grey, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(45, 95))])
        grey = np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_GRAYSCALE))
    return np.asarray(grey)
