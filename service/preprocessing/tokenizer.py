"""Convert text to token ids.

A manifest names its tokenizer, and a stored model must keep receiving the ids it was trained on.
So an entry of TOKENIZERS never changes: an improved tokenizer gets a new name.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, filterfalse, repeat

import numpy as np

from service.preprocessing.markup import MARKUP_STAGES, Stage, align_text, clean_text, count_markup

Span = tuple[int, int]  # start and end offsets

PAD = "<pad>"
UNKNOWN = "<unk>"
PIECE_PREFIX = "##"  # prefix of a vocabulary entry that continues a word
MAX_WORD_LENGTH = 30  # a longer word is a URL or noise, and is not split into pieces
MIN_TYPO_LENGTH = 5  # in a shorter word, one edit usually gives another valid word

# Thai, Lao, kana and Chinese have no spaces between words, so each character is a token.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
_LETTER = rf"(?:[^\W_{_UNSPACED}]|[\u0900-\u0963])"  # Devanagari's vowel signs are not in \w
# The lookahead splits "don't" into "do" and "n't", as the Penn Treebank does.
_TOKEN = re.compile(rf"n't\b|{_LETTER}+(?!'t\b)|'(?:s|re|ve|ll|d|m)\b|\S")
_ASCII_TOKEN = re.compile(_TOKEN.pattern.replace(_LETTER, "[a-z0-9]"))  # equivalent, and faster
_MARKS = "\u3099\u309a" + "".join(  # accents, vowel signs and tones, which are not in \w
    mark for mark in map(chr, range(0x300, 0x2000)) if unicodedata.category(mark) in ("Mn", "Mc")
)
_ATTACHED_MARKS = f"[{_MARKS}]{{0,8}}+"  # bounded, as composing marks takes quadratic time
_ALL_UNSPACED = f"{_UNSPACED}\u1000-\u109f\u1780-\u17ff"  # with Burmese and Khmer
UNSPACED_TEXT = re.compile(f"[{_ALL_UNSPACED}]+")
_UNICODE_TOKEN = re.compile(
    rf"n't\b|(?:[^\W_{_ALL_UNSPACED}]+{_ATTACHED_MARKS})+(?<!n(?='t\b))"
    rf"|'(?:s|re|ve|ll|d|m)\b|\S{_ATTACHED_MARKS}"
)
# On ASCII, it is faster to put spaces around punctuation and clitics than to match each word.
_ASCII_SEPARATOR = re.compile(r"([^a-z0-9 ](?:(?<=')(?:s|re|ve|ll|d|m)\b|(?<=n')t\b)?)")
_OPTIONAL_VOWELS = "\u0591-\u05bd\u05bf-\u05c2\u0640\u064b-\u0652\u0670"  # Hebrew and Arabic
_PUNCTUATION = re.compile(f"[^\\w{_MARKS}\u2600-\u27bf\u2b50\U0001f300-\U0001faff]|_")  # no emoji
_ONLY_MARKUP = "\x1a"  # the one token of a text that is, for example, just a URL
_NON_ASCII = re.compile(r"[^\x00-\x7f]")
_REPEATED_CHARACTER = re.compile(r"(.)\1{2,}")
_ASCII_PUNCTUATION = {
    **dict.fromkeys("\u2018\u2019\u02bc\u00b4\u2032", "'"),
    **dict.fromkeys("\u201c\u201d\u201e", '"'),
    **dict.fromkeys("\u2010\u2011\u2013", "-"),
    "\u2014": "--",
}


def _make_folding_stage(dropped: str) -> Stage:
    """Fold case, width and quote style; drop invisible characters, and the class `dropped`."""

    @lru_cache(maxsize=16384)
    def fold_character(character: str) -> str:
        decomposed = _ASCII_PUNCTUATION.get(character) or unicodedata.normalize("NFKD", character)
        visible = "" if unicodedata.category(character) == "Cf" else decomposed
        return re.sub(f"[{dropped}\ufe00-\ufe0f]", "", visible).casefold()

    return _NON_ASCII, lambda match: fold_character(match[0])


_WORDS_FOLDING = _make_folding_stage("\u0300-\u036f")  # accents
_UNICODE_FOLDING = _make_folding_stage(f"{_OPTIONAL_VOWELS}\ufffd")


def _fold_text(text: str, stage: Stage) -> str:
    return (text if text.isascii() else _NON_ASCII.sub(stage[1], text)).lower().replace("`", "'")


def _find_spans(text: str, stages: list[Stage], token_pattern: re.Pattern[str]) -> list[Span]:
    """Return the start and end offsets in `text` of each token that is left after `stages`."""
    folded, sources = align_text(text, stages)
    matches = token_pattern.finditer(folded.lower().replace("`", "'"))
    bounds = np.fromiter(chain.from_iterable(map(re.Match.span, matches)), int)
    starts = sources[bounds[::2], 0].tolist()
    return list(zip(starts, sources[bounds[1::2] - 1, 1].tolist(), strict=True))


def split_words(text: str) -> list[str]:
    """Split `text` into lower-case words without accents, and punctuation marks."""
    folded = _fold_text(text, _WORDS_FOLDING)
    return (_ASCII_TOKEN if folded.isascii() else _TOKEN).findall(folded)


def split_unicode_words(text: str) -> list[str]:
    """Split `clean_text(text)` into lower-case words in NFC, and punctuation marks."""
    cleaned = clean_text(text)
    if (folded := _fold_text(cleaned, _UNICODE_FOLDING)).isascii():
        words = " ".join(_ASCII_SEPARATOR.split(folded)).replace("n 't", " n't").split()
    else:
        joined = " ".join(_UNICODE_TOKEN.findall(folded)).replace("i\u0307", "i")  # from "İ"
        words = unicodedata.normalize("NFC", joined).split()
    return words if words or cleaned == text else [_ONLY_MARKUP]


def find_unicode_word_spans(text: str) -> list[Span]:
    stages = [*(MARKUP_STAGES if count_markup(text) else ()), _UNICODE_FOLDING]
    spans = _find_spans(text, stages, _UNICODE_TOKEN)
    return spans if spans or clean_text(text) == text else [(0, len(text))]


# For each name, the function that splits a text and the one that finds the spans of its words.
TOKENIZERS: dict[str, tuple[Callable[[str], list[str]], Callable[[str], list[Span]]]] = {
    "unicode": (split_unicode_words, find_unicode_word_spans),
    "words": (split_words, lambda text: _find_spans(text, [_WORDS_FOLDING], _TOKEN)),
    "spaces": (
        lambda text: text.lower().split(),
        lambda text: [match.span() for match in re.finditer(r"\S+", text)],
    ),
}


def _strip_marks(word: str) -> str:
    letters = filterfalse(unicodedata.combining, unicodedata.normalize("NFD", word))
    return unicodedata.normalize("NFC", "".join(letters))


def _generate_corrections(word: str) -> Iterator[str]:
    """Yield corrections for common typos: a repeated, transposed, doubled or undoubled letter."""
    if _REPEATED_CHARACTER.search(word):
        yield _REPEATED_CHARACTER.sub(r"\1\1", word)
        yield _REPEATED_CHARACTER.sub(r"\1", word)
    if len(word) >= MIN_TYPO_LENGTH:
        for index in range(1, len(word) - 1):
            first = word[index]
            second = word[index + 1]
            for edit in [first] if first == second else [second + first, first + first + second]:
                yield f"{word[:index]}{edit}{word[index + 2 :]}"


class Vocabulary:
    """Words and, optionally, word pieces for out-of-vocabulary words. Id 0 is padding.

    With `is_unicode`, emoji count as letters, characters of unspaced scripts merge into words, and
    an unknown word falls back on one that differs only in its marks.
    """

    def __init__(self, tokens: Sequence[str], *, is_unicode: bool = False) -> None:
        self._is_unicode = is_unicode
        self._ids = {token: index for index, token in enumerate(tokens) if index}
        self._unknown_id = self._ids.get(UNKNOWN, 0)
        pieces = [token[len(PIECE_PREFIX) :] for token in tokens if token.startswith(PIECE_PREFIX)]
        # Keyed by the first two letters, which avoids most lookups for a hash or an identifier.
        self._max_piece_lengths = {piece[:2]: len(piece) for piece in sorted(pieces, key=len)}
        self._prefixes: set[str] = set()  # of the entries of several unspaced characters
        for token in filterfalse(str.isascii, tokens[1:] if is_unicode else ()):
            self._ids.setdefault(_strip_marks(token), self._ids[token])
            if UNSPACED_TEXT.fullmatch(token):
                self._prefixes.update(token[:end] for end in range(2, len(token) + 1))

    def merge_words(self, words: list[str]) -> list[str]:
        """Join unspaced characters into entries of the vocabulary, by greedy longest match."""
        if not self._prefixes:
            return words
        merged = []
        start = 0
        while start < len(words):
            end = start + 1
            while end < len(words) and "".join(words[start : end + 1]) in self._prefixes:
                end += 1
            while end > start + 1 and "".join(words[start:end]) not in self._ids:
                end -= 1
            merged.append("".join(words[start:end]))
            start = end
        return merged

    def encode_words(self, words: list[str]) -> tuple[list[int], float]:
        """Return the token ids, and the fraction of the letters that are in whole known words.

        The fraction is 0 only if no letter is in a known word or piece.
        """
        words = self.merge_words(words)
        word_ids = list(map(self._ids.get, words, repeat(0)))
        if all(word_ids) and any(map(str.isalnum, words)):
            return word_ids, 1
        ids: list[int] = []
        unknown_letter_count = 0
        piece_letter_count = 0
        for word, word_id in zip(words, word_ids, strict=True):
            if word_id:
                ids.append(word_id)
            else:
                piece_ids = self.encode_word(word)
                ids += piece_ids
                if len(piece_ids) > 1:
                    piece_letter_count += len(word)
                elif piece_ids[0] == self._unknown_id:
                    unknown_letter_count += len(word)
        letters = "".join(filter(str.isalnum, words))
        if self._is_unicode and not (text := "".join(words)).isascii():
            letters = _PUNCTUATION.sub("", text)
        if len(letters) <= unknown_letter_count:
            return ids, 0
        return ids, max(1 - (unknown_letter_count + piece_letter_count) / len(letters), 1e-9)

    def encode_word(self, word: str) -> list[int]:
        """Return the id of `word` or of its correction, or else greedy longest-match piece ids."""
        if token_id := self._ids.get(word):
            return [token_id]
        if self._is_unicode and not word.isascii() and _strip_marks(word) in self._ids:
            return [self._ids[_strip_marks(word)]]
        if not self._max_piece_lengths or len(word) > MAX_WORD_LENGTH:
            return [self._unknown_id]
        for correction in _generate_corrections(word):
            if token_id := self._ids.get(correction):
                return [token_id]
        ids: list[int] = []
        while word:
            prefix = PIECE_PREFIX if ids else ""
            max_length = self._max_piece_lengths.get(word[:2], 1) if ids else len(word)
            for end in range(max_length, 0, -1):
                if token_id := self._ids.get(prefix + word[:end]):
                    break
            else:
                return [self._unknown_id]
            ids.append(token_id)
            word = word[end:]
        return ids
