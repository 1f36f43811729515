"""A photo model behind a real server."""

import numpy as np
import pytest
import requests
from PIL import ExifTags, Image

from benchmarks.photo_samples import BACKBONE_SIDE, COLOURS, make_photo
from benchmarks.samples import encode_image
from benchmarks.servers import Replica
from service.local import Classifier
from service.store.version import read_artifacts


@pytest.fixture(scope="module")
def photo_server(photo_store):
    with Replica(store=photo_store.root) as replica:
        yield replica


@pytest.fixture(scope="module")
def classify(photo_server):
    def post_image(file, **options):
        url = f"{photo_server.url}/classify/image"
        return requests.post(url, file, params={"model": "colours", **options}).json()

    return post_image


def test_a_request_a_batch_and_the_library_agree(classify, photo_server, photo_store, rng):
    files = [encode_image(make_photo(rng, x, (1600, 1200)), "JPEG") for x in COLOURS.values()]
    answers = [classify(file) for file in files]
    assert [answer["label"] for answer in answers] == list(COLOURS)
    url = f"{photo_server.url}/classify/image?model=colours"
    batch = requests.post(url, files=[("image", file) for file in files]).json()["results"]
    local = Classifier("colours", store=photo_store.root).classify_all(files)
    for answer, *others in zip(answers, batch, local, strict=True):
        for other in others:
            assert other["probabilities"] == pytest.approx(answer["probabilities"], abs=1e-5)


@pytest.mark.parametrize(
    ("mode", "image_format"), [("CMYK", "JPEG"), ("RGBA", "PNG"), ("P", "GIF")]
)
def test_colour_modes_are_converted(classify, rng, mode, image_format):
    photo = make_photo(rng, COLOURS["green"]).convert(mode)
    assert classify(encode_image(photo, image_format))["label"] == "green"


def test_a_grey_image_equals_its_rgb_copy(classify, rng):
    grey = make_photo(rng, COLOURS["red"]).convert("L")
    assert classify(encode_image(grey)) == classify(encode_image(grey.convert("RGB")))


def test_a_blank_image_is_refused_and_noise_is_flagged(classify, rng):
    assert classify(encode_image(Image.new("L", (99, 99), 255)))["code"] == "blank_picture"
    noise = Image.fromarray(rng.choice(np.uint8([0, 255]), (BACKBONE_SIDE, BACKBONE_SIDE, 3)))
    assert classify(encode_image(noise))["uncertain"]


def test_stages_match_the_layer_table(classify, photo_server, rng):
    layers = requests.get(f"{photo_server.url}/models/colours").json()["layers"]
    answer = classify(encode_image(make_photo(rng, COLOURS["red"])), feature_maps=True)
    shapes = {item["layer"]: list(np.shape(item["values"])) for item in answer["feature_maps"]}
    assert shapes == {layer["layer"]: layer["shape"] for layer in layers}
    # Two 3x3 convolutions, at strides 2 and 1; squeeze-and-excitation sees the whole image.
    fields = {layer["layer"]: layer["receptive_field"] for layer in layers}
    assert (fields["stage1"], fields["stage5"]) == (7, BACKBONE_SIDE)


def test_the_activation_map_covers_the_upright_photo(classify, photo_store, rng):
    photo = make_photo(rng, COLOURS["red"])
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    answer = classify(encode_image(photo.rotate(90, expand=True), exif=exif), explain=True)
    assert answer["explanation"]["box"] == {"left": 0, "top": 0, "width": 96, "height": 72}
    (stage,) = classify(encode_image(photo), feature_maps="stage5")["feature_maps"]
    artifacts = read_artifacts(photo_store.locate_version("colours"))
    weights = artifacts.weights["head.output.weight"]  # the classes' weights sum to 0
    expected = np.tensordot(weights[artifacts.manifest.labels.index("red")], stage["values"], 1)
    saliency = np.array(answer["explanation"]["saliency"])
    assert np.corrcoef(saliency.ravel(), expected.ravel())[0, 1] > 0.9999
    first, *others = np.log(list(answer["probabilities"].values()))
    assert saliency.mean() == pytest.approx(first - np.mean(others), abs=0.02)


def test_crop_selects_the_subject(classify, rng):
    halves = [make_photo(rng, COLOURS[label], (320, 480)) for label in ("red", "blue")]
    file = encode_image(Image.fromarray(np.hstack(halves)), "JPEG")
    answer = classify(file, crop="320,0,320,480", explain=True)
    assert answer["label"] == "blue"
    assert answer["explanation"]["box"] == {"left": 320, "top": 0, "width": 320, "height": 480}
