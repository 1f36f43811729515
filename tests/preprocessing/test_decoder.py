import os
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngInfo

from benchmarks.resource_exhaustion import make_many_scan_jpeg, make_png_chunk
from benchmarks.samples import encode_image
from benchmarks.servers import ROOT
from service.errors import ServiceError
from service.preprocessing import limits
from service.preprocessing.decoding.decoder import decode_image
from service.preprocessing.decoding.headers import parse_simple_header
from service.preprocessing.limits import Limits
from tests import drawing

FORMATS_DIRECTORY = (
    Path(os.environ.get("CONVSERVE_TEST_DATA", ROOT.parent / "shared/data")) / "formats"
)
requires_public_files = pytest.mark.skipif(
    not FORMATS_DIRECTORY.exists(), reason="PngSuite is not available"
)
FILES = [
    encode_image(drawing.draw_text(), image_format)
    for image_format in ("PNG", "JPEG", "GIF", "TIFF", "WEBP", "BMP")
]


def convert_to_rgb(pixels):
    return pixels if pixels.ndim == 3 else np.dstack([pixels] * 3)


@requires_public_files
def test_pngsuite_matches_libpng(image):
    paths = sorted(FORMATS_DIRECTORY.glob("pngsuite/*.png"))
    assert len(paths) > 100
    for path in paths:
        expected = cv2.imread(str(path), cv2.IMREAD_UNCHANGED)
        expected = convert_to_rgb(expected / (257 if expected.dtype == np.uint16 else 1))
        is_opaque = np.asarray(Image.open(path).convert("RGBA"))[..., 3] == 255
        if expected.shape[2] == 4:
            is_opaque = expected[..., 3] == 255
        if path.name == "tbwn0g16.png":  # its transparent grey is white
            is_opaque = expected[..., 0] < 255
        actual = convert_to_rgb(decode_image(path.read_bytes(), Limits()).pixels)
        assert np.abs(actual - expected[..., 2::-1])[is_opaque].max(initial=0) <= 1, path.name
        assert image(path.read_bytes()).status_code in (200, 422), path.name


@requires_public_files
def test_all_exif_orientations_decode_upright():
    files = [path.read_bytes() for path in sorted(FORMATS_DIRECTORY.glob("exif/*.jpg"))]
    upright, *others = (decode_image(file, Limits()).pixels.astype(int) for file in files)
    assert len(others) == 7
    assert all(np.abs(other - upright).mean() < 5 for other in others)


@given(st.sampled_from(FILES), st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255))))
def test_corrupted_file_gives_pixels_or_a_client_error(file, changes):
    damaged = bytearray(file)
    for offset, value in changes:
        damaged[offset % len(damaged)] = value
    try:
        outcome = decode_image(bytes(damaged), Limits(max_pixels=10**6)).pixels.dtype
    except ServiceError as error:
        outcome = error.status
    assert outcome in (np.uint8, 413, 415, 422)


def test_xmp_orientation_is_applied_to_a_small_png():
    (info := PngInfo()).add_itxt("XML:com.adobe.xmp", '<x tiff:Orientation="3"/>')
    upright = drawing.draw_text()
    rotated = encode_image(upright.rotate(180), pnginfo=info)
    np.testing.assert_array_equal(decode_image(rotated, Limits()).pixels, upright)


@pytest.mark.parametrize("image_format", ["PNG", "JPEG"])
@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("side", [120, 300])
def test_in_process_decoding_matches_the_sandbox(image_format, mode, side):
    simple = encode_image(
        drawing.simulate_photo(drawing.draw_text(size=(side, side))).convert(mode), image_format
    )
    non_standard = (
        simple[:-12] + make_png_chunk(b"teSt", b"") + simple[-12:]
        if image_format == "PNG"
        else simple + b"\0"
    )
    assert (parse_simple_header(simple)[:2], parse_simple_header(non_standard)) == (
        (side, side),
        None,
    )
    np.testing.assert_array_equal(
        *(decode_image(file, Limits()).pixels for file in (simple, non_standard))
    )


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize(("size", "mode"), [((901, 677), "RGB"), ((3, 1399), "L"), ((800, 2), "L")])
def test_in_process_exif_handling_matches_the_sandbox(size, mode, orientation, rng):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    exif[ExifTags.Base.Make] = "a camera"
    exif.endian = "<>"[orientation % 2]
    noise = Image.fromarray(rng.integers(256, size=(30, 40, 3), dtype=np.uint8))
    file = encode_image(noise.resize(size).convert(mode), "JPEG", exif=exif)
    assert parse_simple_header(file)[:2] == size
    in_process, sandboxed = (decode_image(data, Limits()) for data in (file, file + b"\0"))
    np.testing.assert_array_equal(in_process.pixels, sandboxed.pixels)
    assert in_process.scale == sandboxed.scale


@pytest.mark.parametrize(
    "segment",
    [
        b"Exif\0\0II*\0\xff\xff\xff\x7f",  # the IFD offset is past the end
        b"Exif\0\0II*\0\x08\0\0\0\x88\x13" + bytes(60_000),  # 5,000 tags
        b"Exif\0\0II*\0\x08\0\0\0\x01\0\x12\x01\x04\0\x01\0\0\0\x06\0\0\0",  # type LONG
        b'http://ns.adobe.com/xap/1.0/\0<x tiff:Orientation="3"/>',
    ],
    ids=["outside", "many", "long", "xmp"],
)
def test_non_standard_metadata_sends_a_jpeg_to_the_sandbox(segment):
    head = b"\xff\xd8\xff\xe1" + (len(segment) + 2).to_bytes(2)
    assert parse_simple_header(FILES[1])
    assert not parse_simple_header(head + segment + FILES[1][2:])


def test_decoding_timeout_is_rejected_and_the_sandbox_restarts(monkeypatch):
    monkeypatch.setattr(limits, "MAX_SECONDS", 0.2)
    slow_file = make_many_scan_jpeg(4000, 20_000)
    request_limits = Limits()
    with pytest.raises(ServiceError, match="too much time"):
        decode_image(slow_file, request_limits)
    with pytest.raises(ServiceError, match="another request"):
        decode_image(FILES[2], request_limits)
    monkeypatch.undo()
    assert decode_image(FILES[2], Limits()).pixels.shape == (120, 120, 3)
