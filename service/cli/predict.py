"""`convserve predict`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from os.path import exists
from pathlib import Path
from typing import Any

import click

from service.cli import flags
from service.terminal import print_status

CONCURRENT_REQUESTS = 4  # keeps a small server busy, and leaves room in its queue for others
ANSWER_OPTIONS = "top_k", "min_confidence", "crop", "format"
FORMAT_BY_SUFFIX = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl"}


@contextmanager
def _open_model(options: dict[str, Any]) -> Iterator[tuple[str, Callable[..., Iterator[Any]]]]:
    """Yield the model's input kind and a function that classifies items, locally or at `url`."""
    name = options["name"]
    if not (url := options["url"]):
        from service.local import Classifier

        classifier = Classifier(name, options["version"], options["store"])
        yield classifier.model.kind, classifier.classify_all
        return
    import requests

    from service.client import Client

    url = url if "://" in url else f"http://{url}"
    client = Client(url, api_key=options["api_key"], max_file_bytes=options["max_file_bytes"])
    try:
        model = client.model(name)
        classify = client.classify_images if model["kind"] == "image" else client.classify_texts
        # Request one version throughout, even if another is activated during the run.
        version = options["version"] or model["version"]
        yield model["kind"], partial(classify, model=name, version=version)
    except (requests.ConnectionError, requests.Timeout) as error:
        raise click.ClickException(f"The server at {url} does not respond.") from error


@click.command()
@click.argument("name")
@click.argument("inputs", nargs=-1, required=True)
@flags.readable_store
@click.option("--url", help="Send the inputs to this server, instead of running the model locally.")
@click.option("--api-key", envvar="CONVSERVE_API_KEY", help="For --url.", show_envvar=True)
@click.option("--max-file-bytes", default=32 * 2**20, help="For --url: the largest file to send.")
@flags.version
@flags.workers
@click.option("--top-k", type=flags.POSITIVE_INT, help="Show this many classes.")
@click.option("--min-confidence", type=click.FloatRange(0, 1), help="Threshold for `uncertain`.")
@flags.image_options
@flags.table_format
@click.option("--lines", is_flag=True, help="Read each line of a file as a text, even in a CSV.")
@click.option("--csv", "output_format", flag_value="csv", help="Write CSV (default for tables).")
@click.option("--json", "--jsonl", "output_format", flag_value="jsonl", help="Write JSON Lines.")
@click.option("--output", "-o", type=flags.OUTPUT_FILE, help="Write to this .csv or .jsonl file.")
def predict(inputs: tuple[str, ...], output: Path | None, **options: Any) -> None:
    """Classify images, sentences or the rows of a table.

    For an image model, INPUTS are files, directories, or tables with the column `file`. For a text
    model they are sentences, files with one per line, directories of .txt files, or tables as
    `train` reads them, whose rows are written with the answer appended. `-` is standard input. With
    --url, --workers counts concurrent requests (default 4). The exit status is 1 if an item fails.
    """
    from service.cli.output import ResultWriter
    from service.datasets.records import TableFormat
    from service.datasets.unlabelled import open_inputs
    from service.runtime.parallel import map_chunks

    output_format = options["output_format"]
    if output:
        if not (output_format := output_format or FORMAT_BY_SUFFIX.get(output.suffix.lower())):
            raise click.BadParameter("must end in .csv or .jsonl", param_hint="--output")
        if output.exists() and any(map(output.samefile, filter(exists, inputs))):
            raise click.BadParameter("the file is also an input", param_hint="--output")
    answer_options = {key: options[key] for key in ANSWER_OPTIONS if options[key] is not None}
    is_remote = bool(options["url"])
    worker_count = options["worker_count"] or (CONCURRENT_REQUESTS if is_remote else None)
    with _open_model(options) as (kind, classify):
        table_format = flags.build_from_options(TableFormat, options)
        table = open_inputs(inputs, kind, table_format, options["lines"])
        if (first_record := next(table.records, None)) is None:
            raise click.ClickException("INPUTS contain no items to classify.")
        output_format = output_format or table.kind
        top_k = answer_options.setdefault("top_k", None if output_format == "jsonl" else 1)
        writer = ResultWriter(table, output_format, top_k or 1, output)

        def classify_chunk(chunk: list[tuple[Any, Any]]) -> Iterator[Any]:
            """Also format the rows, as the work that is left to the parent limits the speedup."""
            fields, items = zip(*chunk, strict=True)
            return map(writer.format_row, fields, classify(items, **answer_options))

        entries = ((row.fields, row.values[0]) for row in chain([first_record], table.records))
        writer.write_rows(map_chunks(classify_chunk, entries, worker_count, threads=is_remote))
    if writer.error_count:
        print_status(f"Items that failed: {writer.error_count:,}.")
        raise SystemExit(1)
