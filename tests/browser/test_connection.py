"""The playground against a slow, restarting, reloading or proxied server."""

import json
import shutil

import pytest
import requests
from playwright.sync_api import expect

from benchmarks.servers import Balancer, Process, Replica, find_free_port, wait_until
from service.errors import InvalidError, make_body_too_large_error
from tests.browser.actions import click_example, enter_text, locate_layer, wait_for_prediction

needs_haproxy = pytest.mark.skipif(not shutil.which("haproxy"), reason="HAProxy is not installed")
POLL_INTERVAL_MS = 2000
PREFIX_PROXY = """
listen prefix
    mode http
    timeout connect 5s
    timeout client 60s
    timeout server 60s
    bind 127.0.0.1:{port}
    http-request deny unless {{ path_beg /team/ml/ }}
    http-request replace-path /team/ml(.*) \\1
    server one 127.0.0.1:{replica}
"""


def intercept_requests(page, pattern):
    """Suspend requests that match `pattern`, and return the list that collects their routes."""
    pending_routes = []
    page.route(pattern, lambda route: pending_routes.append(route))
    return pending_routes


@pytest.mark.parametrize("delayed_pattern", ["**/models/hidden", "**/classify/text?model=hidden*"])
def test_stale_response_for_previous_model_is_dropped(page, delayed_pattern):
    enter_text(page, "sentiment", "good")
    wait_for_prediction(page)
    pending_routes = intercept_requests(page, delayed_pattern)
    page.select_option("#model", "hidden")
    expect(page.locator("#spinner")).to_be_visible()
    expect(page.locator("#summary")).to_be_hidden()
    # Playwright dispatches queued events only during a call, such as `title`.
    wait_until(lambda: page.title() and pending_routes)
    with page.expect_event("requestfailed"):  # the page aborts the stale request
        page.select_option("#model", "textbook")
        pending_routes[0].continue_()
    expect(page.locator("#confidence")).to_contain_text("textbook")
    expect(locate_layer(page, "hidden")).to_have_count(0)


def test_unresponsive_server_shows_spinner_then_timeout_and_no_stale_result(page):
    enter_text(page, "sentiment", "wonderful")
    expect(page.locator("#label")).to_have_text("positive")
    intercept_requests(page, "**/*")
    page.fill("#text", "awful")
    expect(page.locator("#spinner")).to_be_visible()
    for selector in "#summary", "#details", "#network", "#command":
        expect(page.locator(selector)).to_be_hidden()
    page.fill("#text", "")
    expect(page.locator("#spinner")).to_be_hidden()
    expect(page.locator("#summary")).to_be_hidden()
    page.fill("#text", "awful")
    page.clock.fast_forward(11_000)
    expect(page.locator("#message")).to_contain_text("timed out")
    page.unroute_all(behavior="ignoreErrors")
    page.clock.fast_forward(11_000)
    expect(page.locator("#label")).to_have_text("negative")


def test_model_and_text_are_restored_after_reload_and_back(page, server):
    enter_text(page, "hidden", "a good movie")
    for navigate in page.reload, lambda: (page.goto(f"{server.url}/healthz"), page.go_back()):
        navigate()
        expect(page.locator("#model")).to_have_value("hidden")
        expect(page.locator("#attribution .sentence")).to_have_text("a good movie")


@pytest.mark.parametrize(
    ("status", "problem", "expected"),
    [
        (500, None, "The server failed (status 500)."),
        (502, None, "The server failed (status 502). Retrying…"),
        (
            413,
            make_body_too_large_error(2**25),
            "The input exceeds the server's size limit of 32 MB.",
        ),
        (422, InvalidError("new_code", "Set `option`."), "The server rejected this input."),
    ],
)
def test_error_message_is_for_users_and_announces_only_real_retries(
    page, status, problem, expected
):
    body = json.dumps({"code": problem.code, "detail": str(problem)}) if problem else "<html>"
    page.route("**/classify/*", lambda route: route.fulfill(status=status, body=body))
    enter_text(page, "sentiment", "good")
    expect(page.locator("#message")).to_have_text(expected)
    if "Retrying" in expected:
        page.unroute_all()
        page.clock.fast_forward(POLL_INTERVAL_MS)
        wait_for_prediction(page)


