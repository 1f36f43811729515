"""Make reviews from labelled sentences, and variants of real reviews."""

from collections.abc import Sequence
from random import Random

from recipes.sentiment.datasets import Example, Review

SENTENCE_COUNTS = (2, 2, 2, 3, 3, 3, 4, 4, 5, 6, 7, 8, 10, 14, 20)


class ReviewSynthesiser:
    def __init__(self, sentences: Sequence[Example], rng: Random) -> None:
        self._rng = rng
        self._pools = [  # negative, neutral, positive
            [sentence for sentence in sentences if round(sentence.polarity) == sign]
            for sign in (-1, 0, 1)
        ]

    def join_sentences(self) -> str:
        """Sample a mixture of polarities."""
        rng = self._rng
        positive_fraction = rng.betavariate(0.7, 0.7)
        neutral_fraction = 1 if rng.random() < 0.08 else rng.choice((0, 0.2, 0.2, 0.4, 0.6))
        pool_weights = (
            (1 - positive_fraction) * (1 - neutral_fraction),
            neutral_fraction,
            positive_fraction * (1 - neutral_fraction),
        )
        pools = rng.choices(self._pools, pool_weights, k=rng.choice(SENTENCE_COUNTS))
        return " ".join(rng.choice(pool).text for pool in pools)

    def shuffle_review(self, review: Review) -> Example:
        """Return 70 to 100% of the sentences of `review`, in random order."""
        count = round(len(review.sentences) * self._rng.uniform(0.7, 1))
        sentences = self._rng.sample(review.sentences, min(count, max(SENTENCE_COUNTS)))
        return Review(sentences, review.sign).to_example()
