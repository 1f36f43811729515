"""Decode an image file to upright, opaque uint8 pixels, reduced to the size that is needed."""

from io import BytesIO
from typing import NamedTuple

import cv2
import numpy as np
from PIL.PngImagePlugin import PngImageFile

from service.errors import InvalidError, TooLargeError, UnsupportedError
from service.preprocessing.decoding import sandbox
from service.preprocessing.decoding.headers import ImageHeader, parse_simple_header
from service.preprocessing.decoding.sandbox_main import Reply, Size, Target
from service.preprocessing.limits import Limits
from service.preprocessing.pixels import binarise_image, convert_to_grey
from service.runtime.arrays import Array
from service.schemas import Crop

MIN_SIDE = 400  # the longer side is reduced by an integer factor, to no less than this
MAX_ASPECT_RATIO = 8  # beyond it, `short_side` is relaxed, which bounds the decoded size
MAX_OPENCV_PNG_PIXELS = 20_000  # OpenCV has the lower overhead, and Pillow the faster inflate
# Reduce by 1, 2, 4 or 8. Despite their names, these flags set only the scale.
_REDUCTION_FLAGS = [0, *(getattr(cv2, f"IMREAD_REDUCED_GRAYSCALE_{scale}") for scale in (2, 4, 8))]
_FLIP_CODES = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}  # EXIF orientation to `cv2.flip` code
_OTHER_SIGNATURES = {b"%PDF": "a PDF", b"<": "SVG, HTML or XML", b"PK\x03\x04": "a ZIP archive"}


class DecodedImage(NamedTuple):
    pixels: Array  # (height, width) for grey; (height, width, 3) for RGB
    scale: float  # the size of the original, or of its crop, over that of `pixels`


def decode_image(
    file: bytes,
    limits: Limits,
    min_side: int = MIN_SIDE,
    *,
    crop: Crop | None = None,
    short_side: bool = False,
    draft: bool = False,
) -> DecodedImage:
    """Decode `crop` as if it were the whole image.

    `min_side` applies to the longer side, or with `short_side` to both. With `draft`, a JPEG that
    is cheap to decode again may be reduced to half of `min_side`.
    """
    target = Target(min_side, MAX_ASPECT_RATIO if short_side else 1, crop and crop[:])
    if not crop and (header := parse_simple_header(file)):
        size = header.width, header.height
        orientation = header.orientation
        limits.add_image(*size)
        if header.jpeg_channels:
            pixels = _decode_jpeg(file, header, target.compute_factor(size), draft)
        else:
            pixels = _decode_png(file, header)
    else:
        pixels, size, orientation = _decode_in_sandbox(file, limits, target)
    scale = max(crop[2:] if crop else size) / max(pixels.shape[:2])
    if 5 <= orientation <= 8:
        pixels = cv2.transpose(pixels)
    if orientation in _FLIP_CODES:
        pixels = cv2.flip(pixels, _FLIP_CODES[orientation])
    if pixels.ndim == 3 and pixels.shape[2] == 4:
        pixels = _composite_alpha(pixels)
    return DecodedImage(pixels, scale)


def _decode_with_opencv(file: bytes, flags: int) -> Array:
    if (pixels := cv2.imdecode(np.frombuffer(file, np.uint8), flags)) is None:
        raise _make_damaged_error()
    return pixels


def _decode_jpeg(file: bytes, header: ImageHeader, max_factor: int, draft: bool) -> Array:
    flags = cv2.IMREAD_IGNORE_ORIENTATION | (cv2.IMREAD_COLOR_RGB * (header.jpeg_channels == 3))
    halving_count = min(3, max_factor.bit_length() - 1 + draft) if max_factor > 1 else 0
    return _decode_with_opencv(file, flags | _REDUCTION_FLAGS[halving_count])


def _decode_png(file: bytes, header: ImageHeader) -> Array:
    if header.width * header.height > MAX_OPENCV_PNG_PIXELS:
        try:
            image = PngImageFile(BytesIO(file))
            return np.asarray(image.convert("RGBA") if image.mode in ("P", "LA") else image)
        except (OSError, SyntaxError, ValueError):
            raise _make_damaged_error() from None
    pixels = _decode_with_opencv(file, cv2.IMREAD_UNCHANGED)
    if pixels.ndim == 2:
        return pixels
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB if pixels.shape[2] == 3 else cv2.COLOR_BGRA2RGBA)


