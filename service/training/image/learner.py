"""Fit a LeNet to preprocessed images, with random augmentations that are drawn for each image."""

from collections.abc import Iterator
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from service.models.lenet.config import LeNetConfig
from service.models.lenet.module import LeNet
from service.preprocessing.specs import FRAME_SIDE
from service.runtime.arrays import Array
from service.store.version import Manifest
from service.training import prototypes
from service.training.batch_norm import add_batch_norm, fold_batch_norm
from service.training.cross_validation import FOLD_EPOCH_FRACTION, Learner
from service.training.loop import TrainingOptions, fit_module
from service.training.splits import Split, oversample_rows

EPOCHS = 20
MIN_STEPS = 2_000
LEARNING_RATE = 6e-3
WEIGHT_DECAY = 0.05
MAX_SMALL_SET_SIZE = 10_000  # images; on more, LeNet underfits, and strong regularisation hurts
OUTLIER_RATIO = 0.125  # outliers per labelled image in a batch
BATCH_NORM_LAYERS = "conv2", "fc1", "fc2"  # on conv1's six channels, it doubles the step time
DESCRIPTOR_WEIGHTS = (0.5, 0.5, 1)  # learned features count less, as they overfit
PIXEL = 2 / FRAME_SIDE  # in the normalised coordinates of a sampling grid


def shift_images(batch: Tensor) -> Tensor:
    """Translate half of the images by up to two pixels, which preserves any class."""
    count = len(batch)
    affine = torch.eye(2, 3).repeat(count, 1, 1)
    affine[:, :, 2] = torch.randint(-2, 3, (count, 2)) * (torch.rand(count, 1) < 0.5) * PIXEL
    grid = functional.affine_grid(affine.to(batch.device), list(batch.shape), align_corners=False)
    return functional.grid_sample(batch, grid, "nearest", "border", align_corners=False)


def distort_handwriting(batch: Tensor) -> Tensor:
    """Apply an affine and an elastic distortion, and vary the stroke weight."""
    count = len(batch)
    strength = torch.rand(count, 1, 1) * 1.4
    noise = torch.randn(count, 2, 3) * torch.tensor([[0.12, 0.14, PIXEL], [0.08, 0.07, PIXEL]])
    rotation = torch.randn(count, 1, 1) * torch.tensor([[0, -0.1, 0], [0.1, 0, 0]])
    affine = torch.eye(2, 3) + (noise + rotation) * strength
    # Displace 5x5 control points, and interpolate between them.
    coarse = functional.affine_grid(affine, [count, 1, 5, 5], align_corners=True)
    coarse += torch.randn_like(coarse) * strength[..., None] * 1.1 * PIXEL
    grid = functional.interpolate(
        coarse.permute(0, 3, 1, 2).to(batch.device), FRAME_SIDE, mode="bilinear", align_corners=True
    )
    batch = functional.grid_sample(batch, grid.permute(0, 2, 3, 1), align_corners=True)
    threshold, gain = torch.rand(2, count, 1, 1, 1).to(batch.device)
    return torch.clamp((batch - 0.35 * threshold**2) * (1 + 1.2 * gain**2), 0, 1)


class ImageLearner(Learner[LeNet]):
    def __init__(
        self,
        images: Tensor,
        targets: Array,
        outliers: Tensor,
        manifest: Manifest,
        options: TrainingOptions,
    ) -> None:
        super().__init__(targets, options)
        self.images = images
        self.outliers = outliers
        self.config = cast(LeNetConfig, manifest.architecture)
        self.is_small_set = len(targets) <= MAX_SMALL_SET_SIZE
        self.batch_size = 32 if self.is_small_set else 128
        is_segmented = manifest.preprocessing.kind != "resize"
        self.augment = distort_handwriting if is_segmented else shift_images
        # Outliers cover most invalid segmented input, and `familiarity` flags unusual handwriting.
        self.has_familiarity = not (is_segmented and len(outliers))

    def iterate_batches(self, rows: Array) -> Iterator[tuple[Array, Tensor]]:
        for batch in np.split(rows, range(512, len(rows), 512)):
            yield batch, self.images[batch].to(self.device).float()

    def train_network(self, split: Split, title: str, *, is_fold: bool) -> LeNet:
        rows = oversample_rows(split.training, self.targets)
        batch_size = min(self.batch_size, len(rows))
        batch_count = len(rows) // batch_size
        self.epoch_count = self.options.choose_epoch_count(EPOCHS, batch_count, MIN_STEPS)
        if is_fold and not self.options.epochs:
            self.epoch_count = round(self.epoch_count * FOLD_EPOCH_FRACTION)
        outlier_count = len(self.outliers)
        outliers_per_batch = max(1, int(batch_size * OUTLIER_RATIO)) if outlier_count else 0
        outlier_targets = torch.ones(outliers_per_batch, self.config.classes) / self.config.classes

        def iterate_epoch() -> Iterator[Array]:
            order = self.rng.permutation(rows)[: batch_count * batch_size]
            yield from order.reshape(batch_count, batch_size)

        def compute_loss(batch: Array) -> Tensor:
            outlier_rows = self.rng.integers(outlier_count or 1, size=outliers_per_batch)
            images = torch.cat([self.images[batch], self.outliers[outlier_rows.tolist()]])
            images = self.augment(images.to(self.device).float())
            targets = functional.one_hot(torch.from_numpy(self.targets[batch]), self.config.classes)
            return functional.cross_entropy(
                network(images)["output"],
                torch.cat([targets, outlier_targets]).to(self.device),
                label_smoothing=0.1 if self.is_small_set else 0,
            )

        network = LeNet(self.config)
        batch_norm_layers = ("conv1",) * self.is_small_set + BATCH_NORM_LAYERS
        add_batch_norm(network, batch_norm_layers)
        network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        optimiser = torch.optim.AdamW(
            network.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True
        )
        steps = self.epoch_count, batch_count
        scorer = self.create_scorer(network, split.validation)
        fit_module(network, optimiser, iterate_epoch, steps, compute_loss, scorer, title)
        fold_batch_norm(network, batch_norm_layers)
        if self.has_familiarity:
            self._fit_familiarity(network, split.training)
        return network

    @torch.no_grad()
    def _fit_familiarity(self, network: LeNet, rows: Array) -> None:
        rows = prototypes.sample_rows(rows, self.targets, self.rng)
        batches = (images for _, images in self.iterate_batches(rows))
        descriptors = (network.compute_descriptors(images, network(images)) for images in batches)
        blocks = [torch.cat(block).cpu() for block in zip(*descriptors, strict=True)]
        features = torch.cat(blocks, 1)
        projection = prototypes.fit_whitening(blocks, DESCRIPTOR_WEIGHTS, self.targets[rows])
        network.familiarity = prototypes.fit_scorer(
            features, self.targets[rows], projection, -projection @ features.mean(0)
        ).to(self.device)
