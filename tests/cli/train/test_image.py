"""`convserve train image`, from files to predictions."""

import gzip
import json
import struct

import numpy as np
import pytest
from PIL import Image, ImageDraw

from benchmarks.samples import encode_image
from tests.drawing import draw_mask, draw_text, simulate_photo


def save_image(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


@pytest.mark.usefixtures("use_two_folds")
def test_colour_images_are_resized_in_rgb(train_model, read_model, evaluate_model, tmp_path, rng):
    data = tmp_path / "fruit"
    for index, colour in enumerate(["red", "green"] * 10):
        image = Image.new("RGB", (50, 40), "white")
        ImageDraw.Draw(image).circle(rng.integers(10, 30, 2).tolist(), 15, colour)
        save_image(image, data / colour / f"{index}.JPG")
    (data / "red/.DS_Store").write_bytes(b"\0")
    (data / "red/truncated.png").write_bytes(b"\x89PNG")
    log = train_model("image", data, "--epochs", 30).stderr
    assert log.count("Skipped") == 1
    assert "truncated.png: " in log
    manifest = read_model().manifest
    assert (manifest.preprocessing.kind, manifest.architecture.channels) == ("resize", 3)
    assert json.loads(evaluate_model(data, "--json"))["accuracy"] >= 0.85


def test_characters_in_idx_files_are_segmented(
    train_model, read_model, evaluate_model, tmp_path, rng
):
    (data := tmp_path / "idx").mkdir()
    labels = np.tile(np.uint8([0, 1]), 16)
    pixels = np.stack(
        [draw_mask("AX"[label], (28, 28), 22, tuple(rng.uniform(12, 16, 2))) for label in labels]
    )
    for name, array in ("images-idx3", pixels), ("labels-idx1", labels):
        header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        (data / f"train-{name}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))
    train_model("image", data, "--epochs", 40, "--pooling", "sum")
    assert read_model().manifest.preprocessing.kind == "sign"
    for label, letter in enumerate("AX"):
        photo = simulate_photo(draw_text(text=letter, size=(300, 200)))
        save_image(photo, tmp_path / f"photos/{label}/photo.jpg")
    assert json.loads(evaluate_model(tmp_path / "photos", "--json"))["confusion"] == [
        [1, 0],
        [0, 1],
    ]


@pytest.mark.usefixtures("skip_export", "use_two_folds")
def test_outline_shapes_select_ink(train_model, read_model, classify_items, tmp_path, rng):
    def draw_shape(name):
        image = Image.new("L", (90, 90), 255)
        x, y = rng.integers(5, 25, 2).tolist()
        getattr(ImageDraw.Draw(image), name)((x, y, x + 60, y + rng.integers(50, 60)), None, 0, 3)
        return image

    for index, name in enumerate(["rectangle", "ellipse"] * 10):
        save_image(draw_shape(name), tmp_path / f"shapes/{name}/{index}.png")
    train_model("image", tmp_path / "shapes", "--epochs", 30)
    assert read_model().manifest.preprocessing.kind == "ink"
    assert classify_items(encode_image(draw_shape("rectangle")))[0]["label"] == "rectangle"


def draw_stripes(rng, slope):
    y, x = np.mgrid[:32, :32]
    wave = np.sin((x + slope * y) * rng.uniform(0.7, 1.1) + rng.uniform(0, 7))
    return Image.fromarray(np.uint8(128 + 70 * wave + rng.normal(0, 10, wave.shape)))


@pytest.mark.usefixtures("skip_export")
def test_oriented_textures_are_learned_and_new_textures_are_flagged(
    train_model, classify_items, tmp_path, rng
):
    data = tmp_path / "stripes"
    for index, slope in enumerate([1, -1] * 15):
        save_image(draw_stripes(rng, slope), data / f"{slope}/{index}.png")
    Image.open(data / "1/0.png").save(data / "1/duplicate.jpg", quality=100)
    assert "1 items are duplicates" in train_model("image", data, "--epochs", 30).stderr
    slopes = [1, -1] * 20
    valid = classify_items(*(encode_image(draw_stripes(rng, slope)) for slope in slopes))
    assert np.mean(np.equal([int(answer["label"]) for answer in valid], slopes)) >= 0.9
    assert np.mean([answer["uncertain"] for answer in valid]) < 0.4
    unseen = classify_items(*(encode_image(draw_stripes(rng, 0)) for _ in range(20)))
    assert np.mean([answer.get("uncertain_reason") == "unfamiliar" for answer in unseen]) >= 0.9


@pytest.mark.usefixtures("skip_export")
def test_image_outliers_get_low_confidence(train_model, classify_items, tmp_path, rng):
    for index, letter in enumerate("AXH" * 10):
        image = draw_text(text=letter, size=(64, 64), height=40, at=(32, 32))
        path = tmp_path / ("other" if letter == "H" else f"letters/{letter}") / f"{index}.png"
        save_image(image.rotate(rng.uniform(-15, 15), fillcolor="white"), path)
    flags = "--outliers", tmp_path / "other", "--preprocessing", "ink", "--epochs", 60
    train_model("image", tmp_path / "letters", *flags)
    valid, outlier = classify_items(*(encode_image(draw_text(text=letter)) for letter in "AH"))
    assert (valid["label"], valid["uncertain"]) == ("A", False)
    assert outlier["uncertain_reason"] == "low_confidence"
