"""Measure `convserve train text` on the datasets of Kim (2014), and on waimai (Chinese)."""

import csv
import json
import subprocess
import tempfile
import time
from collections.abc import Iterator
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from benchmarks.servers import CONVSERVE

TOTAL_FOLDS = 10

type Rows = list[tuple[str, str]]  # text and label


class Split(NamedTuple):
    train: Rows
    test: Rows
    validation: Rows | None = None


def read_lines(path: Path, encoding: str = "latin-1") -> list[str]:
    return path.read_bytes().decode(encoding).rstrip("\n").split("\n")


def read_labelled_lines(path: Path, encoding: str = "latin-1") -> Rows:
    """Parse lines of `LABEL text`. For TREC's `COARSE:fine` labels, keep the coarse label."""
    pairs = (line.split(" ", 1) for line in read_lines(path, encoding))
    return [(text, label.partition(":")[0]) for label, text in pairs]


def generate_folds(rows: Rows, fold_count: int) -> Iterator[Split]:
    """Yield the first `fold_count` splits of a 10-fold cross-validation."""
    fold_indices = np.random.default_rng(0).permutation(len(rows)) % TOTAL_FOLDS
    for fold_index in range(fold_count):
        is_test = fold_indices == fold_index
        yield Split(train=list(compress(rows, ~is_test)), test=list(compress(rows, is_test)))


def generate_splits(directory: Path, fold_count: int) -> Iterator[Split]:
    if directory.name == "trec":
        yield Split(
            train=read_labelled_lines(directory / "TREC.train"),
            test=read_labelled_lines(directory / "TREC.test"),
        )
    elif directory.name == "sst2":  # as in the paper: train on phrases too, and validate on `dev`
        sentences, phrases, test, validation = (
            read_labelled_lines(directory / f"stsa.binary.{suffix}", "utf-8")
            for suffix in ("train", "phrases.train.derived", "test", "dev")
        )
        held_out_texts = {text for text, _ in test + validation}
        train = [(text, label) for text, label in sentences + phrases if text not in held_out_texts]
        yield Split(train, test, validation)
    elif directory.name == "waimai":
        with (directory / "waimai_10k.csv").open(encoding="utf-8", newline="") as file:
            rows = [(record["review"], record["label"]) for record in csv.DictReader(file)]
        yield from generate_folds(rows, 1)
    else:  # MR and Subj have one file per label
        paths = sorted(directory.iterdir())
        rows = [(text, path.suffix) for path in paths for text in read_lines(path)]
        yield from generate_folds(rows, fold_count)


def evaluate_split(split: Split, train_flags: list[str]) -> tuple[float, float]:
    """Return the test accuracy, and the duration of `convserve train` in seconds."""
    with tempfile.TemporaryDirectory() as directory:
        for name, rows in split._asdict().items():
            with Path(directory, name).open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows([("text", "label"), *(rows or [])])

        def run_command(*arguments: str) -> bytes:
            command = [CONVSERVE, *arguments, "--store", "store"]
            return subprocess.run(command, cwd=directory, check=True, capture_output=True).stdout

        validation_flags = ["--validation", "validation"] if split.validation else []
        start_time = time.perf_counter()
        run_command("train", "text", "train", "--name", "model", *train_flags, *validation_flags)
        seconds = time.perf_counter() - start_time
        return json.loads(run_command("evaluate", "model", "test", "--json"))["accuracy"], seconds


@click.command(help=__doc__)
@click.argument("data_directory", type=click.Path(exists=True, path_type=Path))
@click.argument("dataset_names", nargs=-1)
@click.option("--folds", default=TOTAL_FOLDS, help="Number of the 10 folds to run for MR and Subj.")
@click.option("--teacher", help="Passed to `convserve train text`. `none` matches CNN-rand.")
def main(
    data_directory: Path, dataset_names: tuple[str, ...], folds: int, teacher: str | None
) -> None:
    train_flags = ["--teacher", teacher] if teacher else []
    for name in dataset_names or ("mr", "sst2", "subj", "trec", "waimai"):
        splits = generate_splits(data_directory / "text" / name, folds)
        results = [evaluate_split(split, train_flags) for split in splits]
        accuracy, seconds = np.mean(results, axis=0)
        print(f"{name}: {accuracy:.2%} over {len(results)} runs of {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
