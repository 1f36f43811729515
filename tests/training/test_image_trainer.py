import numpy as np
import pytest

from service.datasets.images import ImageExample
from service.preprocessing.limits import Limits
from service.preprocessing.transforms.image import ImageTransform
from service.training.image.preprocessing_choice import SPECS
from service.training.image.trainer import load_images
from tests.drawing import draw_text, simulate_photo


@pytest.mark.parametrize("kind", SPECS)
def test_a_large_jpeg_is_preprocessed_as_in_serving(kind, tmp_path):
    path = tmp_path / "photo.jpg"
    simulate_photo(draw_text(text="A", size=(1200, 900), height=500)).save(path)
    transform = ImageTransform(SPECS[kind], 1)
    _, images, _ = load_images(transform, [ImageExample(path, "A", "")])
    expected = transform.load(path.read_bytes(), Limits()).array
    np.testing.assert_array_equal(images[0], expected.astype(np.float16))
