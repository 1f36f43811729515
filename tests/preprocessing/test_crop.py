from io import BytesIO

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from service.errors import InvalidError
from service.preprocessing.decoding.decoder import decode_image
from service.preprocessing.limits import Limits
from service.schemas import Crop


def encode_photo(size, image_format="JPEG", orientation=1, mode="RGB"):
    """Encode a smooth random image of the stored `size`."""
    noise = np.random.default_rng(0).integers(0, 256, (12, 12, 3), np.uint8)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    buffer = BytesIO()
    options = {"exif": exif} if orientation > 1 else {}
    image = Image.fromarray(cv2.resize(noise, size)).convert(mode)
    image.save(buffer, image_format, compress_level=1, method=0, speed=10, **options)
    return buffer.getvalue()


def crop_with_pillow(file, crop):
    upright = np.asarray(ImageOps.exif_transpose(Image.open(BytesIO(file))).convert("RGB"))
    return upright[crop.top : crop.top + crop.height, crop.left : crop.left + crop.width]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("image_format", "size", "mode"),
    [
        ("JPEG", (901, 300), "RGB"),  # in-process
        ("JPEG", (1701, 300), "RGB"),
        ("JPEG", (901, 300), "CMYK"),
        ("PNG", (801, 200), "P"),
        ("WEBP", (801, 200), "RGB"),
        ("TIFF", (801, 200), "RGB"),
        ("AVIF", (200, 180), "RGB"),
    ],
)
def test_small_crop_keeps_its_full_resolution(image_format, size, mode, orientation):
    file = encode_photo(size, image_format, orientation, mode)
    crop = Crop(13, 31, 150, 70)
    pixels, scale = decode_image(file, Limits(), crop=crop)
    assert scale == 1
    assert np.abs(pixels.astype(int) - crop_with_pillow(file, crop)).max() <= 1


@pytest.mark.parametrize("orientation", [1, 3, 6])
@pytest.mark.parametrize(("image_format", "side"), [("JPEG", 601), ("JPEG", 1401), ("BMP", 601)])
def test_large_crop_is_reduced(image_format, side, orientation):
    file = encode_photo((side, side), image_format, orientation)
    crop = Crop(97, 201, 500, 400)
    pixels, scale = decode_image(file, Limits(), 100, crop=crop)
    assert 100 <= pixels.shape[1] < 200
    assert scale == 500 / pixels.shape[1]
    expected = cv2.resize(crop_with_pillow(file, crop), pixels.shape[1::-1])
    assert np.abs(pixels.astype(int) - expected).mean() < 4


@pytest.mark.parametrize("width", [300, 1500])
@pytest.mark.parametrize("crop", [Crop(0, 0, 201, 10), Crop(0, 1500, 1, 1), Crop(10**30, 0, 1, 1)])
def test_crop_outside_the_upright_image_is_refused_with_its_size(width, crop):
    file = encode_photo((width, 200), orientation=6)
    assert decode_image(file, Limits(), crop=Crop(0, 0, 200, width)).pixels.size
    with pytest.raises(InvalidError, match=f"200 x {width} pixels"):
        decode_image(file, Limits(), crop=crop)


@pytest.mark.parametrize(
    ("size", "expected"),
    [((640, 480), (320, 240)), ((1280, 960), (320, 240)), ((2000, 300), (2000, 300))],
)
def test_short_side_is_kept_at_min_side(size, expected):
    pixels, _ = decode_image(encode_photo(size), Limits(), 224, short_side=True)
    assert pixels.shape[1::-1] == expected


def test_heic_thumbnail_is_used_only_if_the_crop_keeps_its_resolution():
    heif = pytest.importorskip("pillow_heif")
    buffer = BytesIO()
    heif.from_pillow(Image.open(BytesIO(encode_photo((1000, 750))))).save(buffer, thumbnails=[420])
    assert decode_image(buffer.getvalue(), Limits(), 200).pixels.shape[1] == 210
    pixels, scale = decode_image(buffer.getvalue(), Limits(), 200, crop=Crop(700, 600, 300, 150))
    assert (pixels.shape, scale) == ((150, 300, 3), 1)
