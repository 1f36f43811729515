from typing import get_args

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from service.models.base import compute_output_size
from service.models.lenet.config import LeNetConfig
from service.models.out_of_distribution import OutOfDistributionScorer
from service.models.registry import AnyArchitecture
from service.models.textcnn.config import TextCNNConfig
from service.runtime.arrays import collate_batch
from tests import reference

REGISTERED = get_args(get_args(AnyArchitecture)[0])
# Options for each registered `kind`. A new architecture must add an entry.
EXAMPLE_OPTIONS = {
    "backbone": [],  # its layer table is measured, and tests/api/test_photos.py checks it
    "lenet": [{}, {"channels": 3, "classes": 4, "prototypes": 2}, {"none_class": True}],
    "sliding_lenet": [{"classes": 3, "filters": (2, 3, 4, 5, 6, 7)}],
    "textcnn": [{"vocabulary_size": 4, "embedding_size": 3, "filters": 2, "gate": True}],
}


def compute_output_shapes(config, item):
    outputs = config.build_module().eval()(item[None])
    return {name: list(output.shape[1:]) for name, output in outputs.items()}


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


def get_weights(module):
    return {name: tensor.numpy() for name, tensor in module.state_dict().items()}


def assert_layer_table_matches_module(config, length):
    shape = [size or length for size in config.input_shape]
    item = torch.ones(shape, dtype=torch.int64 if config.task == "text" else torch.float32)
    actual = compute_output_shapes(config, item)
    actual.pop("familiarity", None)  # a score, which the layer table omits
    table = config.describe_layers(shape[-1])
    described = {row["layer"]: row["shape"] for row in table}
    assert described.pop("input", shape) == shape
    assert list(described.items()) == list(actual.items())
    module = config.build_module()
    layers = dict(module.named_children())
    for row in table:
        layer = layers.get(row["layer"])
        assert row["parameters"] == (count_parameters(layer) if layer else 0), row
    assert sum(row["parameters"] for row in table) == count_parameters(module)


@pytest.mark.parametrize("config_class", REGISTERED)
@pytest.mark.parametrize("length", [16, 37])
def test_input_shape_and_layer_table_describe_each_registered_module(config_class, length):
    for options in EXAMPLE_OPTIONS[config_class.model_fields["kind"].default]:
        assert_layer_table_matches_module(config_class(**options), length)


@given(
    widths=st.lists(st.integers(1, 6), min_size=1, max_size=3, unique=True),
    embedding_size=st.integers(1, 9),
    filters=st.integers(1, 9),
    hidden=st.none() | st.integers(1, 9),
    mean=st.booleans(),
    length=st.integers(6, 30),
)
def test_layer_table_describes_any_textcnn(length, **options):
    assert_layer_table_matches_module(TextCNNConfig(vocabulary_size=4, **options), length)


@pytest.mark.parametrize(("channels", "parameter_count"), [(1, 61_706), (3, 62_006)])
def test_lenet_has_the_papers_layers(channels, parameter_count):
    config = LeNetConfig(channels=channels)
    assert count_parameters(config.build_module()) == parameter_count
    assert list(compute_output_shapes(config, torch.zeros(channels, 32, 32)).values()) == [
        *([6, 28, 28], [6, 14, 14], [16, 10, 10], [16, 5, 5]),
        *([400], [120], [84], [10]),
    ]
    receptive_fields = [layer["receptive_field"] for layer in config.describe_layers()]
    assert receptive_fields[:6] == [1, 5, 6, 14, 16, 32]


def test_textcnn_has_the_textbook_shapes_for_seven_tokens():
    config = TextCNNConfig(vocabulary_size=9, embedding_size=5, filters=2)
    assert compute_output_shapes(config, torch.arange(1, 8)) == {
        "embedding": [7, 5],
        "conv2": [2, 6],
        "conv3": [2, 5],
        "conv4": [2, 4],
        "pool": [6],
        "output": [2],
    }


def test_textcnn_supports_one_width_with_a_hidden_layer():
    config = TextCNNConfig(
        vocabulary_size=30, embedding_size=50, widths=(3,), filters=16, hidden=50
    )
    shapes = compute_output_shapes(config, torch.arange(25))
    assert (shapes["conv3"], shapes["pool"], shapes["hidden"]) == ([16, 23], [16], [50])


@given(st.integers(7, 24), st.integers(1, 7), st.integers(1, 4), st.integers(0, 3))
def test_formula_torch_and_reference_agree_on_a_convolution(size, kernel, stride, padding):
    layer = torch.nn.Conv2d(2, 3, kernel, stride, padding).requires_grad_(False)
    x = torch.linspace(-1, 1, 2 * size * size).reshape(2, size, size)
    output_size = compute_output_size(size, kernel, stride, padding)
    assert layer(x).shape == (3, output_size, output_size)
    expected = reference.convolve(
        x.numpy(), layer.weight.numpy(), layer.bias.numpy(), stride, padding
    )
    np.testing.assert_allclose(layer(x), expected, atol=1e-5)


@pytest.mark.parametrize("activation", ["relu", "sigmoid", "tanh"])
def test_lenet_matches_the_reference_with_each_activation(activation, rng):
    config = LeNetConfig(activation=activation)
    module = config.build_module().requires_grad_(False)
    image = rng.random((1, 32, 32), np.float32)
    weights = get_weights(module)
    actual = module(torch.from_numpy(image)[None])
    for name, expected in reference.run_lenet(config, weights, image).items():
        np.testing.assert_allclose(actual[name][0], expected, atol=1e-5)


@given(st.lists(st.lists(st.integers(0, 8), min_size=4, max_size=9), min_size=1, max_size=4))
def test_textcnn_with_mean_matches_the_reference_in_any_batch(texts):
    torch.manual_seed(0)
    config = TextCNNConfig(vocabulary_size=9, embedding_size=5, filters=2, mean=True)
    module = config.build_module().eval().requires_grad_(False)
    weights = get_weights(module)
    actual = module(torch.tensor(collate_batch([np.array(ids) for ids in texts])))["output"]
    expected = [reference.run_textcnn(config, weights, ids)["output"] for ids in texts]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("spherical", [False, True])
def test_familiarity_is_the_negative_squared_distance_to_the_nearest_prototype(spherical):
    torch.manual_seed(0)
    module = OutOfDistributionScorer(5, 3, 4, spherical=spherical)
    features = torch.randn(6, 5)
    module.projection.normal_()
    module.prototypes.copy_(module.project_features(torch.randn(4, 5)))
    nearest = torch.cdist(module.project_features(features), module.prototypes).amin(1)
    np.testing.assert_allclose(module(features), -nearest.square(), atol=1e-4)
