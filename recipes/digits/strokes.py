"""Stroke styles of handwritten digits, random scribbles, and their rasterisation."""

import cv2
import numpy as np

from service.runtime.arrays import Array

# A style is a list of strokes separated by "|". Each stroke lists spline control points as "xy" on
# a grid from 0 to 9 with its origin at the top left. A repeated point makes a corner.
DIGIT_STYLES = {
    0: ["50 21 05 18 49 78 94 81 40", "60 22 15 28 49 77 84 71 50 31", "40 13 17 49 77 83 61 41"],
    1: [
        "50 49",
        "23 60 60 59",
        "05 70 70 69",
        "32 50 50 59|29 89",
        "13 50 50 49|09 89",
        "14 42 60 60 55 49",
        "31 50 50 59",
    ],
    2: [
        "12 30 60 82 65 19 19 99",
        "12 40 71 64 38 19 08 17 48 79 98",
        "23 11 40 71 73 46 09 09 38 69 98",
        "10 70 80 80 19 19 99",
        "33 12 30 61 64 37 19 19 48 88",
    ],
    3: [
        "11 40 71 63 34 34 75 87 59 18",
        "10 80 80 34 34 75 87 59 18",
        "21 50 71 53 34 34 64 86 68 39 18 17",
        "20 61 62 34 34 65 67 29",
    ],
    4: [
        "60 06 06 96|60 69",
        "20 15 15 85|71 69",
        "50 06 06 96|64 69",
        "20 13 25 55 74|70 69",
        "69 60 60 06 06 96",
        "40 24 16 36 85|63 59",
    ],
    5: [
        "80 20 20 14 14 53 85 78 49 18",
        "30 24 24 54 76 68 39 18|30 90",
        "90 31 31 24 24 65 77 49 08",
        "30 23 23 53 75 68 39 17|31 61 90",
    ],
    6: [
        "70 32 16 28 59 87 75 45 17",
        "81 60 31 15 28 59 87 75 55 37 49",
        "50 23 17 39 68 76 55 26",
        "71 50 22 16 39 78 86 64 34 16",
    ],
    7: [
        "10 80 80 39",
        "10 80 80 39|25 85",
        "12 10 10 80 80 55 49",
        "01 20 51 80 80 49|35 84",
        "10 70 70 69",
        "12 10 10 80 80 49|35 85",
    ],
    8: [
        "71 50 21 23 55 77 59 28 26 54 72 71",
        "54 22 40 71 63 35 17 39 68 76 54",
        "50 21 33 54 73 71 50|54 26 28 59 78 76 54",
        "60 31 33 56 68 39 18 36 63 81",
    ],
    9: [
        "81 50 21 13 35 64 81 81 69",
        "81 50 21 13 35 64 81 81 86 68 39 18",
        "71 40 12 24 54 71 71 76 59 29 07",
        "84 55 24 11 40 71 84 77 49 18",
        "70 31 13 34 63 70 70 75 79",
        "54 72 60 30 12 33 55 67 69",
    ],
}


def interpolate_spline(points: Array) -> Array:
    """Return 8 points on each segment of the Catmull-Rom spline through `points` (n, 2)."""
    padded = np.vstack([points[:1], points, points[-1:]])
    p0, p1, p2, p3 = (padded[start : len(padded) - 3 + start, None] for start in range(4))
    t = np.linspace(0, 1, 8)[None, :, None]
    quadratic = 2 * p0 - 5 * p1 + 4 * p2 - p3
    cubic = 3 * (p1 - p2) + p3 - p0
    segments = p1 + t * (p2 - p0 + t * (quadratic + t * cubic)) / 2
    has_length = (p1 != p2).any(axis=(1, 2))
    return np.asarray(segments[has_length].reshape(-1, 2))


def sample_style_paths(rng: np.random.Generator, styles: list[str]) -> list[Array]:
    """Return the strokes of one of `styles`, with random jitter, width and slant."""
    # One offset for each grid point, so that repeated points still coincide.
    jitter = rng.normal(0, rng.uniform(0.1, 0.42), (10, 10, 2))
    shear = np.array([[rng.uniform(0.42, 0.95), 0], [rng.normal(-0.05, 0.17), 1]])
    paths = []
    for stroke in str(rng.choice(styles)).split("|"):
        points = np.array([[int(axis) for axis in point] for point in stroke.split()])
        paths.append(interpolate_spline(points + jitter[points[:, 0], points[:, 1]]) @ shear)
    return paths


def sample_scribble_paths(rng: np.random.Generator) -> list[Array]:
    """Return a random spline, polyline, random walk, spiral or set of line segments."""
    variate = rng.random()
    if variate < 0.3:
        return [interpolate_spline(rng.uniform(0, 9, (rng.integers(8, 18), 2)))]
    if variate < 0.55:
        return [rng.uniform(0, 9, (rng.integers(7, 16), 2))]
    if variate < 0.75:
        headings = np.cumsum(rng.normal(0, rng.uniform(0.6, 1.3), rng.integers(30, 80)))
        return [np.cumsum(np.stack([np.cos(headings), np.sin(headings)], 1), 0)]
    if variate < 0.8:
        radii = np.linspace(0, rng.uniform(13, 26), 120)
        angles = radii + variate * 999  # `variate` also provides a random phase
        return [np.stack([np.cos(angles), np.sin(angles)], 1) * radii[:, None]]
    return [rng.uniform(0, 9, (2, 2)) for _ in range(rng.integers(4, 9))]


def rasterise_paths(paths: list[Array], size: int, stroke_width: float) -> Array:
    """Return a uint8 mask in which the longer side of `paths` spans `size` pixels."""
    points = np.vstack(paths)
    origin = points.min(0)
    extent = np.ptp(points, axis=0)
    scale = size / extent.max()
    thickness = max(1, round(stroke_width))
    canvas = np.zeros((extent * scale + 2 * thickness + 3).astype(int)[::-1], np.uint8)
    fixed_point_paths = [
        (((path - origin) * scale + thickness + 1) * 16).astype(np.int32) for path in paths
    ]
    cv2.polylines(canvas, fixed_point_paths, False, 255, thickness, cv2.LINE_AA, shift=4)
    return canvas
