"""TextCNN's configuration and layer table."""

from typing import Literal

from pydantic import Field, PositiveInt, field_validator

from service.models.base import Architecture, add_geometry, describe_dense_layer, describe_layer
from service.preprocessing.specs import TextSpec
from service.schemas import Layer

TYPICAL_TOKEN_COUNT = 7
SECONDS_PER_TOKEN = 1e-6


class TextCNNConfig(Architecture):
    task = "text"
    module_class = "service.models.textcnn.module:TextCNN"
    preprocessing_class = TextSpec

    kind: Literal["textcnn"] = "textcnn"
    classes: int = Field(2, ge=2)
    vocabulary_size: int = Field(ge=2)
    embedding_size: PositiveInt
    widths: tuple[PositiveInt, ...] = Field((2, 3, 4), min_length=1)
    filters: PositiveInt = Field(description="The filter count per width.")
    hidden: PositiveInt | None = None
    dropout: float = Field(0.5, ge=0, lt=1)
    mean: bool = Field(False, description="Append the mean embedding to the pooled features.")
    passage: PositiveInt | None = Field(
        None, description="Max-pool within passages of this many tokens, then average them."
    )
    gate: bool = Field(False, description="A learned gate mixes in the uniform distribution.")
    quantised: bool = Field(False, description="8-bit embeddings and 7-bit kernels.")
    prototypes: int = Field(0, ge=0, description="For the `familiarity` output; 0 disables it.")

    @field_validator("widths")
    @classmethod
    def _check_unique_widths(cls, widths: tuple[int, ...]) -> tuple[int, ...]:
        if len(set(widths)) < len(widths):
            raise ValueError(f"`widths` must be unique; got {widths}")
        return widths

    @property
    def optimised_class(self) -> str | None:
        return "service.models.textcnn.module:IntegerTextCNN" if self.quantised else None

    @property
    def input_shape(self) -> tuple[None]:
        return (None,)

    def estimate_seconds(self, length: int) -> float:
        return length * SECONDS_PER_TOKEN

    def get_vocabulary_size(self) -> int:
        return self.vocabulary_size

    def describe_layers(self, length: int | None = None) -> list[Layer]:
        length = max(length or TYPICAL_TOKEN_COUNT, *self.widths)
        size = self.embedding_size
        embedding = describe_layer("embedding", [length, size], self.vocabulary_size * size)
        table: list[Layer] = [embedding | {"receptive_field": 1}]
        for width in self.widths:
            shape = [self.filters, length - width + 1]
            layer = describe_layer(f"conv{width}", shape, (width * size + 1) * self.filters)
            table.append(add_geometry(layer, kernel=width, stride=1, padding=0, field=width))
        feature_count = self.filters * len(self.widths)
        table.append(describe_layer("pool", [feature_count]))
        if self.mean:
            table.append(describe_layer("mean", [size]))
            feature_count += size
        if self.hidden:
            table.append(describe_dense_layer("hidden", feature_count, self.hidden))
        if self.gate:
            table.append(describe_dense_layer("gate", self.hidden or feature_count, 1))
        return [*table, describe_dense_layer("output", self.hidden or feature_count, self.classes)]
