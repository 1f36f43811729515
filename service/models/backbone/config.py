"""The configuration and layer table of a pretrained backbone with a linear head."""

from typing import Literal

from pydantic import Field, PositiveInt

from service.models.base import Architecture, describe_dense_layer, describe_layer
from service.preprocessing.specs import PhotoSpec
from service.schemas import Layer

SECONDS_PER_PARAMETER = 2.4e-9  # fits both EfficientNetV2-S in 8 bits and MobileNetV3


class BackboneConfig(Architecture):
    task = "image"
    module_class = "service.models.backbone.module:PhotoClassifier"
    preprocessing_class = PhotoSpec

    kind: Literal["backbone"] = "backbone"
    name: str = Field(pattern=r"^\w+$", description="A timm architecture.")
    size: PositiveInt = Field(description="The input's side, in pixels.")
    mean: tuple[float, float, float] = Field(description="Subtracted from values in [0, 1].")
    std: tuple[float, float, float]
    quantised: bool = Field(description="8-bit activations and weights.")
    stages: list[Layer] = Field(min_length=1)
    prototypes: int = Field(description="For the `familiarity` output: one per class.")

    @property
    def graph_builder(self) -> str | None:
        return "service.models.backbone.module:build_graph" if self.quantised else None

    @property
    def input_shape(self) -> tuple[int, int, int]:
        return 3, self.size, self.size

    def estimate_seconds(self, length: int) -> float:
        return SECONDS_PER_PARAMETER * sum(stage["parameters"] for stage in self.stages)

    def describe_layers(self, length: int | None = None) -> list[Layer]:
        feature_count = self.stages[-1]["shape"][0]
        output = describe_dense_layer("output", feature_count, self.classes)
        return [
            describe_layer("input", list(self.input_shape)) | {"receptive_field": 1},
            *self.stages,
            describe_layer("pool", [feature_count]) | {"receptive_field": self.size},
            output | {"receptive_field": self.size},
        ]
