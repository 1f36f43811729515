"""Load and synthesise the request payloads of the benchmarks."""

import io
import json
import tarfile
import tempfile
from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from service.datasets.images import read_examples
from service.runtime.arrays import Array

EXAMPLE_IMAGE_PATH = Path(__file__).resolve().parents[1] / "examples/seven.png"


class LabelledImage(NamedTuple):
    file: bytes
    label: str


def encode_image(image: Image.Image | Array, image_format: str = "PNG", **options: Any) -> bytes:
    pillow_image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    buffer = io.BytesIO()
    pillow_image.save(buffer, image_format, **options)
    return buffer.getvalue()


def load_images(directory: Path, limit: int | None = None) -> list[LabelledImage]:
    examples = read_examples(directory, "test")[:limit]
    return [LabelledImage(example.read_file(), example.label) for example in examples]


def load_image_files(directory: Path, limit: int | None = None) -> list[bytes]:
    return [image.file for image in load_images(directory, limit)]


def load_numbers(data_directory: Path, dataset_name: str) -> list[LabelledImage]:
    with tempfile.TemporaryDirectory() as directory:
        with tarfile.open(data_directory / f"numbers/{dataset_name}.tar.xz") as archive:
            archive.extractall(directory, filter="data")
        return load_images(Path(directory, dataset_name))


def load_sentences(data_directory: Path) -> list[str]:
    """Return the sentences of the SST-2 test split, without their labels."""
    content = (data_directory / "text/sst2/stsa.binary.test").read_text("utf-8")
    return [line[2:] for line in content.rstrip("\n").split("\n")]


def make_photo(width: int = 4000, height: int = 3000) -> Image.Image:
    """Draw the example 7 on a gradient, with noise that gives a JPEG a phone photo's file size."""
    ink = np.zeros((height, width), np.float32)
    side = min(width, height) // 2
    digit = Image.open(EXAMPLE_IMAGE_PATH).convert("L")
    digit_pixels = np.asarray(digit.resize((side, side), Image.Resampling.BICUBIC))
    ink[side // 2 : side // 2 + side, side : 2 * side] = digit_pixels / 255
    luminance = np.linspace(150, 220, width, dtype=np.float32) * (1 - 0.75 * ink)
    luminance += np.random.default_rng(0).standard_normal(ink.shape, np.float32) * 3
    channels = [Image.fromarray((luminance * gain).astype(np.uint8)) for gain in (1, 0.97, 0.9)]
    return Image.merge("RGB", channels)


def make_canvas(mnist_file: bytes, side: int = 560) -> bytes:
    """Convert an MNIST digit to a browser's canvas export: black RGBA, with the stroke in alpha."""
    stroke = Image.open(io.BytesIO(mnist_file)).resize((side, side), Image.Resampling.BICUBIC)
    canvas = Image.new("RGBA", (side, side))
    canvas.putalpha(stroke.point(lambda level: (level - 120) * 20))
    return encode_image(canvas)


def make_batch_body(items: Sequence[bytes] | Sequence[str]) -> bytes:
    if isinstance(items[0], str):
        return json.dumps({"texts": items}).encode()
    encoded_files = [b64encode(item).decode() for item in items if isinstance(item, bytes)]
    return json.dumps({"images": encoded_files}).encode()
