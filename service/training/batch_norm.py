"""Batch norm for training only: it speeds up convergence, and is then folded into the weights."""

from collections.abc import Iterable

from torch import nn
from torch.nn.utils import fusion


def add_batch_norm(network: nn.Module, layer_names: Iterable[str]) -> None:
    """Insert batch norm after each named Conv1d, Conv2d or Linear layer."""
    for name in layer_names:
        layer = getattr(network, name)
        norm_class = nn.BatchNorm2d if isinstance(layer, nn.Conv2d) else nn.BatchNorm1d
        norm = norm_class(len(layer.weight))
        # The default of 1 would dominate a small true variance for about 100 steps.
        norm.get_buffer("running_var").fill_(0.01)
        setattr(network, name, nn.Sequential(layer, norm))


def fold_batch_norm(network: nn.Module, layer_names: Iterable[str]) -> None:
    """Restore the plain layers, with the same outputs. `network` must be in eval mode."""
    for name in layer_names:
        layer, norm = getattr(network, name)
        if isinstance(layer, nn.Linear):
            setattr(network, name, fusion.fuse_linear_bn_eval(layer, norm))
        else:
            setattr(network, name, fusion.fuse_conv_bn_eval(layer, norm))
