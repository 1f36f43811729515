import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from service.preprocessing.tokenizer import TOKENIZERS, Vocabulary, split_words

TOKENS = ["<pad>", "<unk>", "so", "good", "terrible", "un", "##watch", "##able", "!"]
VOCABULARY = Vocabulary(TOKENS)


@pytest.mark.parametrize("text", ["don't", "don’t", "DON'T", "do n't", "ｄｏｎ＇ｔ", "\ufeffdon`t"])
def test_contraction_variants_give_the_same_tokens(text):
    assert split_words(text) == ["do", "n't"]


def test_punctuation_and_chinese_characters_are_tokens():
    assert len(split_words("I like this movie very much!")) == 7
    assert split_words("很好吃 ok") == ["很", "好", "吃", "ok"]


@given(st.text(st.characters(max_codepoint=0x24F)))
def test_nfc_and_nfd_text_give_the_same_tokens(text):
    assert split_words(unicodedata.normalize("NFC", text)) == split_words(
        unicodedata.normalize("NFD", text)
    )


@given(st.text())
def test_each_span_contains_its_word(text):
    _, find_word_spans = TOKENIZERS["words"]
    for word, (start, end) in zip(split_words(text), find_word_spans(text), strict=True):
        assert word in "".join(split_words(text[start:end]))


@pytest.mark.parametrize(
    ("text", "expected_tokens"),
    [
        ("sooooo goooood", "so good"),
        ("terrbile terible", "terrible terrible"),
        ("unwatchable", "un ##watch ##able"),
        ("xyz", "<unk>"),
    ],
)
def test_unknown_words_are_corrected_or_split_into_pieces(text, expected_tokens):
    ids, _ = VOCABULARY.encode_words(split_words(text))
    assert [TOKENS[index] for index in ids] == expected_tokens.split()


@pytest.mark.parametrize(
    ("text", "is_known"), [("so good xy", True), ("so qwrtzp", False), ("!!!", False)]
)
def test_text_is_known_when_most_letters_are_in_vocabulary_words(text, is_known):
    assert (VOCABULARY.encode_words(split_words(text))[1] > 0.5) is is_known