def test_page_handles_api_keys_restarts_and_store_changes(open_page, store):
    settings = {"store": store.root, "api_keys": "sesame", "reload_seconds": 0.1}

    def submit_key(key):
        page.fill("#key", key)
        page.keyboard.press("Enter")

    def poll_until_served(layer_name):
        """Skip the page's poll interval, once the model `new` has the named layer."""
        url = f"{replica.url}/models/new"
        headers = {"Authorization": "Bearer sesame"}
        wait_until(lambda: f'"layer":"{layer_name}"' in requests.get(url, headers=headers).text)
        page.clock.fast_forward(POLL_INTERVAL_MS)

    with Replica(port := find_free_port(), **settings) as replica:
        page = open_page(replica.url)
        message = page.locator("#message")
        rejection = page.locator("#key-rejected")
        expect(message).to_contain_text("Enter an API key")
        expect(rejection).to_be_hidden()
        for key in "wrong", "“sesame”":
            with page.expect_response("**/models"):
                submit_key(key)
            expect(rejection).to_be_visible()
    submit_key("sesame")
    expect(message).to_contain_text("cannot be reached")
    expect(page.locator("#key")).to_be_visible()

    with Replica(port, **settings):
        page.clock.fast_forward(POLL_INTERVAL_MS)
        enter_text(page, "sentiment", "a good movie")
        expect(page.locator("#label")).to_have_text("positive")
        expect(page.locator("#key-form")).to_be_hidden()
        expect(page.locator("#curl")).not_to_contain_text("sesame")

        shutil.copytree(store.root / "hidden", store.root / "new")
        poll_until_served("hidden")
        page.select_option("#model", "new")
        expect(locate_layer(page, "hidden")).to_be_visible()
        shutil.rmtree(store.root / "new")  # replaced by another architecture, same version
        shutil.copytree(store.root / "textbook", store.root / "new")
        poll_until_served("conv4")
        expect(locate_layer(page, "conv4")).to_contain_text("42 parameters")
        expect(locate_layer(page, "hidden")).to_have_count(0)
    page.select_option("#model", "hidden")
    expect(message).to_contain_text("cannot be reached")
    expect(page.locator("#summary")).to_be_hidden()

    with Replica(port, **settings):
        page.clock.fast_forward(POLL_INTERVAL_MS)
        expect(page.locator("#confidence")).to_contain_text("hidden")
        expect(page.locator("#attribution .sentence")).to_have_text("a good movie")
        expect(message).to_be_hidden()


@needs_haproxy
def test_page_survives_replica_failure_behind_load_balancer(open_page, server, tiny_store):
    with Replica(store=tiny_store.root) as second, Balancer(second, server) as balancer:
        page = open_page(balancer.url)
        click_example(page, "7")
        expect(page.locator("#label")).to_have_text("7")
        second.kill()
        click_example(page, "5 on paper")
        expect(page.locator("#label")).to_have_text("5")


@needs_haproxy
def test_both_pages_work_under_path_prefix(open_page, server, tmp_path):
    config = tmp_path / "haproxy.cfg"
    port = find_free_port()
    config.write_text(PREFIX_PROXY.format(port=port, replica=server.port))
    with Process(["haproxy", "-f", str(config)], port) as proxy:
        wait_until(lambda: proxy.get_status("/team/ml/readyz") == 200)
        page = open_page(root := f"{proxy.url}/team/ml/")
        click_example(page, "7")
        expect(page.locator("#curl")).to_contain_text(f"{root}classify/image")
        page.goto(f"{root}docs/")
        expect(page).to_have_url(f"{root}docs")
        page.get_by_text("Classify texts").click()
        page.get_by_role("button", name="Try it out").click()
        page.get_by_role("button", name="Execute").click()
        expect(page.locator(".live-responses-table")).to_contain_text('"label": "positive"')
