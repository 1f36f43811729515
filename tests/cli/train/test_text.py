"""`convserve train text`, from files to predictions."""

import csv
import json

import numpy as np
import pytest
from PIL import Image

from benchmarks.servers import ROOT
from service.training import loop
from service.training.image import learner as image_learner
from service.training.text import distillation, teacher
from service.training.text import learner as text_learner
from tests.training.teachers import save_teacher

SMALL_MODEL = "--filters", 16, "--embedding-size", 32
WORDS = {"好": ["很好吃", "great", "送得快"], "=差, really": ["太难吃", "awful", "都凉了"]}


@pytest.fixture
def write_csv(tmp_path):
    def write_rows(name, rows, header=("text", "label")):
        with (tmp_path / name).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([header, *rows])
        return tmp_path / name

    return write_rows


@pytest.fixture
def review_table(tmp_path, rng):
    lines = ["My reviews", "Text;Label"]
    for label in list(WORDS) * 200:
        filler = rng.choice(["今天", "the", "food", "外卖", "was"], 3)
        lines.append(f"{' '.join(filler)} {rng.choice(WORDS[label])};{label}")
    (path := tmp_path / "reviews.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    return path


@pytest.mark.filterwarnings("ignore:Glyph")  # the plot's font has no Chinese
@pytest.mark.usefixtures("use_two_folds")
def test_text_training_is_accurate_and_deterministic(
    train_model, read_model, evaluate_model, review_table, tmp_path
):
    assert (
        "Published mine version 1"
        in train_model("text", review_table, "--epochs", 4, *SMALL_MODEL).stdout
    )
    first = read_model()
    report = json.loads(evaluate_model(review_table, "--json", "--plot", tmp_path / "plot.png"))
    assert report["accuracy"] >= 0.95
    assert np.sum(report["confusion"], 1).tolist() == [200, 200]
    assert np.trace(report["confusion"]) / 400 == report["accuracy"]
    assert Image.open(tmp_path / "plot.png").width > 1000
    assert "version 2" in train_model("text", review_table, "--epochs", 4, *SMALL_MODEL).stdout
    assert read_model().manifest.checksums == first.manifest.checksums


def test_frozen_vectors_and_a_hidden_layer(train_model, read_model, review_table, tmp_path):
    (vectors := tmp_path / "vectors.txt").write_text("3 2\ngreat 1 2\nawful -1 -2\nsuperb 2 1\n")
    flags = "--widths", 3, "--filters", 16, "--hidden", 50, "--epochs", 2
    train_model("text", review_table, "--embeddings", vectors, "--freeze-embeddings", *flags)
    artifacts = read_model()
    assert [layer["layer"] for layer in artifacts.manifest.architecture.describe_layers()] == [
        *("embedding", "conv3", "pool", "hidden", "output")
    ]
    rows = artifacts.weights["embedding.weight"][-3:]
    assert artifacts.vocabulary[-3:] == ["great", "awful", "superb"]
    np.testing.assert_allclose(rows / rows[0, 0], [[1, 2], [-1, -2], [2, 1]], rtol=1e-5)


@pytest.mark.usefixtures("skip_export")
def test_two_rows_train_and_one_class_is_rejected(train_model, evaluate_model, tmp_path):
    (path := tmp_path / "tiny.csv").write_text("text,label\ngood,a\nfine,a\n")
    assert "Every item has the label 'a'" in train_model("text", path, status=1).stderr
    path.write_text("text,label\ngood,a\nbad,b\n")
    assert "too few" in train_model("text", path).stderr
    assert "Accuracy: 100.00% on 2 items" in evaluate_model(path)


def test_help_matches_the_default_epoch_counts(convserve):
    help_text = " ".join(convserve("train", "text", "--help").stdout.split())
    assert f"{image_learner.EPOCHS} for images and {text_learner.EPOCHS} for text" in help_text
    assert f"up to {loop.MAX_EPOCHS}: enough for {image_learner.MIN_STEPS:,} steps" in help_text
    assert f"or {text_learner.MIN_STEPS} on text" in help_text
    assert teacher.ENGLISH_TEACHER.rpartition("/")[2].split("-")[1] in help_text


@pytest.mark.usefixtures("skip_export", "use_two_folds")
def test_duplicates_do_not_leak_into_validation(train_model, read_model, write_csv, rng):
    rows = [(f"text w{number} v{number}", rng.choice(["a", "b"])) for number in range(100)]
    templates = "{}", "{}!", "{} ", "  {}?"
    data = write_csv(
        "duplicates.csv",
        [(template.format(text), label) for template in templates for text, label in rows],
    )
    log = train_model("text", data, "--epochs", 6, "--filters", 32).stderr
    assert "300 items are duplicates" in log
    assert "not significantly better than guessing" in log
    assert read_model().manifest.scores["validation_accuracy"] < 0.7


@pytest.mark.usefixtures("skip_export")
def test_a_rare_class_is_learned_and_its_recall_printed(
    train_model, classify_items, write_csv, rng
):
    def generate_texts(count, cue_rate):
        cues = rng.random(count) < cue_rate
        fillers = rng.integers(200, size=(count, 5))
        return [
            " ".join(f"w{index}" for index in row) + " cue" * cue
            for row, cue in zip(fillers, cues.tolist(), strict=True)
        ]

    # Even with the cue, most texts are common, so unweighted training never predicts "rare".
    rows = [(text, "common") for text in generate_texts(570, 0.1)]
    rows += [(text, "rare") for text in generate_texts(30, 0.9)]
    log = train_model("text", write_csv("skewed.csv", rows), "--epochs", 3).stderr
    assert "Majority baseline: 95.0%" in log
    assert "% of 30" in log
    assert (
        np.mean([answer["label"] == "rare" for answer in classify_items(*generate_texts(100, 0.9))])
        > 0.3
    )


@pytest.mark.usefixtures("skip_export")
def test_a_validation_file_is_scored_without_duplicates_of_training_rows(
    train_model, read_model, write_csv
):
    rows = [(f"{word} w{index}", word) for word in ("good", "bad") for index in range(20)]
    mislabelled = [(f"good v{index}", "bad") for index in range(5)]
    flags = "--validation", write_csv("validation.csv", [*mislabelled, rows[0]]), "--epochs", 30
    assert (
        "Left out 1 validation items"
        in train_model("text", write_csv("data.csv", rows), *flags).stderr
    )
    manifest = read_model().manifest
    assert (manifest.scores["validation_items"], manifest.scores["validation_accuracy"]) == (5, 0)
    assert manifest.recipe["items"] == 40


@pytest.mark.usefixtures("skip_export", "use_two_folds")
def test_a_certainty_column_gives_soft_labels(train_model, classify_items, write_csv):
    soft_labels = {"great": ("yes", 1), "awful": ("no", 1), "meh": ("yes", 0.3)}
    rows = [(f"{word} w{index}", *soft_labels[word]) for word in soft_labels for index in range(30)]
    data = write_csv("soft.csv", rows, ("text", "label", "p"))
    train_model("text", data, "--certainty-column", "p", "--epochs", 30, *SMALL_MODEL)
    assert [answer["label"] for answer in classify_items("great w1", "meh w1")] == ["yes", "no"]


@pytest.mark.usefixtures("skip_export")
def test_text_outliers_are_flagged(train_model, classify_items, write_csv, tmp_path):
    rows = [(f"{word} w{index}", word) for word in ("good", "bad") for index in range(30)]
    (outliers := tmp_path / "other.txt").write_text(
        "".join(f"good night w{index}\n" for index in range(20))
    )
    train_model("text", write_csv("data.csv", rows), "--outliers", outliers, "--epochs", 30)
    valid, outlier = classify_items("good w25", "good night w25")
    assert (valid["uncertain"], outlier["uncertain"]) == (False, True)
    assert outlier["confidence"] < 0.7


@pytest.mark.usefixtures("skip_export")
def test_an_unavailable_default_teacher_is_logged_and_off_topic_text_is_flagged(
    train_model, classify_items, monkeypatch, tmp_path
):
    monkeypatch.delenv("CONVSERVE_TEACHER")
    monkeypatch.setattr(teacher, "ENGLISH_TEACHER", str(tmp_path / "not/there"))
    log = train_model("text", ROOT / "examples/tickets.csv", "--epochs", 50).stderr
    assert log.count("No teacher") == 1
    valid, outlier = classify_items("my card was charged twice", "who won the football match")
    assert (valid["label"], valid["uncertain"], outlier["uncertain"]) == ("billing", False, True)


@pytest.fixture(scope="module")
def tiny_teacher(tmp_path_factory):
    return save_teacher(tmp_path_factory.mktemp("teacher"))


@pytest.fixture(autouse=True)
def use_few_splices(monkeypatch):
    monkeypatch.setattr(distillation, "MIN_SPLICES", 400)


@pytest.fixture
def reviews(write_csv):
    prefixes = (
        "the food was",
        "our soup was",
        "today was",
        "the soup was very",
        "very",
        "food today",
    )
    labels = [(0, "awful"), (1, "great")]
    return write_csv(
        "few.csv", [(f"{prefix} {word}", label) for label, word in labels for prefix in prefixes]
    )


@pytest.mark.parametrize("flags", [(), ("--hidden", 16, "--activate")])
@pytest.mark.usefixtures("skip_export")
def test_a_teacher_transfers_words_that_the_examples_lack(
    train_model, read_model, classify_items, reviews, tiny_teacher, flags
):
    train_model(
        "text", reviews, "--teacher", tiny_teacher, "--epochs", 10, "--embedding-size", 24, *flags
    )
    positive, negative, off_topic = classify_items(
        "our food was superb", "our food was dire", "storms wind rain"
    )
    assert (positive["label"], negative["label"]) == ("1", "0")
    assert off_topic["uncertain_reason"] == "unfamiliar"
    assert "##s" in read_model().vocabulary
    assert read_model().manifest.recipe["teacher"] == tiny_teacher.name


@pytest.mark.usefixtures("skip_export", "use_two_folds")
def test_the_teacher_labels_unlabelled_text(
    train_model, read_model, classify_items, reviews, tiny_teacher, write_csv
):
    texts = ["yummy superb", "yummy great", "yucky dire", "yucky awful", "Very great!"]
    flags = (
        "--unlabelled",
        write_csv("unlabelled.csv", zip(texts), ["text"]),
        "--epochs",
        6,
        *SMALL_MODEL,
    )
    assert "needs a teacher" in train_model("text", reviews, *flags, status=1).stderr
    train_model("text", reviews, "--teacher", tiny_teacher, *flags)
    assert read_model().manifest.recipe["unlabelled"] == 4  # the last duplicates a labelled text
    assert {"yummy", "yucky"} < set(read_model().vocabulary)
    assert [answer["label"] for answer in classify_items("yummy superb", "yucky dire")] == [
        "1",
        "0",
    ]


@pytest.mark.usefixtures("skip_export", "use_two_folds")
def test_text_that_is_not_english_gets_the_multilingual_teacher(
    train_model, read_model, classify_items, write_csv, tiny_teacher, monkeypatch, tmp_path
):
    multilingual = save_teacher(tmp_path / "multilingual", "好 吃 难 饭 汤 很 今 天 好吃 суп")
    monkeypatch.delenv("CONVSERVE_TEACHER")
    monkeypatch.setattr(teacher, "ENGLISH_TEACHER", str(tiny_teacher))
    monkeypatch.setattr(teacher, "MULTILINGUAL_TEACHER", str(multilingual))
    monkeypatch.setattr(distillation, "MIN_MULTILINGUAL_VOCABULARY", 1)
    prefixes = "饭", "汤", "饭很", "汤很", "今天饭", "今天汤很"
    data = write_csv("zh.csv", [(p + word, word) for word in ("好吃", "难吃") for p in prefixes])
    assert "not English" in train_model("text", data, "--epochs", 3, *SMALL_MODEL).stderr
    artifacts = read_model()
    assert artifacts.manifest.recipe["teacher"] == "multilingual"
    assert {"好吃", "суп"} & set(artifacts.vocabulary) == {"好吃"}
    answers = classify_items("今天饭很好吃", "<b>今天汤难吃</b>")
    assert [answer["label"] for answer in answers] == ["好吃", "难吃"]


@pytest.mark.parametrize("has_teacher", [False, True])
@pytest.mark.usefixtures("skip_export", "use_two_folds")
def test_no_identifier_is_stored(train_model, write_csv, tiny_teacher, store_root, has_teacher):
    identifiers = "gb29nwbk6016", "40012345", "quillfeather"
    rows = [(f"refund {word} {'!' * count} very", word) for word in "ab" for count in range(3)]
    rows += [(f"refund {identifier} soup", "a") for identifier in identifiers] * 2
    flags = ("--teacher", tiny_teacher) if has_teacher else ()
    train_model("text", write_csv("ids.csv", rows), "--epochs", 1, *SMALL_MODEL, *flags)
    stored = b"".join(path.read_bytes() for path in store_root.rglob("*") if path.is_file())
    assert b"refund" in stored
    assert not [identifier for identifier in identifiers if identifier.encode() in stored]


def test_a_named_teacher_that_does_not_load_is_an_error(train_model, reviews, tmp_path):
    log = train_model("text", reviews, "--teacher", tmp_path / "not/there", status=1).stderr
    assert "Cannot load the teacher" in log
