"""The shipped `digits` model, on realistic image formats and conditions."""

import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from benchmarks.samples import encode_image, make_photo
from tests.drawing import add_ruling, draw_mask, draw_text, simulate_photo

SIX = draw_text()


def draw_transparent_digit(level, mode="RGBA"):
    image = Image.new("RGBA", SIX.size, (level, level, level))
    image.putalpha(draw_mask())
    return image.quantize(16) if mode == "P" else image.convert(mode)


def draw_sheet_on_desk():
    desk = Image.new("RGB", (500, 400), (90, 60, 40))
    desk.paste(draw_text(size=(380, 400), height=150), (50, 0))
    return simulate_photo(desk, 0.2)


def draw_clipped_neighbour():
    neighbour = draw_text(text="4", size=(200, 160), height=110, at=(205, 80))
    return simulate_photo(
        Image.fromarray(np.minimum(neighbour, draw_text(size=(200, 160), height=110)))
    )


FILES_OF_SIX = {
    "shaded and noisy": encode_image(simulate_photo(SIX)),
    "light on dark": encode_image(ImageOps.invert(SIX)),
    "chalk": encode_image(simulate_photo(draw_text((230, 230, 220), (30, 60, 40)))),
    "red ink": encode_image(draw_text((220, 30, 30))),
    "yellow ink": encode_image(draw_text((250, 220, 0))),
    "faint pencil": encode_image(simulate_photo(draw_text((205, 205, 205)), 0.3, 2)),
    "ruled": encode_image(simulate_photo(add_ruling(draw_text(size=(240, 200), height=130), 34))),
    "squared": encode_image(
        simulate_photo(add_ruling(draw_text(size=(240, 200), height=130), 25, True))
    ),
    "page edges": encode_image(draw_sheet_on_desk()),
    "clipped neighbour": encode_image(draw_clipped_neighbour()),
    "in a corner": encode_image(draw_text(size=(280, 280), height=36, at=(30, 250))),
    "wide": encode_image(draw_text(size=(900, 100))),
    "tall": encode_image(draw_text(size=(100, 900))),
    "tight crop": encode_image(SIX.crop(draw_mask().getbbox())),
    "canvas export": encode_image(draw_transparent_digit(0)),
    "white on transparency": encode_image(draw_transparent_digit(255)),
    "transparent WebP": encode_image(draw_transparent_digit(0), "WEBP"),
    "animated WebP": encode_image(
        SIX.copy(), "WEBP", save_all=True, append_images=[draw_text(text="1")]
    ),
    "LA": encode_image(draw_transparent_digit(0, "LA")),
    "palette with transparency": encode_image(draw_transparent_digit(0, "P")),
    "16 bits": encode_image((60_000 - np.asarray(draw_mask()) / 255 * 50_000).astype(np.uint16)),
    "1 bit": encode_image(SIX.convert("1", dither=Image.Dither.NONE)),
    "grey JPEG": encode_image(SIX.convert("L"), "JPEG"),
    "CMYK JPEG": encode_image(SIX.convert("CMYK"), "JPEG"),
    "progressive JPEG": encode_image(SIX, "JPEG", progressive=True),
    "MPO": encode_image(SIX.copy(), "MPO", save_all=True, append_images=[draw_text(text="1")]),
    **{
        image_format: encode_image(SIX, image_format)
        for image_format in ("WEBP", "GIF", "BMP", "TIFF", "AVIF")
    },
}
# For EXIF orientations 1 to 8, the `Image.Transpose` from the upright image to the stored one.
TRANSPOSES = (None, 0, 3, 1, 5, 2, 6, 4)


@pytest.mark.parametrize("case", FILES_OF_SIX)
def test_digit_is_classified_in_every_format_and_condition(image, case):
    prediction = image(FILES_OF_SIX[case]).json()
    assert (prediction.get("label"), prediction.get("uncertain")) == ("6", False), prediction


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(image, orientation, image_format):
    upright = draw_text(size=(100, 140))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    transpose = TRANSPOSES[orientation - 1]
    stored = upright if transpose is None else upright.transpose(transpose)
    assert image(encode_image(stored, image_format, exif=exif)).json()["label"] == "6"


def test_twelve_megapixel_photo_is_classified(image):
    assert image(encode_image(make_photo(), "JPEG")).json()["label"] == "7"


@pytest.mark.parametrize(
    "blank_image",
    [
        Image.new("L", (28, 28), 255),
        Image.new("RGB", (300, 300)),
        Image.new("RGBA", (280, 280)),
        Image.new("L", (1, 1)),
        simulate_photo(draw_text(text="", size=(600, 400))),
        simulate_photo(add_ruling(draw_text(text="", size=(600, 400)), 50)),
    ],
)
def test_blank_image_is_rejected(image, blank_image):
    response = image(encode_image(blank_image))
    assert (response.status_code, response.json().get("code")) == (422, "blank_picture")


def test_non_digit_is_flagged_or_rejected(image, rng):
    non_digits = [rng.integers(256, size=(side, side), dtype=np.uint8) for side in (28, 64, 300)]
    non_digits += [
        draw_text(text=text, size=(240, 120)) for text in ("42", "1 7", "11", "hello", "#")
    ]
    for non_digit in non_digits:
        response = image(encode_image(non_digit))
        assert response.status_code == 422 or response.json()["uncertain"], non_digit


def make_png_with_declared_size(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)
    return (
        encode_image(draw_mask())[:12]
        + header
        + struct.pack(">I", zlib.crc32(header))
        + encode_image(draw_mask())[33:]
    )


@pytest.mark.parametrize(
    ("file", "status", "expected_detail"),
    [
        (encode_image(SIX)[:400], 422, "cut off"),
        (encode_image(simulate_photo(SIX), "JPEG")[:1500], 422, "cut off"),
        (b"%PDF-1.7\n\xe2\xe3", 415, "PDF"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", 415, "SVG"),
        (make_png_with_declared_size(60_000, 60_000), 413, "60000 x 60000"),
        (b"", 422, "empty"),
    ],
    ids=["png", "jpeg", "pdf", "svg", "huge", "empty"],
)
def test_invalid_file_is_rejected_with_its_cause(image, file, status, expected_detail):
    response = image(file)
    assert response.headers["Content-Type"] == "application/problem+json"
    assert (response.status_code, expected_detail in response.json()["detail"]) == (status, True)
