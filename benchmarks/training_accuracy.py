"""Train on the intent and news datasets with default settings, and evaluate on the test splits."""

import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from benchmarks.servers import CONVSERVE
from service.local import Classifier


class Dataset(NamedTuple):
    """The paths are relative to the data directory."""

    train_path: str
    test_path: str


class Metrics(NamedTuple):
    accuracy: float
    flag_rate: float
    unflagged_accuracy: float
    outlier_flag_rate: float
    training_seconds: float
    model_mb: float

    def __str__(self) -> str:
        return (
            f"{self.accuracy:.1%} accuracy, {self.flag_rate:.1%} flagged, "
            f"{self.unflagged_accuracy:.1%} accuracy if unflagged, "
            f"{self.outlier_flag_rate:.1%} of outliers flagged; "
            f"{self.training_seconds:.0f} s, {self.model_mb:.1f} MB"
        )


OUTLIER_PATH = "text/intents/clinc150/out-of-scope.txt"
DATASETS = {
    name + suffix: Dataset(f"text/intents/{name}/{train_file}", f"text/intents/{name}/test.csv")
    for name in ("banking77", "clinc150")
    for suffix, train_file in (("", "train-10.csv"), ("-all", "train-all.csv"))
}
DATASETS |= {
    name: Dataset(f"text/languages/{name}/train-10.csv", f"text/languages/{name}/test.csv")
    for name in ("news-zh", "intents-de", "intents-ja")
}


def measure_training(data_directory: Path, dataset: Dataset, train_flags: list[str]) -> Metrics:
    with tempfile.TemporaryDirectory() as store:

        def run_command(*arguments: str | Path) -> bytes:
            command = [CONVSERVE, *arguments, "--store", store]
            return subprocess.run(command, check=True, capture_output=True).stdout

        train_path = data_directory / dataset.train_path
        test_path = data_directory / dataset.test_path
        start_time = time.perf_counter()
        run_command("train", "text", train_path, "--name", "model", *train_flags)
        training_seconds = time.perf_counter() - start_time
        report = json.loads(run_command("evaluate", "model", test_path, "--json"))
        outliers = (data_directory / OUTLIER_PATH).read_text(encoding="utf-8").splitlines()
        results = Classifier("model", store=Path(store)).classify_all(outliers, top_k=1)
        is_flagged = [isinstance(result, Exception) or result["uncertain"] for result in results]
        model_bytes = sum(file.stat().st_size for file in Path(store, "model/1").iterdir())
    return Metrics(
        accuracy=report["accuracy"],
        flag_rate=report["uncertain_share"],
        unflagged_accuracy=report["accuracy_when_certain"],
        outlier_flag_rate=float(np.mean(is_flagged)),
        training_seconds=training_seconds,
        model_mb=model_bytes / 1e6,
    )


@click.command(help=__doc__)
@click.argument("data_directory", type=click.Path(exists=True, path_type=Path))
@click.argument("dataset_names", nargs=-1, type=click.Choice(list(DATASETS)))
@click.option("--seeds", default=3, help="Number of training runs per dataset.")
@click.option("--teacher", help="Passed to `convserve train text`.")
def main(
    data_directory: Path, dataset_names: tuple[str, ...], seeds: int, teacher: str | None
) -> None:
    for name in dataset_names or DATASETS:
        dataset = DATASETS[name]
        flags = ["--teacher", teacher] if teacher else []
        runs = []
        for seed in range(seeds):
            runs.append(measure_training(data_directory, dataset, [*flags, "--seed", str(seed)]))
            print(f"{name}, seed {seed}: {runs[-1]}", flush=True)
        print(f"{name}, mean: {Metrics(*np.mean(runs, axis=0))}", flush=True)


if __name__ == "__main__":
    main()
