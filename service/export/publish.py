"""Exporting a trained module, checking the graph's parity with torch, and storing the version."""

import json
import logging
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pkgutil import resolve_name
from typing import Any

import numpy as np
import onnx
import safetensors.numpy
import torch
from onnx.external_data_helper import set_external_data
from torch.export import Dim
from torch.nn import Module

from service.datasets.images import ImageExample
from service.errors import InvalidError
from service.evaluation.calibration import softmax
from service.evaluation.label_audit import LabelCheck
from service.evaluation.promotion import compute_fingerprints
from service.evaluation.scoring import HeldOutPrediction
from service.inference.engines.onnx_engine import OnnxEngine
from service.inference.engines.torch_engine import TorchEngine
from service.runtime.arrays import Array
from service.store.catalog import Store
from service.store.version import WEIGHTS_FILE, Manifest, ModelArtifacts
from service.tasks import create_task

OPSET = 18
MIN_SHARED_BYTES = 1024  # ONNX Runtime needs shapes and other small constants inside the graph
PARITY_TOLERANCE = 1e-4  # absolute difference in probability
MAX_AXIS_SIZE = 2**20  # of a dynamic axis; beyond what the input limits admit


@dataclass
class TrainingResult:
    module: Module  # on the CPU
    manifest: Manifest
    vocabulary: list[str] = field(default_factory=list)
    held_out: list[HeldOutPrediction] = field(default_factory=list)
    trained_on: Sequence[str | ImageExample] = ()  # the labelled items of the final training run
    label_checks: Sequence[LabelCheck] = ()  # never stored: they contain the user's texts

    def to_artifacts(self) -> ModelArtifacts:
        """Return the version's artifacts, without the ONNX graphs."""
        state = self.module.state_dict()
        weights = {name: tensor.contiguous().numpy() for name, tensor in state.items()}
        for name, array in weights.items():
            if not np.isfinite(array).all():
                raise InvalidError("bad_weights", f"The tensor {name} contains NaN or infinity.")
        return ModelArtifacts(self.manifest, safetensors.numpy.save(weights), b"", self.vocabulary)


class _OutputSelector(Module):
    """Returns the named layer outputs as a tuple, which the exporter requires."""

    def __init__(self, module: Module, output_names: list[str]) -> None:
        super().__init__()
        self.net = module  # this attribute name is the prefix of the graph's tensor names
        self.output_names = output_names

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs = self.net(x)
        return tuple(outputs[name] for name in self.output_names)


def export_to_onnx(
    module: Module,
    inputs: Mapping[str, tuple[torch.Tensor, Mapping[int, Any]]],
    output_names: Sequence[str],
) -> bytes:
    """Serialise `module`. `inputs` maps each input name to an example and its dynamic axes."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # they concern the exporter's internals
        program = torch.onnx.export(
            module,
            tuple(example for example, _ in inputs.values()),
            input_names=list(inputs),
            output_names=output_names,
            dynamic_shapes=tuple(dynamic_axes for _, dynamic_axes in inputs.values()),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    # Intermediate values are named after their operators, which can collide with an output name.
    for value in (value for node in program.model.graph for value in node.outputs):
        if value.name in output_names and not value.is_graph_output():
            value.name = f"inner_{value.name}"
    model = program.model_proto
    graph = model.graph
    # The metadata holds stack traces, which would disclose file paths of the training machine.
    for proto in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        del proto.metadata_props[:]
    return bytes(model.SerializeToString())


def externalise_weights(graph: bytes, weights_file: bytes) -> bytes:
    """Replace the graph's copy of each tensor with its offset in the safetensors file."""
    model = onnx.load_from_string(graph)
    for tensor in model.graph.initializer:
        data = tensor.raw_data
        if len(data) >= MIN_SHARED_BYTES and (offset := weights_file.find(data)) >= 0:
            set_external_data(tensor, WEIGHTS_FILE, offset, len(data))
            tensor.ClearField("raw_data")
    return bytes(model.SerializeToString())


def _check_parity(artifacts: ModelArtifacts, probes: list[Array]) -> None:
    onnx_rows = OnnxEngine(artifacts).forward(probes)
    torch_rows = TorchEngine(artifacts, "cpu").forward(probes)
    for probe, *rows in zip(probes, onnx_rows, torch_rows, strict=True):
        # Logits are (classes,) or (classes, ..., frames). Drop the frames of batch padding.
        shape = artifacts.manifest.architecture.describe_layers(probe.shape[-1])[-1]["shape"]
        actual, expected = (softmax(row[0][None, ..., : shape[-1]]) for row in rows)
        if not (error := np.abs(actual - expected).max()) <= PARITY_TOLERANCE:  # or NaN
            raise InvalidError("bad_export", f"The ONNX graph differs from torch by {error:.2g}.")


def build_artifacts(result: TrainingResult) -> ModelArtifacts:
    """Export the graphs, and raise unless their probabilities match those of torch."""
    artifacts = result.to_artifacts()
    architecture = result.manifest.architecture
    task = create_task(artifacts)
    probes = task.make_probe_inputs(np.random.default_rng(0))
    example = torch.from_numpy(np.stack(probes[:2]))
    dynamic_axes = {0: Dim("batch")}
    if architecture.input_shape[-1] is None:
        # At `min_length` a layer's output has size 1, which torch.export would specialise on.
        min_size = (task.min_length or 0) + 1
        dynamic_axes[len(architecture.input_shape)] = Dim("length", min=min_size, max=MAX_AXIS_SIZE)

    def export_graph(module: Module, output_names: list[str]) -> bytes:
        if architecture.graph_builder:
            graph = resolve_name(architecture.graph_builder)(module, architecture)
        else:
            selector = _OutputSelector(module, output_names).eval()
            graph = export_to_onnx(selector, {"input": (example, dynamic_axes)}, output_names)
        return externalise_weights(graph, artifacts.weights_file)

    module = result.module.eval()
    artifacts = replace(artifacts, graph=export_graph(module, list(module(example))))
    if architecture.optimised_class:
        optimised = resolve_name(architecture.optimised_class)(module, architecture)
        artifacts = replace(artifacts, fast_graph=export_graph(optimised, task.output_names))
    _check_parity(artifacts, probes)
    return artifacts


def _format_model_card(name: str, manifest: Manifest) -> str:
    parameter_count = sum(layer["parameters"] for layer in manifest.architecture.describe_layers())
    fields = {
        "network": f"{manifest.architecture.kind}, {parameter_count:,} parameters",
        "labels": manifest.labels,
        "preprocessing": manifest.preprocessing.kind,
        "data": manifest.data,
        **manifest.recipe,
        **manifest.scores,
    }
    # An indented code block keeps Markdown in a label or a file name from being rendered.
    lines = (f"    {key}: {json.dumps(fields[key], ensure_ascii=False)}\n" for key in fields)
    return (
        f"# {name}\n\n{''.join(lines)}\nValidation scores come from the held-out items that also "
        "set the calibration.\nFor an independent figure, run `convserve evaluate` on other data.\n"
    )


def publish_model(
    store: Store,
    name: str,
    result: TrainingResult,
    hold_reason: str | None = None,
    move_pin: bool = False,
) -> int:
    """Store the next version of `name`, and return its number. `move_pin` moves an existing pin."""
    card = _format_model_card(name, result.manifest)
    fingerprints = compute_fingerprints(result.trained_on)
    version = store.publish_version(name, build_artifacts(result), card, hold_reason, fingerprints)
    if move_pin and store.get_pinned_version(name):
        store.pin_version(name, version)
    return version
