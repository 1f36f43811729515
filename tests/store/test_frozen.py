"""Regression tests for versions that earlier releases stored.

The format-* directories never change. Every release must reproduce the recorded model inputs and
answers, or provide a migration.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from service.local import Classifier
from service.preprocessing.limits import Limits
from service.preprocessing.transforms.image import load_photo
from service.store.version import read_manifest

ROOT = Path(__file__).parent
FORMAT_1 = ROOT / "format-1"
FORMAT_2 = ROOT / "format-2"
INK_INPUTS = FORMAT_1 / "ink-inputs"
LINE_INPUTS = FORMAT_2 / "line-inputs"
SIGN_INPUTS = FORMAT_2 / "sign-inputs"


def read_json(path):
    return json.loads(path.read_text("utf-8"))


def assert_model_input_matches(answer, expected, name):
    assert np.abs(answer["explanation"]["input"] - expected).mean() < 0.002, name


@pytest.mark.parametrize(
    "path",
    sorted(ROOT.glob("format-*/*/1/manifest.json")),
    ids=lambda path: "-".join(path.parts[-4:-2]),
)
def test_every_stored_manifest_field_is_read(path):
    manifest = read_manifest(path.parent)
    assert manifest.model_dump(mode="json", exclude_unset=True) == read_json(path)


@pytest.mark.parametrize("name", ["picture", "sentence"])
def test_format_1_gives_its_recorded_answer(name, seven):
    item = seven if name == "picture" else "I like this movie very much!"
    answer = Classifier(name, store=FORMAT_1).classify(item, feature_maps=True, explain=True)
    expected = read_json(FORMAT_1 / "answers.json")[name]
    assert answer["probabilities"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["resize", "sign", "line", "sentence", "spaces"])
def test_format_2_gives_its_recorded_answer(name):
    expected = read_json(FORMAT_2 / "answers.json")[name]
    item = expected.get("text") or FORMAT_2 / expected["file"]
    answer = Classifier(name, store=FORMAT_2).classify(item, feature_maps=True, explain=True)
    assert answer["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-4)
    assert answer.get("uncertain_reason") == expected["uncertain_reason"]


@pytest.mark.parametrize(("version", "prefix"), [(1, ""), (2, "grey-")])
def test_line_preprocessing_gives_its_recorded_inputs(version, prefix):
    classifier = Classifier("numbers", version=version)
    inputs = np.load(LINE_INPUTS / f"{prefix}network-inputs.npz")
    for name, expected in read_json(LINE_INPUTS / f"{prefix}answers.json").items():
        answer = classifier.classify(LINE_INPUTS / name, explain=True)
        assert answer["label"] == expected["label"]
        assert answer.get("uncertain_reason") == expected["uncertain_reason"]
        assert answer["explanation"]["box"] == pytest.approx(expected["box"], abs=1), name
        assert_model_input_matches(answer, inputs[name], name)


def test_ink_preprocessing_gives_its_recorded_inputs():
    classifier = Classifier("ink", store=FORMAT_1)
    inputs = np.load(INK_INPUTS / "network-inputs.npz")
    for name, expected in read_json(INK_INPUTS / "answers.json").items():
        answer = classifier.classify(INK_INPUTS / name, explain=True)
        assert (answer["label"], answer["uncertain"]) == (expected["label"], expected["uncertain"])
        assert answer["explanation"]["box"] == pytest.approx(expected["box"], abs=1), name
        assert_model_input_matches(answer, inputs[name], name)


def test_sign_preprocessing_gives_its_recorded_inputs():
    classifier = Classifier("digits", version=2)
    for name, expected in np.load(SIGN_INPUTS / "network-inputs.npz").items():
        answer = classifier.classify(ROOT / name, explain=True)
        assert (answer.get("uncertain_reason") == "several_marks") == ("two" in name), name
        assert_model_input_matches(answer, expected, name)


def test_photo_preprocessing_gives_its_recorded_inputs():
    for name, expected in np.load(FORMAT_2 / "photo-inputs.npz").items():
        actual = load_photo(32, (FORMAT_2 / name).read_bytes(), Limits()).array
        assert np.abs(actual.astype(int) - expected).mean() < 0.5, name


@pytest.mark.parametrize(
    ("name", "version", "path"),
    [
        ("sentiment", 1, FORMAT_1 / "token-ids.json"),
        ("spaces", 1, FORMAT_2 / "token-ids.json"),
        ("sentiment", 3, FORMAT_2 / "unicode-token-ids.json"),
    ],
)
def test_text_preprocessing_gives_its_recorded_token_ids(name, version, path):
    task = Classifier(name, version=version, store=path.parent).model.task
    for text, ids in read_json(path).items():
        assert task.prepare(task.decode(text, Limits())).array.tolist() == ids
