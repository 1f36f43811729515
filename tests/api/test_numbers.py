"""The shipped `numbers` model, on rendered images."""

import base64
import io

import numpy as np
import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageOps

from benchmarks.samples import encode_image
from benchmarks.servers import Replica, wait_until
from recipes.numbers.samples import PAD_PEN_WIDTH, draw_pad_number
from service.errors import ServiceError
from service.inference.engines.torch_engine import TorchEngine
from service.inference.model import Model
from service.local import Classifier
from service.store.catalog import Store
from service.store.version import read_artifacts
from tests.drawing import add_ruling, draw_mask, draw_text, simulate_photo


@pytest.fixture(scope="module")
def classifier():
    return Classifier("numbers")


def draw_field(text, **style):
    return draw_text(text=text, size=(26 * len(text) + 30, 60), height=40, **style)


def draw_page(text, **style):
    return draw_text(text=text, size=(900, 700), height=50, **style)


def draw_form_boxes(text, cell_side=56):
    image = Image.new("RGB", (cell_side * len(text) + 20, cell_side + 30), "white")
    for index, character in enumerate(text):
        left = 10 + index * cell_side
        image.paste(draw_text(text=character, size=(cell_side, cell_side), height=44), (left, 15))
        ImageDraw.Draw(image).rectangle(
            (left, 12, left + cell_side, 18 + cell_side), outline="grey", width=2
        )
    return image


def draw_display(*digits):
    endpoints = {"a": (0, 0, 1, 0), "b": (1, 0, 1, 1), "c": (1, 1, 1, 2), "d": (0, 2, 1, 2)}
    endpoints |= {"e": (0, 1, 0, 2), "f": (0, 0, 0, 1), "g": (0, 1, 1, 1)}
    image = Image.new("RGB", (90 * len(digits) + 60, 180))
    for index, lit_segments in enumerate(digits):
        for name, (x0, y0, x1, y1) in endpoints.items():
            corners = np.array([[x0, y0], [x1, y1]]) * 54 + (40 + 90 * index, 36)
            corners += np.array([[1], [-1]]) * (x1 - x0, y1 - y0) * 6
            colour = (255, 40, 30) if name in lit_segments else (35, 15, 15)
            ImageDraw.Draw(image).line(corners.ravel().tolist(), colour, 9)
    return image


def read_confident_label(classifier, image):
    prediction = classifier.classify(encode_image(image), min_confidence=0.9)
    assert not prediction["uncertain"], prediction
    return prediction["label"]


@pytest.mark.parametrize("text", ["3", "007", "12.50", "-1,234.56", ".5", "98765432100123456789"])
def test_number_is_transcribed_verbatim(classifier, text):
    assert read_confident_label(classifier, draw_field(text)) == text
    assert (
        read_confident_label(classifier, draw_field(text, ink=(240, 240, 200), paper=(20, 30, 60)))
        == text
    )
    assert read_confident_label(classifier, draw_page(text)) == text


@pytest.mark.parametrize("tilt", [-6, 0, 5])
def test_small_tilted_number_is_located_on_ruled_paper(classifier, tilt):
    paper = add_ruling(draw_page("4086.25", ink=(30, 40, 150), at=(600, 215)), 60, squared=True)
    assert (
        read_confident_label(classifier, simulate_photo(paper.rotate(tilt, 3, fillcolor="white")))
        == "4086.25"
    )


def test_wide_crop_keeps_its_resolution(classifier):
    image = draw_text(text="31415926535897932384", size=(3000, 130), height=110)
    assert read_confident_label(classifier, image) == "31415926535897932384"


def test_form_boxes_and_displays_are_transcribed(classifier):
    assert read_confident_label(classifier, draw_form_boxes("90210 ")) == "90210"
    assert (
        read_confident_label(classifier, ImageOps.expand(draw_form_boxes("90210"), 200, "white"))
        == "90210"
    )
    assert read_confident_label(classifier, draw_display("afgcd", "abc", "abged")) == "572"


