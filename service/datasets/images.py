"""Read labelled images from class directories, a `labels.csv` file or an IDX data set."""

import gzip
import io
import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from service.batching import read_file
from service.datasets.files import list_class_files, list_files, list_subdirectories
from service.datasets.records import TABLE_SUFFIXES, Record, SkippedItems, TableFormat, open_table
from service.datasets.texts import parse_label
from service.errors import InvalidError
from service.preprocessing.decoding.decoder import DecodedImage, decode_image
from service.preprocessing.limits import Limits
from service.runtime.arrays import Array

TORCHVISION_DATASETS = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST"}
LABELS_FILE = "labels.csv"
_LABELS_FORMAT = TableFormat(text_column="file")
_IDX_PREFIXES = {"train": "train", "test": "t10k"}  # by split

list_image_files = partial(list_files, kind="image")


class ImageExample(NamedTuple):
    source: Path | Array  # a file, or the pixels of an IDX item
    label: str
    location: str

    def get_input(self) -> Path | bytes:
        """Return the item for a `Classifier`, which reports an unreadable file as its result."""
        if isinstance(self.source, Path):
            return self.source
        Image.fromarray(self.source).save(png := io.BytesIO(), "PNG", compress_level=1)
        return png.getvalue()

    def read_file(self) -> bytes:
        return read_file(item) if isinstance(item := self.get_input(), Path) else item

    def decode(self) -> DecodedImage:
        return decode_image(self.read_file(), Limits())


def _find_idx_images(directory: Path, split: str) -> Path | None:
    """Find the image file of `split` in `directory`, or in torchvision's `raw` subdirectory."""
    name = f"{_IDX_PREFIXES[split]}-images?idx3-ubyte*"
    paths = (path for raw in ("", "raw/", "*/raw/") for path in sorted(directory.glob(raw + name)))
    return next(filter(Path.is_file, paths), None)


def _read_idx_array(path: Path) -> Array:
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        shape = np.frombuffer(data, ">u4", count=data[3], offset=4)  # byte 3 is the axis count
        return np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(*shape)
    except (OSError, EOFError, ValueError, IndexError) as error:
        raise InvalidError("bad_data", f"{path} is not a valid IDX file: {error}") from error


def read_idx(directory: Path, split: str) -> tuple[Array, Array]:
    """Return the images and the labels of `split`, in the IDX format of MNIST."""
    if not (path := _find_idx_images(directory, split)):
        raise InvalidError("bad_data", f"{directory} has no IDX images of the {split} split.")
    labels_path = path.with_name(path.name.replace("images", "labels").replace("idx3", "idx1"))
    images = _read_idx_array(path)
    if len(images) != len(labels := _read_idx_array(labels_path)):
        raise InvalidError("bad_data", f"{path} has {len(images)} images for {len(labels)} labels.")
    return images, labels


def _download_dataset(name: str) -> Path:
    import torch
    import torchvision

    dataset_class = getattr(torchvision.datasets, TORCHVISION_DATASETS[name])
    try:
        return Path(dataset_class(Path(torch.hub.get_dir()) / "datasets", download=True).raw_folder)
    except RuntimeError as error:
        detail = f"Cannot download {name}. Pass a directory that contains its four IDX files."
        raise InvalidError("bad_data", detail) from error


def is_idx_dataset(path: Path) -> bool:
    if not path.exists():
        return str(path) in TORCHVISION_DATASETS
    return any(_find_idx_images(path, split) for split in _IDX_PREFIXES)


def resolve_image_path(table_path: Path, record: Record) -> Path:
    """Return the file that `record` names, relative to its table, or raise ValueError."""
    if record.error:
        raise ValueError(record.error)
    name = str(record.values[0]).strip().replace("\\", "/")
    if not os.path.isfile(path := table_path.parent / name):  # noqa: PTH113 - Path: ENAMETOOLONG
        raise ValueError(f"there is no file {name[:200]!r}")
    return path


def _read_labels_table(table_path: Path) -> list[ImageExample]:
    """Read `file,label` rows. Labels are not normalised: 007 differs from 7."""

    def parse_example(record: Record, _: str) -> ImageExample:
        path = resolve_image_path(table_path, record)
        return ImageExample(path, parse_label(record), str(path))

    skipped = SkippedItems()
    table = open_table(table_path, _LABELS_FORMAT)
    examples = list(skipped.parse_records(table_path, table, parse_example))
    skipped.check_and_report(len(examples))
    return examples


def _is_labels_table(table_path: Path) -> bool:
    """Distinguish a table of image files from unrelated metadata beside class directories."""
    with suppress(InvalidError):
        for record in open_table(table_path, _LABELS_FORMAT).records:
            with suppress(ValueError):
                return bool(resolve_image_path(table_path, record))
    return len(list_subdirectories(table_path.parent)) < 2


def read_examples(root: Path, split: str) -> list[ImageExample]:
    """Read the labelled images at `root`. `split` applies only to an IDX data set."""
    if is_idx_dataset(root):
        root = root if root.exists() else _download_dataset(str(root))
        images, labels = read_idx(root, split)
        locations = (f"{root}, item {index}" for index in range(len(images)))
        return list(map(ImageExample, images, map(str, labels), locations))
    if root.is_file() and root.suffix.lower() in TABLE_SUFFIXES:
        return _read_labels_table(root)
    if (table_path := root / LABELS_FILE).is_file() and _is_labels_table(table_path):
        return _read_labels_table(table_path)
    if not (root.is_dir() and (files := list(list_class_files(root, "image")))):
        raise InvalidError(
            "bad_data",
            f"{root} must be a directory with a subdirectory of images for each class, a "
            f"{LABELS_FILE} with the columns `file` and `label`, or IDX files.",
        )
    return [ImageExample(path, label, str(path)) for path, label in files]
