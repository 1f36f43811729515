"""The configuration and layer table of the fully convolutional LeNet."""

from typing import Literal

from pydantic import Field, PositiveInt

from service.models.base import Architecture, Stage, describe_stages
from service.preprocessing.numerals import ALPHABET, LINE_ALPHABET
from service.preprocessing.specs import LINE_HEIGHT, AnySpec, LineSpec
from service.schemas import Layer

TYPICAL_WIDTH = 128
SECONDS_PER_PIXEL_OF_WIDTH = 4e-6
COLUMN_WIDTH = 4  # input pixels for each column of logits
STAGES = (
    Stage("conv1", (6, 6), (2, 2), (2, 2)),  # 16 rows
    Stage("conv2", (3, 3), padding=(1, 1)),
    Stage("pool2", (2, 2), (2, 2)),  # 8 rows
    Stage("conv3", (3, 3), padding=(1, 1)),
    Stage("pool3", (2, 1), (2, 1)),  # 4 rows
    Stage("conv4", (3, 3), padding=(1, 1)),
    Stage("conv5", (4, 3), padding=(0, 1)),  # 1 row
    Stage("conv6", (1, 5), padding=(0, 2)),
    Stage("conv7", (1, 3), padding=(0, 3), dilation=3),  # context, for gaps and borders
    Stage("conv8", (1, 3), padding=(0, 6), dilation=6),
    Stage("output", (1, 1)),
)
CONVOLUTIONS = [stage.name for stage in STAGES if stage.name.startswith("conv")]


class SlidingLeNetConfig(Architecture):
    task = "number"
    module_class = "service.models.sliding_lenet.module:SlidingLeNet"
    preprocessing_class = LineSpec

    kind: Literal["sliding_lenet"] = "sliding_lenet"
    classes: int = Field(ge=2, description="The characters and the CTC blank.")
    filters: tuple[PositiveInt, ...] = Field(
        min_length=6, max_length=len(CONVOLUTIONS), description="Of conv1, conv2 and so on."
    )

    def get_output_channels(self) -> dict[str, int]:
        """Return the number of output channels of each layer that has weights."""
        return dict(zip(CONVOLUTIONS, self.filters, strict=False), output=self.classes)

    def get_stages(self) -> list[Stage]:
        return [stage for stage in STAGES if stage.name not in CONVOLUTIONS[len(self.filters) :]]

    @property
    def input_shape(self) -> tuple[int, int, None]:
        return 1, LINE_HEIGHT, None

    def estimate_seconds(self, length: int) -> float:
        return length * SECONDS_PER_PIXEL_OF_WIDTH

    def check_compatibility(self, preprocessing: AnySpec, labels: list[str]) -> None:
        super().check_compatibility(preprocessing, labels)
        if labels != list(alphabet := LINE_ALPHABET if preprocessing.kind == "line" else ALPHABET):
            raise ValueError(f"`labels` of {self.kind} must be the characters {alphabet!r}")

    def describe_layers(self, length: int | None = None) -> list[Layer]:
        shape = [1, LINE_HEIGHT, length or TYPICAL_WIDTH]
        return describe_stages(shape, self.get_stages(), self.get_output_channels())
