"""`convserve train number`, from files to predictions."""

import csv

import numpy as np
from PIL import ImageOps

from benchmarks.samples import encode_image
from service.local import Classifier
from service.preprocessing.numerals import matches_label
from tests.drawing import draw_text


def draw_number(text):
    return draw_text(text=text, size=(22 * len(text) + 20, 48), height=34)


def write_dataset(directory, examples):
    directory.mkdir()
    with (directory / "labels.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["file", "label"])
        for index, (image, label) in enumerate(examples):
            image.save(directory / f"{index}.png")
            writer.writerow([f"{index}.png", label])
    return directory


def compute_accuracy(classifier, images, labels):
    answers = classifier.classify_all(map(encode_image, images))
    texts = [answer["label"] if isinstance(answer, dict) else "" for answer in answers]
    return np.mean(list(map(matches_label, texts, labels)))


def test_fine_tuning_learns_new_glyphs_and_keeps_separators_that_labels_omit(
    train_model, read_model, store_root, tmp_path, rng
):
    texts = [f"{rng.integers(100):02}.{rng.integers(10)}" for _ in range(180)]
    labels = [text.replace(".", "") for text in texts]
    upright = [draw_number(text) for text in texts]
    flipped = [ImageOps.flip(image) for image in upright]  # glyphs that the base model lacks
    examples = zip(flipped[:110] + upright[110:140], labels[:140], strict=True)
    data = write_dataset(tmp_path / "data", examples)
    train_model("number", data, "--epochs", 24)

    fine_tuned = Classifier("mine", store=store_root)
    assert compute_accuracy(fine_tuned, upright[140:], texts[140:]) >= 0.7
    assert compute_accuracy(fine_tuned, flipped[140:], labels[140:]) >= 0.7
    assert compute_accuracy(Classifier("numbers"), flipped[140:], labels[140:]) < 0.4
    assert read_model().manifest.scores["validation_items"] > 0


def test_a_label_that_is_not_a_number_is_named_in_the_error(train_model, tmp_path):
    examples = [(draw_number("12"), "twelve"), (draw_number("13"), "13")]
    result = train_model("number", write_dataset(tmp_path / "data", examples), status=1)
    assert "'twelve' is not a number" in result.output


def test_evaluate_and_predict_keep_numbers_as_strings(convserve, tmp_path):
    pairs = [("007", "007"), ("1,250", "1250"), ("38", "83")]
    data = write_dataset(tmp_path / "data", [(draw_number(text), label) for text, label in pairs])
    assert "66.67%" in convserve("evaluate", "numbers", data).output
    assert "007" in convserve("predict", "numbers", data / "0.png").output
