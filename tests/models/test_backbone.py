"""The 8-bit backbone: its accuracy, and its exact agreement between engines and devices."""

import numpy as np
import pytest
import torch

from benchmarks.photo_samples import BACKBONE_SIDE, make_photo
from service.inference.engines.onnx_engine import OnnxEngine
from service.inference.engines.torch_engine import TorchEngine
from service.models.backbone import efficientnet
from service.models.backbone.module import FloatBackbone, PhotoClassifier
from service.store.version import read_artifacts
from service.training.image.pretrained import load_backbone

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=cuda)]


def make_inputs(rng, count):
    photos = (make_photo(rng, rng.integers(256, size=3), [BACKBONE_SIDE] * 2) for _ in range(count))
    return np.ascontiguousarray(np.stack(list(photos)).transpose(0, 3, 1, 2))


@pytest.fixture(scope="module")
def artifacts(photo_store):
    return read_artifacts(photo_store.locate_version("colours"))


@pytest.mark.parametrize("device", DEVICES)
def test_torch_computes_the_same_integers_as_the_graph(artifacts, device, rng):
    inputs = make_inputs(rng, 20)
    saturating = rng.choice(np.uint8([0, 255]), inputs[:10].shape)
    items = [*inputs, *saturating]
    names = [layer["layer"] for layer in artifacts.manifest.architecture.describe_layers()[1:]]
    names.append("familiarity")
    onnx_engine = OnnxEngine(artifacts)
    for item, row in zip(items, TorchEngine(artifacts, device).forward(items, names), strict=True):
        expected = onnx_engine.compute_layers(item)
        for name, values in zip(names, row, strict=True):
            tolerance = 0 if name.startswith("stage") else 2e-5
            np.testing.assert_allclose(values, expected[name], rtol=0, atol=tolerance, err_msg=name)


def test_a_batch_does_not_change_an_output(artifacts, rng):
    engine = OnnxEngine(artifacts)
    items = list(make_inputs(rng, 5))
    alone = [engine.forward([item])[0][0] for item in items]
    np.testing.assert_allclose(engine.run_batch(items, ["output"])[0], alone, atol=1e-5)


def test_no_sigmoid_input_is_near_a_rounding_tie():
    inputs = (np.arange(256) - efficientnet.GATE_ZERO_POINT) * efficientnet.GATE_SCALE
    levels = efficientnet.GATE_LEVELS / (1 + np.exp(-inputs))
    assert np.abs(levels % 1 - 0.5).min() > 1e-3
    assert levels.round()[[0, -1]].tolist() == [0, efficientnet.GATE_LEVELS]


@torch.no_grad()
def test_quantised_stages_approximate_the_float_network(photo_store, rng):
    with torch.enable_grad():
        network, config, _ = load_backbone(str(photo_store.root.parent / "backbone"))
    images = torch.from_numpy(make_inputs(rng, 16))
    quantised = PhotoClassifier(config, network).backbone(images)
    for actual, expected in zip(quantised, FloatBackbone(network, config)(images), strict=True):
        assert np.corrcoef(actual.flatten(), expected.flatten())[0, 1] > 0.95
