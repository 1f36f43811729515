"""Train on each photo data set with default settings, and score its test split and other photos."""

import subprocess
import tempfile
from pathlib import Path

import click
import numpy as np

from benchmarks.servers import CHECKOUT_CLI
from service.datasets.images import list_image_files
from service.local import Classifier
from service.terminal import print_table

DATASETS = "flowers", "fruit", "trashnet"
OTHER_PHOTO_STRIDE = 5  # every fifth test photo of the other data sets


def measure_model(root: Path, name: str, train_flags: list[str]) -> list[float]:
    """Return the rates in the columns of the printed table."""
    with tempfile.TemporaryDirectory() as store:
        command = [*CHECKOUT_CLI, "train", "image", str(root / name / "train"), *train_flags]
        command += ["--name", name, "--store", store]
        subprocess.run(command, check=True, capture_output=True)
        classifier = Classifier(name, store=store)

        def classify_files(paths: list[Path]) -> tuple[np.ndarray, np.ndarray]:
            answers = [classifier.classify(path.read_bytes()) for path in paths]
            labels = np.array([answer["label"] for answer in answers])
            return labels, np.array([answer["uncertain"] for answer in answers])

        paths = list(list_image_files(root / name / "test"))
        labels, is_flagged = classify_files(paths)
        is_correct = labels == [path.parent.name for path in paths]
        others = [
            path
            for other in DATASETS
            if other != name
            for path in list_image_files(root / other / "test")
        ]
        foreign = list(list_image_files(root / "fruit/foreign")) if name == "fruit" else []
        return [
            is_correct.mean(),
            is_flagged.mean(),
            is_correct[~is_flagged].mean(),
            classify_files(others[::OTHER_PHOTO_STRIDE])[1].mean(),
            classify_files(foreign)[1].mean() if foreign else np.nan,
        ]


@click.command(help=__doc__)
@click.argument("root", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("names", nargs=-1, type=click.Choice(DATASETS))
@click.option("--seeds", "seed_count", default=3, show_default=True)
@click.option("--backbone")
def main(root: Path, names: tuple[str, ...], seed_count: int, backbone: str | None) -> None:
    flags = ["--backbone", backbone] if backbone else []
    rows = []
    for name in names or DATASETS:
        runs = [measure_model(root, name, [*flags, f"--seed={seed}"]) for seed in range(seed_count)]
        columns = np.transpose(runs) * 100
        rows.append([name, *(f"{x.mean():.1f} ({x.min():.1f}-{x.max():.1f})" for x in columns)])
    header = ["%", "accuracy", "flagged", "accuracy if not", "other sets flagged", "foreign"]
    print_table(header, rows)


if __name__ == "__main__":
    main()
