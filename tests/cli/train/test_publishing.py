import csv
import shutil

import numpy as np
import pytest
from PIL import Image

from service.store.catalog import Store
from service.training import splits

pytestmark = pytest.mark.usefixtures("skip_export", "use_two_folds")
WORDS = {"billing": ["invoice", "refund", "charge"], "delivery": ["parcel", "courier", "late"]}
MISLABELLED = "=parcel courier late"


@pytest.fixture
def tickets(tmp_path, rng):
    """Line 2 is mislabelled, and line 3 is a copy of line 4 with another label."""
    rows = [
        (MISLABELLED, "billing"),
        ("Invoice, refund!", "delivery"),
        ("invoice refund", "billing"),
    ]
    for label, words in WORDS.items():
        rows += [(" ".join(rng.choice(words, 6)), label) for _ in range(40)]
    with (path := tmp_path / "tickets.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    return path


def read_report(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("max_cross_validated_items", [10, 3_000])
def test_the_report_lists_label_errors_first(
    train_model, tickets, tmp_path, store_root, monkeypatch, max_cross_validated_items
):
    monkeypatch.setattr(splits, "MAX_CROSS_VALIDATED_ITEMS", max_cross_validated_items)
    flags = "--epochs", 20, "--filters", 16, "--report", tmp_path / "r.csv"
    stderr = train_model("text", tickets, *flags).stderr
    assert f"line 2 ({MISLABELLED!r}) is labelled 'billing', but predicted 'delivery'" in stderr
    assert f"is labelled 'delivery', unlike its copy {tickets}, line 4" in stderr
    assert "min_confidence  answered  accuracy" in stderr
    rows = read_report(tmp_path / "r.csv")
    assert len(rows) == 83
    assert {row["item"]: (row["text"], row["conflicts_with"]) for row in rows[:2]} == {
        f"{tickets}, line 2": (f"'{MISLABELLED}", ""),
        f"{tickets}, line 3": ("Invoice, refund!", f"{tickets}, line 4"),
    }
    stored = b"".join(path.read_bytes() for path in store_root.glob("mine/1/*"))
    assert b"parcel courier late" not in stored


def test_a_mislabelled_copy_of_an_image_is_reported_first(train_model, tmp_path, rng):
    for label, level in ("dark", 0), ("light", 190):
        (directory := tmp_path / "data" / label).mkdir(parents=True)
        for index in range(12):
            pixels = rng.integers(level, level + 60, (16, 16), np.uint8)
            Image.fromarray(pixels).save(directory / f"{index}.png")
    copy = shutil.copy(original := tmp_path / "data/dark/0.png", directory / "copy.png")
    flags = "--preprocessing", "resize", "--epochs", 20, "--report", tmp_path / "r.csv"
    assert f"{copy} is labelled 'light'" in train_model("image", directory.parent, *flags).stderr
    first, *_ = read_report(tmp_path / "r.csv")
    assert (first["item"], first["conflicts_with"]) == (str(copy), str(original))


def test_a_first_version_at_chance_level_is_inactive(train_model, tmp_path, store_root):
    # Each pair of copies has both labels, so exactly half of the predictions are correct.
    rows = [f"word{index // 2},{'ab'[index % 2]}" for index in range(40)]
    (tmp_path / "data.csv").write_text("\n".join(["text,label", *rows]))
    stderr = train_model("text", tmp_path / "data.csv", "--epochs", 1).stderr
    assert "not significantly better than guessing" in stderr
    assert "To check it: convserve evaluate mine DATA --version 1" in stderr
    assert Store(store_root).list_candidates("mine") == []


@pytest.mark.parametrize(
    ("name", "report", "message"),
    [
        ("digits", "r.csv", "digits classifies images"),
        ("my model", "r.csv", "Invalid model name"),
        ("a-file", "r.csv", "a-file"),
        ("mine", "store/r.csv", "inside --store"),
        ("mine", "data.csv", "not be an input"),
        ("mine", "missing/r.csv", "No such file"),
    ],
)
def test_the_destination_is_checked_before_the_data_is_read(
    convserve, tmp_path, name, report, message
):
    (tmp_path / "data.csv").touch()
    (store := tmp_path / "store").mkdir()
    (store / "a-file").touch()
    flags = "--name", name, "--store", store, "--report", tmp_path / report
    assert message in convserve("train", "text", tmp_path / "data.csv", *flags, status=1).stderr
    assert list(store.iterdir()) == [store / "a-file"]
