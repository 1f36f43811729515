"""A timm EfficientNetV2 in 8 bits, which torch on any device and ONNX Runtime compute identically.

One rounding that differed would grow, layer by layer, to the full quantisation error. So sums of
integers are exact, a convolution rescales with one float32 product, and every other operator
divides by an odd number, which keeps the quotient away from a rounding tie.

In training mode, a forward pass calibrates each operator on its input. Given a value of an ONNX
graph, an operator appends itself to that graph instead.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.nn import functional

ARCHITECTURES = {"test_efficientnet", *(f"tf_efficientnetv2_{size}" for size in ("s", "m", "l"))}
NORMALISATION = 0.5, 0.5, 0.5  # the `mean` and `std` at which pixels are already quantised input
MAX_WEIGHT = 63  # without VNNI, two products are summed in 16 bits, and larger weights overflow
MAX_UNFOLDED_IMAGES = 4  # each takes up to 11 MB of a worker's GPU memory quota
HEADROOM = 1.3  # over the calibration photos' peak; more adds rounding error, and less clips
SIGNED_ZERO_POINT = 128
SILU_ZERO_POINT = 16  # a SiLU's output is at least -0.28
SILU_SCALE = 1 / 16
SILU_DIVISOR = 191.0
GATE_LEVELS = 254  # of a sigmoid's output; even, so that sigmoid(0) is not a tie
GATE_ZERO_POINT = 76  # a sigmoid's input covers -6.3 to 14.9, and saturates it at both ends
GATE_SCALE = SILU_SCALE * GATE_LEVELS / SILU_DIVISOR


def append_node(name: str, *operands: Any, **attributes: Any) -> ir.Value:
    """Append to the graph of the first operand. A float is a scale, and an int a zero point."""
    graph = operands[0].graph
    inputs = list(operands)
    for index, operand in enumerate(operands):
        if not isinstance(operand, ir.Value):
            dtype = torch.uint8 if isinstance(operand, int) else None
            array = torch.as_tensor(operand, dtype=dtype).numpy(force=True)
            constant_name = f"constant{len(graph)}_{index}"
            inputs[index] = ir.val(constant_name, const_value=ir.tensor(array, name=constant_name))
            graph.register_initializer(inputs[index])
    domain = "com.microsoft" if name.startswith("QLinear") and name != "QLinearConv" else ""
    graph.append(node := ir.node(name, inputs, attributes, domain=domain))
    return node.outputs[0]


class Quantised(NamedTuple):
    values: Any  # a float Tensor of integers, or an ir.Value of uint8 with `zero_point` added
    zero_point: int
    scale: Tensor  # the real value of 1: (channels, 1, 1)

    def dequantise(self) -> Any:
        if isinstance(self.values, Tensor):
            return self.values * self.scale
        zero_point = torch.full_like(self.scale.squeeze(), self.zero_point).byte()
        return append_node("DequantizeLinear", self.values, self.scale.squeeze(), zero_point)


def _fit_scale(values: Tensor, zero_point: int, headroom: float = HEADROOM) -> Tensor:
    """Return, for each channel, the scale at which `values` fit into 8 bits."""
    peaks = values.abs().amax((0, 2, 3))[:, None, None].clamp(min=1e-3)
    return peaks * headroom / (255 - zero_point)


class Residual(nn.Module):
    """The sum of two terms, each of which is first rescaled by a multiple of 1/255."""

    def __init__(self, channel_count: int, zero_point: int) -> None:
        super().__init__()
        self.zero_point = zero_point
        self.factors: Tensor = nn.Buffer(torch.ones(2, 1, channel_count, 1, 1, dtype=torch.uint8))
        self.scale: Tensor = nn.Buffer(torch.ones(channel_count, 1, 1))

    def forward(self, x: Quantised, y: Quantised) -> Quantised:
        if self.training:
            scales = torch.stack([x.scale, y.scale])
            total = x.dequantise() + y.dequantise()
            self._row = torch.ones(total.shape[-1], dtype=torch.uint8)  # see `Convolution`
            self.scale = _fit_scale(total, self.zero_point).maximum(scales.amax(0))
            self.factors = (255 * scales / self.scale).round().byte()[:, None]
        terms = zip((x.values, y.values), self.factors, strict=True)
        zero_point = self.zero_point  # also that of both terms
        if isinstance(x.values, Tensor):
            first, second = ((term * factor).div_(255).round_() for term, factor in terms)
            values = first.add_(second).clamp_(-zero_point, 255 - zero_point)
        else:
            unit = 1.0, zero_point
            first, second = (
                append_node("QLinearMul", term, *unit, factor * self._row, 1.0, 0, 255.0, unit[1])
                for term, factor in terms
            )
            values = append_node("QLinearAdd", first, *unit, second, *unit, *unit)
        return Quantised(values, zero_point, self.scale)


class Convolution(nn.Module):
    """A dense or depthwise convolution, with its batch norm folded in, and its activation."""

    def __init__(self, conv: Any, norm: Any, activation: str | None = "silu") -> None:
        super().__init__()
        self._source = conv, norm  # in a tuple, so that the float weights are not stored
        self.activation = activation
        self.zero_point = GATE_ZERO_POINT if activation else SIGNED_ZERO_POINT
        self.weight: Tensor = nn.Buffer(torch.zeros(conv.weight.shape, dtype=torch.int8))
        self.bias: Tensor = nn.Buffer(torch.zeros(conv.out_channels, dtype=torch.int32))
        self.multiplier: Tensor = nn.Buffer(torch.ones(conv.out_channels))
        self.scale: Tensor = nn.Buffer(torch.ones(conv.out_channels, 1, 1))
        self.stride: int = conv.stride[0]
        self.groups: int = conv.groups
        total = conv.kernel_size[0] - self.stride  # TensorFlow's padding of an even input size
        self.padding = conv.padding if conv.padding[0] else (total // 2, total - total // 2)

    def _convolve(self, values: Tensor, weight: Tensor) -> Tensor:
        side = weight.shape[-1]
        if side > 1 and self.groups == 1 and len(values) > MAX_UNFOLDED_IMAGES:
            return torch.cat([self._convolve(x, weight) for x in values.split(MAX_UNFOLDED_IMAGES)])
        values = functional.pad(values, self.padding * 2) if side > 1 else values
        if self.groups > 1:
            return functional.conv2d(values, weight, None, self.stride, groups=self.groups)
        # A matrix product is exact. `conv2d` may choose a Winograd or FFT algorithm, which is not.
        windows = values.unfold(2, side, self.stride).unfold(3, side, self.stride)
        columns = windows.permute(0, 1, 4, 5, 2, 3).flatten(1, 3).flatten(2)
        products = torch.bmm(weight.flatten(1).expand(len(values), -1, -1), columns)
        return torch.unflatten(products, 2, windows.shape[2:4])

    def _calibrate(self, x: Quantised) -> None:
        conv = nn.utils.fuse_conv_bn_eval(*self._source) if self._source[1] else self._source[0]
        weight = conv.weight * (x.scale[:, None] if self.groups > 1 else x.scale)
        expected = self._convolve(x.values, weight) + conv.bias[:, None, None]
        # ONNX Runtime is slow to broadcast a factor over pixels, so the graph repeats it for a row.
        self._row = torch.ones(expected.shape[-1], dtype=torch.uint8)
        if self.activation:
            # Rounding up to a multiple of GATE_SCALE already leaves enough headroom.
            multiples = (_fit_scale(expected.relu(), self.zero_point, 1) / GATE_SCALE).ceil()
            self.scale = multiples.clamp_(max=255) * SILU_SCALE
            sum_scale = multiples.flatten() * GATE_SCALE
        else:
            self.scale = _fit_scale(expected, self.zero_point)
            sum_scale = self.scale.flatten()
        # The lower bound keeps the bias of a channel without weights within 2**24.
        steps = (weight.abs().amax((1, 2, 3)) / MAX_WEIGHT).maximum(sum_scale / 2**14)
        self.weight = (weight / steps[:, None, None, None]).round().char()
        self.multiplier = steps / sum_scale
        # The bias also cancels the mean effect of rounding the weights.
        actual = self._convolve(x.values.mean(0, keepdim=True), self.weight.float())
        self.bias = (expected.mean((0, 2, 3)) / steps - actual.mean((0, 2, 3))).round().int()

    def _compute(self, x: Quantised) -> Tensor:
        values = self._convolve(x.values, self.weight.float()).add_(self.bias[:, None, None])
        values.mul_(self.multiplier[:, None, None]).round_()
        values.clamp_(-self.zero_point, 255 - self.zero_point)
        if not self.activation:
            return values
        logits = values * (self.scale * (GATE_SCALE / SILU_SCALE))
        gate = logits.sigmoid_().mul_(GATE_LEVELS).round_()
        return gate.mul_(values).div_(SILU_DIVISOR).round_() if self.activation == "silu" else gate

    def _export(self, x: Quantised) -> ir.Value:
        weight = self.weight, self.multiplier, torch.tensor(0, dtype=torch.int8)
        operands = x.values, 1.0, x.zero_point, *weight, 1.0, self.zero_point, self.bias
        geometry = {"strides": [self.stride] * 2, "pads": sorted(self.padding * 2)}
        values = append_node("QLinearConv", *operands, **geometry, group=self.groups)
        if not self.activation:
            return values
        factor = values, 1.0, self.zero_point
        if (multiples := (self.scale / SILU_SCALE).byte()[None] * self._row).max() > 1:
            values = append_node("QLinearMul", *factor, multiples, 1.0, 0, 1.0, self.zero_point)
        gate = append_node(
            "QLinearSigmoid", values, GATE_SCALE, GATE_ZERO_POINT, 1 / GATE_LEVELS, 0
        )
        if self.activation != "silu":
            return gate
        return append_node("QLinearMul", *factor, gate, 1.0, 0, SILU_DIVISOR, SILU_ZERO_POINT)

    def forward(self, x: Quantised) -> Quantised:
        if self.training:
            self._calibrate(x)
        values = self._compute(x) if isinstance(x.values, Tensor) else self._export(x)
        zero_point = SILU_ZERO_POINT if self.activation else SIGNED_ZERO_POINT
        return Quantised(values, zero_point, self.scale)  # a sigmoid's gate uses only `values`


class SqueezeExcite(nn.Module):
    def __init__(self, source: Any) -> None:
        super().__init__()
        self.reduce = Convolution(source.conv_reduce, None)
        self.expand = Convolution(source.conv_expand, None, "sigmoid")
        self.divisors: Tensor = nn.Buffer(torch.ones(2))  # of the pooled sum, and of the product

    def _requantise(self, values: Tensor, scale: Tensor, index: int) -> Quantised:
        if self.training:
            divisors = _fit_scale(values, SILU_ZERO_POINT).maximum(-values.min() / SILU_ZERO_POINT)
            self.divisors[index] = divisors.max() // 2 * 2 + 1
        values.div_(self.divisors[index]).round_().clamp_(-SILU_ZERO_POINT, 255 - SILU_ZERO_POINT)
        return Quantised(values, SILU_ZERO_POINT, scale * self.divisors[index])

    def forward(self, x: Quantised) -> Quantised:
        if isinstance(x.values, Tensor):
            self._area = float(x.values.shape[2:].numel())  # calibration precedes any export
            mean = self._requantise(x.values.sum((2, 3), keepdim=True), x.scale / self._area, 0)
            gate = self.expand(self.reduce(mean)).values
            return self._requantise(x.values * gate, x.scale / GATE_LEVELS, 1)
        operands = x.values, self._area, x.zero_point, self.divisors[0], x.zero_point
        mean = x._replace(values=append_node("QLinearGlobalAveragePool", *operands))
        factors = x.values, 1.0, x.zero_point, self.expand(self.reduce(mean)).values, 1.0, 0
        return x._replace(
            values=append_node("QLinearMul", *factors, self.divisors[1], x.zero_point)
        )


class Block(nn.Module):
    """Convolutions with SiLU, then any squeeze-and-excitation, linear projection and residual."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        *expansion, last = (x for x in pairwise(source.children()) if isinstance(x[0], nn.Conv2d))
        self.layers = nn.Sequential(
            *(Convolution(*pair) for pair in expansion),
            *(SqueezeExcite(x) for x in source.children() if hasattr(x, "conv_reduce")),
            Convolution(*last, None if expansion else "silu"),
        )
        zero_point = SIGNED_ZERO_POINT if expansion else SILU_ZERO_POINT
        self.skip = Residual(last[0].out_channels, zero_point) if source.has_skip else None

    def forward(self, x: Quantised) -> Any:
        return self.skip(self.layers(x), x) if self.skip else self.layers(x)


class IntegerEfficientNet(nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        groups: list[list[nn.Module]] = [list(map(Block, group)) for group in network.blocks]
        groups[0].insert(0, Convolution(network.conv_stem, network.bn1))
        groups[-1].append(Convolution(network.conv_head, network.bn2))
        self.stages = nn.ModuleList(
            nn.Sequential(*(block for group in groups[start:end] for block in group))
            for start, end in pairwise([0, *network.stage_ends])
        )
        self.scale: Tensor = nn.Buffer(torch.full((3, 1, 1), 2 / 255), persistent=False)

    def forward(self, images: Any) -> list[Any]:
        """Return the output of each stage, for a uint8 Tensor or a value of an ONNX graph."""
        zero_point = SIGNED_ZERO_POINT
        values = images.float() - zero_point if isinstance(images, Tensor) else images
        x = Quantised(values, zero_point, self.scale)
        return [(x := stage(x)).dequantise() for stage in self.stages]