def test_filler_stroke_is_not_transcribed(classifier):
    image = draw_text(text="2500", size=(260, 60), height=40, at=(60, 30))
    ImageDraw.Draw(image).line((120, 34, 245, 30), "black", 3)
    assert read_confident_label(classifier, image) == "2500"


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("(2,940)", "-2,940"),
        ("318.45-", "-318.45"),
        ("250.-", "250"),
        ("1 250 000", "1250000"),
        ("4821 5678 9012 3456", "4821567890123456"),
    ],
)
def test_negative_notation_and_regular_groups_are_one_number(classifier, text, label):
    assert read_confident_label(classifier, draw_field(text)) == label


@pytest.mark.parametrize("text", ["1", "1100", "2021", "141"])
def test_plain_ones_on_the_pad_are_read_with_their_boxes(classifier, text):
    file, boxes = draw_pad_number(text, np.random.default_rng(0))
    prediction = classifier.classify(file)
    assert prediction["label"] == text
    for character, box in zip(prediction["characters"], boxes, strict=True):
        assert list(character["box"].values()) == pytest.approx(box, abs=2 * PAD_PEN_WIDTH)


@pytest.mark.parametrize(
    "style",
    [{}, {"ink": (255, 255, 255), "paper": (0, 0, 0)}, {"ink": (255, 0, 0), "paper": (0, 130, 0)}],
)
@pytest.mark.parametrize("text", ["1", "58", "2605"])
def test_print_that_fills_a_large_image_is_not_blank(classifier, text, style):
    image = draw_text(text=text, size=(420 * len(text), 600), height=700, **style)
    assert classifier.classify(encode_image(image))["label"] == text


def test_format_selects_a_fitting_reading_and_flags_it_if_unsupported(classifier):
    file = encode_image(draw_field("12.50"))
    assert classifier.classify(file, format="#+.##")["uncertain"] is False
    forced = classifier.classify(file, format="####", min_confidence=0)
    assert (forced["label"], forced["uncertain_reason"]) == ("1250", "format_mismatch")
    assert [character["label"] for character in forced["characters"]] == list("1250")


def test_version_1_still_answers_by_number():
    assert read_confident_label(Classifier("numbers", version=1), draw_field("12.50")) == "12.50"


@pytest.mark.parametrize(
    "image",
    [
        draw_field("12 34"),
        draw_field("6 00"),
        draw_field("Total"),
        draw_field("12 kg"),
        draw_field("555-0199"),
        draw_field("1" + "23456" * 4),
        draw_text(text="123\n456", size=(120, 96), height=36),
        draw_page("1234\n5678"),
        draw_page("12                              34"),
    ],
)
def test_words_and_multiple_numbers_are_uncertain(classifier, image):
    assert classifier.classify(encode_image(image))["uncertain"]


@pytest.mark.parametrize(
    "image",
    [
        draw_field(" "),
        draw_page(" "),
        draw_form_boxes("     "),
        simulate_photo(add_ruling(draw_page(" "), 40)),
    ],
)
def test_empty_field_is_rejected_as_blank(classifier, image):
    with pytest.raises(ServiceError) as error:
        classifier.classify(encode_image(image))
    assert error.value.code == "blank_picture"


def test_character_boxes_are_in_upright_original_coordinates(classifier):
    size = (2400, 1800)
    x_positions = {"3": 1300, "8": 1420, "5": 1540}
    masks = [draw_mask(digit, size, 160, (x, 500)) for digit, x in x_positions.items()]
    upright = Image.fromarray(255 - np.max(masks, 0))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(file := io.BytesIO(), "JPEG", exif=exif)
    prediction = classifier.classify(file.getvalue())
    assert [character["label"] for character in prediction["characters"]] == list(x_positions)
    for character, mask in zip(prediction["characters"], masks, strict=True):
        left, top, width, height = character["box"].values()
        assert (left, top, left + width, top + height) == pytest.approx(mask.getbbox(), abs=12)
        assert character["confidence"] >= prediction["confidence"]


