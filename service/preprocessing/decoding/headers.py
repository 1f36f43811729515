"""Recognise the image files whose header proves that they are cheap to decode in-process.

These are small, single-frame PNG and JPEG files with no compressed metadata, and none that affects
the pixels but a JPEG's orientation. This is an allow list: any other file goes to the sandbox.
"""

import re
from struct import Struct, error, unpack_from
from typing import NamedTuple

MAX_PNG_SIDE = 799  # a larger image is reduced during decoding
MAX_JPEG_SIDE = 1_399  # higher, as libjpeg halves an image at little cost
MAX_BYTES = 1_000_000
MAX_ENTRIES = 200  # chunks, segments or EXIF tags

_PNG_PREFIX = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_PNG_CHUNK_HEADER = Struct(">I4s")
_PNG_CHUNKS = {b"IDAT", b"PLTE", b"sRGB", b"gAMA", b"cHRM", b"pHYs", b"bKGD", b"sBIT", b"tIME"}
_JPEG_SEGMENTS = {0xFFE0, 0xFFE2, 0xFFFE, 0xFFDB, 0xFFC4, 0xFFDD}  # JFIF, ICC, comment, tables
_BASELINE_FRAME_MARKER = 0xFFC0
_SCAN_MARKER = 0xFFDA
_EXIF_MARKER = 0xFFE1
_SCAN_PATTERN = re.compile(b"\xff\xda")  # several times as fast as `bytes.find` for two bytes
_BYTE_ORDERS = {b"Exif\0\0II*\0": "<", b"Exif\0\0MM\0*": ">"}
_ORIENTATION_TAG = 0x0112


class ImageHeader(NamedTuple):
    width: int
    height: int
    jpeg_channels: int = 0  # 0 for a PNG
    orientation: int = 1


def parse_simple_header(file: bytes) -> ImageHeader | None:
    """Return the header of a file on the allow list, and None for any other."""
    if not 40 < len(file) <= MAX_BYTES:
        return None
    return _parse_png_header(file) if file.startswith(_PNG_PREFIX) else _parse_jpeg_header(file)


def estimate_decode_seconds(file: bytes, header: ImageHeader) -> float:
    """Estimate the CPU time to decode and resize `file`: fixed, per pixel, and per byte."""
    per_pixel, per_byte = (3e-9, 30e-9) if header.jpeg_channels else (10e-9, 60e-9)
    return 25e-6 + header.width * header.height * per_pixel + len(file) * per_byte


def _parse_png_header(file: bytes) -> ImageHeader | None:
    width, height, bit_depth = unpack_from(">IIB", file, len(_PNG_PREFIX))
    if bit_depth != 8 or width > MAX_PNG_SIDE or height > MAX_PNG_SIDE:
        return None
    offset = 33  # the end of IHDR
    for _ in range(MAX_ENTRIES):
        length, chunk_type = _PNG_CHUNK_HEADER.unpack_from(file, offset)
        offset += length + 12  # the length, type and CRC fields
        if offset + 12 > len(file) or chunk_type not in _PNG_CHUNKS:
            return ImageHeader(width, height) if chunk_type == b"IEND" else None
    return None


def _parse_jpeg_header(file: bytes) -> ImageHeader | None:
    if not (file.startswith(b"\xff\xd8") and file.endswith(b"\xff\xd9")):
        return None
    offset = 2
    frame = orientation = None
    for _ in range(MAX_ENTRIES):
        if offset + 10 > len(file):
            break
        marker, length = unpack_from(">HH", file, offset)
        if marker == _SCAN_MARKER and frame and not _SCAN_PATTERN.search(file, offset + 2):
            return ImageHeader(*frame, orientation or 1)
        if marker == _BASELINE_FRAME_MARKER and frame is None:
            height, width, channels = unpack_from(">HHB", file, offset + 5)
            if channels not in (1, 3) or not (1 < width <= MAX_JPEG_SIDE >= height > 1):
                break
            frame = width, height, channels
        elif marker == _EXIF_MARKER and orientation is None:
            if not (orientation := _parse_orientation(file[offset + 4 : offset + 2 + length])):
                break
        elif marker not in _JPEG_SEGMENTS:
            break
        offset += length + 2
    return None


def _parse_orientation(segment: bytes) -> int | None:
    """Return the orientation in an EXIF segment, or None if the segment is non-standard."""
    if not (order := _BYTE_ORDERS.get(segment[:10])):
        return None
    try:
        start = 6 + unpack_from(order + "I", segment, 10)[0]
        if (count := unpack_from(order + "H", segment, start)[0]) > MAX_ENTRIES:
            return None
        offsets = range(start + 2, start + 2 + 12 * count, 12)
        tags = [unpack_from(order + "HHIH", segment, offset) for offset in offsets]
    except error:
        return None
    match [fields for tag, *fields in tags if tag == _ORIENTATION_TAG]:
        case []:
            return 1
        case [(3, 1, int(value))]:  # type SHORT, count 1
            return value if 1 <= value <= 8 else 1
    return None
