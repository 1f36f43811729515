"""Operations on uint8 images of shape (height, width) or (height, width, 3)."""

import cv2
import numpy as np

from service.errors import InvalidError
from service.runtime.arrays import Array, Box

MIN_CONTRAST = 6  # grey levels; a smaller range is sensor noise


def make_blank_image_error(cause: str = "no writing was found in it") -> InvalidError:
    return InvalidError("blank_picture", f"The image is blank: {cause}.")


def is_uniform(pixels: Array) -> bool:
    return all(np.ptp(channel) < MIN_CONTRAST for channel in cv2.split(pixels))


def convert_to_grey(pixels: Array) -> Array:
    return pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)


def binarise_image(grey: Array, threshold: float) -> Array:
    return cv2.threshold(grey, threshold, 255, cv2.THRESH_BINARY)[1]


def crop_image(pixels: Array, box: Box) -> Array:
    x, y, width, height = box
    return pixels[y : y + height, x : x + width]


def downsample_image(pixels: Array, scale: float) -> tuple[Array, int]:
    """Halve the image down towards `scale`, which is fast and does not alias. Return the factor."""
    factor = 1
    while scale * factor <= 0.5 and min(pixels.shape[:2]) > 1:
        height, width = (length // 2 for length in pixels.shape[:2])
        even_sized = pixels[: 2 * height, : 2 * width]
        pixels = cv2.resize(even_sized, (width, height), interpolation=cv2.INTER_AREA)
        factor *= 2
    return pixels, factor
