"""The GPU engine. On the CPU, it is the reference for an exported graph.

It replays CUDA graphs, because kernel launch overhead dominates the run time of small networks.
"""

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from functools import cache

import torch
from torch import Tensor

from service.inference.engines.onnx_engine import Engine
from service.runtime.arrays import Array, collate_batch
from service.store.version import ModelArtifacts

MIN_LENGTH = 32
MAX_CAPTURED_LENGTH = 512  # for a longer item, kernel launch overhead is negligible
MAX_GRAPHS = 128  # further shapes run eagerly
MAX_ALLOCATED_BYTES = 384 * 2**20  # with the CUDA context, a worker should stay within 1 GB

Network = Callable[[Tensor], list[Tensor]]


class CudaGraph:
    """A forward pass of one shape, including the copies from and to pinned host buffers."""

    def __init__(self, network: Network, example: Tensor, gpu: "GpuContext") -> None:
        self._network = network  # keeps the weights alive: the graph holds only their addresses
        self._gpu = gpu
        self._host_in = example.pin_memory()
        self._device_in = example.to(gpu.device)
        gpu.stream.wait_stream(torch.cuda.current_stream(gpu.device))
        with torch.cuda.stream(gpu.stream):  # warm up cuDNN and cuBLAS before the capture
            for _ in range(3):
                self._host_out = [output.cpu().pin_memory() for output in network(self._device_in)]
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, gpu.pool, gpu.stream, "thread_local"):
            self._device_in.copy_(self._host_in, non_blocking=True)
            for host, output in zip(self._host_out, network(self._device_in), strict=True):
                host.copy_(output, non_blocking=True)

    def __call__(self, batch: Tensor) -> list[Tensor]:
        """Run a batch of at most the captured size. The outputs are valid until the next call."""
        self._host_in[: len(batch)] = batch
        self._graph.replay()
        torch.cuda.current_stream(self._gpu.device).synchronize()
        return [output[: len(batch)] for output in self._host_out]


class GpuContext:
    """Shared by all of a worker's models. Hold `lock` for any work on the device."""

    def __init__(self, name: str) -> None:
        self.device = device = torch.device("cuda:0" if name == "cuda" else name)
        self.lock = threading.Lock()
        self.stream = torch.cuda.Stream(device)
        self.pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[Hashable, CudaGraph] = {}
        self._outdated = False
        total_bytes = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(MAX_ALLOCATED_BYTES / total_bytes, device)
        torch.set_num_threads(1)
        torch.backends.cudnn.allow_tf32 = False  # its 10-bit mantissa shifts probabilities by 1e-3

    def invalidate_graphs(self) -> None:
        """Destroy all graphs before the next use.

        Destroying one graph frees its stream's cuBLAS workspace, which the other graphs still use
        (github.com/pytorch/pytorch/issues/193402). So they are only ever destroyed together.
        """
        self._outdated = True

    def get_graph(self, key: Hashable, network: Network, batch: Tensor) -> CudaGraph | None:
        """Return or capture a graph for `batch`, with the batch size rounded up to 2**n."""
        if self._outdated:
            self._outdated = False
            self.pool = torch.cuda.graph_pool_handle()
            self._graphs.clear()
        shape = (1 << (len(batch) - 1).bit_length(), *batch.shape[1:])
        if (key, shape) not in self._graphs and len(self._graphs) < MAX_GRAPHS:
            try:
                with torch.cuda.device(self.device):
                    self._graphs[key, shape] = CudaGraph(network, batch.new_zeros(shape), self)
            except BaseException:  # the partial graph is destroyed, which invalidates the others
                self.invalidate_graphs()
                raise
        return self._graphs.get((key, shape))


_get_gpu_context = cache(GpuContext)


class TorchEngine(Engine):
    """Rounds lengths up to powers of two, so that there are few shapes to capture."""

    max_batch_length = 16_384
    max_batch_seconds = 0.8  # 16 photos

    def __init__(self, artifacts: ModelArtifacts, device: str) -> None:
        self.architecture = artifacts.manifest.architecture
        self._device = device
        self._key = object()  # identifies this engine's graphs, without a reference to the engine
        self._gpu = None if device == "cpu" else _get_gpu_context(device)
        self._lock = self._gpu.lock if self._gpu else nullcontext()
        module = self.architecture.build_module().eval().requires_grad_(False)
        weights = {key: torch.tensor(array) for key, array in artifacts.weights.items()}
        module.load_state_dict(weights)
        with self._lock:
            self._module = module.to(device)
        if self._gpu:
            weakref.finalize(self, self._gpu.invalidate_graphs)

    def round_length(self, length: int) -> int:
        return 1 << (max(length, MIN_LENGTH) - 1).bit_length()

    def run_batch(self, items: Sequence[Array], outputs: Sequence[str]) -> list[Array]:
        batch = torch.from_numpy(collate_batch(items, self.round_length(len(items[0]))))
        module = self._module  # a graph must not refer to the engine

        def run_network(inputs: Tensor) -> list[Tensor]:
            layers = module(inputs)
            return [layers[name] for name in outputs]

        with self._lock:
            try:
                graph = None
                if self._gpu and batch.shape[-1] <= MAX_CAPTURED_LENGTH:
                    graph = self._gpu.get_graph((self._key, *outputs), run_network, batch)
                results = graph(batch) if graph else run_network(batch.to(self._device))
                return [result.cpu().numpy().copy() for result in results]
            except torch.OutOfMemoryError as error:
                raise MemoryError from error

    def compute_layers(self, item: Array) -> dict[str, Array]:
        with self._lock:
            outputs = self._module(torch.tensor(item[None], device=self._device))
            return {name: output[0].cpu().numpy() for name, output in outputs.items()}
