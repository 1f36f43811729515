from playwright.sync_api import expect

from benchmarks.servers import ROOT


def test_json_example_is_restored_after_multipart_request(open_page, server):
    page = open_page(f"{server.url}/docs")
    page.get_by_text("Classify images").click()
    expect(page.locator("tr.response[data-code='415']")).to_contain_text("unsupported_encoding")
    page.get_by_role("button", name="Try it out").click()
    body = page.locator("textarea.body-param__text")
    execute = page.get_by_text("Execute")
    example = body.input_value()
    content_type = page.get_by_label("Request content type")
    content_type.select_option("multipart/form-data")
    page.set_input_files("input[type=file]", ROOT / "examples/seven.png")
    page.clock.fast_forward(1000)  # Swagger UI debounces field changes
    execute.click()
    expect(page.locator(".live-responses-table")).to_contain_text('"label": "7"')
    content_type.select_option("application/json")
    expect(body).to_have_value(example)
    with page.expect_response("**/classify/image") as response_info:
        execute.click()
    assert response_info.value.request.post_data == example
    assert response_info.value.ok
