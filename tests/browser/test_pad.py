"""Strokes, photos and other files on the pad, with a mouse and on a phone."""

import io
import re

import pytest
from PIL import ExifTags, Image, ImageOps
from playwright.sync_api import expect

from benchmarks.samples import encode_image
from tests.browser.actions import (
    click_example,
    drag_mouse,
    draw_seven,
    get_pad_color,
    get_pad_point,
    locate_layer,
    upload_file,
    wait_for_prediction,
)
from tests.drawing import draw_mask, draw_text, simulate_photo

WHITE = [255, 255, 255]
PHOTO = encode_image(simulate_photo(draw_text()), "JPEG")


def test_click_draws_dot_without_error(page):
    page.locator("#pad").click()
    assert max(get_pad_color(page, 0.5, 0.5)) < 60
    page.wait_for_selector("[data-status=succeeded], [data-status=failed]")
    expect(page.locator("#message.error")).to_have_count(0)


def test_slow_image_decode_does_not_overwrite_newer_input(page):
    page.evaluate(
        """() => {
            const decode = createImageBitmap;
            window.decodes = [];
            window.createImageBitmap = (file) => new Promise((resolve) => decodes.push(async () => {
                resolve(await decode(file));
                await new Promise(requestAnimationFrame);
            }));
        }"""
    )
    red = encode_image(Image.new("RGB", (64, 64), "red"), "PNG")
    upload_file(page, red)
    page.wait_for_function("() => decodes.length === 1")
    page.click("#clear")
    page.evaluate("decodes[0]()")
    assert get_pad_color(page, 0.1, 0.1) == WHITE
    upload_file(page, red)
    page.wait_for_function("() => decodes.length === 2")
    upload_file(page, encode_image(draw_text(paper=(200, 255, 200)), "PNG"))
    page.wait_for_function("() => decodes.length === 3")
    page.evaluate("decodes[2]().then(decodes[1])")
    assert get_pad_color(page, 0.1, 0.1) == [200, 255, 200]
    expect(page.locator("#label")).to_have_text("6")


def test_non_image_files_show_error(page, tmp_path):
    (tmp_path / "directory").mkdir()
    contents = {"a.json": '{"model": "max"}', "a.rtf": r"{\rtf1 a}", "a.log": "level=info up!"}
    for name, content in contents.items():
        (tmp_path / name).write_text(content)
    expect(page.locator("#pad")).to_be_visible()
    devtools = page.context.new_cdp_session(page)
    for path in tmp_path.iterdir():
        data = {"items": [], "files": [str(path)], "dragOperationsMask": 1}
        for step in "dragEnter", "dragOver", "drop":
            event = {"type": step, "data": data, **get_pad_point(page, 0.5, 0.5)}
            devtools.send("Input.dispatchDragEvent", event)
        expect(page.locator("#message")).to_contain_text("not an image")
        page.click("#clear")
        expect(page.locator("#message")).to_contain_text("as you draw")
    upload_file(page, b"%PDF\xff")
    expect(page.locator("#message")).to_contain_text("PDF")


def test_tiff_and_transparent_image_have_preview(page):
    upload_file(page, encode_image(draw_text(), "TIFF"))
    expect(page.locator("#no-preview")).to_be_visible()
    assert len({tuple(get_pad_color(page, x / 10, 0.6)) for x in range(1, 9)}) > 1
    upload_file(
        page, encode_image(Image.merge("LA", [Image.new("L", (120, 120), 255), draw_mask()]), "PNG")
    )
    expect(page.locator("#no-preview")).to_be_hidden()
    expect(page.locator("#label")).to_have_text("6")
    page.wait_for_function("() => pad.getContext('2d').getImageData(9, 9, 1, 1).data[0] < 200")


@pytest.mark.parametrize("image_format", ["WEBP", "PNG", "JPEG"])
def test_preview_follows_exif_orientation(page, image_format):
    image = Image.new("RGB", (80, 40), "blue")
    image.paste("red", (0, 0, 40, 20))
    for orientation in range(2, 9) if image_format == "WEBP" else [6]:
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        image.save(file := io.BytesIO(), image_format, exif=exif)
        upright = ImageOps.exif_transpose(Image.open(file))
        upload_file(page, file.getvalue())
        expect(page.locator("#pad-hint")).to_contain_text("Drag to crop")
        for x, y in (0.4, 0.4), (0.6, 0.4), (0.4, 0.6), (0.6, 0.6):
            expected = upright.getpixel((x * upright.width, y * upright.height))
            assert get_pad_color(page, x, y) == pytest.approx(expected, abs=60)
        is_padded_horizontally = get_pad_color(page, 0.1, 0.5) == WHITE
        assert is_padded_horizontally == (upright.width < upright.height)
        page.click("#clear")


