"""The sandbox's child process, which decodes with Pillow. Few imports keep its start fast."""

import io
import marshal
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from math import ceil, floor
from typing import Any, NamedTuple

from PIL import ExifTags, Image, ImageFile

BAND_PIXELS = 1_000_000  # converted per step, so that a huge image is never copied whole
FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"]

Size = tuple[int, int]  # width, height
Edges = tuple[int, int, int, int]  # left, top, right, bottom
RegionReader = Callable[[Edges], Image.Image]
Reply = dict[str, Any]


class Target(NamedTuple):
    """The region and the resolution to decode."""

    min_side: int
    max_aspect_ratio: int  # `min_side` applies to the shorter side, up to this ratio
    crop: tuple[int, int, int, int] | None  # left, top, width and height in the upright image

    def compute_factor(self, size: Size) -> int:
        """Return the largest integer by which a region of `size` may be reduced."""
        return max(1, max(min(size), max(size) // self.max_aspect_ratio) // self.min_side)

    def locate_crop(self, size: Size, orientation: int) -> Edges | None:
        """Return the crop's edges in the stored image, or None if they exceed its `size`."""
        if self.crop is None:
            return 0, 0, *size
        left, top, width, height = self.crop
        if orientation >= 5:  # the stored image is transposed
            top, left, height, width = self.crop
        if left + width > size[0] or top + height > size[1]:
            return None
        if orientation in (2, 3, 7, 8):
            left = size[0] - left - width
        if orientation in (3, 4, 6, 7):
            top = size[1] - top - height
        return left, top, left + width, top + height


def _scale_edges(edges: Edges, size: Size, new_size: tuple[float, float]) -> Edges:
    """Map `edges` to a resized image, rounding outwards."""
    left, right = (edge * new_size[0] / size[0] for edge in edges[::2])
    top, bottom = (edge * new_size[1] / size[1] for edge in edges[1::2])
    return floor(left), floor(top), ceil(right), ceil(bottom)


def _set_memory_limit(max_bytes: int | None) -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    with suppress(ValueError):  # the hard limit is lower
        resource.setrlimit(resource.RLIMIT_DATA, (max_bytes or hard_limit, hard_limit))


def _open_image(file: bytes, max_bytes: int) -> ImageFile.ImageFile | None:
    # To open a WebP, Pillow allocates two canvases, whose pages are never touched here.
    _set_memory_limit(None if file.startswith(b"RIFF") else max_bytes)
    try:
        return Image.open(io.BytesIO(file), formats=FORMATS)
    except MemoryError:
        raise
    except Exception:  # Pillow's parsers raise many exception types on a malformed header
        return None


def _decode_file(file: bytes, max_pixels: int, max_bytes: int, target: Target) -> Reply:
    if (image := _open_image(file, max_bytes)) is None:
        return {"error": "unknown_format", "formats": FORMATS}
    size = image.size
    reply: Reply = {"size": size}
    if image.width * image.height > max_pixels:
        return reply
    factor = target.compute_factor(target.crop[2:] if target.crop else size)
    # libjpeg scales by up to 1/8 while decoding, and HEIF may have a large enough thumbnail.
    draft = image.draft(None, (max(1, size[0] // factor), max(1, size[1] // factor)))
    if draft:  # libjpeg is slower near the end of each block of input
        image.decodermaxblock = len(file)
    is_webp = image.format == "WEBP"
    if not is_webp:
        image.load()
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    reply["orientation"] = orientation = int(orientation) if orientation in range(9) else 1
    if not (edges := target.locate_crop(size, orientation)):
        return {"error": "crop_outside", "size": size[::-1] if orientation >= 5 else size}
    left, top, right, bottom = edges = _scale_edges(edges, size, draft[1][2:] if draft else size)
    factor = target.compute_factor((right - left, bottom - top))
    mode = _choose_output_mode(image)
    reply["white_level"] = 65535 if image.mode.startswith("I;16") else None  # None: use the maximum
    if is_webp:
        del image  # frees the canvases
        _set_memory_limit(max_bytes)
        reduced = _reduce_in_bands(_load_webp(file, size), edges, mode, factor)
    elif image.mode == mode != "RGBA":
        reduced = image.reduce(factor, edges) if factor > 1 or target.crop else image
    else:
        reduced = _reduce_in_bands(image.crop, edges, mode, factor)
    return {**reply, "mode": mode, "reduced_size": reduced.size, "pixels": reduced.tobytes()}


def _choose_output_mode(image: Image.Image) -> str:
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        return "F"  # a conversion to 8 bits would clip
    return "RGBA" if image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"


def _reduce_in_bands(read: RegionReader, edges: Edges, mode: str, factor: int) -> Image.Image:
    left, top, right, bottom = edges
    reduced = Image.new(mode, (ceil((right - left) / factor), ceil((bottom - top) / factor)))
    band_height = factor * max(1, BAND_PIXELS // ((right - left) * factor))
    for band_top in range(top, bottom, band_height):
        band = read((left, band_top, right, min(band_top + band_height, bottom)))
        band = band if band.mode == mode else band.convert(mode)  # `convert` always copies
        reduced.paste(band.reduce(factor), (0, (band_top - top) // factor))
    return reduced


def _load_webp(file: bytes, size: Size) -> RegionReader:
    """Decode with OpenCV, as Pillow holds four copies: a gigabyte at the pixel limit."""
    import cv2
    import numpy as np

    pixels: Any = cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:  # OpenCV gives no cause: raise MemoryError if its two copies do not fit
        np.empty((2, *size, 4), np.uint8)
    code = cv2.COLOR_BGRA2RGBA if pixels.shape[2] == 4 else cv2.COLOR_BGR2RGB
    return lambda box: Image.fromarray(cv2.cvtColor(pixels[box[1] : box[3], box[0] : box[2]], code))


def main() -> None:
    from PIL import AvifImagePlugin  # the parent imports this module, and needs no codec

    for plugin in "Jpeg", "Mpo", "Png", "WebP", "Gif", "Bmp", "Tiff":
        import_module(f"PIL.{plugin}ImagePlugin")  # otherwise Pillow imports every plugin
    with suppress(ImportError):  # the `heic` extra
        import_module("pillow_heif").register_heif_opener(decode_threads=1)
        FORMATS.append("HEIF")
    AvifImagePlugin.DEFAULT_MAX_THREADS = 1  # parallelism comes from the worker processes
    Image.MAX_IMAGE_PIXELS = None  # each request carries `max_pixels`
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the worker drains, and then closes the socket
    while True:  # EOFError ends the process when the parent closes the socket
        timeout, file, max_pixels, max_bytes, target = marshal.load(sys.stdin.buffer)
        signal.setitimer(signal.ITIMER_REAL, timeout)  # SIGALRM ends the process
        try:
            reply = _decode_file(file, max_pixels, max_bytes, Target(*target))
        except Exception as error:  # each codec reports a failed allocation differently
            out_of_memory = isinstance(error, MemoryError) or "memory" in str(error).lower()
            reply = {"error": "out_of_memory" if out_of_memory else "damaged"}
        signal.setitimer(signal.ITIMER_REAL, 0)
        marshal.dump(reply, sys.stdout.buffer)
        sys.stdout.buffer.flush()
        del file, reply  # no request outlives its answer


if __name__ == "__main__":
    main()
