import json
from base64 import b64encode

import pytest
import requests
from PIL import ExifTags, Image

from benchmarks.samples import encode_image
from tests import drawing

LEFT = 900
TOP = 500


def make_page(text, size):
    """Return a field, and a large JPEG that holds it at (LEFT, TOP) and is stored sideways."""
    field = drawing.draw_text(text=text, size=size).convert("L")
    page = Image.new("L", (1600, 1200))
    page.paste(field, (LEFT, TOP))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return field, encode_image(page.rotate(90, expand=True), "JPEG", exif=exif, quality=95)


def post_tensor(server, model, file, **parameters):
    tensor = {"name": "a", "shape": [1], "datatype": "BYTES", "data": [b64encode(file).decode()]}
    body = {"inputs": [tensor], "parameters": parameters}
    return requests.post(f"{server.url}/v2/models/{model}/infer", json=body)


def test_crop_works_in_every_body_form(server, image):
    _, file = make_page("7", (120, 120))
    values = [LEFT, TOP, 120, 120]
    string = ",".join(map(str, values))
    region = dict(zip(("left", "top", "width", "height"), values, strict=True))
    encoded = b64encode(file).decode()
    responses = [
        image(file, params={"crop": string}),
        image({"crop": string}, files={"image": file}),
        image({"crop": json.dumps(values), "image": encoded}),
        *(image(json={"image": encoded, "crop": crop}) for crop in (string, values, region)),
    ]
    assert responses[0].json()["label"] == "7"
    assert all(response.json() == responses[0].json() for response in responses)
    assert post_tensor(server, "digits", file, crop=string).json()["outputs"][0]["data"] == ["7"]


def test_boxes_are_in_the_coordinates_of_the_original(image):
    field, file = make_page("4096", (400, 120))
    options = {"model": "numbers", "explain": "true"}
    expected = image(encode_image(field), params=options).json()
    actual = image(file, params=options | {"crop": f"{LEFT},{TOP},400,120"}).json()
    assert actual["label"] == expected["label"] == "4096"
    parts = ([*answer["characters"], answer["explanation"]] for answer in (actual, expected))
    for cropped, alone in zip(*parts, strict=True):
        offsets = {"left": LEFT, "top": TOP}
        shifted = {name: value + offsets.get(name, 0) for name, value in alone["box"].items()}
        assert cropped["box"] == pytest.approx(shifted, abs=4)


def test_crop_outside_an_image_fails_only_that_item(image, seven):
    files = [("image", seven), ("image", make_page("7", (120, 120))[1])]
    first, second = image({"crop": f"{LEFT},{TOP},120,120"}, files=files).json()["results"]
    assert (first["error"]["status"], first["error"]["code"]) == (422, "crop_outside_picture")
    assert second["label"] == "7"


@pytest.mark.parametrize("crop", ["", "1,2,3", "1,2,3,4,5", "-1,0,5,5", "0,0,0,5", "0.1,0,1,1", 7])
def test_malformed_crop_is_refused(image, seven, crop):
    problem = image(json={"image": b64encode(seven).decode(), "crop": crop}).json()
    assert (problem["code"], problem["detail"][:4]) == ("invalid_request", "crop")


def test_option_for_another_kind_of_model_is_refused(image, text, seven):
    assert "image model" in text(json={"text": "a", "crop": [0, 0, 1, 1]}).json()["detail"]
    for response in text(json={"text": "a", "format": "#"}), image(seven, params={"format": "#"}):
        assert (response.status_code, "number model" in response.json()["detail"]) == (422, True)


def test_format_reaches_the_decoder(server, image):
    file = encode_image(drawing.draw_text(text="4096", size=(400, 120)))
    for pattern, is_uncertain in ("####", False), ("###", True):
        answer = image(file, params={"model": "numbers", "format": pattern}).json()
        assert (len(answer["label"]), answer["uncertain"]) == (len(pattern), is_uncertain)
        outputs = post_tensor(server, "numbers", file, format=pattern).json()["outputs"]
        assert outputs[0]["data"] == [answer["label"]]
    unescaped = requests.post(f"{server.url}/classify/image?model=numbers&format=####", file)
    assert "%23" in unescaped.json()["detail"]
