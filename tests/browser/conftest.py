import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=20_000)
# Logged by Chromium for a failed request and a canvas readback, and by Swagger UI for a file input.
IGNORED_MESSAGES = "Failed to load resource", "willReadFrequently", "JsonSchema_string_binary"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def open_page(browser):
    """Return a page factory. Any console message or non-local request fails the test."""
    pages = []
    errors = []
    local_prefixes = "http://127.0.0.1:", "blob:", "data:"

    def create_page(url, **options):
        pages.append(page := browser.new_page(**options))
        page.clock.install()  # runs in real time, but tests can fast-forward it
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("console", lambda message: errors.append(message.text))
        page.on(
            "request",
            lambda request: request.url.startswith(local_prefixes) or errors.append(request.url),
        )
        page.goto(url)
        return page

    yield create_page
    for page in pages:
        page.close()
    assert [
        error for error in errors if not any(ignored in error for ignored in IGNORED_MESSAGES)
    ] == []


@pytest.fixture
def page(open_page, server):
    return open_page(server.url)
