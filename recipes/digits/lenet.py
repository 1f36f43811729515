"""Train and calibrate LeNet, with an implicit eleventh class for non-digits."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from recipes.digits.datasets import BatchSource, Dataset
from recipes.digits.signs import NO_DIGIT
from service.evaluation.calibration import fit_calibration, softmax
from service.evaluation.metrics import compute_validation_scores
from service.models.lenet.config import LeNetConfig
from service.models.lenet.module import LeNet
from service.store.version import Manifest
from service.training.batch_norm import add_batch_norm, fold_batch_norm
from service.training.image.learner import (
    BATCH_NORM_LAYERS,
    LEARNING_RATE,
    WEIGHT_DECAY,
    distort_handwriting,
)
from service.training.loop import fit_module

CONFIG = LeNetConfig(none_class=True)
UNAUGMENTED_FRACTION = 0.2  # LeNet underfits, so part of each batch matches the serving inputs
NON_DIGIT_LABEL_SMOOTHING = 0.05  # spread over the digits, so that no digit's logit dominates
# The quantile of the top validation logit that becomes `min_familiarity`. Together with the
# confidence threshold, it flags under 2% of handwriting.
FAMILIARITY_QUANTILE = 0.006


def train_lenet(sources: Sequence[BatchSource], step_count: int) -> LeNet:
    network = LeNet(CONFIG)
    add_batch_norm(network, BATCH_NORM_LAYERS)
    network.to(memory_format=torch.channels_last)
    target_distributions = torch.eye(CONFIG.classes + 1)
    target_distributions[NO_DIGIT, :-1] = NON_DIGIT_LABEL_SMOOTHING / CONFIG.classes
    target_distributions[NO_DIGIT, -1] = 1 - NON_DIGIT_LABEL_SMOOTHING

    def compute_loss(_step: int) -> Tensor:
        images, targets = _sample_batch(sources)
        is_augmented = torch.rand(len(images)) > UNAUGMENTED_FRACTION
        images[is_augmented] = distort_handwriting(images[is_augmented])
        # The logit of the non-digit class is the constant 0.
        logits = functional.pad(network(images)["output"], (0, 1))
        return functional.cross_entropy(logits, target_distributions[targets])

    optimiser = torch.optim.AdamW(
        network.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True
    )
    fit_module(
        network,
        optimiser,
        lambda: range(step_count),
        (1, step_count),
        compute_loss,
        title="Training LeNet",
    )
    fold_batch_norm(network, BATCH_NORM_LAYERS)
    return network.to(memory_format=torch.contiguous_format)


def _sample_batch(sources: Sequence[BatchSource]) -> tuple[Tensor, Tensor]:
    images = []
    targets = []
    for dataset, items_per_batch in sources:
        indices = torch.randint(len(dataset.targets), (items_per_batch,))
        images.append(dataset.inputs[indices])
        targets.append(dataset.targets[indices])
    return torch.cat(images).float(), torch.cat(targets)


@torch.no_grad()
def calibrate_manifest(manifest: Manifest, network: LeNet, validation: Dataset) -> None:
    """Set `manifest.calibration` and `manifest.scores` from held-out handwriting."""
    logits = network(validation.inputs.float())["output"].numpy()
    targets = validation.targets.numpy()
    calibration = fit_calibration(logits, targets)
    calibration.min_familiarity = round(float(np.quantile(logits.max(1), FAMILIARITY_QUANTILE)), 4)
    confidence = softmax(logits / calibration.temperature).max(1)
    manifest.calibration = calibration
    manifest.scores = compute_validation_scores(logits.argmax(1) == targets, confidence)
