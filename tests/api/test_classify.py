"""Request encodings, options and limits of the classification endpoints."""

import base64
import gzip
import json
import textwrap

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from benchmarks.samples import encode_image, make_photo
from tests.drawing import draw_text

POSITIVE_TEXT = "I like this movie very much!"
FORM_HEADERS = {"Content-Type": "application/x-www-form-urlencoded"}
JSON_HEADERS = {"Content-Type": "application/json"}


def encode_base64(file):
    return base64.b64encode(file).decode()


def test_all_image_encodings_give_same_prediction(image, seven):
    expected = image(seven).json()
    encoded = encode_base64(seven)
    assert (expected["label"], expected["model"], expected["version"]) == ("7", "digits", 2)
    assert list(expected["probabilities"].values()) == sorted(
        expected["probabilities"].values(), reverse=True
    )
    assert sum(expected["probabilities"].values()) == pytest.approx(1, abs=1e-5)
    encodings = (
        encoded,
        encoded.rstrip("="),
        textwrap.fill(encoded, 76),
        f"data:image/jpeg;base64,{encoded}",
    )
    for response in (
        image(seven, headers=FORM_HEADERS),
        image(seven, headers=JSON_HEADERS),
        image(iter([seven[:99], seven[99:]])),
        image(files={"image": ("seven.txt", seven, "text/plain")}),
        image(files={"file": seven}),
        image(files={"image": (None, encoded)}),
        image({"image": encoded}),
        image(f"image={encoded}", headers=FORM_HEADERS),
        *(image(json={"image": encoding}) for encoding in encodings),
    ):
        assert response.json() == expected


def test_all_text_encodings_give_same_prediction(text):
    expected = text(json={"text": POSITIVE_TEXT}).json()
    assert (expected["label"], expected["uncertain"]) == ("positive", False)
    for response in (
        text(json.dumps({"text": POSITIVE_TEXT}), headers=FORM_HEADERS),
        text(json.dumps({"text": POSITIVE_TEXT}), headers={"Content-Type": "text/plain"}),
        text(json.dumps({"text": POSITIVE_TEXT}).encode("utf-8-sig")),
        text(POSITIVE_TEXT, headers={"Content-Type": "text/plain"}),
        text(
            POSITIVE_TEXT.encode("utf-16"), headers={"Content-Type": "text/plain; charset=utf-16"}
        ),
        text({"text": POSITIVE_TEXT}),
        text(files={"text": (None, POSITIVE_TEXT)}),
        text(json={"text": POSITIVE_TEXT.upper()}),
    ):
        assert response.json() == expected


@given(st.text(min_size=1, max_size=20))
@example("é%" * 9000)  # large enough to be parsed off the event loop
def test_form_and_json_give_same_response(text, sentence):
    body = {"text": f"{sentence}é% x", "explain": True}
    assert text(body).json() == text(json=body).json()


def test_large_form_field_is_accepted(image):
    large = encode_base64(encode_image(make_photo(1600, 1200), "BMP"))
    assert len(large) > 500_000
    for response in image({"image": large}), image(files={"image": (None, large)}):
        assert response.json()["label"] == "7"


@pytest.mark.parametrize(
    ("sentence", "label"),
    [
        ("Wonderful", "positive"),
        ("This isn’t good.", "negative"),
        ("The waiter was rude and the soup was cold.", "negative"),
        ("GREAT battery life, would buy again", "positive"),
        ("absolutely terible, dont bother", "negative"),
    ],
)
def test_informal_sentences_are_classified(text, sentence, label):
    assert text(json={"text": sentence}).json()["label"] == label


@pytest.mark.parametrize("sentence", ["这部电影很好看", "🎬🍿", "xqzt vbnm wrtp"])
def test_out_of_vocabulary_text_is_uncertain(text, sentence):
    assert text(json={"text": sentence}).json()["uncertain"]


@given(st.lists(st.lists(st.sampled_from(["good", "bad", "not", "!"]), min_size=1), min_size=1))
def test_prediction_is_independent_of_batch(text, sentences):
    texts = [*map(" ".join, sentences), "dull " * 200]
    batched = text(json={"texts": texts}).json()["results"][0]
    unbatched = text(json={"text": texts[0]}).json()
    assert batched["probabilities"] == pytest.approx(unbatched["probabilities"], abs=2e-6)


@pytest.mark.parametrize(("version", "repeat_count"), [(1, 1), (2, 2000)])
def test_long_text_is_not_truncated(text, version, repeat_count):
    """Version 2 averages over the text, so the ending must be a large fraction of it."""
    prefix = "the " * (24_000 - 4 * repeat_count)
    texts = [prefix + ending * repeat_count for ending in ("a wonderful film ", "an awful film ")]
    results = text(json={"texts": texts, "version": version}).json()
    assert [result["label"] for result in results["results"]] == ["positive", "negative"]


