"""LeNet's training sets: real digits, generated digits and non-digits, already preprocessed."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from recipes.digits.outliers import render_blot, render_digit_pair, render_empty_box, render_noise
from recipes.digits.scene_spec import Content, Neighbour, SceneSpec, sample_scene_spec
from recipes.digits.scenes import Scene, render_scene
from recipes.digits.signs import NO_DIGIT, Sign, SignSampler, SignSource
from service.errors import ServiceError
from service.preprocessing.decoding.decoder import DecodedImage
from service.preprocessing.transforms import ModelInput
from service.preprocessing.transforms.image import ImageTransform
from service.runtime.arrays import Array, Box

SCENE_SHAPES = (64, 64), (64, 64), (56, 44), (96, 96), (144, 108)  # (height, width)
MIN_IOU = 0.6  # of the detected and the true box; below it, the crop does not match its label
MIN_FRAME_FRAGMENT_ASPECT = 0.4  # width / height; a narrower fragment looks like a 1

type LabelledImage = tuple[Array, int]


class Dataset(NamedTuple):
    inputs: Tensor  # (items, 1, 32, 32), float16
    targets: Tensor  # the digit, or NO_DIGIT


class BatchSource(NamedTuple):
    dataset: Dataset
    items_per_batch: int


class DatasetBuilder:
    """Passes each image through `transform`, the preprocessing that the model is served with."""

    def __init__(self, signs: SignSampler, transform: ImageTransform) -> None:
        self._signs = signs
        self._rng = signs.rng
        self._transform = transform

    def preprocess_images(self, images: Iterable[LabelledImage]) -> Dataset:
        """Preprocess `images`, and skip those that the transform rejects."""
        return _stack_images(
            (model_input.array, digit)
            for pixels, digit in images
            if (model_input := self._preprocess_image(pixels))
        )

    def generate_crops(self, images: Iterable[LabelledImage], crops_per_image: int) -> Dataset:
        return self.preprocess_images(
            (self._sample_crop(pixels), digit)
            for pixels, digit in images
            for _ in range(crops_per_image)
        )

    def generate_clean_digits(self, count: int) -> Dataset:
        signs = self._signs
        sources: list[SignSource] = [signs.sample_handwritten_digit] * 11
        sources += [signs.sample_straight_one]
        sources += [lambda: signs.create_font_source()()] * 5
        sources += [lambda: signs.create_display_source()()] * 3
        return self._generate_scans(sources, count)

    def generate_clean_letters(self, count: int) -> Dataset:
        return self._generate_scans([self._signs.sample_letter], count)

    def generate_clean_outliers(self, count: int) -> Dataset:
        rng = self._rng
        glyphs = self._signs.glyphs
        renderers: list[Callable[[], Array]] = []
        renderers += [glyphs.sample_scribble, lambda: render_blot(rng)] * 4
        renderers += [lambda: render_digit_pair(glyphs), self._render_two_characters] * 2
        renderers += [lambda: render_noise(rng), lambda: render_empty_box(rng)]

        def sample_outlier() -> Sign:
            return Sign(renderers[rng.integers(len(renderers))](), NO_DIGIT)

        return self._generate_scans([sample_outlier], count)

    def generate_scenes(self, count: int) -> Dataset:
        return _stack_images(itertools.islice(self._iterate_scenes(), count))

    def _preprocess_image(self, pixels: Array) -> ModelInput | None:
        try:
            return self._transform.prepare(DecodedImage(pixels, 1.0))
        except ServiceError:
            return None

    def _sample_crop(self, pixels: Array) -> Array:
        height, width = pixels.shape[:2]
        top, left, bottom, right = self._rng.integers(height // 8, size=4)
        crop = pixels[top : height - bottom, left : width - right]
        scale_x, scale_y = self._rng.uniform(0.9, 1.3, 2).tolist()
        return cv2.resize(crop, None, fx=scale_x, fy=scale_y)

    def _generate_scans(self, sources: list[SignSource], count: int) -> Dataset:
        """Sample uniformly from `sources`; repeat a source in the list to weight it."""
        signs = (sources[self._rng.integers(len(sources))]() for _ in range(count))
        return self.preprocess_images((self._simulate_scan(sign.ink), sign.digit) for sign in signs)

    def _simulate_scan(self, ink: Array) -> Array:
        """Downscale `ink` to 15 to 34 pixels, and sometimes binarise it as old scanners do."""
        rng = self._rng
        scale = rng.uniform(15, 34) / max(ink.shape)
        size = [max(1, round(side * scale)) for side in ink.shape[::-1]]
        ink = cv2.resize(ink, size, interpolation=cv2.INTER_AREA)
        if rng.random() < 0.2:
            threshold = float(ink.max()) * rng.uniform(0.15, 0.4)
            _, ink = cv2.threshold(ink, threshold, 255, cv2.THRESH_BINARY)
        return np.pad(ink, 3)

    def _render_two_characters(self) -> Array:
        content: Content = "print" if self._rng.integers(2) else "handwriting"
        neighbour: Neighbour = "minus" if self._rng.integers(2) else "digit"
        scene = render_scene(self._signs, SceneSpec(content, neighbour), (48, 64), 0.8)
        strokes = cv2.convertScaleAbs(scene.strokes, alpha=255)
        x, y, width, height = cv2.boundingRect(strokes)
        return strokes[y : y + height, x : x + width]

    def _iterate_scenes(self) -> Iterator[LabelledImage]:
        rng = self._rng
        for index in itertools.count():
            spec = sample_scene_spec(rng, notebook_probability=0.2, cell_probability=0.3)
            spec = spec._replace(neighbour="none")
            if index % 8 == 0:
                spec = spec._replace(content="letter")
            shape = SCENE_SHAPES[index % len(SCENE_SHAPES)]
            scene = render_scene(self._signs, spec, shape, rng.uniform(0.27, 0.85))
            model_input = self._preprocess_image(scene.pixels)
            if model_input and model_input.box and _matches_label(model_input.box, scene):
                yield model_input.array, scene.digit


def _compute_iou(first: Box, second: Box) -> float:
    """Return the intersection over union, after padding each box by 1 pixel for thin boxes."""
    starts = np.array([first[:2], second[:2]]) - 1
    ends = starts + np.array([first[2:], second[2:]]) + 2
    intersection = (ends.min(0) - starts.max(0)).clip(0).prod()
    return float(intersection / ((ends - starts).prod(1).sum() - intersection))


def _matches_label(detected_box: Box, scene: Scene) -> bool:
    """Return whether `scene.digit` is a valid label for the contents of `detected_box`."""
    if not scene.strokes.any():
        _, _, width, height = detected_box
        return width > MIN_FRAME_FRAGMENT_ASPECT * height
    is_stroke = scene.strokes > scene.strokes.max() / 5
    x, y, width, height = cv2.boundingRect(is_stroke.astype(np.uint8))
    return _compute_iou(detected_box, (x, y, width, height)) > MIN_IOU


def _stack_images(images: Iterable[LabelledImage]) -> Dataset:
    arrays = []
    digits = []
    for array, digit in images:
        arrays.append(array.astype(np.float16))
        digits.append(digit)
    return Dataset(torch.from_numpy(np.stack(arrays)), torch.tensor(digits))
