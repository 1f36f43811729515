"""`convserve evaluate`."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from service.cli import flags
from service.datasets.records import SkippedItems, TableFormat
from service.evaluation import scoring
from service.evaluation.metrics import format_percent, format_thresholds
from service.local import Classifier
from service.runtime.parallel import map_chunks
from service.terminal import print_table


def _print_report(report: dict[str, Any], threshold: float) -> None:
    print(f"Accuracy: {report['accuracy']:.2%} on {report['items']:,} items")
    if report["refused"]:
        print(f"Refused, and counted as errors: {report['refused']:,}")
    print(f"Expected calibration error: {report['calibration_error']:.4f}")
    certain_accuracy = format_percent(report["accuracy_when_certain"])
    print(f"Uncertain: {report['uncertain_share']:.2%}; accuracy of the others: {certain_accuracy}")
    if classes := report["classes"]:
        baseline = max(scores["items"] for scores in classes.values()) / report["items"]
        print(f"Majority-class baseline: {baseline:.2%}\n")
        rows = [
            [label, *map(format_percent, (scores["precision"], scores["recall"])), scores["items"]]
            for label, scores in classes.items()
        ]
        print_table(["class", "precision", "recall", "items"], rows)
    else:
        print(f"Exact match, separators included: {report['exact_accuracy']:.2%}")
    print(f"\n{format_thresholds(report['thresholds'], threshold)}")
    if mistakes := report["worst_mistakes"]:
        print("\nThe most confident mistakes:")
        cells = (mistake.values() for mistake in mistakes)
        rows = [[label, predicted, f"{score:.3f}", item] for item, label, predicted, score in cells]
        print_table(["true", "predicted", "confidence", "item"], rows)


@click.command()
@click.argument("name")
@click.argument("data", type=flags.PATH)
@flags.readable_store
@flags.version
@flags.table_format
@flags.image_options
@flags.workers
@flags.as_json
@click.option("--plot", type=flags.OUTPUT_FILE, help="Plot the report to a PNG, SVG or PDF file.")
def evaluate(data: Path, as_json: bool, plot: Path | None, **options: Any) -> None:
    """Evaluate a model on labelled data.

    DATA has any format that `train` accepts. Of an IDX dataset, the test split is used.
    """
    if plot:
        if plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise click.BadParameter("must end in .png, .svg or .pdf", param_hint="--plot")
        from service.evaluation.plots import save_plots  # raises now if matplotlib is missing
    classifier = Classifier(options["name"], options["version"], options["store"])
    model = classifier.model
    table_format = flags.build_from_options(TableFormat, options)
    skipped = SkippedItems()
    items = scoring.stream_labelled_items(model.manifest, data, table_format, skipped)
    score = partial(scoring.score_items, classifier, crop=options["crop"], format=options["format"])
    results = tqdm(map_chunks(score, items, options["worker_count"]), delay=1, disable=None)
    threshold = model.manifest.calibration.min_confidence
    report = scoring.build_report(results, scoring.get_classes(model.manifest), threshold)
    if as_json:
        identity = {"model": model.name, "version": model.version}
        print(json.dumps({**identity, "skipped": skipped.count, **report}))
    else:
        skip_note = f"; {skipped.count:,} skipped" if skipped.count else ""
        print(f"{model.name} version {model.version}{skip_note}")
        _print_report(report, threshold)
    if plot:
        save_plots(report, plot)
