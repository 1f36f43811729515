import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from benchmarks.samples import encode_image
from service.errors import ServiceError
from service.preprocessing.decoding.decoder import decode_image
from service.preprocessing.limits import Limits
from service.preprocessing.specs import ImageSpec, LineSpec
from service.preprocessing.transforms.image import ImageTransform
from service.preprocessing.transforms.line import LineTransform
from tests.drawing import draw_text


@given(
    arrays(np.uint8, st.tuples(st.integers(1, 9), st.integers(1, 9))),
    st.tuples(st.integers(1, 500), st.integers(1, 500)),
    st.sampled_from([cv2.INTER_NEAREST, cv2.INTER_CUBIC]),
    st.sampled_from(["ink", "sign"]),
)
def test_any_pixels_give_a_valid_input_or_a_blank_error(cells, size, interpolation, kind):
    file = encode_image(cv2.resize(cells, size, interpolation=interpolation))
    try:
        array = ImageTransform(ImageSpec(kind=kind, size=24), 1).load(file, Limits()).array
        outcome = array.shape, round(float(array.max()), 3) <= 1, array.min()
    except ServiceError as error:
        outcome = error.code
    assert outcome in (((1, 32, 32), True, 0), "blank_picture")


@pytest.mark.parametrize(("glyph_height", "uses_draft"), [(400, True), (60, False)])
def test_sign_uses_a_jpeg_draft_only_for_a_large_glyph(glyph_height, uses_draft):
    file = encode_image(draw_text(size=(1200, 900), height=glyph_height), "JPEG")
    transform = ImageTransform(ImageSpec(kind="sign", size=24), 1)
    expected = transform.prepare(decode_image(file, Limits(), draft=uses_draft))
    other = transform.prepare(decode_image(file, Limits(), draft=not uses_draft))
    actual = transform.load(file, Limits())
    assert np.array_equal(actual.array, expected.array)
    assert not np.array_equal(actual.array, other.array)


def test_line_input_holds_the_same_line_as_uint8_and_float32():
    file = encode_image(draw_text(text="12.50", size=(160, 60), height=40))
    line = LineTransform(LineSpec(), lambda _: ("", 1)).load(file, Limits())
    assert (line.crop.ink.dtype, len(line.crop.ink), line.image_size) == (np.uint8, 32, (160, 60))
    np.testing.assert_allclose(line.array[0] * 255, line.crop.ink, atol=1e-4)
