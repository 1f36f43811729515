"""Measure the accuracy of `digits` over HTTP, and its flag rate on out-of-distribution images."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import click
import numpy as np
from PIL import Image, ImageDraw

from benchmarks.samples import encode_image, load_image_files, load_images
from benchmarks.scoring import SCORE_COLUMNS, format_score_row
from benchmarks.servers import Replica
from benchmarks.synthetic_digits import SyntheticDigitGenerator
from recipes.digits.glyphs import read_archive, read_european_scans, read_printed_cells
from recipes.numbers import typefaces
from service.client import Client, RefusedError
from service.datasets.images import read_idx
from service.terminal import print_table

OUTLIER_COUNT = 1000  # images per dataset of `generate_outlier_sets`
SYNTHETIC_COUNT = 500  # images per synthetic digit category
DIGIT_LIKE_LETTERS = "IOSZ"


def draw_scribble(rng: np.random.Generator) -> Image.Image:
    """Draw a random walk with momentum. The recipe generates its training outliers differently."""
    velocity = np.zeros(2)
    points = [np.full(2, 100.0)]
    for _ in range(rng.integers(60, 200)):
        velocity = 0.85 * velocity + rng.normal(0, 4, 2) + (100 - points[-1]) * 0.04
        points.append(points[-1] + velocity)
    image = Image.new("L", (200, 200), 255)
    ImageDraw.Draw(image).line(np.ravel(points).tolist(), 0, int(rng.integers(2, 9)), "curve")
    return image


def generate_labelled_sets(
    data_directory: Path, generator: SyntheticDigitGenerator
) -> Iterator[tuple[str, Sequence[tuple[bytes, str | int]]]]:
    yield "MNIST", load_images(data_directory / "mnist")
    yield "European writers", read_european_scans(data_directory, held_out=True)
    for name in "drawings", "photo-crops", "notebook-photos":
        yield name, load_images(data_directory / "digits" / name)
    yield "printed cells", read_printed_cells(data_directory, held_out=True)
    for name, draw_sample in generator.get_single_digit_factories().items():
        yield name, [draw_sample() for _ in range(SYNTHETIC_COUNT)]


def generate_non_digit_sets(
    data_directory: Path, generator: SyntheticDigitGenerator
) -> Iterator[tuple[str, list[bytes]]]:
    for name, draw_sample in generator.get_invalid_image_factories().items():
        yield name, [draw_sample().file for _ in range(SYNTHETIC_COUNT)]
    digit_like_files: list[bytes] = []
    other_files: list[bytes] = []
    for file, path in read_archive(data_directory / "digits/letters.tar.xz"):
        (digit_like_files if path.parent.name in DIGIT_LIKE_LETTERS else other_files).append(file)
    yield "handwritten capitals", other_files
    yield f"the capitals {DIGIT_LIKE_LETTERS}", digit_like_files


def generate_outlier_sets(
    data_directory: Path, fashion_directory: Path
) -> Iterator[tuple[str, list[bytes]]]:
    rng = np.random.default_rng(7)
    yield "Fashion-MNIST", load_image_files(fashion_directory, OUTLIER_COUNT)
    sides = rng.choice([28, 64, 200], OUTLIER_COUNT)
    noise_images = (rng.integers(256, size=(side, side), dtype=np.uint8) for side in sides)
    yield "noise", list(map(encode_image, noise_images))
    yield "scribbles", [encode_image(draw_scribble(rng)) for _ in range(OUTLIER_COUNT)]
    digits, _ = read_idx(data_directory / "mnist", "test")
    pairs = [
        Image.fromarray(np.hstack([digits[2 * index], digits[2 * index + 1]]))
        for index in range(OUTLIER_COUNT)
    ]
    yield "two digits", list(map(encode_image, pairs))
    yield "two digits in 28x28", [encode_image(pair.resize((28, 28))) for pair in pairs]


@click.command(help=__doc__)
@click.argument("data_directory", type=click.Path(exists=True, path_type=Path))
@click.option("--fonts", "font_directory", default="/usr/share/fonts", type=Path)
@click.option(
    "--fashion", "fashion_directory", default="/usr/share/datasets/fashion-mnist", type=Path
)
@click.option("--store", default="model_store")
@click.option("--version", type=int, help="Version of `digits`. Default: the active version.")
def main(
    data_directory: Path,
    font_directory: Path,
    fashion_directory: Path,
    store: str,
    version: int | None,
) -> None:
    font_families = typefaces.find_font_families(font_directory, typefaces.HELD_OUT_FONTS)
    fonts = [font for family in font_families for font in family]
    generator = SyntheticDigitGenerator(read_european_scans(data_directory, held_out=True), fonts)
    with Replica(store=store) as server, Client(server.url) as client:
        score_rows = []
        for name, images in generate_labelled_sets(data_directory, generator):
            results = client.classify_images([file for file, _ in images], version=version)
            score_rows.append(format_score_row(name, [str(label) for _, label in images], results))
        print_table(SCORE_COLUMNS, score_rows)

        flag_rows = []
        for name, files in (
            *generate_non_digit_sets(data_directory, generator),
            *generate_outlier_sets(data_directory, fashion_directory),
        ):
            reasons = [
                "refused" if isinstance(result, RefusedError) else result.get("uncertain_reason")
                for result in client.classify_images(files, version=version)
            ]
            flag_rate = 1 - reasons.count(None) / len(files)
            several_marks_rate = reasons.count("several_marks") / len(files)
            flag_rows.append(
                [name, f"{len(files):,}", f"{flag_rate:.1%}", f"{several_marks_rate:.1%}"]
            )
        print_table(["dataset", "items", "flagged or refused", "as several_marks"], flag_rows)


if __name__ == "__main__":
    main()
