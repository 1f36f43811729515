from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests
import torch

from benchmarks.servers import Replica, wait_until
from service.inference.engines.onnx_engine import OnnxEngine
from service.inference.engines.torch_engine import TorchEngine
from service.store.version import read_artifacts
from tests import reference

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
MODELS = ["max", "average", "sum", "textbook", "hidden", "gated", "digits", "numbers", "sentiment"]


def compute_logits(engine, items):
    return [row[0] for row in engine.forward(items)]


@pytest.fixture(scope="module", params=MODELS)
def artifacts(request, tiny_store):
    return read_artifacts(tiny_store.locate_version(request.param))


@pytest.fixture(scope="module", params=["onnx", "cpu", pytest.param("cuda", marks=cuda)])
def engine(request, artifacts):
    return (
        OnnxEngine(artifacts) if request.param == "onnx" else TorchEngine(artifacts, request.param)
    )


@pytest.fixture(scope="module")
def items(artifacts):
    rng = np.random.default_rng(0)
    config = artifacts.manifest.architecture
    if None not in config.input_shape:
        return list(rng.random((80, *config.input_shape), np.float32))  # more than one CPU batch
    if config.kind == "sliding_lenet":
        return [rng.random((1, 32, width), np.float32) for width in (64, 64, 24, 72, 64, 600)]
    lengths = [4, 4, 7, 200, 5, 33, 32, 600, 4, 2500, *rng.integers(4, 60, 60)]
    return [rng.integers(config.vocabulary_size, size=length) for length in lengths]


@pytest.fixture(scope="module")
def expected_probabilities(artifacts, items):
    return [reference.softmax(reference.forward(artifacts, item)["output"]) for item in items]


def test_probabilities_match_numpy_alone_and_batched(engine, items, expected_probabilities):
    batched = compute_logits(engine, items)
    for item, in_batch, expected in zip(items, batched, expected_probabilities, strict=True):
        for logits in in_batch, compute_logits(engine, [item])[0]:
            np.testing.assert_allclose(reference.softmax(logits), expected, atol=1e-4)


def test_every_layer_matches_numpy(engine, artifacts, items):
    expected = reference.forward(artifacts, items[2])
    layers = engine.compute_layers(items[2])
    assert list(layers) == list(expected)
    for name, values in layers.items():
        np.testing.assert_allclose(values, expected[name], atol=1e-3, rtol=1e-4)


def test_concurrent_calls_return_their_own_results(engine, items):
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(lambda item: compute_logits(engine, [item])[0], items))
    for row, expected in zip(rows, compute_logits(engine, items), strict=True):
        np.testing.assert_allclose(row, expected, atol=1e-3, rtol=1e-4)


def test_expensive_architecture_gets_smaller_batches(tiny_store, monkeypatch):
    engine = OnnxEngine(read_artifacts(tiny_store.locate_version("max")))
    seconds = engine.max_batch_seconds / 2.5
    monkeypatch.setattr(type(engine.architecture), "estimate_seconds", lambda *_: seconds)
    monkeypatch.setattr(engine, "run_batch", lambda batch, _: [[len(batch)] * len(batch)])
    items = [np.zeros(engine.architecture.input_shape)] * 5
    assert compute_logits(engine, items) == [2, 2, 2, 2, 1]


@cuda
def test_deleting_one_engine_keeps_other_cuda_graphs_valid(artifacts, items):
    kept, dropped = (TorchEngine(artifacts, "cuda:0") for _ in range(2))
    expected = compute_logits(kept, items)
    dropped.forward(items)
    del dropped
    torch.cuda.empty_cache()
    for row, expected_row in zip(compute_logits(kept, items), expected, strict=True):
        np.testing.assert_allclose(row, expected_row, atol=1e-4)


@cuda
def test_killed_gpu_worker_is_replaced(seven):
    with Replica() as server:
        server.list_workers()[0].kill()
        wait_until(lambda: len(server.read_events("ready")) == 2)
        wait_until(lambda: requests.get(f"{server.url}/models/digits").json()["device"] == "cuda:0")
        batch = requests.post(f"{server.url}/classify/image", files=[("image", seven)] * 64).json()
        assert {result["label"] for result in batch["results"]} == {"7"}
