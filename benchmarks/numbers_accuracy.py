"""Measure the accuracy of `numbers` over HTTP, and optionally that of PP-OCR on the same images."""

import re
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Sequence
from operator import eq
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

import click
import numpy as np

from benchmarks import samples
from benchmarks.scoring import SCORE_COLUMNS, format_score_row
from benchmarks.servers import Replica
from recipes.digits.glyphs import GlyphSampler
from recipes.numbers.fields import FieldGenerator
from recipes.numbers.samples import draw_pad_number, render_page_photo, render_printed_amounts
from recipes.numbers.texts import sample_digits, sample_number
from service.client import Client
from service.preprocessing.numerals import is_number, matches_label
from service.terminal import print_table


class Dataset(NamedTuple):
    name: str
    images: Sequence[tuple[bytes, str]]
    is_match: Callable[[str, str], bool] = eq
    format: str | None = None


def matches_bib(text: str, label: str) -> bool:
    return matches_label(text.lstrip("0"), label)  # the labels omit leading zeros


def matches_litres(text: str, label: str) -> bool:
    """The label is the whole part of the displayed volume, which is at times rounded."""
    if not re.fullmatch(r"\d+([.,]\d+)?", text):
        return False
    litres = float(text.replace(",", "."))
    return int(label) in (int(litres), int(litres + 0.5))


def load_real_sets(data_directory: Path) -> Iterator[Dataset]:
    """Yield the odd-indexed images of each set. The even ones were the recipe's development set."""
    with tempfile.TemporaryDirectory() as directory:
        with tarfile.open(data_directory / "numbers/printed.tar.xz") as archive:
            archive.extractall(directory, filter="data")
        for name, is_match, pattern in (
            ("receipts", eq, "-?#+.##"),
            ("bibs", matches_bib, None),
            ("meters", matches_label, "#####"),
            ("pumps", matches_litres, "#+.##"),
        ):
            images = samples.load_images(Path(directory, "printed", name))[1::2]
            yield Dataset(name, images, is_match)
            if pattern:
                yield Dataset(f"{name}, format {pattern}", images, is_match, pattern)
    for name in "cheques", "registers":
        yield Dataset(name, samples.load_numbers(data_directory, name)[1::2], matches_label)
    yield Dataset("notebook photos", samples.load_images(data_directory / "digits/notebook-photos"))


def generate_sets(data_directory: Path, font_directory: Path) -> Iterator[Dataset]:
    yield Dataset("printed amounts", list(render_printed_amounts(font_directory, 2000)))
    rng = np.random.default_rng(1)
    texts = [sample_digits(rng, count) for count in rng.integers(4, size=300)]
    texts = [rng.choice([f"1{text[:3]}", f"{text[:3]}1", "1"], p=[0.5, 0.4, 0.1]) for text in texts]
    yield Dataset(
        "plain ones on the pad", [(draw_pad_number(text, rng)[0], text) for text in texts]
    )
    glyphs = GlyphSampler(data_directory, rng, held_out=True)
    generator = FieldGenerator(glyphs, font_directory, 2000)
    photos: list[tuple[bytes, str]] = []
    while len(photos) < 300:
        text = sample_number(rng).replace(" ", "")
        field = generator.generate_filled_field(text, generator.sample_renderer())
        if field.text == text and is_number(
            text
        ):  # without a random gap, parentheses or closing marks
            photos.append((render_page_photo(field, glyphs), text))
    yield Dataset("synthetic photos", photos)


def score_pp_ocr(dataset: Dataset) -> str:
    """Return the accuracy of the recogniser alone, less any character that no number has."""
    engine = resolve_name("rapidocr:RapidOCR")(params={"Global.log_level": "error"})
    is_correct = []
    for file, label in dataset.images:
        text = "".join(engine(file, use_det=False, use_cls=False).txts or ())
        is_correct.append(dataset.is_match(re.sub(r"[^-.,0-9]", "", text), label))
    return f"{np.mean(is_correct):.2%}"


@click.command(help=__doc__)
@click.argument("data_directory", type=click.Path(exists=True, path_type=Path))
@click.option("--fonts", "font_directory", default="/usr/share/fonts", type=Path)
@click.option("--store", default="model_store")
@click.option("--version", type=int, help="Default: the active version.")
@click.option("--pp-ocr", is_flag=True, help="Add PP-OCRv6 small. Needs `pip install rapidocr`.")
def main(
    data_directory: Path, font_directory: Path, store: str, version: int | None, pp_ocr: bool
) -> None:
    real_sets = list(load_real_sets(data_directory))
    rows = []
    with Replica(store=store) as server, Client(server.url) as client:
        for dataset in [*real_sets, *generate_sets(data_directory, font_directory)]:
            files, labels = zip(*dataset.images, strict=True)
            results = client.classify_images(
                files, model="numbers", version=version, format=dataset.format
            )
            rows.append(format_score_row(dataset.name, labels, results, dataset.is_match))
    print_table(SCORE_COLUMNS, rows)
    if pp_ocr:
        crop_sets = [each for each in real_sets[:-1] if not each.format]
        print_table(["dataset", "PP-OCR"], [[each.name, score_pp_ocr(each)] for each in crop_sets])


if __name__ == "__main__":
    main()
