"""The shipped `digits` model, on bordered digits, seven-segment digits and multiple characters."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from benchmarks.samples import encode_image
from benchmarks.synthetic_digits import SyntheticDigitGenerator
from recipes.digits.glyphs import find_matplotlib_fonts
from service.local import Classifier
from tests.drawing import add_ruling, draw_mask, draw_text, simulate_photo

SCANS = [(encode_image(ImageOps.invert(draw_mask(str(digit)))), digit) for digit in range(10)]
FONTS = [font for font in find_matplotlib_fonts() if font.name.startswith("DejaVu")]
SAMPLE_COUNT = 30
MAX_UNCERTAIN_COUNT = 4


@pytest.fixture(scope="module")
def classifier():
    return Classifier("digits")


def get_confident_label(prediction):
    return (
        prediction["label"]
        if isinstance(prediction, dict) and not prediction["uncertain"]
        else None
    )


@pytest.mark.parametrize("kind", SyntheticDigitGenerator(SCANS, FONTS).get_single_digit_factories())
def test_single_digit_is_classified(classifier, kind):
    make_sample = SyntheticDigitGenerator(SCANS, FONTS).get_single_digit_factories()[kind]
    files, labels = zip(*(make_sample() for _ in range(SAMPLE_COUNT)), strict=True)
    predicted_labels = list(map(get_confident_label, classifier.classify_all(files)))
    assert all(
        predicted in (label, None)
        for predicted, label in zip(predicted_labels, labels, strict=True)
    )
    assert predicted_labels.count(None) <= MAX_UNCERTAIN_COUNT


@pytest.mark.parametrize(
    "kind", SyntheticDigitGenerator(SCANS, FONTS).get_invalid_image_factories()
)
def test_non_digit_is_flagged_or_blank(classifier, kind):
    make_sample = SyntheticDigitGenerator(SCANS, FONTS).get_invalid_image_factories()[kind]
    predictions = classifier.classify_all(make_sample()[0] for _ in range(SAMPLE_COUNT))
    assert list(map(get_confident_label, predictions)) == [None] * SAMPLE_COUNT


@pytest.mark.parametrize("text", ["68", "57", ".5", "-5"])
@pytest.mark.parametrize("distort", [Image.Image.copy, simulate_photo])
def test_second_character_suggests_the_numbers_model(image, text, distort):
    file = encode_image(distort(draw_text(text=text, size=(200, 140))))
    prediction = image(file).json()
    assert (prediction["uncertain_reason"], prediction["suggested_model"]) == (
        "several_marks",
        "numbers",
    )
    assert image(file, params={"model": prediction["suggested_model"]}).json()["label"] == text


def test_no_model_is_suggested_for_one_digit_or_by_version_1(image):
    assert "suggested_model" not in image(encode_image(draw_text())).json()
    version_1 = image(encode_image(draw_text(text="68")), params={"version": 1}).json()
    assert (version_1["uncertain_reason"], "suggested_model" in version_1) == (
        "several_marks",
        False,
    )


def draw_grid_cell(text):
    cell = draw_text((50, 50, 50), (150, 160, 145), text=text, size=(64, 64), height=38)
    draw = ImageDraw.Draw(cell)
    draw.line((0, 3, 64, 5), (60, 60, 60), 2)
    draw.line((58, 0, 60, 64), (40, 40, 40), 5)
    return encode_image(simulate_photo(cell.filter(ImageFilter.GaussianBlur(1.5)), 0.15, 1), "JPEG")


def test_blurred_grid_cells_are_classified_unless_empty(classifier):
    predictions = classifier.classify_all(map(draw_grid_cell, [*"123456789", ""]))
    assert list(map(get_confident_label, predictions)) == [*"123456789", None]


@pytest.mark.parametrize("side", [28, 100, 280, 1000])
@pytest.mark.parametrize("stroke_width", [0.02, 0.07, 0.15])
def test_vertical_stroke_touching_the_border_is_a_one(classifier, side, stroke_width):
    draw = ImageDraw.Draw(canvas := Image.new("L", (side, side), 255))
    ends = (side / 2, 0.03 * side), (side / 2, 0.97 * side)
    draw.line(ends, 0, round(stroke_width * side))
    for end in ends:
        draw.circle(end, stroke_width * side / 2, 0)
    assert get_confident_label(classifier.classify(encode_image(canvas))) == "1"


@pytest.mark.parametrize("height", [40, 70, 300])
def test_digit_of_any_size_is_classified_and_located(classifier, height):
    layout = {"size": (1200, 900), "height": height, "at": (700, 380)}
    file = encode_image(simulate_photo(add_ruling(draw_text(**layout), 90), 0.3, 2), "JPEG")
    prediction = classifier.classify(file, explain=True)
    left, top, right, bottom = draw_mask(**layout).getbbox()
    assert get_confident_label(prediction) == "6"
    box = list(prediction["explanation"]["box"].values())
    assert np.allclose(box, [left, top, right - left, bottom - top], atol=4 + height / 20)
