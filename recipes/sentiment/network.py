"""The TextCNN that starts as `sentiment` version 2: first as the teacher, then as the student."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from recipes.sentiment.datasets import Example
from service.models.textcnn.config import TextCNNConfig
from service.models.textcnn.module import ZERO_POINT, TextCNN
from service.preprocessing.specs import TextSpec
from service.preprocessing.tokenizer import MAX_WORD_LENGTH, split_unicode_words
from service.preprocessing.transforms.text import TextTransform
from service.runtime.arrays import Array, collate_batch
from service.store.version import ModelArtifacts
from service.training.text.learner import find_batch_boundaries

SPEC = TextSpec(kind="unicode")
MIN_WORD_COUNT = 3  # the number of training texts that adds a word to the vocabulary
INFERENCE_BATCH_SIZE = 64


class SentimentNetwork:
    def __init__(self, base: ModelArtifacts, texts: Iterable[str]) -> None:
        """Dequantise `base`, and add the words of `texts`, each as the mean of its pieces."""
        weights = {name: torch.tensor(array) for name, array in base.weights.items()}
        table = (weights["embedding.weight"].float() - ZERO_POINT) * weights.pop("embedding.scale")
        counts = Counter(word for text in texts for word in set(split_unicode_words(text)))
        new_words = sorted(
            word
            for word in counts.keys() - set(base.vocabulary)
            if counts[word] >= MIN_WORD_COUNT and word.isalpha() and len(word) <= MAX_WORD_LENGTH
        )
        encode_word = TextTransform(SPEC, base.vocabulary, 1).vocabulary.encode_word
        new_rows = [table[encode_word(word)].mean(0, keepdim=True) for word in new_words]
        weights["embedding.weight"] = torch.cat([table, *new_rows])
        self.tokens = [*base.vocabulary, *new_words]
        changes = {"vocabulary_size": len(self.tokens), "quantised": False}
        self.config = TextCNNConfig(**base.manifest.architecture.model_dump() | changes)
        self.module = TextCNN(self.config).eval()
        self.module.load_state_dict(weights)
        self._transform = TextTransform(SPEC, self.tokens, max(self.config.widths))

    def get_embeddings(self) -> Tensor:
        return self.module.get_parameter("embedding.weight").detach()

    def encode_texts(self, texts: Iterable[str]) -> list[Array]:
        return [self._transform.prepare(split_unicode_words(text)).array for text in texts]

    def compute_logits(self, ids: Tensor) -> Tensor:
        """Map ids (batch, length) to the logits of `positive` and `opinion` (batch, 2)."""
        hidden = self.module(ids)["hidden"]
        gate = self.module.get_submodule("gate")
        return torch.cat([self.module.output(hidden).diff(), gate(hidden)], 1)

    @torch.no_grad()
    def label_texts(self, texts: Sequence[str]) -> list[Example]:
        """Return `texts` with the network's own probabilities as their targets."""
        token_ids = self.encode_texts(texts)
        lengths = np.array(list(map(len, token_ids)))
        order = lengths.argsort()
        targets = torch.empty(len(texts), 2)
        for batch in find_batch_boundaries(lengths[order], INFERENCE_BATCH_SIZE):
            ids = torch.tensor(collate_batch([token_ids[index] for index in order[batch]]))
            targets[order[batch]] = self.compute_logits(ids).sigmoid()
        return [Example(text, *pair) for text, pair in zip(texts, targets.tolist(), strict=True)]
