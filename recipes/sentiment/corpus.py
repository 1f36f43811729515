"""Build the training corpus from labelled, synthetic and distilled examples."""

from collections.abc import Callable
from math import exp
from random import Random

from recipes.sentiment.augmentation import SentenceAugmenter, drop_characters
from recipes.sentiment.datasets import Datasets, Example, Split, make_example
from recipes.sentiment.network import SentimentNetwork
from recipes.sentiment.non_english import NonEnglishGenerator
from recipes.sentiment.review_synthesis import ReviewSynthesiser
from recipes.sentiment.templates import TemplateGenerator
from service.preprocessing.tokenizer import split_unicode_words

TWEET_REPEAT_COUNT = 3
# Small differences from a soft target give small gradients, which the hard labels would outweigh.
DISTILLED_WEIGHT = 5
# Version 2 misses more good long reviews than bad ones, as good ones often list faults too.
REVIEW_LOGIT_SHIFT = 0.75
LONG_REVIEW_CHARACTERS = 400  # a shorter review gets a proportional part of the shift
EMPTY_EXAMPLE = make_example("", 0)  # the baseline of `explain`
# Outside SST, a validation sentence of at most this many characters may also be trained on.
MAX_STOCK_PHRASE_LENGTH = 25


def _normalise_text(text: str) -> str:
    return "".join(word for word in split_unicode_words(text) if word.isalnum())


def _collect_held_out_texts(datasets: Datasets) -> set[str]:
    examples = [*datasets.sst_test, *datasets.validation.sentences["sst"]]
    examples += [
        example
        for example in datasets.validation.list_sentences()
        if len(example.text) > MAX_STOCK_PHRASE_LENGTH
    ]
    return {_normalise_text(example.text) for example in examples} - {""}


def _sample_all[Item](samplers: list[tuple[int, Callable[[], Item]]], scale: float) -> list[Item]:
    """Call each sampler as often as its count says, times `scale`."""
    return [sample() for count, sample in samplers for _ in range(int(count * scale))]


def _generate_labelled_examples(training: Split, scale: float, rng: Random) -> list[Example]:
    sentences = training.list_sentences(exclude={"editorials", "tweets"})
    synthesiser = ReviewSynthesiser(sentences, rng)
    other_reviews = training.reviews["products"] + training.reviews["written"]
    templates = TemplateGenerator(rng)
    non_english = NonEnglishGenerator(rng)

    def sample_sign() -> int:
        return rng.choice((-1, 1))

    samplers: list[tuple[int, Callable[[], Example]]] = [
        (3_000, lambda: templates.generate_sentence(sample_sign())),
        (6_000, lambda: templates.generate_hard_sentence(sample_sign())),
        (1_000, lambda: templates.generate_short_phrase(sample_sign())),
        (1_000, templates.generate_rating),
        (2_000, lambda: templates.add_emoji(rng.choice(sentences))),
        (4_000, lambda: templates.add_emoji(EMPTY_EXAMPLE)),
        (5_000, lambda: EMPTY_EXAMPLE),
        (8_000, non_english.generate_sentence),
        (1_000, lambda: non_english.insert_name(rng.choice(sentences))),
        (6_000, lambda: synthesiser.shuffle_review(rng.choice(training.reviews["films"]))),
        (600, lambda: synthesiser.shuffle_review(rng.choice(other_reviews))),
    ]
    return [
        *training.sentences["tweets"] * TWEET_REPEAT_COUNT,
        *(review.to_example() for review in training.reviews["films"]),
        *_sample_all(samplers, scale),
    ]


def _shift_review(example: Example) -> Example:
    shift = REVIEW_LOGIT_SHIFT * min(1, len(example.text) / LONG_REVIEW_CHARACTERS)
    odds = example.positive * exp(shift)
    return example._replace(positive=odds / (odds + 1 - example.positive))


def _distil_examples(
    datasets: Datasets, teacher: SentimentNetwork, scale: float, rng: Random
) -> list[Example]:
    """Label text with version 2, so that fine-tuning keeps its answers outside the new data."""
    training = datasets.training
    augmenter = SentenceAugmenter(teacher.tokens, teacher.get_embeddings(), rng)
    synthesiser = ReviewSynthesiser(training.list_sentences(exclude={"editorials", "tweets"}), rng)
    sst_texts = [example.text for example in training.sentences["sst"]]
    other_texts = [example.text for example in training.list_sentences(exclude={"sst", "tweets"})]
    film_sentences = [line for review in training.reviews["films"] for line in review.sentences]
    samplers: list[tuple[int, Callable[[], str]]] = [
        (100_000, lambda: augmenter.sample_variant(sst_texts)),
        (10_000, lambda: rng.choice(datasets.sst_phrases).text),
        (5_000, lambda: rng.choice(film_sentences).text),
        (15_000, lambda: rng.choice(other_texts)),
        (5_000, lambda: drop_characters(rng.choice(other_texts), rng)),
        (15_000, lambda: augmenter.sample_variant(other_texts)),
    ]
    texts = sst_texts + _sample_all(samplers, scale)
    reviews = teacher.label_texts(_sample_all([(5_000, synthesiser.join_sentences)], scale))
    examples = [*teacher.label_texts(texts), *map(_shift_review, reviews)]
    return [example._replace(weight=DISTILLED_WEIGHT) for example in examples]


def build_corpus(datasets: Datasets, teacher: SentimentNetwork, scale: float = 1) -> list[Example]:
    """Return the corpus, without held-out texts. `scale` multiplies the sampled counts."""
    rng = Random(0)
    examples = _generate_labelled_examples(datasets.training, scale, rng)
    examples += _distil_examples(datasets, teacher, scale, rng)
    held_out_texts = _collect_held_out_texts(datasets)
    return [example for example in examples if _normalise_text(example.text) not in held_out_texts]