def test_drag_crops_photo_and_click_does_not_erase_it(page):
    image = draw_text(text="6", size=(400, 400), at=(100, 200))
    image.paste(draw_text(text="3"), (240, 140))
    upload_file(page, encode_image(image, "PNG"))
    expect(page.locator("#pad-hint")).to_contain_text("Drag to crop")
    page.locator("#pad").click()
    expect(page.locator("#crop .outline")).to_have_count(0)
    drag_mouse(page, (0.5, 0.25), (1.1, 0.75))  # ends outside the image
    expect(page.locator("#curl")).to_contain_text(re.compile(r"crop=(199|20[01])%2C(99|10[01])%2C"))
    expect(page.locator("#label")).to_have_text("3")
    drag_mouse(page, (0.5, 0.75), (0.02, 0.25))
    expect(page.locator("#label")).to_have_text("6")
    page.locator("#pad").click()
    expect(page.locator("#crop .outline")).to_be_visible()
    page.click("#reset-crop")
    expect(page.locator("#curl")).not_to_contain_text("crop=")
    expect(page.locator("#crop .outline")).to_have_count(0)


@pytest.fixture
def phone(open_page, server):
    page = open_page(
        server.url, viewport={"width": 320, "height": 568}, is_mobile=True, has_touch=True
    )
    expect(page.locator("#examples")).to_be_visible()
    return page


def dispatch_touches(page, *steps):
    """Each step is an event name, then each touch point as fractions of the pad's size."""
    devtools = page.context.new_cdp_session(page)
    box = page.locator("#pad").bounding_box()
    for name, *touch_points in steps:
        points = [
            {"id": index, "x": box["x"] + x * box["width"], "y": box["y"] + y * box["height"]}
            for index, (x, y) in enumerate(touch_points)
        ]
        devtools.send("Input.dispatchTouchEvent", {"type": f"touch{name}", "touchPoints": points})


def test_second_touch_is_ignored_and_prediction_is_in_viewport(phone):
    dispatch_touches(
        phone,
        ("Start", (0.2, 0.2)),
        ("Start", (0.2, 0.2), (0.8, 0.2)),
        ("Move", (0.2, 0.8), (0.8, 0.8)),
        ("End",),
    )
    wait_for_prediction(phone)
    assert max(get_pad_color(phone, 0.2, 0.5)) < 60
    assert [get_pad_color(phone, *point) for point in [(0.5, 0.2), (0.5, 0.8), (0.8, 0.5)]] == [
        WHITE
    ] * 3
    expect(phone.locator("#summary")).to_be_in_viewport(ratio=1)


def test_touch_draws_after_bad_file_and_crops_photo(phone):
    diagonal_drag = ("Start", (0.1, 0.1)), ("Move", (0.5, 0.5)), ("Move", (0.9, 0.9)), ("End",)
    upload_file(phone, b"%PDF\xff")
    expect(phone.locator("#message")).to_have_text("The file is a PDF. Choose a JPEG or PNG image.")
    dispatch_touches(phone, *diagonal_drag)
    assert max(get_pad_color(phone, 0.3, 0.3)) < 60
    upload_file(phone, PHOTO)
    expect(phone.locator("#pad-hint")).to_have_text("Drag to crop, or clear to draw")
    dispatch_touches(phone, *diagonal_drag)
    expect(phone.locator("#curl")).to_contain_text("crop=12%2C12%2C96%2C96")
    expect(phone.locator("#label")).to_have_text("6")


def test_inspector_never_covers_tapped_cell(phone):
    click_example(phone, "7")
    target = locate_layer(phone, "pool2").locator(".map").first
    for size in (320, 568), (568, 320):
        phone.set_viewport_size({"width": size[0], "height": size[1]})
        for block in "start", "center", "end":
            target.evaluate("(map, block) => map.scrollIntoView({block})", block)
            target.tap()
            cell = target.locator(".outline").bounding_box()
            inspector = phone.locator("#inspector").bounding_box()
            assert any(
                not inspector[start] - cell[length]
                < cell[start]
                < inspector[start] + inspector[length]
                for start, length in [("x", "width"), ("y", "height")]
            )
            expect(phone.locator("#inspector h3")).to_be_in_viewport()
            phone.click("#unpin")


def test_pad_and_prediction_fit_in_landscape_viewport(phone):
    for model in "digits", "numbers":
        phone.select_option("#model", model)
        click_example(phone, "7" if model == "digits" else "2048")
        for width, height in (568, 320), (932, 380):
            phone.set_viewport_size({"width": width, "height": height})
            phone.evaluate("scrollTo(0, 0)")
            for selector in "#pad", "#summary":
                expect(phone.locator(selector)).to_be_in_viewport(ratio=1)


def test_first_tap_selects_cell_without_layout_shift(phone):
    phone.select_option("#model", "average")
    draw_seven(phone)
    expect(locate_layer(phone, "input")).to_contain_text("3 × 32 × 32")
    target = locate_layer(phone, "pool2").locator(".map").nth(1)
    target.evaluate("(map) => map.scrollIntoView({block: 'center'})")
    initial_box = target.bounding_box()
    phone.touchscreen.tap(
        initial_box["x"] + initial_box["width"] * 0.9,
        initial_box["y"] + initial_box["height"] * 0.3,
    )
    expect(phone.locator("#inspector")).to_contain_text("pool2[1, 1, 4]")
    assert target.bounding_box() == initial_box
    assert phone.evaluate("document.documentElement.scrollWidth") == 320