@given(st.integers(1, 300), st.integers(1, 300), st.integers(0, 99), st.floats(0, 1))
def test_any_image_gives_valid_boxes_or_a_blank_error(classifier, width, height, seed, density):
    cells = np.random.default_rng(seed).random((1 + height // 9, 1 + width // 9)) < density**3
    image = Image.fromarray(cells).convert("L").resize((width, height))
    (prediction,) = classifier.classify_all([encode_image(image)])
    if isinstance(prediction, ServiceError):
        assert prediction.code == "blank_picture"
        return
    assert prediction["label"] == "".join(
        character["label"] for character in prediction["characters"]
    )
    for box in (character["box"] for character in prediction["characters"]):
        assert 0 <= box["left"] < box["left"] + box["width"] <= width
        assert 0 <= box["top"] < box["top"] + box["height"] <= height


@pytest.mark.parametrize("device", ["onnx", "torch"])
def test_logits_do_not_depend_on_the_batch(device, rng):
    directory = Store().locate_version("numbers")
    engine = (
        Model(directory).engine
        if device == "onnx"
        else TorchEngine(read_artifacts(directory), "cpu")
    )
    lines = [rng.random((1, 32, width), np.float32) for width in (40, 48, 40, 200, 56)]
    for line, (batched_logits,) in zip(lines, engine.forward(lines), strict=True):
        np.testing.assert_allclose(batched_logits, engine.compute_layers(line)["output"], atol=1e-3)


def test_feature_shapes_maps_and_saliency_match_the_line_width(classifier):
    prediction = classifier.classify(
        encode_image(draw_field("1 2 3")), feature_shapes=True, feature_maps=True, explain=True
    )
    for layer, feature_map in zip(
        prediction["feature_shapes"], prediction["feature_maps"], strict=True
    ):
        assert layer["shape"] == list(np.shape(feature_map["values"]))
    (ink,), saliency = (np.array(prediction["explanation"][key]) for key in ("input", "saliency"))
    assert ink.shape == saliency.shape
    assert saliency[ink > 0.5].mean() > 3 * abs(saliency[ink <= 0].mean())


def test_parameter_count_matches_the_weights(server):
    weights = read_artifacts(Store().locate_version("numbers")).weights.values()
    detail = requests.get(f"{server.url}/models/numbers").json()
    assert detail["parameters"] == sum(tensor.size for tensor in weights)


def test_batch_reports_a_blank_field_at_its_index(image):
    files = [
        ("image", encode_image(picture))
        for picture in (draw_field("42"), draw_form_boxes("    "), draw_field("0.75"))
    ]
    first, empty, last = image(files=files, params={"model": "numbers"}).json()["results"]
    assert (first["label"], empty["error"]["code"], last["label"]) == (
        "42",
        "blank_picture",
        "0.75",
    )


def test_v2_returns_top_hypotheses_as_classes(server):
    data = [base64.b64encode(encode_image(draw_field(text))).decode() for text in ("007", "12.50")]
    body = {"inputs": [{"name": "input", "shape": [2], "datatype": "BYTES", "data": data}]}
    url = f"{server.url}/v2/models/numbers/infer"
    label, probabilities, _ = requests.post(url, json=body).json()["outputs"]
    assert label["data"] == ["007", "12.50"]
    assert (np.reshape(probabilities["data"], probabilities["shape"])[:, 0] > 0.9).all()
    body["outputs"] = [{"name": "probabilities", "parameters": {"classification": 2}}]
    (top,) = requests.post(url, json=body).json()["outputs"]
    assert top["shape"] == [2, 2]
    assert [cell.split(":")[1:] for cell in top["data"][::2]] == [["0", "007"], ["0", "12.50"]]


def test_transcription_appears_in_no_metric_or_log():
    number = "7305918264"
    with Replica() as replica:
        url = f"{replica.url}/classify/image?model=numbers"
        assert requests.post(url, encode_image(draw_field(number))).json()["label"] == number
        metrics = requests.get(f"{replica.url}/metrics").text
        # Request records are buffered, so the log proves nothing until this one is flushed.
        wait_until(lambda: "numbers" in str(replica.read_events("request")))
        output = replica.read_output()
    assert 'model="numbers"' in metrics
    assert number not in metrics + output
