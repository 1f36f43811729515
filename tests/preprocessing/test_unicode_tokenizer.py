"""The `unicode` tokenizer, with its markup stage and its vocabulary."""

import html
import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from service.errors import InvalidError
from service.preprocessing.limits import Limits
from service.preprocessing.markup import clean_text
from service.preprocessing.specs import TextSpec
from service.preprocessing.tokenizer import (
    find_unicode_word_spans,
    split_unicode_words,
    split_words,
)
from service.preprocessing.transforms.text import TextTransform

REVIEW = 'I can’t "recommend" this café & it\'s slow 😡'
FRAGMENTS = [
    *("<b>", "</p>", "&amp;", "&#39;", "&#0;", "&#xd83d;", "\\n", "\\ud83d", "\\ude00", "\\xe2"),
    *("\\", "'", "â€™", "Ã", "http://a.b", "@al", "#GoOn", " ", "n", "t", "\u0301", "ﬁ", "İ", "游"),
]
TOKENS = ["<pad>", "<unk>", "the", "thẻ", "über", "so", "##so", "!", "😍"]
TOKENS += ["游", "戏", "游戏", "游戏机房", "บัตร"]


def make_transform(kind="unicode", **fields):
    return TextTransform(TextSpec(kind=kind, **fields), TOKENS, 1)


def prepare_text(text, **fields):
    transform = make_transform(**fields)
    return transform.prepare(transform.split_text(text, Limits()))


@pytest.mark.parametrize(
    "collected",
    [
        html.escape(REVIEW),
        html.escape(html.escape(REVIEW)),
        REVIEW.encode("ascii", "xmlcharrefreplace").decode(),
        json.dumps(REVIEW)[1:-1],
        json.dumps(json.dumps(REVIEW)[1:-1])[1:-1],
        repr(REVIEW.encode())[2:-1],
        REVIEW.encode().decode("cp1252"),
        REVIEW.encode().decode("latin-1"),
        REVIEW.replace("’", "’".encode().decode("mac_roman")),
        REVIEW.replace("’", "’".encode().decode("cp1252").encode().decode("cp1252")),
        REVIEW.replace("’", "\x92"),
        REVIEW.replace(" ", "&nbsp;"),
        REVIEW.replace(" ", "\\r\\n"),
        REVIEW.replace(" ", "<br />"),
        REVIEW.replace("mend", "<em>mend</em>"),
        f'<!DOCTYPE html><style>p {{ top: 0 }}</style><p class="a b">{REVIEW}</p><!-- end -->',
        html.escape(f"<div><a href='https://a.example/?b=1'>{REVIEW}</a></div>"),
        f"RT @shop_1: @help {REVIEW} https://a.example/love?a=1&b=2 www.a.example t.co/x1",
    ],
)
def test_collected_text_gives_the_words_of_clean_text(collected):
    assert split_unicode_words(collected) == split_unicode_words(REVIEW)


@pytest.mark.parametrize(
    "text",
    ["a<b and c>d", "<3 </3 :\\ :/", "R&D, 4/5", "al@a.example @5pm", "„Spaß“ café…”", "#1 #fail"],
)
def test_text_that_resembles_markup_is_kept(text):
    assert clean_text(text) == text


@given(st.lists(st.sampled_from([*"nN'`ts _.\n1", "n't", "'ll", "do"])).map("".join))
def test_ascii_path_gives_the_words_of_the_general_path(text):
    assert [*split_unicode_words(text), "é"] == split_unicode_words(f"{text} é")


def test_clean_english_gives_the_same_words_as_the_words_tokenizer():
    text = "I CAN'T say it's 4/5 -- we do n't think they`re 'well-made'..."
    assert split_unicode_words(text) == split_words(text)


@pytest.mark.parametrize(
    ("text", "expected_words"),
    [
        ("THẺ the", "thẻ the"),
        ("schön schon Straße", "schön schon strasse"),
        ("ｶﾞス か", "ガ ス か"),
        ("ข้าว", "ข้ า ว"),
        ("카드 분실", "카드 분실"),
        ("हिन्दी। ভালো தமிழ்", "हिन्दी । ভালো தமிழ்"),
        ("كِتَـاب שָׁלוֹם", "كتاب שלום"),
        ("İyi", "iyi"),
        ("#NeverAgain 👍🏽❤️", "# never again 👍 🏽 ❤"),
    ],
)
@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_distinguishing_marks_are_kept_within_their_words(text, expected_words, form):
    assert split_unicode_words(unicodedata.normalize(form, text)) == expected_words.split()


def test_spans_cover_each_word_as_it_was_sent():
    text = "<p>I can&#39;t <b>caf\\u00e9</b> @al donâ€™t ﬁx</p>"
    quotes = [text[start:end] for start, end in find_unicode_word_spans(text)]
    assert quotes == ["I", "ca", "n&#39;t", "caf\\u00e9", "do", "nâ€™t", "ﬁx"]


@given(st.lists(st.sampled_from(FRAGMENTS) | st.characters()).map("".join))
def test_every_token_has_an_ordered_span_inside_the_text(text):
    transform = make_transform()
    ids, _ = transform.vocabulary.encode_words(split_unicode_words(text))
    spans = transform.find_token_spans(text)
    assert len(spans) == len(ids)
    assert spans == sorted(spans)
    assert all(0 <= start < end <= len(text) for start, end in spans)


@pytest.mark.parametrize(
    ("text", "expected_tokens"),
    [("thẻ the thé", "thẻ the the"), ("uber", "über"), ("游戏机游 บัตร", "游戏 <unk> 游 บัตร")],
)
def test_lookup_falls_back_on_marks_and_merges_unspaced_words(text, expected_tokens):
    assert [TOKENS[index] for index in prepare_text(text).array] == expected_tokens.split()


def test_merged_characters_share_one_span():
    assert make_transform().find_token_spans("so 游戏游") == [(0, 2), (3, 5), (5, 6)]


@pytest.mark.parametrize(
    ("text", "fields", "is_known"),
    [
        ("😍😍!", {}, True),
        ("😍😍!", {"kind": "words"}, False),
        ("😡", {}, False),
        ("!!", {}, False),
        ("@al https://a.example", {}, False),
        ("soso", {}, False),
        ("soso", {"min_known_fraction": 0}, True),
        ("xyz!", {"min_known_fraction": 0}, False),
    ],
)
def test_unknown_words_reason(text, fields, is_known):
    assert prepare_text(text, **fields).uncertain_reason == (None if is_known else "unknown_words")


def test_blank_text_is_refused():
    with pytest.raises(InvalidError, match="empty"):
        prepare_text(" \ufeff\n")
