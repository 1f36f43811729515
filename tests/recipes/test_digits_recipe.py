import numpy as np
from click.testing import CliRunner

from benchmarks.samples import encode_image
from recipes.digits.__main__ import main
from recipes.digits.glyphs import GlyphSampler
from recipes.digits.scene_spec import sample_scene_spec
from recipes.digits.scenes import render_scene
from recipes.digits.signs import NO_DIGIT, SignSampler
from service.local import Classifier
from service.preprocessing.segmentation import unet
from tests.drawing import draw_mask


def get_confident_digit(result):
    if isinstance(result, dict) and not result["uncertain"]:
        return int(result["label"])
    return NO_DIGIT


def test_scene_labels_agree_with_the_shipped_model(data_directory, rng):
    signs = SignSampler(GlyphSampler(data_directory, rng), data_directory)
    specs = [sample_scene_spec(rng, 0.1, 0.1) for _ in range(150)]
    scenes = [render_scene(signs, spec, (64, 64), 0.6) for spec in specs]
    results = Classifier("digits").classify_all(encode_image(scene.pixels) for scene in scenes)
    actual = [get_confident_digit(result) for result in results]
    expected = [NO_DIGIT if scene.has_neighbour else scene.digit for scene in scenes]
    assert np.mean(np.equal(actual, expected)) > 0.8
    assert all(scene.leading_strokes.any() == scene.has_neighbour for scene in scenes)


def test_recipe_trains_a_unet_and_publishes_a_model(data_directory, digit_images, monkeypatch):
    unet_path = data_directory / "unet.onnx"
    store_directory = data_directory / "store"
    arguments = [data_directory, store_directory, "--fonts", data_directory, "--unet", unet_path]
    arguments += ["--unet-scenes", 60, "--unet-epochs", 4, "--scenes", 6, "--steps", 60]
    invocation = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert invocation.exit_code == 0, invocation.output

    monkeypatch.setattr(unet, "SIGN_GRAPH", unet_path)
    expected_strokes = np.asarray(draw_mask("6", (64, 64), 48))
    actual_strokes, _ = unet.segment_sign(255 - expected_strokes, 64)
    # Across seeds, the correlation is within 0.1 of 0 before training, and 0.35 to 0.65 after.
    assert np.corrcoef(actual_strokes.ravel(), expected_strokes.ravel())[0, 1] > 0.2

    classifier = Classifier("digits", store=store_directory)
    results = [classifier.classify(encode_image(image)) for image in digit_images]
    assert {result["version"] for result in results} == {3}
    is_correct = [result["label"] == str(digit) for digit, result in enumerate(results)]
    assert np.mean(is_correct) >= 0.7  # one of the ten digits is held out for validation
