"""LeNet-5's configuration and layer table."""

import math
from typing import Literal

from pydantic import Field

from service.models.base import (
    Architecture,
    Stage,
    describe_dense_layer,
    describe_layer,
    describe_stages,
)
from service.preprocessing.specs import FRAME_SIDE, AnySpec, ImageSpec
from service.schemas import Layer

Pooling = Literal["max", "average", "sum"]
Activation = Literal["relu", "sigmoid", "tanh"]
SECONDS_PER_IMAGE = 15e-6
STAGES = (
    Stage("conv1", (5, 5)),
    Stage("pool1", (2, 2), (2, 2)),
    Stage("conv2", (5, 5)),
    Stage("pool2", (2, 2), (2, 2)),
)


class LeNetConfig(Architecture):
    task = "image"
    module_class = "service.models.lenet.module:LeNet"
    preprocessing_class = ImageSpec

    kind: Literal["lenet"] = "lenet"
    classes: int = Field(10, ge=2)
    channels: Literal[1, 3] = 1
    pooling: Pooling = "max"
    activation: Activation = "relu"
    prototypes: int = Field(0, ge=0, description="For the `familiarity` output; 0 disables it.")
    none_class: bool = Field(
        False,
        description="Trained with an extra background class, whose logit is fixed at 0. "
        "The `familiarity` output is then the maximum logit.",
    )

    @property
    def input_shape(self) -> tuple[int, int, int]:
        return self.channels, FRAME_SIDE, FRAME_SIDE

    def estimate_seconds(self, length: int) -> float:
        return SECONDS_PER_IMAGE

    def check_compatibility(self, preprocessing: AnySpec, labels: list[str]) -> None:
        super().check_compatibility(preprocessing, labels)
        assert isinstance(preprocessing, ImageSpec)
        if not {len(preprocessing.mean), len(preprocessing.std)} <= {1, self.channels}:
            raise ValueError("`mean` and `std` must have one value, or one per channel")

    def describe_layers(self, length: int | None = None) -> list[Layer]:
        table = describe_stages(list(self.input_shape), STAGES, {"conv1": 6, "conv2": 16})
        feature_count = math.prod(table[-1]["shape"])
        dense_layers = (
            describe_layer("flatten", [feature_count]),
            describe_dense_layer("fc1", feature_count, 120),
            describe_dense_layer("fc2", 120, 84),
            describe_dense_layer("output", 84, self.classes),
        )
        return table + [layer | {"receptive_field": FRAME_SIDE} for layer in dense_layers]
