"""An out-of-distribution score that is computed inside the exported graph."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class OutOfDistributionScorer(nn.Module):
    """The negative squared distance from projected features to the nearest of `count` prototypes.

    It is fitted after training, so it has buffers and no parameters. With `spherical`, only the
    direction of the projected features is used. With an `input_size` of 0, nothing is projected.
    """

    def __init__(self, input_size: int, size: int, count: int, *, spherical: bool) -> None:
        super().__init__()
        self.spherical = spherical
        self.projection: Tensor = nn.Buffer(torch.zeros(size, input_size))
        self.bias: Tensor = nn.Buffer(torch.zeros(size))
        self.prototypes: Tensor = nn.Buffer(torch.zeros(count, size))

    def project_features(self, features: Tensor) -> Tensor:
        if self.projection.numel():
            features = functional.linear(features, self.projection, self.bias)
        return functional.normalize(features) if self.spherical else features

    def forward(self, features: Tensor) -> Tensor:  # batch, features -> batch
        points = self.project_features(features)
        if self.spherical:  # the squared distance of unit vectors is 2 - 2 cos
            return functional.linear(points, self.prototypes).amax(1) * 2 - 2
        scores = functional.linear(points * 2, self.prototypes, -self.prototypes.square().sum(1))
        return scores.amax(1) - points.square().sum(1)
