"""Generate scenes, and train the sign U-Net on them."""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from recipes.digits.scene_spec import sample_scene_spec
from recipes.digits.scenes import render_scene
from recipes.digits.signs import SignSampler
from recipes.digits.unet import INPUT_CHANNELS, SignUNet, export_unet
from recipes.muon import Muon
from service.preprocessing.segmentation.unet import compute_features
from service.runtime.arrays import Array
from service.training.loop import create_progress_bar, fit_module

PIXELS_PER_BATCH = 110_000
LEARNING_RATE = 7e-3
WEIGHT_DECAY = 0.03
LEADING_LOSS_WEIGHT = 0.15
NEIGHBOUR_LOSS_WEIGHT = 0.2


class Bucket(NamedTuple):
    """A group of scenes of one shape, which can be batched together."""

    shape: tuple[int, int]  # (height, width)
    relative_size_range: tuple[float, float]  # of the writing; sampled log-uniformly
    scene_fraction: float
    notebook_probability: float = 0.25
    cell_probability: float = 0


BUCKETS = (
    Bucket((64, 64), (0.45, 0.68), 0.3, cell_probability=0.2),  # close-ups
    Bucket((64, 64), (0.26, 0.62), 0.1, cell_probability=0.5),  # crops
    Bucket((64, 64), (0.5, 1.0), 0.09),
    Bucket((64, 48), (0.4, 1.02), 0.11),
    Bucket((48, 64), (0.4, 1.02), 0.06),
    Bucket((64, 32), (0.6, 1.02), 0.02),
    Bucket((48, 112), (0.3, 0.95), 0.04),
    Bucket((112, 80), (0.09, 0.85), 0.14, notebook_probability=0.5),  # uncropped photos
    Bucket((80, 112), (0.12, 0.95), 0.07, notebook_probability=0.4),
    Bucket((96, 96), (0.15, 0.95), 0.07, cell_probability=0.1),
)


class SceneTensors(NamedTuple):
    inputs: Tensor  # (scenes, height, width, 4), float16
    masks: Tensor  # (scenes, 2, height, width), uint8: all strokes, and the leading strokes
    has_neighbour: Tensor  # (scenes,), 0.0 or 1.0


def make_target_mask(strokes: Array) -> Array:
    """Normalise by the local maximum, so that a line thinner than a pixel still has target 1."""
    local_max = cv2.dilate(strokes, np.ones((3, 3), np.uint8))
    return np.asarray((strokes / np.maximum(local_max, 0.3) * 2 - 0.5).clip(0, 1))


def compute_mask_loss(logits: Tensor, target: Tensor) -> Tensor:
    """Return Dice loss, which weights small and large digits equally, plus cross-entropy."""
    predicted = logits.sigmoid()
    intersection = (predicted * target).sum((2, 3))
    total = (predicted**2 + target**2).sum((2, 3))
    dice_loss = 1 - ((2 * intersection + 5) / (total + 5)).mean()
    return dice_loss + 4 * functional.binary_cross_entropy_with_logits(logits, target)


def generate_datasets(signs: SignSampler, scene_count: int) -> list[SceneTensors]:
    """Return one dataset for each of `BUCKETS`, with about `scene_count` scenes in total."""
    rng = signs.rng
    datasets = []
    with create_progress_bar("Generating the U-Net's scenes", scene_count, "scene") as progress:
        for bucket in BUCKETS:
            count = max(2, round(scene_count * bucket.scene_fraction))
            inputs = np.empty((count, *bucket.shape, INPUT_CHANNELS), np.float16)
            masks = np.empty((count, 2, *bucket.shape), np.uint8)
            has_neighbour = np.empty(count, np.float32)
            for index in range(count):
                spec = sample_scene_spec(rng, bucket.notebook_probability, bucket.cell_probability)
                relative_size = np.exp(rng.uniform(*np.log(bucket.relative_size_range)))
                scene = render_scene(signs, spec, bucket.shape, relative_size)
                inputs[index] = compute_features(scene.pixels).transpose(1, 2, 0)
                masks[index, 0] = make_target_mask(scene.strokes) * 255
                masks[index, 1] = make_target_mask(scene.leading_strokes) * 255
                has_neighbour[index] = scene.has_neighbour
                progress.update()
            datasets.append(SceneTensors(*map(torch.from_numpy, (inputs, masks, has_neighbour))))
    return datasets


def train_unet(
    datasets: list[SceneTensors], epoch_count: int, rng: np.random.Generator
) -> SignUNet:
    network = SignUNet().to(memory_format=torch.channels_last)

    def iterate_batches() -> Iterator[SceneTensors]:
        batches = []
        for dataset in datasets:
            scene_count, height, width, _ = dataset.inputs.shape
            batch_size = PIXELS_PER_BATCH // (height * width)
            batches += [(dataset, rows) for rows in torch.randperm(scene_count).split(batch_size)]
        for index in rng.permutation(len(batches)):
            dataset, rows = batches[index]
            yield SceneTensors(*(tensor[rows] for tensor in dataset))

    def compute_loss(batch: SceneTensors) -> Tensor:
        # Shuffle the colour channels, since ink has any colour. Occasionally negate the input,
        # since `compute_features` can estimate the wrong polarity.
        channel_permutation = torch.eye(INPUT_CHANNELS)[[*rng.permutation(3), 3]]
        polarity = -1 if rng.random() < 0.04 else 1
        inputs = (batch.inputs.float() @ (channel_permutation * polarity)).permute(0, 3, 1, 2)
        mask_logits, neighbour_logits = network.compute_logits(inputs)
        mask_logits = functional.pixel_shuffle(mask_logits, 2).contiguous()
        targets = batch.masks / 255
        return (
            compute_mask_loss(mask_logits[:, :1], targets[:, :1])
            + LEADING_LOSS_WEIGHT * compute_mask_loss(mask_logits[:, 1:], targets[:, 1:])
            + NEIGHBOUR_LOSS_WEIGHT
            * functional.binary_cross_entropy_with_logits(neighbour_logits, batch.has_neighbour)
        )

    spatial_kernels: list[Tensor] = []
    other_parameters: list[Tensor] = []
    for parameter in network.parameters():
        is_spatial = parameter.ndim == 4 and parameter.shape[-1] > 1
        (spatial_kernels if is_spatial else other_parameters).append(parameter)
    optimiser = Muon(spatial_kernels, other_parameters, LEARNING_RATE, WEIGHT_DECAY)
    batch_count = sum(1 for _ in iterate_batches())
    fit_module(
        network,
        optimiser,
        iterate_batches,
        (epoch_count, batch_count),
        compute_loss,
        title="Training the U-Net",
    )
    return network


def build_unet_graph(signs: SignSampler, scene_count: int, epoch_count: int) -> bytes:
    """Train a U-Net from scratch, and return its ONNX graph."""
    return export_unet(train_unet(generate_datasets(signs, scene_count), epoch_count, signs.rng))
