"""A frozen timm backbone, global average pooling and a linear head."""

from typing import Any

import onnx_ir as ir
import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from service.models.backbone.config import BackboneConfig
from service.models.backbone.efficientnet import IntegerEfficientNet, append_node
from service.models.out_of_distribution import OutOfDistributionScorer


def run_stages(network: Any, images: Tensor) -> list[Tensor]:
    """Return the feature maps of a timm `network`. The last includes any final convolution."""
    final, stages = network.forward_intermediates(images, norm=True)
    return [*stages[:-1], final if final.shape[2:] == stages[-1].shape[2:] else stages[-1]]


class FloatBackbone(nn.Module):
    def __init__(self, network: nn.Module, config: BackboneConfig) -> None:
        super().__init__()
        self.network = network
        self.mean = nn.Buffer(torch.tensor(config.mean)[:, None, None] * 255, persistent=False)
        self.std = nn.Buffer(torch.tensor(config.std)[:, None, None] * 255, persistent=False)

    def forward(self, images: Tensor) -> list[Tensor]:
        return run_stages(self.network, (images.float() - self.mean) / self.std)


class LinearHead(nn.Module):
    """Classifies the direction of pooled features from `centre`, the training set's mean."""

    def __init__(self, feature_count: int, class_count: int) -> None:
        super().__init__()
        self.centre: Tensor = nn.Buffer(torch.zeros(feature_count))
        self.output = nn.Linear(feature_count, class_count)
        self.familiarity = OutOfDistributionScorer(0, feature_count, class_count, spherical=True)

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        logits = self.output(functional.normalize(features - self.centre))
        return {"output": logits, "familiarity": self.familiarity(features)}


class PhotoClassifier(nn.Module):
    def __init__(self, config: BackboneConfig, pretrained: nn.Module | None = None) -> None:
        super().__init__()
        with torch.device("meta" if config.quantised else "cpu"):  # quantised: only for its shapes
            network = pretrained or timm.create_model(config.name, num_classes=0)
        self.backbone = (
            IntegerEfficientNet(network) if config.quantised else FloatBackbone(network, config)
        )
        self.head = LinearHead(config.stages[-1]["shape"][0], config.classes)

    def forward(self, images: Tensor) -> dict[str, Tensor]:  # uint8: batch, 3, size, size
        stages = self.backbone(images)
        outputs = {f"stage{number}": stage for number, stage in enumerate(stages, 1)}
        outputs["pool"] = stages[-1].mean((2, 3))
        return {**outputs, **self.head(outputs["pool"])}


def build_graph(module: PhotoClassifier, config: BackboneConfig) -> bytes:
    """Export a quantised `module` directly. torch's exporter would take a minute."""
    images = ir.val("input", ir.DataType.UINT8, ["batch", *config.input_shape])
    graph = ir.Graph([images], [], nodes=[], opset_imports={"": 18, "com.microsoft": 1})
    stages = module.backbone(images)
    head = module.head
    pool = append_node("ReduceMean", stages[-1], torch.tensor([2, 3]), keepdims=0)
    direction = append_node("LpNormalization", append_node("Sub", pool, head.centre))
    logits = append_node("Gemm", direction, head.output.weight, head.output.bias, transB=1)
    unit = append_node("LpNormalization", pool)
    scores = append_node("Gemm", unit, head.familiarity.prototypes, -2.0, alpha=2.0, transB=1)
    familiarity = append_node("ReduceMax", scores, torch.tensor([1]), keepdims=0)
    names = [layer["layer"] for layer in config.describe_layers()[1:]] + ["familiarity"]
    for name, value in zip(names, [*stages, pool, logits, familiarity], strict=True):
        value.name = name
        value.dtype = ir.DataType.FLOAT
        graph.outputs.append(value)
    return bytes(ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString())
