"""User actions and locators for the playground."""

import base64

from playwright.sync_api import expect


def get_pad_point(page, x, y):
    box = page.locator("#pad").bounding_box()
    return {"x": box["x"] + x * box["width"], "y": box["y"] + y * box["height"]}


def wait_for_prediction(page):
    expect(page.locator("body")).to_have_attribute("data-status", "succeeded")


def drag_mouse(page, start, end):
    """Each point is given as fractions of the pad's size."""
    page.mouse.move(**get_pad_point(page, *start))
    page.mouse.down()
    page.mouse.move(**get_pad_point(page, *end), steps=2)
    page.mouse.up()


def draw_seven(page):
    expect(page.locator("#pad")).to_be_visible()
    page.mouse.move(**get_pad_point(page, 0.25, 0.22))
    page.mouse.down()
    page.mouse.move(**get_pad_point(page, 0.74, 0.2), steps=2)
    page.mouse.move(**get_pad_point(page, 0.42, 0.82), steps=2)
    page.mouse.up()
    wait_for_prediction(page)


def click_example(page, title):
    page.locator("#examples").get_by_role("button", name=title, exact=True).click()
    wait_for_prediction(page)


def enter_text(page, model, text):
    page.select_option("#model", model)
    page.fill("#text", text)


def upload_file(page, file):
    expect(page.locator("#pad")).to_be_visible()
    page.set_input_files("#file", {"name": "it's.jpg", "mimeType": "image/jpeg", "buffer": file})


def paste_file(page, file):
    expect(page.locator("#pad")).to_be_visible()
    page.evaluate(
        """(encoded) => {
            const clipboardData = new DataTransfer();
            const bytes = Uint8Array.from(atob(encoded), (character) => character.charCodeAt(0));
            clipboardData.items.add(new File([bytes], "image.png"));
            dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
        }""",
        base64.b64encode(file).decode(),
    )


def get_pad_color(page, x, y):
    return page.locator("#pad").evaluate(
        """(pad, [x, y]) =>
            [...pad.getContext("2d").getImageData(x * pad.width, y * pad.height, 1, 1).data]""",
        [x, y],
    )[:3]


def locate_layer(page, name):
    return page.locator(".layer", has=page.get_by_role("heading", name=name, exact=True))
