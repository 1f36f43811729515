"""Sample non-English text from unigram frequencies. It is labelled neutral."""

from itertools import accumulate
from random import Random

from wordfreq import top_n_list, word_frequency

from recipes.sentiment.datasets import Example, make_example

LANGUAGES = ("de", "fr", "es") * 3 + ("it", "pt", "nl", "sv", "da", "pl", "tr", "id", "ro")
WORDS_PER_LANGUAGE = 20_000
# Review vocabulary that these languages share with English.
COGNATES = """super top ok excellent terrible horrible fatal perfect ideal impeccable service hotel
restaurant film pizza cool original formidable genial brutal normal okay service super""".split()  # noqa: SIM905


class NonEnglishGenerator:
    def __init__(self, rng: Random) -> None:
        self._rng = rng
        self._words = {
            language: top_n_list(language, WORDS_PER_LANGUAGE) for language in set(LANGUAGES)
        }
        self._cumulative_weights = {
            language: list(accumulate(word_frequency(word, language) for word in words))
            for language, words in self._words.items()
        }

    def _sample_words(self, count: int) -> list[str]:
        language = self._rng.choice(LANGUAGES)
        weights = self._cumulative_weights[language]
        return self._rng.choices(self._words[language], cum_weights=weights, k=count)

    def generate_sentence(self) -> Example:
        rng = self._rng
        words = self._sample_words(rng.choice((2, 2, 2, 3, 3, 3, 4, 4, 5, 6, 8, 12, 30)))
        if rng.random() < 0.6:
            words.insert(rng.randint(0, len(words)), rng.choice(COGNATES))
        if rng.random() < 0.3:
            words[rng.randrange(len(words))] += ","
        return make_example(" ".join(words) + rng.choice((".", ".", "!", "")), 0)

    def insert_name(self, example: Example) -> Example:
        """Insert up to three non-English words, like a dish or brand name, and keep the targets."""
        words = example.text.split()
        name_words = self._sample_words(self._rng.randint(1, min(3, len(words) // 4 + 1)))
        words.insert(self._rng.randint(0, len(words)), " ".join(name_words))
        return example._replace(text=" ".join(words))
