"""Load the labelled datasets, and split them into training and validation.

Throughout the recipe, a `sign` is 1 for positive, -1 for negative and 0 for neutral.
"""

import csv
import io
import re
import tarfile
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from math import exp
from pathlib import Path
from statistics import fmean
from typing import NamedTuple
from zlib import crc32

from service.preprocessing.markup import clean_text

WRITTEN_DIRECTORY = Path(__file__).with_name("written")  # model-written and model-labelled text
SMOOTHED_TARGET = 0.97  # the probability of the labelled class, after label smoothing
SIGN_BY_LABEL = {"+": 1, "-": -1, "0": 0, "positive": 1, "negative": -1, "neutral": 0}
# Ratings range from -4 to 4. The `opinion` target rises from 0 to 1 between these two magnitudes.
MAX_NEUTRAL_RATING = 0.25
MIN_POLAR_RATING = 1.0
LOGIT_PER_RATING = 2.5
MIN_REVIEW_RATING = 0.4  # a review is dropped if its mean sentence rating is smaller in magnitude
VALIDATION_FRACTION = 0.25
WRITTEN_SENTENCE_VALIDATION_FRACTION = 0.1
TWEET_AND_FILM_VALIDATION_FRACTION = 0.2


class Example(NamedTuple):
    text: str
    positive: float  # P(positive | opinion)
    opinion: float | None  # P(the text is English and not neutral); None if unknown
    weight: float = 1  # in the loss

    @property
    def polarity(self) -> float:
        """The expected sign, from -1 to 1."""
        opinion = 1 if self.opinion is None else self.opinion
        return (2 * self.positive - 1) * opinion


def make_example(text: str, sign: int) -> Example:
    if sign == 0:
        return Example(text, positive=0.5, opinion=0)
    return Example(text, positive=SMOOTHED_TARGET if sign > 0 else 1 - SMOOTHED_TARGET, opinion=1)


def compute_sigmoid(logit: float) -> float:
    return 1 / (1 + exp(-logit))


class Review(NamedTuple):
    sentences: list[Example]
    sign: int

    def to_example(self) -> Example:
        return make_example(" ".join(sentence.text for sentence in self.sentences), self.sign)


@dataclass
class Split:
    """Sentences and reviews, keyed by dataset name."""

    sentences: defaultdict[str, list[Example]] = field(default_factory=lambda: defaultdict(list))
    reviews: defaultdict[str, list[Review]] = field(default_factory=lambda: defaultdict(list))

    def list_sentences(self, exclude: Container[str] = ()) -> list[Example]:
        """Concatenate the sentences of all datasets, except those named in `exclude`."""
        return [
            sentence
            for name, sentences in self.sentences.items()
            if name not in exclude
            for sentence in sentences
        ]


def _make_rated_example(text: str, rating: float) -> Example:
    if abs(rating) < MAX_NEUTRAL_RATING:
        return make_example(text, 0)
    opinion = (abs(rating) - MAX_NEUTRAL_RATING) / (MIN_POLAR_RATING - MAX_NEUTRAL_RATING)
    return Example(text, compute_sigmoid(LOGIT_PER_RATING * rating), min(1, opinion))


def _read_sst(data_directory: Path, suffix: str) -> list[Example]:
    content = (data_directory / f"text/sst2/stsa.binary.{suffix}").read_text(encoding="utf-8")
    return [make_example(line[2:], 2 * int(line[0]) - 1) for line in content.strip().split("\n")]


def _read_tables(path: Path) -> Iterator[tuple[str, list[dict[str, str]]]]:
    """Yield the name and the records of each CSV file in the archive at `path`."""
    with tarfile.open(path) as archive:
        for member in archive:
            if member.name.endswith(".csv") and (file := archive.extractfile(member)):
                records = csv.DictReader(io.TextIOWrapper(file, "utf-8", newline=""))
                yield Path(member.name).stem, list(records)


