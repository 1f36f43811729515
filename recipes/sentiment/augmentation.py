"""Text augmentation: typos and sentence variants, for the teacher to label."""

import re
from collections.abc import Sequence
from random import Random

import torch

from service.preprocessing.tokenizer import split_unicode_words

NEIGHBOUR_COUNT = 12
STOP_WORD_COUNT = 120  # the most frequent words are function words, and are never substituted
MAX_WORD_RANK = 15_000  # rarer words would make a variant unlike real text
SIMILARITY_CHUNK_ROWS = 999  # bounds the memory of the similarity matrix
AUXILIARY_PATTERN = re.compile(
    r"\b(is|was|are|were|would|will|does|did|do|could|has|have)\b(?! n[o']t)"
)
NEGATION_PATTERN = re.compile(r" (not|n't|never)\b")
NEGATIONS = (" not", " not", " n't", " n't", " never", " not very", " not at all", " hardly")
CONJUNCTIONS = (" , but ", " but ", " and ", " , yet ", " , ")


def drop_characters(text: str, rng: Random) -> str:
    """Drop apostrophes, the final punctuation, and possibly one letter of a long word."""
    words = re.sub(r" ?(n?)'(t|s|m|ve)\b", r"\1\2", text).rstrip(" .!").split() or [text]
    word_index = rng.randrange(len(words))
    word = words[word_index]
    if len(word) > 5:
        letter_index = rng.randrange(1, len(word))
        words[word_index] = word[:letter_index] + word[letter_index + 1 :]
    return " ".join(words)


class SentenceAugmenter:
    """Perturbs real sentences, to sample the teacher's decision boundary near the data."""

    def __init__(self, tokens: Sequence[str], embeddings: torch.Tensor, rng: Random) -> None:
        """`tokens` are in descending order of frequency, and name the rows of `embeddings`."""
        token_ids = {
            token: index
            for index, token in enumerate(tokens[:MAX_WORD_RANK])
            if index >= STOP_WORD_COUNT and token.isalpha() and len(token) > 2
        }
        words = list(token_ids)
        vectors = embeddings[list(token_ids.values())]
        vectors = torch.nn.functional.normalize(vectors - vectors.mean(0))
        # By cosine similarity. The first index in each row is the word itself.
        nearest_indices = torch.cat(
            [
                (chunk @ vectors.T).topk(NEIGHBOUR_COUNT + 1).indices
                for chunk in vectors.split(SIMILARITY_CHUNK_ROWS)
            ]
        )
        self._neighbours = {
            words[word_index]: [words[index] for index in neighbour_indices]
            for word_index, *neighbour_indices in nearest_indices.tolist()
        }
        self._rng = rng

    def _toggle_negation(self, text: str) -> str:
        if NEGATION_PATTERN.search(text):
            return NEGATION_PATTERN.sub("", text, count=1)
        return AUXILIARY_PATTERN.sub(
            lambda match: match[0] + self._rng.choice(NEGATIONS), text, count=1
        )

    def sample_variant(self, source_texts: list[str]) -> str:
        """Negate, conjoin or crop a random source text, then replace words by their neighbours."""
        rng = self._rng
        text = " ".join(split_unicode_words(rng.choice(source_texts)))
        variant = rng.random()
        if variant < 0.15:
            text = self._toggle_negation(text)
        elif variant < 0.27:
            clauses = [min(rng.sample(source_texts, 3), key=len).strip(" .!") for _ in range(2)]
            text = rng.choice(CONJUNCTIONS).join(clauses)
        words = split_unicode_words(text)
        if variant > 0.6 and len(words) > 10:
            start = rng.randrange(len(words) - 8)
            words = words[start : start + rng.randint(6, 14)]
        substitution_rate = 0.15 if variant < 0.27 else 0.45
        for index, word in enumerate(words):
            if word in self._neighbours and rng.random() < substitution_rate:
                words[index] = rng.choice(self._neighbours[word])
        # Detokenise: reattach clitics and punctuation.
        return re.sub(r" (n't|'s|'re|'ve|'ll|'d|'m|[.,!?])", r"\1", " ".join(words))
