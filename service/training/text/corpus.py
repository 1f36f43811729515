"""The texts that a TextCNN trains on: the user's, and synthetic ones that are spliced from them."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from service.preprocessing.markup import clean_text
from service.preprocessing.specs import TextSpec
from service.preprocessing.tokenizer import UNSPACED_TEXT, split_unicode_words
from service.preprocessing.transforms.text import TextTransform
from service.runtime.arrays import Array

OUTLIER = -1  # the label of a text that belongs to no class
UNLABELLED = -2  # the label of a text that the teacher labels
_WORD = re.compile(rf"[^\W\d]{{3}}|{UNSPACED_TEXT.pattern}")
MAX_SYNTHETIC_WORDS = 75_000
MAX_SPAN_WORDS = 12  # taken from each parent
DROP_RATE = 0.1  # per word
NEIGHBOUR_SWAP_RATE = 0.18
RANDOM_SWAP_RATE = 0.04
EXPLORING_SWAP_RATE = 0.5  # replaces RANDOM_SWAP_RATE in a splice that samples the vocabulary
NEIGHBOUR_COUNT = 12
RARITY_PENALTY = 0.04  # cosine per unit of log frequency rank, as users mostly write common words


class Corpus:
    """Labelled rows come first, then outliers, label names, unlabelled and synthetic texts."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self.labels: Array = np.zeros(0, int)
        self.certainty: Array = np.zeros(0)  # the probability that the label is correct
        self.parents: Array = np.zeros((0, 2), int)  # the source rows of a synthetic text

    def add_texts(
        self,
        texts: Sequence[str],
        labels: Array | int,
        certainty: Array | float = 1,
        parents: Array | int = -1,
    ) -> Array:
        """Append `texts`, and return their row indices."""
        count = len(texts)
        self.texts += texts
        self.labels = np.append(self.labels, np.broadcast_to(labels, count))
        self.certainty = np.append(self.certainty, np.broadcast_to(certainty, count))
        self.parents = np.concatenate([self.parents, np.broadcast_to(parents, (count, 2))])
        return np.arange(len(self.texts) - count, len(self.texts))

    def add_label_names(self, classes: Sequence[str]) -> Array:
        """Append the labels that consist of words as examples: "card_lost" gives "card lost"."""
        names = [re.sub(r"(?<=[a-z])(?=[A-Z])|[!-/:-@_]+", " ", name).strip() for name in classes]
        labels = np.flatnonzero([bool(_WORD.search(name)) for name in names])
        return self.add_texts([names[label] for label in labels], labels)

    def encode_texts(self, tokens: list[str], min_length: int = 1) -> list[Array]:
        transform = TextTransform(TextSpec(kind="unicode"), tokens, min_length)
        return [transform.prepare(split_unicode_words(text)).array for text in self.texts]

    def make_soft_targets(self, rows: Array, class_count: int) -> Tensor:
        """Return each row's distribution over the classes: uniform, if the row has no class."""
        labels = self.labels[rows]
        certainty = np.where(labels < 0, 1 / class_count, self.certainty[rows])
        targets = np.repeat(((1 - certainty) / (class_count - 1))[:, None], class_count, 1)
        targets[np.arange(len(rows)), labels.clip(0)] = certainty
        return torch.from_numpy(targets).float()


def make_duplicate_key(text: str) -> str:
    """Return a key that ignores case, spacing and punctuation."""
    words = split_unicode_words(text)
    return " ".join([word for word in words if any(map(str.isalnum, word))] or words)


class Splicer:
    """Joins a prefix of one text to a suffix of another, and perturbs some of the words."""

    def __init__(self, tokens: list[str], vectors: Tensor, counts: Array) -> None:
        """`tokens` are sorted by frequency, and `counts` are theirs in the source texts."""
        self._transform = TextTransform(TextSpec(kind="unicode"), tokens, 1)
        self._get_segments = cache(self._split_segments)
        # The Good-Turing estimate of the fraction of a new text's tokens that the sources lack.
        self._unseen_rate = np.sum(counts == 1) / counts.sum()
        word_ids = np.flatnonzero([token[0].isalpha() for token in tokens])
        self._words = words = [tokens[token_id] for token_id in word_ids]
        vectors = functional.normalize(vectors[word_ids.tolist()])
        penalty = RARITY_PENALTY * torch.log(torch.arange(len(words)) + 500)
        self._neighbours = {}
        for rows in torch.from_numpy(np.flatnonzero(counts[word_ids])).split(512):
            scores = vectors[rows] @ vectors.T - penalty
            nearest = scores.topk(min(NEIGHBOUR_COUNT + 1, len(words))).indices.tolist()
            for row, indices in zip(rows.tolist(), nearest, strict=True):
                self._neighbours[words[row]] = [words[index] for index in indices if index != row]

    def _split_segments(self, text: str) -> list[tuple[str, str]]:
        """Cut `text` at spaces and unspaced tokens. Return each part's first token and its rest."""
        text = f" {clean_text(text)} "
        spans = [
            (start, end)
            for start, end in dict.fromkeys(self._transform.find_token_spans(text))
            if text[start - 1].isspace() or UNSPACED_TEXT.match(text, start)
        ]
        pairs = pairwise([*spans, (len(text), 0)])
        return [(text[start:end], text[end:next_start]) for (start, end), (next_start, _) in pairs]

    def _perturb_words(self, segments: list[tuple[str, str]], rng: Generator) -> Iterator[str]:
        rate = EXPLORING_SWAP_RATE if rng.random() < self._unseen_rate else RANDOM_SWAP_RATE
        draws = rng.random((len(segments), 3)).tolist()
        for (word, rest), (random_draw, draw, choice) in zip(segments, draws, strict=True):
            if random_draw < rate:
                yield self._words[int(choice**2 * len(self._words))] + rest
            elif draw < NEIGHBOUR_SWAP_RATE and (near := self._neighbours.get(word.casefold())):
                yield near[int(choice * len(near))] + rest
            elif draw < 1 - DROP_RATE:
                yield word + rest

    def add_splices(self, corpus: Corpus, rows: Array, count: int, rng: Generator) -> Array:
        """Add up to `count` splices of `rows` to `corpus`, and return their rows.

        Half of the pairs share a class. The others sample the boundaries between classes.
        """
        labels = corpus.labels
        class_rows = {label: rows[labels[rows] == label] for label in np.unique(labels[rows])}
        texts: list[str] = []
        parents = []
        word_count = 0
        while len(texts) < count and word_count < MAX_SYNTHETIC_WORDS:
            first = rows[rng.integers(len(rows))]
            partners = class_rows[labels[first]] if rng.random() < 0.5 else rows
            parents.append((first, partners[rng.integers(len(partners))]))
            prefix, suffix = (self._get_segments(corpus.texts[row]) for row in parents[-1])
            prefix_end = rng.uniform(0.2, 0.8)
            suffix_start = min(max(prefix_end + rng.normal(0, 0.15), 0), 0.9)
            prefix = prefix[: max(1, round(len(prefix) * prefix_end))][-MAX_SPAN_WORDS:]
            suffix = suffix[int(len(suffix) * suffix_start) :][:MAX_SPAN_WORDS]
            words = list(self._perturb_words(prefix + suffix, rng))
            texts.append("".join(words).strip())
            word_count += len(words)
        return corpus.add_texts(texts, UNLABELLED, parents=np.array(parents))
