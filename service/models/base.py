"""The base class of architecture configs, and the rows of their layer tables. No torch."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pkgutil import resolve_name
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from service.preprocessing.specs import AnySpec
from service.schemas import Layer


class Architecture(BaseModel):
    """The `architecture` entry of a manifest. An input's length is the size of its last axis."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    task: ClassVar[Literal["image", "number", "text"]]
    module_class: ClassVar[str]  # as "package.module:Class", so that torch is imported lazily
    preprocessing_class: ClassVar[type[AnySpec]]

    kind: str
    classes: int

    @property
    def optimised_class(self) -> str | None:
        """A faster equivalent of `module_class`, in the same notation, to export as `fast.onnx`."""
        return None

    @property
    def graph_builder(self) -> str | None:
        """A function from the module and config to `graph.onnx`, in place of torch's exporter."""
        return None

    @property
    @abstractmethod
    def input_shape(self) -> tuple[int | None, ...]:
        """The shape of one item. The last axis is None if its size varies."""

    @abstractmethod
    def estimate_seconds(self, length: int) -> float:
        """Estimate the duration of one item's forward pass on one CPU core."""

    @abstractmethod
    def describe_layers(self, length: int | None = None) -> list[Layer]:
        """Return the layer table for an input of `length`; by default, of a typical length."""

    def build_module(self) -> Any:
        """Return a torch module whose `forward` names each layer's output; `output` is logits."""
        return resolve_name(self.module_class)(self)

    def get_vocabulary_size(self) -> int:
        """Return the token count of a version's vocabulary file; 0 if it has none."""
        return 0

    def check_compatibility(self, preprocessing: AnySpec, labels: list[str]) -> None:
        """Raise ValueError unless a manifest may combine the arguments with this architecture."""
        if not isinstance(preprocessing, self.preprocessing_class):
            raise ValueError(f"{self.kind} does not accept `preprocessing` {preprocessing.kind!r}")


class Stage(NamedTuple):
    """A 2-D convolution or pooling layer. Each pair is (height, width)."""

    name: str
    kernel: tuple[int, int]
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    dilation: int = 1  # along the width


def compute_output_size(size: int, kernel: int, stride: int = 1, padding: int = 0) -> int:
    return (size + 2 * padding - kernel) // stride + 1


def describe_layer(name: str, shape: list[int], parameter_count: int = 0) -> Layer:
    return {"layer": name, "shape": shape, "parameters": parameter_count}


def describe_dense_layer(name: str, input_size: int, output_size: int) -> Layer:
    return describe_layer(name, [output_size], (input_size + 1) * output_size)


def add_geometry(layer: Layer, kernel: int, stride: int, padding: int, field: int) -> Layer:
    return layer | {
        "kernel": kernel,
        "stride": stride,
        "padding": padding,
        "receptive_field": field,
    }


def describe_stages(
    shape: list[int], stages: Sequence[Stage], channels: Mapping[str, int]
) -> list[Layer]:
    """Describe an input of `shape` and `stages`, with their geometry along the width.

    `channels` has the output channel count of each convolution. Other stages are pooling layers.
    """
    table: list[Layer] = [describe_layer("input", shape) | {"receptive_field": 1}]
    receptive_field = total_stride = 1
    for name, kernel, stride, padding, dilation in stages:
        parameter_count = (shape[0] * kernel[0] * kernel[1] + 1) * channels.get(name, 0)
        kernel = kernel[0], dilation * (kernel[1] - 1) + 1  # its extent
        sizes = map(compute_output_size, shape[1:], kernel, stride, padding)
        shape = [channels.get(name, shape[0]), *sizes]
        receptive_field += (kernel[1] - 1) * total_stride
        total_stride *= stride[1]
        layer = describe_layer(name, shape, parameter_count)
        table.append(add_geometry(layer, kernel[1], stride[1], padding[1], receptive_field))
    return table
