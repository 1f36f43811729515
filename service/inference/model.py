"""One loaded model version: its task and its engine."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic

import numpy as np

from service.errors import InvalidError, ServiceError
from service.inference.engines.onnx_engine import Engine, OnnxEngine
from service.runtime.arrays import Array
from service.store.version import read_artifacts
from service.tasks import create_task
from service.tasks.base import OutputRow

# A batch below both minimums finishes on the CPU before a GPU would have received it.
MIN_GPU_LENGTH = 384  # summed over the items' last axes
MIN_GPU_SECONDS = 0.002  # estimated CPU time
MAX_GPU_LENGTH = 4_096  # of one item's last axis, which bounds the GPU memory
SESSION_BYTES = 2**20  # of a loaded version, beside its files
MAX_CHECK_LOAD = 0.001  # the fraction of a core that a model's health checks may use

Signature = tuple[tuple[str, int, int], ...]  # each file's path, size and ctime


def compute_signature(directory: Path) -> Signature:
    """Identify a directory's state. Any write or chmod changes a file's ctime."""
    try:
        stats = [(str(file), file.stat()) for file in sorted(directory.iterdir())]
    except OSError:
        return ()
    return tuple((name, stat.st_size, stat.st_ctime_ns) for name, stat in stats)


class Model:
    def __init__(self, directory: Path) -> None:
        """Verify, load and warm up a stored version, on the CPU."""
        self.name = directory.parent.name
        self.version = int(directory.name)
        self.directory = directory
        self.signature = compute_signature(directory)
        self.size_bytes = SESSION_BYTES + sum(size for _, size, _ in self.signature)
        self.device = "cpu"
        self._gpu_engine: Engine | None = None
        self._next_check_time = 0.0
        try:
            artifacts = read_artifacts(directory)
            self.manifest = artifacts.manifest
            self.kind = self.manifest.kind
            self.labels = self.manifest.labels
            self.task = create_task(artifacts)
            self.engine = OnnxEngine(artifacts)
            self._probe = self.task.make_probe_inputs(np.random.default_rng(0))[0]
            self.layer_names = list(self.compute_layer_shapes(self._probe))
            self.forward_seconds = self.task.architecture.estimate_seconds(self._probe.shape[-1])
            self.check_health()
        except ServiceError:
            raise
        except Exception as error:  # ONNX Runtime raises its own types for an invalid graph
            reason = str(error).strip().partition("\n")[0]
            detail = f"{self.name} version {self.version} failed to load: {reason}"
            raise InvalidError("broken_version", detail) from error

    def add_gpu(self, device: str) -> None:
        """Also load the network on `device`. Raise unless its logits match those of the CPU."""
        from service.inference.engines import torch_engine  # a CPU worker never imports torch

        gpu_engine = torch_engine.TorchEngine(read_artifacts(self.directory), device)
        probes = self.task.make_probe_inputs(np.random.default_rng(0))
        for cpu, gpu in zip(self.engine.forward(probes), gpu_engine.forward(probes), strict=True):
            if not np.allclose(cpu[0], gpu[0], rtol=1e-3, atol=0.01):
                raise ValueError("the GPU's logits differ from the CPU's")
        self._gpu_engine = gpu_engine
        self.device = device

    def should_use_gpu(self, arrays: Sequence[Array]) -> bool:
        if self._gpu_engine is None:
            return False
        lengths = [array.shape[-1] for array in arrays]
        cpu_seconds = sum(map(self.manifest.architecture.estimate_seconds, lengths))
        is_large = sum(lengths) >= MIN_GPU_LENGTH or cpu_seconds >= MIN_GPU_SECONDS
        return is_large and max(lengths) <= MAX_GPU_LENGTH

    def forward(self, arrays: Sequence[Array], *, on_gpu: bool = False) -> list[OutputRow]:
        if on_gpu and self._gpu_engine:
            with suppress(MemoryError):  # the worker's GPU memory quota is exhausted
                return self._gpu_engine.forward(arrays, self.task.output_names)
        return self.engine.forward(arrays, self.task.output_names)

    def compute_layer_shapes(self, array: Array) -> dict[str, list[int]]:
        layers = self.manifest.architecture.describe_layers(array.shape[-1])
        return {layer["layer"]: layer["shape"] for layer in layers}

    def select_layers(self, requested: list[str]) -> list[str]:
        """Return the `requested` names in the network's order. Raise if one is unknown."""
        names = self.layer_names
        if unknown := [name for name in requested if name not in names]:
            detail = f"{self.name} has no layer {unknown[0][:60]!r}. Layers: {', '.join(names)}."
            raise InvalidError("unknown_layer", detail)
        return [name for name in names if name in requested]

    def check_health(self) -> None:
        """Run a forward pass. Raise unless the output is finite and has the declared shape."""
        if self.device == "cpu" and monotonic() < self._next_check_time:
            return
        self._next_check_time = monotonic() + self.forward_seconds / MAX_CHECK_LOAD
        output = self.forward([self._probe], on_gpu=True)[0][0]
        if output.shape[0] != self.compute_layer_shapes(self._probe)["output"][0]:
            raise ValueError("the network does not output one logit for each label")
        if not np.isfinite(output).all():
            raise ValueError("the network outputs NaN or infinity")
