"""`convserve train image` on photos: the choice of network, and loading a backbone."""

import shutil

import numpy as np
import pytest
from huggingface_hub import constants
from PIL import Image, ImageDraw

from benchmarks.photo_samples import COLOURS, make_photo, save_backbone, save_photos
from benchmarks.samples import encode_image
from service.datasets.images import ImageExample
from service.training.image.preprocessing_choice import choose_preprocessing
from service.training.image.pretrained import DEFAULT_BACKBONE, REVISIONS
from tests.drawing import draw_text, simulate_photo


def draw_object(rng, label):
    """A solid object with a dark vein, on a plain background."""
    image = Image.new("RGB", (120, 120), "white")
    draw = ImageDraw.Draw(image)
    draw.circle(rng.integers(55, 65, 2).tolist(), 50, (190, 240, 150))
    draw.line((60, 30, 60, 90) if label == "red" else (30, 60, 90, 60), "black", 5)
    return image


def draw_sign(rng, label):
    return simulate_photo(draw_text(text=label[0].upper(), size=(150, 120), height=70))


@pytest.mark.parametrize(
    ("draw_image", "backbone", "expected_kind"),
    [
        (lambda rng, label: make_photo(rng, COLOURS[label]), None, None),
        (lambda rng, label: make_photo(rng, COLOURS[label]).convert("L"), None, None),
        (draw_object, None, None),
        (lambda rng, label: make_photo(rng, COLOURS[label]), "none", "resize"),
        (lambda rng, label: make_photo(rng, COLOURS[label], (32, 32)), None, "resize"),
        (draw_sign, None, "sign"),
        (draw_sign, "resnet18", None),
    ],
)
def test_only_photos_get_a_backbone_by_default(draw_image, backbone, expected_kind, rng):
    labels = ["red", "green"] * 4
    examples = [ImageExample(np.asarray(draw_image(rng, label)), label, "") for label in labels]
    spec, _, _ = choose_preprocessing(examples, "auto", backbone, rng)
    assert (spec and spec.kind) == expected_kind


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """An empty Hugging Face cache, with the hub offline."""
    monkeypatch.delenv("CONVSERVE_BACKBONE")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "hub"


@pytest.mark.usefixtures("hub_cache")
def test_a_failed_download_stops_the_run(train_model, store_root, tmp_path, rng):
    log = train_model("image", save_photos(tmp_path / "data", rng, 2), status=1).stderr
    assert "--backbone none" in log
    assert not (store_root / "mine").exists()


def test_the_cached_default_is_used_at_its_pinned_revision(
    train_model, read_model, classify_items, hub_cache, photo_store, tmp_path, rng
):
    repository = DEFAULT_BACKBONE
    revision = REVISIONS[repository]
    snapshot = hub_cache / f"models--{repository.replace('/', '--')}/snapshots" / revision
    shutil.copytree(photo_store.root.parent / "backbone", snapshot)
    data = save_photos(tmp_path / "data", rng)
    outliers = shutil.move(data / "blue", tmp_path)
    (data / "red/0.jpg").rename(data / "green/mislabelled.jpg")
    log = train_model("image", data, "--outliers", outliers).stderr
    assert "as the images are photos" in log
    assert "mislabelled.jpg" in log
    assert read_model().manifest.recipe["revision"] == revision
    answers = classify_items(*(encode_image(make_photo(rng, x)) for x in COLOURS.values()))
    assert [answer["label"] for answer in answers[:2]] == ["red", "green"]
    assert answers[2]["uncertain"]


def test_another_architecture_runs_in_floats(
    train_model, read_model, classify_items, tmp_path, rng
):
    backbone = save_backbone(tmp_path / "resnet", "test_resnet")
    train_model("image", save_photos(tmp_path / "data", rng), "--backbone", backbone)
    assert not read_model().manifest.architecture.quantised
    assert classify_items(encode_image(make_photo(rng, COLOURS["blue"])))[0]["label"] == "blue"


@pytest.mark.parametrize(
    "flags", [["--backbone", "no_such_network"], ["--backbone", "x", "--preprocessing", "sign"]]
)
def test_invalid_backbone_flags_are_refused(train_model, flags, tmp_path, rng):
    data = save_photos(tmp_path / "data", rng, 1)
    assert "`--backbone none`" in train_model("image", data, *flags, status=1).stderr