def _parse_record(record: dict[str, str]) -> Example:
    return make_example(record["text"], SIGN_BY_LABEL[record["label"]])


class Datasets:
    def __init__(self, data_directory: Path, written_directory: Path = WRITTEN_DIRECTORY) -> None:
        self.training = Split()
        self.validation = Split()
        self.training.sentences["sst"] = _read_sst(data_directory, "train")
        self.validation.sentences["sst"] = _read_sst(data_directory, "dev")
        self.sst_phrases = _read_sst(data_directory, "phrases.train.derived")
        self.sst_test = _read_sst(data_directory, "test")
        for name, records in _read_tables(data_directory / "text/opinions.tar.xz"):
            if "rating" in records[0]:
                self._add_rated_records(name, records)
            else:
                self._add_labelled_records(name, records, VALIDATION_FRACTION)
        tables = dict(_read_tables(data_directory / "text/reviews.tar.xz"))
        self._add_labelled_records("tweets", tables["tweets"], TWEET_AND_FILM_VALIDATION_FRACTION)
        self._add_film_reviews(tables["films"])
        self.app_test = list(map(_parse_record, tables["apps"]))  # no licence: never trained on
        for path in sorted(written_directory.glob("*.txt")):
            self._add_written_file(path)

    def _select_split(self, key: str, validation_fraction: float = VALIDATION_FRACTION) -> Split:
        """Split by hash, so that an item's split does not depend on the other items."""
        is_validation = crc32(key.encode()) % 100 < 100 * validation_fraction
        return self.validation if is_validation else self.training

    def _add_labelled_records(
        self, dataset_name: str, records: list[dict[str, str]], validation_fraction: float
    ) -> None:
        for example in map(_parse_record, records):
            split = self._select_split(example.text, validation_fraction)
            split.sentences[dataset_name].append(example)

    def _add_film_reviews(self, records: list[dict[str, str]]) -> None:
        """Split each review into sentences, which have no label of their own."""
        for record in records:
            texts = re.split(r"(?<=[.!?])\s+", clean_text(record["text"]).strip())
            sentences = [Example(text, positive=0.5, opinion=None) for text in texts]
            split = self._select_split(record["text"], TWEET_AND_FILM_VALIDATION_FRACTION)
            split.reviews["films"].append(Review(sentences, SIGN_BY_LABEL[record["label"]]))

    def _add_rated_records(self, dataset_name: str, records: list[dict[str, str]]) -> None:
        """Keep each document in one split. A record's `id` is DOCUMENT_SENTENCE."""
        documents = defaultdict(list)
        for record in records:
            documents[record["id"].split("_")[0]].append((record["text"], float(record["rating"])))
        for document_id, document in documents.items():
            split = self._select_split(document_id)
            sentences = [_make_rated_example(text, rating) for text, rating in document]
            split.sentences[dataset_name] += sentences
            mean_rating = fmean(rating for _, rating in document)
            if abs(mean_rating) >= MIN_REVIEW_RATING:
                split.reviews[dataset_name].append(Review(sentences, 1 if mean_rating > 0 else -1))

    def _add_written_file(self, path: Path) -> None:
        """Parse lines of `LABEL sentence`. `# STARS` starts a review, and a blank line ends it."""
        for block in path.read_text(encoding="utf-8").strip().split("\n\n"):
            lines = block.strip().split("\n")
            sentences = [
                make_example(line[2:], SIGN_BY_LABEL[line[0]]) for line in lines if line[0] != "#"
            ]
            if lines[0].startswith("#"):
                stars = int(lines[0][2])
                split = self._select_split(block)
                split.sentences["written reviews"] += sentences
                split.reviews["written"].append(Review(sentences, 1 if stars > 3 else -1))
            else:
                for sentence in sentences:
                    split = self._select_split(sentence.text, WRITTEN_SENTENCE_VALIDATION_FRACTION)
                    split.sentences["written"].append(sentence)
