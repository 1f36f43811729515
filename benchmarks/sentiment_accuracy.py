"""Measure the accuracy of `sentiment` over HTTP, on the splits that its recipe holds out."""

from itertools import product
from pathlib import Path

import click
import numpy as np

from benchmarks.scoring import SCORE_COLUMNS, format_score_row
from benchmarks.servers import Replica
from recipes.sentiment.datasets import Datasets, Example, make_example
from service.client import Client, RefusedError
from service.terminal import print_table

# Model-written sentences in French, German and Spanish.
NON_ENGLISH_PATH = Path(__file__).with_name("non_english.txt")
MIN_POLARITY = 0.83  # corresponds to a rating of 1 on the scale from -4 to 4
MIN_LONG_REVIEW_CHARACTERS = 300
COMPLAINTS = ("can't recommend", "don't like", "wouldn't buy", "didn't enjoy", "won't be using")
NOUNS = ("kettle", "app", "hotel", "book")
MARKUP_FORMS = (  # a template for the text, and the spelling of its apostrophe
    ("{}", "&#39;"),
    ("{}", "\\'"),
    ("{}", "\\u2019"),
    ("{}", "â€™"),
    ('<p class="review">{}</p>', "&rsquo;"),
    ("@shop {} https://example.com/best-deals", "'"),
)


def select_polar_sets(datasets: Datasets) -> dict[str, list[Example]]:
    polar_sets = {"SST-2, test": datasets.sst_test, "apps": datasets.app_test}
    for name in "sst", "products", "dynasent", "written":
        sentences = datasets.validation.sentences[name]
        polar_sets[name] = [
            example for example in sentences if abs(example.polarity) > MIN_POLARITY
        ]
    reviews = {
        name: [review.to_example() for review in datasets.validation.reviews[name]]
        for name in ("films", "products", "written")
    }
    polar_sets["films"] = reviews.pop("films")
    sets_by_label = {"tweets": datasets.validation.sentences["tweets"]}
    for name, examples in reviews.items():
        sets_by_label[f"{name}, long"] = [
            example for example in examples if len(example.text) > MIN_LONG_REVIEW_CHARACTERS
        ]
    for name, examples in sets_by_label.items():
        polar_sets[f"{name}, positive"] = [item for item in examples if item.polarity > 0]
        polar_sets[f"{name}, negative"] = [item for item in examples if item.polarity < 0]
    polar_sets["negated complaints"] = [
        make_example(template.format(f"I {complaint} this {noun}".replace("'", apostrophe)), -1)
        for complaint, noun, (template, apostrophe) in product(COMPLAINTS, NOUNS, MARKUP_FORMS)
    ]
    return polar_sets


def select_neutral_sets(datasets: Datasets) -> dict[str, list[str]]:
    """Return the texts that the model should flag: neutral or not English."""
    sentences = datasets.validation.sentences
    neutral_sets = {
        f"{name}, neutral": [example.text for example in sentences[name] if example.opinion == 0]
        for name in ("tweets", "dynasent", "products", "editorials", "written")
    }
    neutral_sets["other languages"] = NON_ENGLISH_PATH.read_text(encoding="utf-8").splitlines()
    return neutral_sets


@click.command(help=__doc__)
@click.argument("data_directory", type=click.Path(exists=True, path_type=Path))
@click.option("--store", default="model_store")
@click.option("--version", type=int, help="Version of `sentiment`. Default: the active version.")
def main(data_directory: Path, store: str, version: int | None) -> None:
    datasets = Datasets(data_directory)
    with Replica(store=store) as server, Client(server.url) as client:
        rows = []
        for name, examples in select_polar_sets(datasets).items():
            results = client.classify_texts([example.text for example in examples], version=version)
            labels = ["positive" if example.polarity > 0 else "negative" for example in examples]
            rows.append(format_score_row(name, labels, results))
        print_table(SCORE_COLUMNS, rows)
        for name, texts in select_neutral_sets(datasets).items():
            is_flagged = [
                isinstance(result, RefusedError) or result["uncertain"]
                for result in client.classify_texts(texts, version=version)
            ]
            print(f"{name}: {np.mean(is_flagged):.1%} of {len(texts):,} flagged")


if __name__ == "__main__":
    main()