def test_invalid_item_does_not_fail_batch(image, text, seven):
    six = encode_image(draw_text())
    for response in (
        image(
            json={"images": [encode_base64(seven), encode_base64(b"%PDF\xff"), encode_base64(six)]}
        ),
        image(files=[("image", file) for file in (seven, b"%PDF\xff", six)]),
    ):
        first, second, third = response.json()["results"]
        assert (first["label"], second["error"]["status"], third["label"]) == ("7", 415, "6")
    results = text(json={"texts": ["good", " ", 5, "bad"]}).json()["results"]
    assert ["error" in result for result in results] == [False, True, True, False]


def test_options_are_accepted_in_query_and_body(image, seven):
    options = {"top_k": 2, "feature_shapes": True}
    prediction = image(seven, params=options).json()
    assert prediction == image(json={"image": encode_base64(seven), **options}).json()
    assert prediction == image(options, files={"image": seven}).json()
    assert len(prediction["probabilities"]) == 2
    assert prediction["feature_shapes"][:2] == [
        {"layer": "input", "shape": [1, 32, 32]},
        {"layer": "conv1", "shape": [6, 28, 28]},
    ]


def test_min_confidence_overrides_model_threshold(text):
    def get_reason(sentence, **options):
        prediction = text(json={"text": sentence, **options}).json()
        assert prediction["uncertain"] == ("uncertain_reason" in prediction)
        return prediction.get("uncertain_reason")

    assert get_reason("not bad", min_confidence=0) != "low_confidence"
    assert get_reason("not bad", min_confidence=1) == "low_confidence"
    assert get_reason("xqzt vbnm wrtp", min_confidence=0) == "unknown_words"


def test_chunked_and_inline_serialization_match(text):
    small = text(json={"texts": [POSITIVE_TEXT], "feature_maps": True, "explain": True}).json()
    large = text(
        json={
            "texts": [POSITIVE_TEXT, " ", POSITIVE_TEXT * 99],
            "feature_maps": True,
            "explain": True,
        }
    )
    assert large.json()["results"][0] == small["results"][0]


def test_feature_shapes_are_computed_per_text(text):
    body = {"texts": [POSITIVE_TEXT, "good"], "model": "textbook", "feature_shapes": True}
    results = text(json=body).json()["results"]
    assert [[layer["shape"] for layer in result["feature_shapes"]] for result in results] == [
        [[7, 5], [2, 6], [2, 5], [2, 4], [6], [2]],
        [[4, 5], [2, 3], [2, 2], [2, 1], [6], [2]],
    ]


INVALID_REQUESTS = {
    "truncated JSON_HEADERS": ('{"text": "go', 400, "bad_json"),
    "lone surrogate": (r'{"text": "\ud83d"}', 400, "bad_json"),
    "Latin-1": (b'{"text": "caf\xe9"}', 400, "bad_json"),
    "Latin-1 form": ("text=caf%E9", 400, "bad_encoding"),
    "empty body": ("", 422, "missing_input"),
    "text and texts": ({"text": "a", "texts": ["b"]}, 422, "missing_input"),
    "only whitespace": ({"text": " \n\u200b"}, 422, "empty_text"),
    "number": ({"text": 5}, 422, "invalid_request"),
    "empty batch": ({"texts": []}, 422, "invalid_request"),
    "top_k": ({"text": "a", "top_k": 0}, 422, "invalid_request"),
    "unknown option": ({"text": "a", "topk": 1}, 422, "unknown_option"),
    "wrong model kind": ({"text": "a", "model": "digits"}, 422, "wrong_model_kind"),
    "model": ({"text": "a", "model": "../digits"}, 404, "unknown_model"),
    "version": ({"text": "a", "version": 9}, 404, "unknown_version"),
    "text too long": ({"text": "a" * 100_001}, 413, "text_too_long"),
    "too many items": ({"texts": ["a"] * 1025}, 413, "batch_too_large"),
    "too many JSON_HEADERS values": ({"texts": [[]] * 10**6}, 413, "batch_too_large"),
    "response too large": ({"text": "a " * 40_000, "feature_maps": True}, 413, "answer_too_large"),
}


@pytest.mark.parametrize("case", INVALID_REQUESTS)
def test_invalid_request_returns_problem_details(text, case):
    body, status, code = INVALID_REQUESTS[case]
    response = text(json=body) if isinstance(body, dict) else text(body)
    assert response.headers["Content-Type"] == "application/problem+json"
    assert (response.status_code, response.json()["code"]) == (status, code)


def test_invalid_image_requests_are_rejected(image, seven):
    assert image(json={"image": "no base64!"}).json()["code"] == "bad_base64"
    assert image(json={"image": "http://127.0.0.1:9/a.png"}).json()["code"] == "url_not_fetched"
    assert image(gzip.compress(seven), headers={"Content-Encoding": "gzip"}).status_code == 415
    assert "'shapes'" in image(seven, params={"shapes": 1}).json()["detail"]
    detail = image(files={"photo": seven}).json()["detail"]
    assert "'photo'. Name the input field 'image'" in detail


@given(st.binary(), st.sampled_from(["", "text/plain", "multipart/form-data; boundary=a"]))
def test_arbitrary_body_never_causes_server_error(image, text, body, content_type):
    for post in image, text:
        for prefix in b"", b'{"text":', b"image=", b"--a\r\n":
            assert post(prefix + body, headers={"Content-Type": content_type}).status_code < 500
