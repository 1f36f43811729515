"""Fine-tune `sentiment` version 2 on tweets and film reviews, and publish the result to a store."""

from pathlib import Path

import click
import numpy as np

from recipes.sentiment.corpus import build_corpus
from recipes.sentiment.datasets import WRITTEN_DIRECTORY, Datasets
from recipes.sentiment.network import SPEC, SentimentNetwork
from recipes.sentiment.student import fine_tune_network
from service.evaluation.metrics import compute_validation_scores
from service.export.publish import TrainingResult, publish_model
from service.models.textcnn.module import quantise_weights
from service.store.catalog import Store
from service.store.version import read_artifacts

BASE_VERSION = 2


@click.command(help=__doc__)
@click.argument("data_directory", type=click.Path(exists=True, path_type=Path))
@click.argument("store", type=click.Path(path_type=Path))
@click.option(
    "--written-directory", default=WRITTEN_DIRECTORY, type=Path, help="Model-written examples."
)
@click.option("--scale", default=1.0, help="Multiplies the counts of the sampled examples.")
def main(data_directory: Path, store: Path, written_directory: Path, scale: float) -> None:
    datasets = Datasets(data_directory, written_directory)
    base = read_artifacts(Store().locate_version("sentiment", BASE_VERSION))
    film_reviews = [review.to_example() for review in datasets.training.reviews["films"]]
    new_examples = datasets.training.sentences["tweets"] + film_reviews
    network = SentimentNetwork(base, (example.text for example in new_examples))
    corpus = build_corpus(datasets, network, scale)
    fine_tune_network(network, corpus)
    config = quantise_weights(network.module, network.config)

    sst = datasets.validation.sentences["sst"]
    predictions = network.label_texts([example.text for example in sst])
    is_positive = np.array([prediction.positive > 0.5 for prediction in predictions])
    changes = {
        "architecture": config,
        "preprocessing": SPEC,
        "scores": compute_validation_scores(is_positive == [item.polarity > 0 for item in sst]),
        "data": [*base.manifest.data, "reviews"],
        "recipe": {"base_version": BASE_VERSION, "items": len(corpus), "epochs": 1, "seed": 0},
    }
    manifest = base.manifest.model_copy(update=changes)
    result = TrainingResult(network.module, manifest, network.tokens)
    version = publish_model(Store(store), "sentiment", result)
    click.echo(f"Published sentiment version {version}: {manifest.scores}")


if __name__ == "__main__":
    main()