def _decode_in_sandbox(file: bytes, limits: Limits, target: Target) -> tuple[Array, Size, int]:
    """Return the pixels, the original's size, and its EXIF orientation."""
    is_first_image = not limits.sandbox_seconds
    reply = sandbox.decode_file(file, limits, target)
    match reply.get("error"):
        case "unknown_format":
            raise _make_format_error(file, reply["formats"])
        case "crop_outside":
            width, height = reply["size"]
            detail = f"`crop` exceeds the upright image, which is {width} x {height} pixels."
            raise InvalidError("crop_outside_picture", detail)
        case "damaged":
            raise _make_damaged_error()
        case "timeout" | "out_of_memory" as cause:
            if cause == "timeout" and not is_first_image:
                limits.get_remaining_seconds()  # raises: earlier images used part of the time
            raise TooLargeError(
                "picture_too_large",
                f"The image takes too much {'time' if cause == 'timeout' else 'memory'} to "
                "decode. Scale it down, or save it again as a plain JPEG or PNG.",
            )
    limits.add_image(*reply["size"])
    return _parse_pixels(reply), reply["size"], reply["orientation"]


def _parse_pixels(reply: Reply) -> Array:
    width, height = reply["reduced_size"]
    if (mode := reply["mode"]) != "F":
        shape = (height, width) if mode == "L" else (height, width, len(mode))
        return np.frombuffer(reply["pixels"], np.uint8).reshape(shape)
    values = np.frombuffer(reply["pixels"], np.float32).reshape(height, width)
    values = np.nan_to_num(values, posinf=0, neginf=0)
    white_level = reply["white_level"] or max(float(values.max()), 1e-9)
    return np.asarray(np.rint(values.clip(0, white_level) / white_level * 255), np.uint8)


def _composite_alpha(rgba: Array) -> Array:
    """Composite `rgba` over a background on which its content is visible."""
    alpha = cv2.extractChannel(rgba, 3)
    if not any(cv2.sumElems(rgba)[:3]):  # black strokes on an HTML canvas
        return cv2.bitwise_not(alpha)
    rgb = cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB)
    min_alpha, max_alpha, _, _ = cv2.minMaxLoc(alpha)
    if min_alpha == 255:
        return rgb
    opaque_mask = binarise_image(alpha, max_alpha / 2)
    grey = convert_to_grey(rgb)
    min_level, max_level, _, _ = cv2.minMaxLoc(grey, opaque_mask)
    _, _, width, height = cv2.boundingRect(opaque_mask)
    colour: Array
    if max_level - min_level > 48 and cv2.countNonZero(opaque_mask) > 0.7 * width * height:
        colour = np.median(rgb[opaque_mask > 0], axis=0)  # an opaque sheet: extend its background
    else:
        colour = np.full(3, 0 if cv2.mean(grey, opaque_mask)[0] > 170 else 255)  # strokes only
    background = cv2.merge([np.full(alpha.shape, round(level), np.uint8) for level in colour])
    weights = cv2.merge([alpha] * 3)
    foreground = cv2.multiply(rgb, weights, scale=1 / 255)
    return cv2.add(foreground, cv2.multiply(background, 255 - weights, scale=1 / 255))


def _make_damaged_error() -> InvalidError:
    return InvalidError("damaged_picture", "The image is cut off or damaged. Send the whole file.")


def _make_format_error(file: bytes, formats: list[str]) -> InvalidError | UnsupportedError:
    if not file:
        return InvalidError("empty_picture", "The image is empty. Send the file's bytes.")
    if file.startswith((b"\x89PNG", b"\xff\xd8\xff", b"GIF8")) or file[8:12] in (b"WEBP", b"avif"):
        return _make_damaged_error()
    if file[8:11] in (b"hei", b"mif"):
        cause = "The file is HEIC, which needs the server's `heic` extra."
    else:
        names = (name for prefix, name in _OTHER_SIGNATURES.items() if file.startswith(prefix))
        cause = f"The file is {next(names, 'not an image in a known format')}."
    return UnsupportedError("unsupported_picture", f"{cause} Send one of {', '.join(formats)}.")
