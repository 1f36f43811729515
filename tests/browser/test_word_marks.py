"""Word marks of a distilled model, whose tokens are word pieces and whose mean embedding counts."""

import re

import pytest
import requests
from playwright.sync_api import expect

from benchmarks.servers import Replica
from service.training import splits
from tests.browser.actions import enter_text
from tests.cli.train.test_text import tiny_teacher  # noqa: F401 - a fixture


@pytest.fixture(scope="module")
def distilled_server(convserve, tiny_teacher, tmp_path_factory):  # noqa: F811
    directory = tmp_path_factory.mktemp("distilled")
    prefixes = "the food was", "our soup was", "today was", "very"
    rows = [f"{prefix} {word},{word}" for word in ("great", "awful") for prefix in prefixes]
    (directory / "data.csv").write_text("\n".join(["text,label", *rows]))
    flags = "--teacher", tiny_teacher, "--epochs", 10, "--embedding-size", 24, "--activate"
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(splits, "FOLD_COUNT", 2)
        destination = "--name", "distilled", "--store", directory / "store"
        convserve("train", "text", directory / "data.csv", *destination, *flags)
    with Replica(store=directory / "store") as replica:
        yield replica


def test_each_word_has_one_mark_and_opinion_word_is_strongest(open_page, distilled_server):
    text = "Our soups was superb"
    url = f"{distilled_server.url}/classify/text?model=distilled&explain=true"
    tokens = requests.post(url, json={"text": text}).json()["explanation"]["tokens"]
    assert len(tokens) > len(text.split())  # "soups" has two pieces

    page = open_page(distilled_server.url)
    enter_text(page, "distilled", text)
    expect(page.locator("#label")).to_have_text("great")
    marks = page.locator("#attribution mark")
    expect(marks).to_have_text(text.split())
    expect(page.locator("#attribution .sentence")).to_have_text(text)
    expect(marks.last).to_have_attribute("style", re.compile(r"--positive\) / 0\.55"))
    expect(page.locator(".phrases li").first).to_have_text(re.compile(r"\+.*superb"))

    page.fill("#text", "😀 dire storms")  # offsets count code points
    expect(marks).to_have_text(["😀", "dire", "storms"])
