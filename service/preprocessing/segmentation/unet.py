"""Small U-Nets that segment pen strokes from rulings, shadows, page edges and noise."""

from functools import cache
from pathlib import Path

import cv2
import numpy as np

from service.preprocessing.pixels import downsample_image
from service.runtime.arrays import Array
from service.runtime.sessions import Session, open_session

INK_GRAPH = Path(__file__).with_name("ink_unet.onnx")  # from recipes/digits/finder.py at a1f632c
# Trained by recipes/digits, which patches this name to run `sign` with a new graph.
SIGN_GRAPH = Path(__file__).with_name("sign_unet.onnx")
STRIDE = 16  # each U-Net halves its input four times
MIN_LINEAR_SCALE = 0.7  # below it, linear interpolation skips thin strokes
MIN_DETAIL = 6.0  # grey levels; weaker detail is not amplified to full scale


def compute_features(rgb: Array) -> Array:
    """Return (4, height, width): R, G and B minus their local median, and global brightness."""
    height, width = rgb.shape[:2]
    small = cv2.resize(rgb, (max(1, width // 4), max(1, height // 4)), interpolation=cv2.INTER_AREA)
    background = cv2.resize(cv2.medianBlur(small, 5), (width, height)).astype(np.float32)
    features = np.empty((4, height, width), np.float32)
    detail = features[:3]
    detail[:] = (background - rgb).transpose(2, 0, 1)
    brightness = features[3]
    brightness[:] = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    brightness[:] = brightness.mean() - brightness
    # Strokes are the rare large differences, so the sign of the skew gives their polarity.
    grey = detail.sum(0).ravel()
    polarity = 1 if np.dot(grey * grey, grey) >= 0 else -1
    magnitudes = np.abs(detail).max(0).ravel()
    rank = magnitudes.size - 1 - magnitudes.size // 500  # the 99.8th percentile
    detail *= 2 * polarity / np.maximum(np.partition(magnitudes, rank)[rank], MIN_DETAIL)
    brightness *= polarity / np.maximum(2 * brightness.std(), MIN_DETAIL)
    return features.clip(-4, 4, out=features)


@cache
def load_session(graph: Path) -> Session:
    return open_session(graph.read_bytes())


def _scale_size(pixels: Array, side: int, multiple: int) -> list[int]:
    """Return the width and height for a longer side of `side`, each rounded to a `multiple`."""
    scale = side / max(pixels.shape[:2])
    return [multiple * max(1, round(length * scale / multiple)) for length in pixels.shape[1::-1]]


def _run_unet(graph: Path, pixels: Array, outputs: list[str], size: list[int]) -> list[Array]:
    rgb = cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB) if pixels.ndim == 2 else pixels
    strokes, *others = load_session(graph).run(outputs, {"input": compute_features(rgb)[None]})
    return [cv2.resize(cv2.convertScaleAbs(strokes[0, 0], alpha=255), size), *others]


def segment_strokes(pixels: Array, side: int) -> Array:
    """Return stroke probabilities as uint8, with a longer side of `side` pixels."""
    interpolation = cv2.INTER_AREA if side < max(pixels.shape[:2]) else cv2.INTER_CUBIC
    resized = cv2.resize(pixels, _scale_size(pixels, side, STRIDE), interpolation=interpolation)
    return _run_unet(INK_GRAPH, resized, ["strokes"], _scale_size(pixels, side, 1))[0]


def segment_sign(pixels: Array, side: int) -> tuple[Array, float]:
    """Return the strokes without any border, and the probability of a second character."""
    input_size = _scale_size(pixels, side, STRIDE)
    output_size = _scale_size(pixels, side, 1)
    # INTER_AREA is fast only for a factor of 2, so the rest of the reduction is linear.
    pixels = downsample_image(pixels, side / max(pixels.shape[:2]))[0]
    if (scale := side / max(pixels.shape[:2])) < MIN_LINEAR_SCALE:
        pixels = cv2.resize(pixels, [2 * length for length in input_size])
    interpolation = cv2.INTER_CUBIC if scale > 1 else cv2.INTER_LINEAR
    pixels = cv2.resize(pixels, input_size, interpolation=interpolation)
    strokes, probabilities = _run_unet(SIGN_GRAPH, pixels, ["strokes", "several"], output_size)
    return strokes, float(probabilities[0])
