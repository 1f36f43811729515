"""The engine interface (arrays to arrays, in batches of equal shape), and the CPU engine."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from service.models.base import Architecture
from service.runtime.arrays import Array, collate_batch
from service.runtime.sessions import open_session
from service.store.version import WEIGHTS_FILE, ModelArtifacts


class Engine(ABC):
    """An item's length is that of its last axis: a text's tokens, or an image's width."""

    architecture: Architecture
    max_batch_length: int  # the sum of the lengths in one batch
    max_batch_seconds: float  # its estimated CPU time, which bounds the batches of large networks

    @abstractmethod
    def round_length(self, length: int) -> int:
        """Round a sequence's length up. Sequences of one padded length share a batch."""

    @abstractmethod
    def run_batch(self, items: Sequence[Array], outputs: Sequence[str]) -> list[Array]:
        """Run one batch, and return the named outputs."""

    def forward(self, items: Sequence[Array], outputs: Sequence[str] = ("output",)) -> list[Any]:
        """Run any number of items. Return, for each, a tuple of its rows of `outputs`."""
        if len(items) == 1:
            return [tuple([output[0] for output in self.run_batch(items, outputs)])]
        rows: list[Any] = [None] * len(items)
        buckets = defaultdict(list)  # item indices by shape. Sequences are padded; images never are
        for index, item in enumerate(items):
            buckets[item.shape if item.ndim > 1 else (self.round_length(len(item)),)].append(index)
        for (*_, length), indices in buckets.items():
            size_by_cost = int(self.max_batch_seconds / self.architecture.estimate_seconds(length))
            batch_size = max(1, min(self.max_batch_length // length, size_by_cost))
            for start in range(0, len(indices), batch_size):
                batch_indices = indices[start : start + batch_size]
                results = self.run_batch([items[index] for index in batch_indices], outputs)
                for index, row in zip(batch_indices, zip(*results, strict=True), strict=True):
                    rows[index] = row
        return rows


class OnnxEngine(Engine):
    max_batch_length = 2_304  # the activations of such a batch stay in the CPU cache
    max_batch_seconds = 0.05
    LENGTH_STEP = 12  # padding by up to this many tokens costs less than another batch

    def __init__(self, artifacts: ModelArtifacts) -> None:
        self.architecture = artifacts.manifest.architecture
        weights = {WEIGHTS_FILE: artifacts.weights_file}
        self._session = self._full_session = open_session(artifacts.graph, weights)
        if artifacts.fast_graph:
            self._session = open_session(artifacts.fast_graph, weights)

    def round_length(self, length: int) -> int:
        return -(-length // self.LENGTH_STEP) * self.LENGTH_STEP

    def run_batch(self, items: Sequence[Array], outputs: Sequence[str]) -> list[Array]:
        return list(self._session.run(outputs, {"input": collate_batch(items)}))

    def compute_layers(self, item: Array) -> dict[str, Array]:
        """Return the output of every layer after the input, for one item."""
        names = [output.name for output in self._full_session.get_outputs()]
        outputs = self._full_session.run(names, {"input": item[None]})
        return {name: output[0] for name, output in zip(names, outputs, strict=True)}
