"""Loading a checkpoint into a module. Layers are matched by shape and order, not by name."""

import pickle
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.nn import Module

from service.errors import InvalidError
from service.models.base import Architecture
from service.models.lenet.config import LeNetConfig
from service.models.textcnn.config import TextCNNConfig
from service.terminal import print_status

type StateDict = dict[str, Tensor]
STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model")  # conventional in checkpoints
_make_error = partial(InvalidError, "bad_weights")


def _is_state_dict(value: object) -> bool:
    entries = value.values() if isinstance(value, Mapping) else ()
    return bool(entries) and all(isinstance(entry, Tensor) for entry in entries)


def read_state_dict(path: Path, key: str | None) -> StateDict:
    """Read a state dict. In a checkpoint it is under `key`, a conventional key, or the only one."""
    checkpoint = None
    with suppress(safetensors.SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError):
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        checkpoint = torch.load(path, "cpu", weights_only=True)
    if not isinstance(checkpoint, Mapping):
        raise _make_error(
            f"{path} is neither safetensors nor a plain state dict. A pickled model is not loaded "
            "because it can run code; save `model.state_dict()`."
        )
    if _is_state_dict(checkpoint) and not key:
        return dict(checkpoint)
    valid_keys = [str(name) for name, value in checkpoint.items() if _is_state_dict(value)]
    listing = ", ".join(map(repr, list(checkpoint)[:20]))
    conventional_keys = [name for name in STATE_DICT_KEYS if name in valid_keys]
    selected = [key] if key else conventional_keys[:1] or valid_keys
    if len(selected) != 1 or selected[0] not in valid_keys:
        hint = f"Choose one of {valid_keys} with --key." if valid_keys else "None is a state dict."
        raise _make_error(f"{path} is a checkpoint with the keys {listing}. {hint}")
    print_status(f"Read the weights under {selected[0]!r}. The checkpoint has the keys {listing}.")
    return dict(checkpoint[selected[0]])


def _list_weights(tensors: StateDict) -> tuple[list[str], list[str]]:
    """Return the names of the convolution kernels and of the matrices, in natural sort order."""
    names = [name for name in tensors if name.endswith("weight")]
    names.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(9), name))
    kernels = [name for name in names if tensors[name].ndim > 2]
    return kernels, [name for name in names if tensors[name].ndim == 2]


def _get_bias_name(weight_name: str) -> str:
    return weight_name.removesuffix("weight") + "bias"


def _load_module(config: Architecture, tensors: StateDict, sources: dict[str, str]) -> Module:
    """Build the module from `tensors`. `sources` maps its layers to the checkpoint's weights."""
    module: Module = config.build_module().eval()
    unused = dict(tensors)
    hints = {"output": " (one row per label)", "embedding": " (one row per token)"}
    for target, parameter in module.state_dict().items():
        layer, kind = target.split(".")
        source = sources[layer] if kind == "weight" else _get_bias_name(sources[layer])
        if (tensor := unused.pop(source, None)) is None:
            raise _make_error(f"The tensor {source} is missing.")
        if tensor.shape != parameter.shape:
            raise _make_error(
                f"The tensor {source} has the shape {tuple(tensor.shape)}, and {target} needs "
                f"{tuple(parameter.shape)}{hints.get(layer, '')}."
            )
        parameter.copy_(tensor.detach())
    if unused:
        raise _make_error(f"The tensor {next(iter(unused))} matches no layer of {config.kind}.")
    return module


def load_lenet(state_dict: StateDict, **settings: Any) -> tuple[LeNetConfig, Module]:
    """`settings` are the fields of the config that the weights do not determine."""
    # LeNet-5's third convolution covers its whole input, so it equals a dense layer.
    tensors = {
        name: tensor.flatten(1) if tensor.shape == (120, 16, 5, 5) else tensor
        for name, tensor in state_dict.items()
    }
    kernels, matrices = _list_weights(tensors)
    kernels.sort(key=lambda name: tensors[name].shape[1])  # by input channels: 1 or 3, then 6
    matrices.sort(key=lambda name: -tensors[name].shape[1])  # by input size: 400, 120, 84
    if (len(kernels), len(matrices)) != (2, 3):
        raise _make_error(
            f"LeNet-5 has 2 convolutions and 3 dense layers; this file has {kernels} and "
            f"{matrices}. For a TextCNN, add --vocabulary."
        )
    config = LeNetConfig(channels=3 if tensors[kernels[0]].shape[1] == 3 else 1, **settings)
    sources = dict(zip(("conv1", "conv2", "fc1", "fc2", "output"), kernels + matrices, strict=True))
    return config, _load_module(config, tensors, sources)


def load_textcnn(state_dict: StateDict, **settings: Any) -> tuple[TextCNNConfig, Module]:
    tensors = dict(state_dict)
    kernels, matrices = _list_weights(tensors)
    embeddings = [name for name in matrices if _get_bias_name(name) not in tensors]
    dense = [name for name in matrices if name not in embeddings]
    if len(embeddings) != 1 or not kernels or len(dense) not in (1, 2):
        raise _make_error(
            "TextCNN has one embedding, its convolutions, and one or two dense layers with biases; "
            f"this file has {embeddings}, {kernels} and {dense}."
        )
    for name in kernels:  # Conv2d's (filters, 1, width, D) to Conv1d's (filters, D, width)
        if tensors[name].ndim == 4 and tensors[name].shape[1] == 1:
            tensors[name] = tensors[name][:, 0].transpose(1, 2)
    filter_count = len(tensors[kernels[0]])
    # The first dense layer is the one whose input is the pooled features.
    dense.sort(key=lambda name: tensors[name].shape[1] != filter_count * len(kernels))
    config = TextCNNConfig(
        **settings,
        embedding_size=tensors[embeddings[0]].shape[1],
        widths=tuple(tensors[name].shape[2] for name in kernels),
        filters=filter_count,
        hidden=len(tensors[dense[0]]) if len(dense) == 2 else None,
    )
    sources = {f"conv{width}": name for width, name in zip(config.widths, kernels, strict=True)}
    sources.update(embedding=embeddings[0], hidden=dense[0], output=dense[-1])
    return config, _load_module(config, tensors, sources)
