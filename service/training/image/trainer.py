"""Train LeNet or a pretrained backbone's head on images."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from service.datasets.images import ImageExample, list_image_files, read_examples
from service.errors import InvalidError
from service.export.publish import TrainingResult
from service.models.backbone.module import PhotoClassifier
from service.models.lenet.config import LeNetConfig, Pooling
from service.preprocessing.limits import Limits
from service.preprocessing.specs import PhotoSpec
from service.preprocessing.transforms.image import ImageTransform
from service.runtime.arrays import Array
from service.store.version import Manifest
from service.terminal import print_status
from service.training.cross_validation import train_and_validate
from service.training.image import pretrained
from service.training.image.learner import ImageLearner
from service.training.image.preprocessing_choice import choose_preprocessing
from service.training.loading import load_examples
from service.training.loop import TrainingOptions
from service.training.splits import encode_labels, group_duplicates, make_split

MAX_DUPLICATE_ERROR = 0.002  # mean squared error over variance: about that of re-encoding a JPEG
MAX_COMPARED_IMAGES = 10_000  # comparing all pairs takes quadratic time


def _group_duplicate_images(images: Tensor) -> Array:
    """Group identical images and, in a small set, also resized or re-encoded duplicates."""
    groups = group_duplicates(hash(image.tobytes()) for image in images.numpy())
    if len(images) <= MAX_COMPARED_IMAGES:
        points = functional.avg_pool2d(images.float(), 2).flatten(1)
        max_distances = (points.var(1) * points.shape[1] * MAX_DUPLICATE_ERROR).sqrt()
        for rows in torch.arange(len(points)).split(512):
            is_near = torch.cdist(points[rows], points) <= max_distances[rows, None]
            is_near[torch.arange(len(rows)), rows] = True
            for row, first in zip(rows.tolist(), is_near.byte().argmax(1).tolist(), strict=True):
                groups[row] = groups[min(first, groups[row])]
    return groups


def load_images(
    transform: ImageTransform, examples: Sequence[ImageExample]
) -> tuple[list[ImageExample], Tensor, Tensor]:
    """Return the usable examples, and their inputs, which are also their thumbnails."""
    inputs = np.empty((len(examples), *transform.background.shape), np.float16)  # half the memory
    usable: list[ImageExample] = []
    loaded = load_examples(examples, lambda example: transform.load(example.read_file(), Limits()))
    for example, model_input in loaded:
        inputs[len(usable)] = model_input.array
        usable.append(example)
    images = torch.from_numpy(inputs[: len(usable)])
    return usable, images, images


def train_image(
    data: Sequence[Path],
    options: TrainingOptions,
    preprocessing: str,
    pooling: Pooling,
    outlier_directory: Path | None,
    backbone: str | None,
) -> TrainingResult:
    if backbone not in (None, "none") and preprocessing != "auto":
        raise InvalidError("bad_backbone", "--preprocessing applies only to `--backbone none`.")
    rng = options.seed_generators()
    examples = [example for directory in data for example in read_examples(directory, "train")]
    spec, channel_count, reason = choose_preprocessing(examples, preprocessing, backbone, rng)
    network_name = "LeNet" if spec else backbone or pretrained.DEFAULT_BACKBONE
    print_status(f"Network: {network_name}, as {reason}. Device: {options.device}.")
    config: Any
    if spec:
        print_status(f"Preprocessing: {spec.kind}, {'RGB' if channel_count == 3 else 'grey'}.")
        config = LeNetConfig(channels=channel_count, pooling=pooling)
        origin: dict[str, str] = {}
        load_inputs = partial(load_images, ImageTransform(spec, channel_count))
    else:
        if options.epochs or pooling != "max":
            print_status("--epochs and --pooling have no effect: they apply to `--backbone none`.")
        network, config, origin = pretrained.load_backbone(network_name)
        module = PhotoClassifier(config, network.to(options.device)).to(options.device)
        load_inputs = partial(pretrained.extract_features, module, config)
        examples = [examples[index] for index in rng.permutation(len(examples))]  # for calibration
    examples, inputs, thumbnails = load_inputs(examples)
    outliers = inputs[:0]
    if outlier_directory:
        files = [ImageExample(path, "", str(path)) for path in list_image_files(outlier_directory)]
        _, outliers, _ = load_inputs(files)
    classes, targets = encode_labels([example.label for example in examples])
    groups = _group_duplicate_images(thumbnails)
    split = make_split(targets, groups, rng, always_cross_validate=not spec)
    manifest = Manifest(
        architecture=config.model_copy(update={"classes": len(classes)}),
        labels=classes,
        preprocessing=spec or PhotoSpec(),
        data=[directory.resolve().name for directory in data],
        recipe={**origin, "outliers": len(outliers), "seed": options.seed},
    )
    if spec:
        learner = ImageLearner(inputs, targets, outliers, manifest, options)
        return train_and_validate(learner, split, groups, examples, manifest)
    head_learner = pretrained.HeadLearner(inputs, targets, outliers, options)
    result = train_and_validate(head_learner, split, groups, examples, manifest)
    module.add_module("head", result.module)
    return replace(result, module=module.cpu())
