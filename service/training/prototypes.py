"""Fit a network's out-of-distribution scorer (its `familiarity` output) to the training items."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from service.models.out_of_distribution import OutOfDistributionScorer
from service.runtime.arrays import Array

MAX_PROTOTYPES = 256  # divided among the classes, with at least one for each
MAX_SAMPLE_SIZE = 10_000  # more items would not move the prototypes
K_MEANS_STEPS = 10
SHRINKAGE = 1  # of the covariance towards its mean variance; few items estimate it poorly


def sample_rows(rows: Array, targets: Array, rng: np.random.Generator) -> Array:
    """Return a random sample of `rows` with the same size limit for every class."""
    rows = rng.permutation(rows)
    classes = np.unique(targets[rows])
    limit = max(1, MAX_SAMPLE_SIZE // len(classes))
    return np.concatenate([rows[targets[rows] == index][:limit] for index in classes])


def _fit_k_means(points: Tensor, cluster_count: int) -> Tensor:
    centres = points[torch.randperm(len(points))[:cluster_count]]
    for _ in range(K_MEANS_STEPS):
        assignments = torch.cdist(points, centres).argmin(1)[:, None].expand_as(points)
        centres = centres.scatter_reduce(0, assignments, points, "mean", include_self=False)
    return centres


def fit_scorer(
    features: Tensor, targets: Array, projection: Tensor, bias: Tensor, *, spherical: bool = False
) -> OutOfDistributionScorer:
    """Return a scorer whose prototypes are each class's k-means centres after `projection`."""
    scorer = OutOfDistributionScorer(0, 0, 0, spherical=spherical)
    scorer.projection = projection.detach().cpu().contiguous()
    scorer.bias = bias.detach().cpu()
    points = scorer.project_features(features)
    classes = np.unique(targets)
    cluster_count = max(1, MAX_PROTOTYPES // len(classes))
    centres = torch.cat([_fit_k_means(points[targets == c], cluster_count) for c in classes])
    scorer.prototypes = functional.normalize(centres) if spherical else centres
    return scorer


def fit_whitening(blocks: Sequence[Tensor], weights: Sequence[float], targets: Array) -> Tensor:
    """Return the projection under which distance is the within-class Mahalanobis distance.

    The `blocks` (items, features) have different units, so each is first scaled to its weight.
    """
    residuals = torch.cat(list(blocks), 1)
    for index in np.unique(targets):
        residuals[targets == index] -= residuals[targets == index].mean(0)
    scale = torch.ones(residuals.shape[1])
    columns = torch.arange(len(scale)).split([block.shape[1] for block in blocks])
    for weight, indices, block in zip(weights, columns, blocks, strict=False):
        # The lower bounds apply if the items of each class are identical.
        norm = max(residuals[:, indices].norm(), block.norm() / 100, 1e-6)
        scale[indices] = weight * len(block) ** 0.5 / norm
    residuals *= scale
    covariance = residuals.T @ residuals / len(residuals)
    cholesky = torch.linalg.cholesky(covariance + torch.eye(len(scale)) * SHRINKAGE / len(scale))
    projection: Tensor = torch.linalg.solve_triangular(cholesky, scale.diag(), upper=False)
    return projection
