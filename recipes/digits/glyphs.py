"""Digit glyphs from every training source, as uint8 ink masks cropped to their bounding box."""

import io
import tarfile
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import cv2
import matplotlib
import numpy as np
from PIL import Image, ImageFont

from recipes.digits.strokes import (
    DIGIT_STYLES,
    rasterise_paths,
    sample_scribble_paths,
    sample_style_paths,
)
from service.datasets.images import read_idx
from service.runtime.arrays import Array

HELD_OUT_WRITERS = ("w04", "w12", "w19")  # reserved for evaluation
# Fractions of each digit's cells. The gap between them keeps a photo out of one of the splits.
CELL_TRAINING_END = 0.5
CELL_HELD_OUT_START = 0.65
FONT_PATTERNS = ("DejaVuSans*.ttf", "DejaVuSerif*.ttf", "STIXGeneral*.ttf", "cm[rst][1st]*.ttf")
GLYPH_SIZE = 144  # pixels
INK_THRESHOLD = 60  # fainter pixels do not extend a glyph's bounding box


class ArchiveMember(NamedTuple):
    content: bytes
    path: Path


class Glyph(NamedTuple):
    ink: Array
    digit: int


def crop_to_ink(mask: Array) -> Array:
    left, top, width, height = cv2.boundingRect((mask > INK_THRESHOLD).astype(np.uint8))
    return mask[top : top + height, left : left + width]


def read_archive(path: Path) -> list[ArchiveMember]:
    with tarfile.open(path) as archive:
        return [
            ArchiveMember(file.read(), Path(member.name))
            for member in archive
            if (file := archive.extractfile(member))
        ]


def read_european_scans(data_directory: Path, *, held_out: bool) -> list[tuple[bytes, int]]:
    """Return (PNG file, digit) pairs of one split. The data is split by writer."""
    return [
        (content, int(path.parent.name))
        for content, path in read_archive(data_directory / "digits/european-train.tar.gz")
        if path.suffix == ".png" and path.name.startswith(HELD_OUT_WRITERS) == held_out
    ]


def read_printed_cells(data_directory: Path, *, held_out: bool) -> list[tuple[bytes, int]]:
    """Return (image file, digit) pairs of one split of the sudoku cells.

    File names do not identify the source photo but sort in photo order, so the split is by index.
    """
    members = read_archive(data_directory / "digits/printed-cells.tar.xz")
    members.sort(key=lambda member: member.path)
    cells = []
    for digit, group in groupby(members, lambda member: int(member.path.parent.name)):
        digit_cells = [(member.content, digit) for member in group]
        if held_out:
            cells += digit_cells[round(CELL_HELD_OUT_START * len(digit_cells)) :]
        else:
            cells += digit_cells[: round(CELL_TRAINING_END * len(digit_cells))]
    return cells


def find_matplotlib_fonts() -> list[Path]:
    directory = Path(matplotlib.get_data_path()) / "fonts/ttf"
    paths = (path for pattern in FONT_PATTERNS for path in directory.glob(pattern))
    return sorted(path for path in paths if "Display" not in path.name)


class GlyphSampler:
    """With `held_out`, scans come from `HELD_OUT_WRITERS` only."""

    def __init__(
        self, data_directory: Path, rng: np.random.Generator, *, held_out: bool = False
    ) -> None:
        self.rng = rng
        self._mnist_images, self._mnist_labels = read_idx(data_directory / "mnist", "train")
        self._scans = read_european_scans(data_directory, held_out=held_out)
        self._fonts = [ImageFont.truetype(path, GLYPH_SIZE) for path in find_matplotlib_fonts()]

    def sample_pen_digit(self) -> Glyph:
        digit = int(self.rng.integers(10))
        return Glyph(self._render_paths(sample_style_paths(self.rng, DIGIT_STYLES[digit])), digit)

    def sample_printed_digit(self) -> Glyph:
        digit = int(self.rng.integers(10))
        mask = self._fonts[self.rng.integers(len(self._fonts))].getmask(str(digit))
        return Glyph(crop_to_ink(np.array(mask, np.uint8).reshape(mask.size[::-1])), digit)

    def sample_mnist_digit(self) -> Glyph:
        index = self.rng.integers(len(self._mnist_labels))
        image = self._mnist_images[index]
        upscaled = cv2.resize(image, None, fx=5, fy=5, interpolation=cv2.INTER_CUBIC)
        threshold = self.rng.uniform(0.3, 0.65) * image.max()  # varies the stroke width
        ink = ((upscaled - threshold) * 5).clip(0, 255).astype(np.uint8)
        return Glyph(crop_to_ink(ink), int(self._mnist_labels[index]))

    def sample_scanned_digit(self) -> Glyph:
        file, digit = self._scans[self.rng.integers(len(self._scans))]
        darkness = 255.0 - np.asarray(Image.open(io.BytesIO(file)).convert("L"))
        ink = ((darkness / darkness.max() - 0.1) * 450).clip(0, 255).astype(np.uint8)
        return Glyph(crop_to_ink(ink), digit)

    def sample_digit(self) -> Glyph:
        samplers = (
            self.sample_pen_digit,
            self.sample_scanned_digit,
            self.sample_mnist_digit,
            self.sample_printed_digit,
        )
        return samplers[self.rng.choice(4, p=(0.47, 0.25, 0.23, 0.05))]()

    def sample_scribble(self) -> Array:
        return self._render_paths(sample_scribble_paths(self.rng))

    def _render_paths(self, paths: list[Array]) -> Array:
        stroke_width = float(np.exp(self.rng.uniform(np.log(1.0), np.log(17))))
        return crop_to_ink(rasterise_paths(paths, GLYPH_SIZE, stroke_width))
