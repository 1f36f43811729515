"""Text classification with TextCNN."""

from itertools import pairwise
from math import sqrt
from typing import cast

import numpy as np

from service.models.textcnn.config import TextCNNConfig
from service.preprocessing.markup import count_markup
from service.preprocessing.specs import TextSpec
from service.preprocessing.tokenizer import Span
from service.preprocessing.transforms import ModelInput
from service.preprocessing.transforms.text import TextTransform
from service.runtime.arrays import Array
from service.schemas import Phrase, TextExplanation
from service.store.version import ModelArtifacts
from service.tasks.base import Forward, Task

SECONDS_PER_TEXT = 15e-6  # of tokenization and postprocessing
SECONDS_PER_CHARACTER = 0.5e-6  # of tokenization and the forward pass
SECONDS_PER_MARKUP = 16e-6  # the slowest kind is a repair of mojibake
NON_ASCII_FACTOR = 3  # such text is normalised first, which may expand a character to several words
MAX_QUOTE_LENGTH = 500  # characters quoted; the offsets still cover all of a longer phrase
MAX_PHRASE_COUNT = 200
TYPICAL_CLAUSE_TOKENS = 11
# Each deletion runs the whole text again, so they share a budget: this, plus twice the text.
BASE_DELETION_TOKENS = 100
MAX_DELETION_TOKENS = 1_000
MIN_CLEAR_EFFECT = 0.2  # in log-odds; the sign of a smaller effect is noise


def _split_into_phrases(text: str, spans: list[Span], count: int) -> list[slice]:
    """Partition the token indices into about `count` ranges, preferably at punctuation."""
    length = min(len(spans) / max(count, 1), TYPICAL_CLAUSE_TOKENS)
    boundaries = [0]
    for index, ((_, previous_end), (start, _)) in enumerate(pairwise(spans), 1):
        slack = 0.5 if text[previous_end - 1] in ".,;!?。、，" else 1.5
        # The pieces of a word share its span, and stay together.
        if index - boundaries[-1] >= int(length * slack) and start >= previous_end:
            boundaries.append(index)
    return list(map(slice, boundaries, [*boundaries[1:], len(spans)]))


def _rescale_to_total(weights: list[float], total: float) -> list[float]:
    """Multiply the weights that have the sign of `total` by one factor, and divide the others."""
    support = abs(sum(weight for weight in weights if weight * total > 0))
    opposition = sum(map(abs, weights)) - support
    if not support:  # no factor can keep the signs
        return [weight + (total - sum(weights)) / len(weights) for weight in weights]
    # The root of support * factor - opposition / factor = |total|.
    factor = (abs(total) + sqrt(total**2 + 4 * support * abs(opposition))) / (2 * support)
    return [weight * factor if weight * total > 0 else weight / factor for weight in weights]


class TextTask(Task):
    architecture: TextCNNConfig
    min_length: int

    def __init__(self, artifacts: ModelArtifacts) -> None:
        super().__init__(artifacts)
        self.min_length = max(self.architecture.widths)
        spec = cast(TextSpec, artifacts.manifest.preprocessing)
        self._transform = TextTransform(spec, artifacts.vocabulary, self.min_length)
        self.decode = self._transform.split_text
        self.prepare = self._transform.prepare

    def estimate_seconds(self, item: str) -> float:
        seconds = len(item) * SECONDS_PER_CHARACTER * (1 if item.isascii() else NON_ASCII_FACTOR)
        return SECONDS_PER_TEXT + seconds + count_markup(item) * SECONDS_PER_MARKUP

    def make_probe_inputs(self, rng: np.random.Generator) -> list[Array]:
        lengths = (self.min_length + extra for extra in (5, 5, 0, 1, 70))
        return [rng.integers(self.architecture.vocabulary_size, size=length) for length in lengths]

    def explain(
        self, item: str, prepared: ModelInput, layers: dict[str, Array], forward: Forward
    ) -> TextExplanation:
        """Weigh each phrase by its log-odds alone, and by the effect of deleting it.

        Deletion misses a phrase that others repeat, and a phrase alone misses a negation. So the
        weight is their sum, unless deletion clearly has the other sign. The weights are then
        scaled to add up to the text's log-odds less those of an empty input.
        """
        spans = self._transform.find_token_spans(item)
        ids = prepared.array[: len(spans)].tolist()
        label, runner_up = np.argsort(-layers["output"], kind="stable")[:2].tolist()

        def compute_log_odds(logits: Array) -> float:
            return float(logits[label] - logits[runner_up]) / self.calibration.temperature

        def score_sequences(sequences: list[list[int]]) -> list[float]:
            inputs = [np.array(part + [0] * (self.min_length - len(part))) for part in sequences]
            return [compute_log_odds(row[0]) for row in forward(inputs)]

        deletion_count = min(BASE_DELETION_TOKENS + 2 * len(ids), MAX_DELETION_TOKENS) // len(ids)
        ranges = _split_into_phrases(item, spans, deletion_count)
        baseline, *scores = score_sequences([[], *(ids[phrase] for phrase in ranges)])
        weights = {phrase: score - baseline for phrase, score in zip(ranges, scores, strict=True)}
        ranges = sorted(ranges, key=lambda phrase: -abs(weights[phrase]))[:MAX_PHRASE_COUNT]
        remainders = [ids[: part.start] + ids[part.stop :] for part in ranges[:deletion_count]]
        log_odds = compute_log_odds(layers["output"])
        for phrase, score in zip(ranges, score_sequences(remainders), strict=False):
            effect = log_odds - score
            weights[phrase] += effect
            if weights[phrase] * effect <= 0 and abs(effect) > MIN_CLEAR_EFFECT:
                weights[phrase] = effect
        shares = _rescale_to_total([weights[phrase] for phrase in ranges], log_odds - baseline)
        phrases = []
        for phrase, share in zip(ranges, shares, strict=True):
            start = spans[phrase.start][0]
            end = spans[phrase.stop - 1][1]
            quote = item[start:end][:MAX_QUOTE_LENGTH]
            phrases.append(Phrase(text=quote, start=start, end=end, weight=round(share, 5)))
        phrases.sort(key=lambda phrase: -abs(phrase["weight"]))
        return {"phrases": phrases, "tokens": spans}
