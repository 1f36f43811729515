"""A text to token ids."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from service.errors import InvalidError
from service.preprocessing.limits import Limits
from service.preprocessing.specs import TextSpec
from service.preprocessing.tokenizer import TOKENIZERS, Span, Vocabulary
from service.preprocessing.transforms import ModelInput


class TextTransform:
    def __init__(self, spec: TextSpec, tokens: Sequence[str], min_length: int) -> None:
        self._split_words, self._find_word_spans = TOKENIZERS[spec.kind]
        self.vocabulary = Vocabulary(tokens, is_unicode=spec.kind == "unicode")
        self._min_known_fraction = spec.min_known_fraction
        self._min_length = min_length

    def split_text(self, text: str, limits: Limits) -> list[str]:
        limits.add_text(len(text))
        if not (words := self._split_words(text)):
            raise InvalidError("empty_text", "The text is empty or only spaces.")
        if len(words) > len(text):  # normalisation can expand one ligature to several words
            limits.add_text(len(words))
        return words

    def prepare(self, words: list[str]) -> ModelInput:
        ids, known_fraction = self.vocabulary.encode_words(words)
        ids += [0] * (self._min_length - len(ids))
        is_known = known_fraction > self._min_known_fraction
        return ModelInput(np.array(ids, np.int64), None if is_known else "unknown_words")

    def find_token_spans(self, text: str) -> list[Span]:
        """Return, for each token, the start and end offsets of its word in `text`."""
        words = self._split_words(text)
        spans = self._find_word_spans(text)
        if len(merged_words := self.vocabulary.merge_words(words)) < len(words):
            word_ends = np.cumsum(list(map(len, words)))
            last_indices = word_ends.searchsorted(np.cumsum(list(map(len, merged_words))))
            index_pairs = pairwise([-1, *last_indices.tolist()])
            spans = [(spans[previous + 1][0], spans[last][1]) for previous, last in index_pairs]
        piece_ids = map(self.vocabulary.encode_word, merged_words)
        return [span for span, ids in zip(spans, piece_ids, strict=True) for _ in ids]
