import numpy as np
import pytest

from benchmarks.samples import encode_image
from service.store.version import read_artifacts
from tests import drawing, reference

REVIEWS = [
    "The plot of this film, which we saw on a Tuesday with our neighbours, is wonderful.",
    "We came at noon, sat down by the window, and the soup that they brought was awful.",
    "My sister bought this phone in the spring, and its camera takes excellent pictures.",
    "After two weeks in my bag the cable that came in the box was broken and useless.",
]


def compute_log_odds(logits, label):
    return logits[label] - np.logaddexp.reduce(np.delete(logits, label))


def test_feature_maps_match_the_reference_network(image, text, seven, tiny_store):
    maps = image(seven, params={"feature_maps": "true"}).json()["feature_maps"]
    pixels = np.array(maps.pop(0)["values"])
    cases = [(maps, "digits", pixels)]
    body = {"text": "I like this movie very much!", "model": "textbook", "feature_maps": True}
    cases.append((text(json=body).json()["feature_maps"], "textbook", np.arange(2, 9)))
    for layers, name, item in cases:
        expected = reference.forward(read_artifacts(tiny_store.locate_version(name)), item)
        expected.pop("familiarity", None)  # an output, but no layer
        assert [layer["layer"] for layer in layers] == list(expected)
        for layer in layers:
            assert layer["shape"] == list(expected[layer["layer"]].shape)
            np.testing.assert_allclose(layer["values"], expected[layer["layer"]], atol=1e-3)


def test_feature_maps_can_be_selected_by_layer_name(image, seven):
    maps = image(seven, params={"feature_maps": "output,conv2"}).json()["feature_maps"]
    assert [layer["layer"] for layer in maps] == ["conv2", "output"]
    problem = image(seven, params={"feature_maps": "conv9"}).json()
    assert (problem["code"], "conv9" in problem["detail"]) == ("unknown_layer", True)


def test_explanation_box_bounds_the_digit(image):
    layout = {"size": (1600, 1200), "height": 300, "at": (1200, 400)}
    file = encode_image(drawing.simulate_photo(drawing.draw_text(**layout)), "JPEG")
    box = image(file, params="explain").json()["explanation"]["box"]
    bounds = box["left"], box["top"], box["left"] + box["width"], box["top"] + box["height"]
    np.testing.assert_allclose(bounds, drawing.draw_mask(**layout).getbbox(), atol=25)


def test_occluding_salient_ink_lowers_log_odds_more_than_random_ink(image, tiny_store, rng):
    artifacts = read_artifacts(tiny_store.locate_version("digits"))
    gains = []
    for digit in range(10):
        prediction = image(
            encode_image(drawing.draw_text(text=str(digit))), params="explain"
        ).json()
        pixels, saliency = (
            np.ravel(prediction["explanation"][part]) for part in ("input", "saliency")
        )
        ink = np.flatnonzero(pixels > 0.1)
        log_odds = []
        for order in ink[np.argsort(-saliency[ink])], *(rng.permutation(ink) for _ in range(5)):
            erased = pixels.copy()
            erased[order[: len(ink) // 4]] = 0
            logits = reference.forward(artifacts, erased.reshape(1, 32, 32))["output"]
            log_odds.append(compute_log_odds(logits, int(prediction["label"])))
        gains.append(np.mean(log_odds[1:]) - log_odds[0])
    assert sum(gain > 0 for gain in gains) >= 9


@pytest.mark.parametrize("review", REVIEWS)
def test_removing_the_top_phrase_lowers_confidence_more_than_other_words(text, review):
    prediction = text(json={"text": review, "explain": True}).json()
    top_phrase = max(prediction["explanation"]["phrases"], key=lambda phrase: phrase["weight"])
    words = review.split()
    length = len(top_phrase["text"].split())
    ablated_texts = [" ".join(words[:i] + words[i + length :]) for i in range(len(words) - length)]
    results = text(
        json={
            "texts": [review[: top_phrase["start"]] + review[top_phrase["end"] :], *ablated_texts]
        }
    )
    confidences = [
        result["probabilities"][prediction["label"]] for result in results.json()["results"]
    ]
    assert confidences[0] < min(np.mean(confidences[1:]), prediction["confidence"])


@pytest.mark.parametrize("model", ["sentiment", "hidden"])
def test_offsets_index_the_original_text(text, model):
    review = "\ufeff😀  Ｃafe\u0301 ﬁlms DON’T suck,\r\nthey’re sooo goood"
    phrases = text(json={"text": review, "explain": True, "model": model}).json()["explanation"]
    assert phrases["phrases"]
    assert all(review[p["start"] : p["end"]] == p["text"] for p in phrases["phrases"])
    assert {"ﬁlms", "N’T", "suck"} < {review[start:end] for start, end in phrases["tokens"]}


def delete_phrase(review, phrase):
    return f"{review[: phrase['start']]} {review[phrase['end'] :]}"


def explain_text(text, review, **options):
    """Return the phrases, a function from a text to log-odds, and the labels that it compares."""
    prediction = text(json={"text": review, "explain": True, **options}).json()
    label, runner_up = list(prediction["probabilities"])[:2]

    def measure_log_odds(other_text):
        probabilities = text(json={"text": other_text, **options}).json()["probabilities"]
        return np.log(probabilities[label] / probabilities[runner_up])

    return prediction["explanation"]["phrases"], measure_log_odds, (label, runner_up)


@pytest.mark.parametrize("model", ["sentiment", "textbook", "hidden", "gated"])
@pytest.mark.parametrize("review", ["good", REVIEWS[0], " ".join(REVIEWS * 40)])
def test_phrase_weights_sum_to_the_log_odds_less_the_baseline(text, tiny_store, model, review):
    phrases, measure_log_odds, top_labels = explain_text(text, review, model=model)
    artifacts = read_artifacts(tiny_store.locate_version(model))
    manifest = artifacts.manifest
    empty_input = np.zeros(max(manifest.architecture.widths), int)
    logits = reference.forward(artifacts, empty_input)["output"] / manifest.calibration.temperature
    baseline = np.subtract(*(logits[manifest.labels.index(label)] for label in top_labels))
    total = sum(phrase["weight"] for phrase in phrases)
    assert total == pytest.approx(measure_log_odds(review) - baseline, abs=0.02)


@pytest.mark.parametrize("version", [1, None])
@pytest.mark.parametrize("review", ["The hotel was wonderful.", "The soup was not good.", *REVIEWS])
def test_phrase_weight_has_the_sign_of_a_clear_deletion_effect(text, review, version):
    phrases, measure_log_odds, _ = explain_text(text, review, version=version)
    log_odds = measure_log_odds(review)
    signs = [
        phrase["weight"] * effect > 0
        for phrase in phrases
        if abs(effect := log_odds - measure_log_odds(delete_phrase(review, phrase))) > 0.5
    ]
    assert signs
    assert all(signs)
