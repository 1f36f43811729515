"""How the playground renders a prediction."""

import json
import re
import subprocess

import pytest
import torch
from playwright.sync_api import expect

from benchmarks.photo_samples import COLOURS, make_photo
from benchmarks.samples import encode_image
from benchmarks.servers import Replica
from service.export.publish import TrainingResult, publish_model
from service.models.sliding_lenet.config import SlidingLeNetConfig
from service.preprocessing.specs import LineSpec
from service.store.version import Manifest
from tests.browser.actions import (
    click_example,
    drag_mouse,
    draw_seven,
    enter_text,
    locate_layer,
    paste_file,
    upload_file,
    wait_for_prediction,
)


def test_drawn_digit_is_classified_and_layers_are_inspectable(page):
    draw_seven(page)
    expect(page.locator("#label")).to_have_text("7")
    expect(page.locator(".layer")).to_have_count(9)
    expect(locate_layer(page, "output").locator(".class")).to_have_text(list("0123456789"))
    locate_layer(page, "conv2").locator(".map").first.hover()
    inspector = page.locator("#inspector")
    expect(inspector).to_contain_text("14 × 14 input pixels")
    expect(inspector).to_contain_text("(14 + 2·0 − 5) ÷ 1 + 1 = 10")
    expect(inspector).to_contain_text("k the kernel size")
    expect(inspector).to_contain_text("2,416 weights are shared")
    locate_layer(page, "conv1").locator(".maps").focus()
    page.keyboard.press("ArrowRight")
    expect(inspector).to_contain_text("conv1[0, 14, 15]")

    locate_layer(page, "output").locator(".map").nth(7).click()  # pins it
    locate_layer(page, "fc2").locator(".map").hover()
    expect(inspector).to_contain_text("output[“7”]")
    page.click("#unpin")
    locate_layer(page, "fc2").locator(".map").hover()
    expect(inspector).to_contain_text("fc2[")


def test_copied_curl_command_reproduces_prediction_in_empty_directory(page, seven, tmp_path):
    page.context.grant_permissions(["clipboard-read"])
    for provide_input in (
        lambda: draw_seven(page),
        lambda: paste_file(
            page, seven + bytes(200_000)
        ),  # exceeds the displayed command's length limit
        lambda: enter_text(page, "sentiment", 'It\'s "fine", $HOME `pwd`\nreally!'),
    ):
        provide_input()
        wait_for_prediction(page)
        page.click("#copy")
        expect(page.locator("#copy-status")).to_have_text("Copied.")
        command = page.evaluate("navigator.clipboard.readText()").encode()
        process = subprocess.run("sh", input=command, cwd=tmp_path, capture_output=True, check=True)
        prediction = json.loads(process.stdout)
        expected = f"{prediction['label']} {prediction['confidence']:.1%} · {prediction['model']}"
        expect(page.locator("#summary")).to_contain_text(expected)


def test_text_attribution_is_highlighted_and_markup_is_escaped(page):
    enter_text(page, "sentiment", "😀 <img src=x> a wonderful film")
    expect(page.locator("#label")).to_have_text("positive")
    expect(page.locator("#attribution mark", has_text="wonderful")).to_have_text("wonderful")
    expect(page.locator("#attribution .sentence")).to_have_text("😀 <img src=x> a wonderful film")
    page.select_option("#model", "hidden")
    expect(page.locator("#label")).to_contain_text("<b>")
    expect(page.locator("main img, main b")).to_have_count(0)


def test_phrases_do_not_overlap_and_long_text_omits_layers(page):
    enter_text(page, "sentiment", "I hate it")
    expect(page.locator("#attribution h3")).to_have_text("Most influential phrases")
    (phrase,) = page.locator(".phrases li", has_text="hate").all_inner_texts()
    assert phrase.startswith("+")
    expect(page.locator("#too-long")).to_be_hidden()
    page.fill("#text", "I hate it. " * 100)
    expect(page.locator("#too-long")).to_be_visible()
    expect(page.locator("#label")).to_have_text("negative")
    for phrase in page.locator(".phrases li").all_inner_texts():
        assert float(phrase[1:].split()[0]) > 0


def test_color_of_single_cell_layer_follows_its_value(page):
    colors = set()
    for text in "good", "very bad movie !":
        enter_text(page, "gated", text)
        expect(page.locator("#attribution .sentence")).to_have_text(text)
        canvas = locate_layer(page, "gate").locator("canvas")
        colors.add(canvas.evaluate("(canvas) => canvas.toDataURL()"))
    assert len(colors) == 2


