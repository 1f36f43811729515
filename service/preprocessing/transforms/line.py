"""An image file to the sliding LeNet's input."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from math import prod

import cv2
import numpy as np

from service.errors import InvalidError
from service.preprocessing.decoding.decoder import decode_image
from service.preprocessing.limits import Limits
from service.preprocessing.pixels import convert_to_grey
from service.preprocessing.segmentation import line, line_crop, unet
from service.preprocessing.segmentation.grey_line import (
    convert_to_input,
    normalise_line,
    normalise_region,
)
from service.preprocessing.segmentation.line_crop import LineCrop, make_affine_matrix
from service.preprocessing.specs import LineSpec
from service.preprocessing.transforms import ModelInput
from service.runtime.arrays import Array
from service.schemas import Crop, UncertainReason

INK_SCALE = np.float32(1 / 255)  # of the `line` preprocessing
MIN_GREY_CONTRAST = 4  # a standard deviation, below which the colour channels are tried
MAX_RIVAL_PROBABILITY = 0.6  # of a view that reads another text, in an unflagged answer
MIN_WHOLE_PROBABILITY = 0.9  # at which the whole image is the line, and the U-Net is skipped


@dataclass(slots=True, kw_only=True)
class LineInput(ModelInput):
    crop: LineCrop  # `ink` is the line as uint8; `to_image` maps it to the upright original
    image_size: tuple[int, int]  # width and height of the upright original


class LineTransform:
    def __init__(self, spec: LineSpec, read_line: Callable[[LineCrop], tuple[str, float]]) -> None:
        """`read_line` returns a normalised line's text and its probability (-1 if empty)."""
        self._is_grey = spec.kind == "grey_line"
        self._read_line = read_line
        unet.load_session(unet.INK_GRAPH)

    def load(self, file: bytes, limits: Limits, crop: Crop | None = None) -> LineInput:
        pixels, scale = decode_image(file, limits, line.MIN_SIDE, crop=crop)
        strip, reason = (self._select_line if self._is_grey else line.extract_line)(pixels)
        array = convert_to_input(strip.ink[None]) if self._is_grey else strip.ink[None] * INK_SCALE
        strip = strip if scale == 1 else strip.apply_matrix(make_affine_matrix(0, 0, scale, scale))
        height, width = (int(length * scale + 1e-6) for length in pixels.shape[:2])
        return LineInput(array, reason, crop=strip, image_size=(width, height))

    def _select_line(self, pixels: Array) -> tuple[LineCrop, UncertainReason | None]:
        """Return the whole image as a line; or its main line, by a vote of their readings."""
        whole = normalise_line(grey := convert_to_grey(pixels))
        if whole.contrast < MIN_GREY_CONTRAST:  # the ink may differ in hue only
            whole = max(map(normalise_line, cv2.split(pixels)), key=lambda each: each.contrast)
        is_large = len(pixels) > line_crop.MAX_CROP_HEIGHT
        if is_large and (reading := self._read_line(whole))[1] < MIN_WHOLE_PROBABILITY:
            with suppress(InvalidError):  # the U-Net found no writing
                located, reason = line.extract_line(pixels)
                # The U-Net's ink is free of rulings; the grey region keeps the strokes it missed.
                ink = normalise_line(255 - located.ink).apply_matrix(located.to_image)
                views = ink, normalise_region(grey, located), whole
                index, is_disputed = _count_votes([*map(self._read_line, views[:-1]), reading])
                reason = None if views[index] is whole else reason
                return views[index], reason or ("unfamiliar" if is_disputed else None)
        is_small = whole.to_image[1, 1] * len(whole.ink) < line.MIN_LEGIBLE_HEIGHT
        return whole, "too_small" if is_small and whole.contrast > MIN_GREY_CONTRAST else None


def _count_votes(readings: list[tuple[str, float]]) -> tuple[int, bool]:
    """Return the index of the best (text, probability), and whether another text is probable."""
    # A text is wrong only if every view that reads it is wrong.
    risks = [(prod(1 - p for t, p in readings if t == text), -own) for text, own in readings]
    best_text, _ = readings[index := risks.index(min(risks))]
    return index, any(text != best_text and p > MAX_RIVAL_PROBABILITY for text, p in readings)
