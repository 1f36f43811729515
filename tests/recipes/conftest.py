import io
import struct
import tarfile

import numpy as np
import pytest
from PIL import ImageOps

from benchmarks.samples import encode_image
from recipes.digits import signs
from recipes.digits.glyphs import find_matplotlib_fonts
from recipes.numbers import fields, typefaces
from tests.drawing import draw_mask


@pytest.fixture
def digit_images():
    """The digits 0 to 9 in MNIST's format."""
    return [draw_mask(str(digit), (28, 28), 24) for digit in range(10)]


@pytest.fixture
def data_directory(tmp_path, monkeypatch, digit_images):
    """A DATA directory of printed digits. matplotlib's fonts replace every font package."""
    families = [find_matplotlib_fonts()]
    for module in typefaces, signs, fields:
        monkeypatch.setattr(module, "find_font_families", lambda *_: families)
    write_mnist(tmp_path / "mnist", digit_images)
    (tmp_path / "digits").mkdir()
    write_archive(tmp_path / "digits/european-train.tar.gz", digit_images)
    write_archive(tmp_path / "digits/printed-cells.tar.xz", digit_images)
    return tmp_path


def write_mnist(directory, images):
    directory.mkdir()
    image_header = struct.pack(">4I", 0x803, 10, 28, 28)
    (directory / "train-images-idx3-ubyte").write_bytes(image_header + np.array(images).tobytes())
    label_header = struct.pack(">2I", 0x801, 10)
    (directory / "train-labels-idx1-ubyte").write_bytes(label_header + bytes(range(10)))


def write_archive(path, images):
    with tarfile.open(path, f"w:{path.suffix[1:]}") as archive:
        for digit, image in enumerate(images):
            content = encode_image(ImageOps.invert(image))
            for writer in "w01", "w02":
                member = tarfile.TarInfo(f"{digit}/{writer}-0.png")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