def test_examples_are_classified_correctly(page):
    for title in "7", "3", "5 on paper":
        click_example(page, title)
        expect(page.locator("#label")).to_have_text(title[0])
        expect(page.locator("#uncertain")).to_be_hidden()
    page.select_option("#model", "sentiment")
    for title, label in ("A warm and funny film.", "pos"), ("Not worth the long wait.", "neg"):
        click_example(page, title)
        expect(page.locator("#text")).to_have_value(title)
        expect(page.locator("#label")).to_contain_text(label)
    page.select_option("#model", "hidden")  # no example matches its labels
    expect(page.locator("#label")).to_contain_text("<b>")
    expect(page.locator("#examples")).to_be_hidden()


def test_uncertain_reason_is_shown_even_if_unknown(page):
    enter_text(page, "sentiment", "这部电影很好")
    expect(page.locator("#uncertain")).to_contain_text("outside the model's vocabulary")

    def inject_unknown_reason(route):
        route.fulfill(json={**route.fetch().json(), "uncertain_reason": "new_reason"})

    page.route("**/classify/*", inject_unknown_reason)
    page.fill("#text", "很好")
    expect(page.locator("#uncertain")).to_contain_text("new_reason")


def test_photo_model_shows_activation_map_and_stages(open_page, photo_store, rng):
    photo = make_photo(rng, COLOURS["red"], (200, 100))
    photo.paste(make_photo(rng, COLOURS["green"], (100, 100)), (100, 0))
    with Replica(store=photo_store.root) as replica:
        page = open_page(replica.url)
        page.select_option("#model", "colours")
        upload_file(page, encode_image(photo, "JPEG"))
        overlay = page.locator(".overlay canvas")
        expect(overlay).to_have_js_property("height", 320)  # the photo's aspect ratio
        drag_mouse(page, (0.5, 0.1), (1.1, 0.9))
        expect(overlay).not_to_have_js_property("height", 320)
        expect(page.locator("#label")).to_have_text("green")

        first_stage = locate_layer(page, "stage1")
        expect(first_stage.locator(".map")).to_have_count(0)
        first_stage.get_by_role("button", name="Show feature maps").click()
        first_stage.locator(".map").first.click()
        expect(page.locator("#inspector")).to_contain_text(re.compile(r"stage1.*input pixels"))

        upload_file(page, encode_image(photo, "TIFF"))  # the browser cannot decode it
        expect(page.locator("#no-preview")).to_be_visible()
        expect(overlay).to_have_js_property("height", 640)


def test_format_is_sent_only_to_line_model(page):
    expect(page.locator("#pad")).to_be_visible()
    expect(page.locator("#format")).to_be_hidden()
    page.select_option("#model", "numbers")
    click_example(page, "3.75")
    page.fill("#format", "#+.##")
    expect(page.locator("#curl")).to_contain_text("format=%23%2B.%23%23")
    expect(page.locator("#label")).to_have_text("3.75")
    page.fill("#format", "digits")
    expect(page.locator("#message")).to_contain_text("The format is not valid")
    page.select_option("#model", "digits")
    wait_for_prediction(page)


def test_empty_reading_has_headline(page, image, seven):
    answer = image(seven, params={"model": "numbers", "explain": "true"}).json()
    answer.update(label="", probabilities={"": 0}, characters=[])  # as for an image of letters
    page.route("**/classify/*", lambda route: route.fulfill(json=answer))
    page.select_option("#model", "numbers")
    click_example(page, "2048")
    expect(page.locator("#label")).to_have_text("No number")


@pytest.fixture
def line_model_server(store):
    """A server whose `numbers` model predicts "4" for any input."""
    labels = list("_0123456789.,-?")
    config = SlidingLeNetConfig(classes=len(labels), filters=(2,) * 6)
    module = config.build_module().eval()
    module.output.weight.data.zero_()
    module.output.bias.data = 20.0 * torch.eye(len(labels))[labels.index("4")]
    manifest = Manifest(architecture=config, labels=labels, preprocessing=LineSpec())
    publish_model(store, "numbers", TrainingResult(module, manifest, []))
    with Replica(store=store.root) as replica:
        yield replica


def test_line_model_uses_wide_pad_with_character_boxes(open_page, line_model_server):
    page = open_page(line_model_server.url)
    click_example(page, "42")
    page.get_by_role("button", name="Read it with “numbers”").click()
    expect(page.locator("#summary")).to_contain_text("4 100.0% · numbers")
    expect(page.locator("#boxes .outline")).to_have_attribute("data-label", "4")
    pad, box = (page.locator(selector).bounding_box() for selector in ("#pad", "#boxes .outline"))
    assert pad["width"] > 2 * pad["height"]
    for start, length in ("x", "width"), ("y", "height"):  # the writing is in the middle half
        assert pad[length] / 4 < box[start] - pad[start] < pad[length] * 3 / 4 - box[length]
    locate_layer(page, "output").locator(".map").nth(5).click(position={"x": 1, "y": 1})
    expect(page.locator("#inspector")).to_contain_text("output[“4”, 0, 0] = 20.000")
    page.click("#clear")
    expect(page.locator("#boxes .outline")).to_have_count(0)
