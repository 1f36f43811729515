"""TextCNN (Kim 2014), and its 8-bit form, which a CPU convolves at twice the speed."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from service.models.out_of_distribution import OutOfDistributionScorer
from service.models.textcnn.config import TextCNNConfig
from service.runtime.arrays import BATCH_PADDING_ID

MEAN_EMBEDDING_NORM = 4  # the norm of the mean embedding; 1 is too small beside the pooled features
ZERO_POINT = 128
MAX_EMBEDDING = 127
MAX_WEIGHT = 63  # without VNNI, two products are summed in 16 bits, and larger weights overflow
MATMUL = "com.microsoft::MatMulIntegerToFloat"  # fused with the scaling and the bias


class QuantisedEmbedding(nn.Module):
    """A uint8 embedding table with one scale per column."""

    def __init__(self, rows: int, columns: int) -> None:
        super().__init__()
        self.weight: Tensor = nn.Buffer(torch.full((rows, columns), ZERO_POINT, dtype=torch.uint8))
        self.scale: Tensor = nn.Buffer(torch.ones(columns))

    def forward(self, ids: Tensor) -> Tensor:
        return (functional.embedding(ids, self.weight).float() - ZERO_POINT) * self.scale


class TextCNN(nn.Module):
    def __init__(self, config: TextCNNConfig) -> None:
        super().__init__()
        self.widths = config.widths
        self.config = config
        sizes = config.vocabulary_size, config.embedding_size
        self.embedding: nn.Module = (
            QuantisedEmbedding(*sizes) if config.quantised else nn.Embedding(*sizes, padding_idx=0)
        )
        for width in config.widths:
            self.add_module(f"conv{width}", nn.Conv1d(config.embedding_size, config.filters, width))
        features = config.filters * len(config.widths) + config.mean * config.embedding_size
        self.dropout = nn.Dropout(config.dropout)
        self.hidden = nn.Linear(features, config.hidden) if config.hidden else None
        self.gate = nn.Linear(config.hidden or features, 1) if config.gate else None
        self.output: nn.Module = nn.Linear(config.hidden or features, config.classes)
        self.familiarity: OutOfDistributionScorer | None = None
        if config.prototypes:
            self.familiarity = OutOfDistributionScorer(
                features, config.embedding_size, config.prototypes, spherical=True
            )

    def slice_offsets(self, padded: Tensor) -> list[Tensor]:
        """Return, for each offset in the widest kernel, the token at that offset of each window."""
        padding = max(self.widths) - 1
        return [padded[:, :, offset : offset - padding or None] for offset in range(padding + 1)]

    def apply_convolutions(self, ids: Tensor, embeddings: Tensor) -> list[Tensor]:
        """Return the pre-activations of each width: batch, 1, tokens, filters."""
        # ONNX Runtime runs a 2-D convolution of height 1 twice as fast as a 1-D convolution.
        image = embeddings.permute(0, 3, 1, 2)
        feature_maps = []
        for width in self.widths:
            kernels, bias = self.get_submodule(f"conv{width}").parameters()
            x = image[..., : width - max(self.widths) or None]
            feature_maps.append(functional.conv2d(x, kernels[:, :, None], bias).permute(0, 2, 3, 1))
        return feature_maps

    def forward(self, ids: Tensor) -> dict[str, Tensor]:  # batch, tokens
        """Id 0 pads a short text to the widest kernel, and is embedded like any other token.

        Negative ids pad a batch to one length. Windows that contain one are masked from pooling.
        """
        length = ids.shape[1]
        # After this padding, one window starts at each token.
        ids = functional.pad(ids, (0, max(self.widths) - 1), value=BATCH_PADDING_ID)[:, None]
        embeddings = self.embedding(ids.clamp(min=0))
        mask = (ids >= 0).float()
        penalties = self.slice_offsets(mask.log()[..., None])  # 0, or -inf for batch padding
        outputs = {"embedding": embeddings[:, 0, :length]}  # tokens, embedding_size
        masked_maps = []
        for width, x in zip(self.widths, self.apply_convolutions(ids, embeddings), strict=True):
            outputs[f"conv{width}"] = x[:, 0, : length - width + 1].relu().mT  # filters, windows
            masked_maps.append(x + penalties[width - 1])
        outputs["pool"] = x = self._apply_pooling(masked_maps, mask)
        x = self.dropout(x)
        if self.config.mean:
            outputs["mean"] = (
                functional.normalize((mask @ embeddings[:, 0])[:, 0]) * MEAN_EMBEDDING_NORM
            )
            x = torch.cat([x, outputs["mean"]], 1)
        if self.familiarity:
            outputs["familiarity"] = self.familiarity(x)
        if self.hidden:
            outputs["hidden"] = x = self.hidden(x).relu()
        logits = self.output(x)
        if self.gate:  # the probability that any class applies; the remainder is spread uniformly
            outputs["gate"] = gate = self.gate(x).sigmoid()
            uniform = 1 / logits.shape[1]
            logits = ((logits.softmax(1) - uniform) * gate + (uniform + 1e-7)).log()
        outputs["output"] = logits
        return outputs

    def _apply_pooling(self, feature_maps: list[Tensor], mask: Tensor) -> Tensor:
        """Max-pool each passage and average by token count, so that no one phrase dominates."""
        if not (passage := self.config.passage):
            return torch.cat([x.max(2).values for x in feature_maps], 2).relu()[:, 0]
        maxima = [functional.max_pool2d(x, (passage, 1), ceil_mode=True) for x in feature_maps]
        padded_mask = functional.pad(mask, (0, passage - max(self.widths)))
        weights = functional.avg_pool1d(padded_mask, passage)  # batch, 1, passages
        weights = weights / weights.sum(2, keepdim=True)
        return (weights @ torch.cat(maxima, 3).relu().squeeze(1)).squeeze(1)


def _quantise_tensor(values: Tensor, axes: tuple[int, ...], limit: int) -> tuple[Tensor, Tensor]:
    """Return integers in [-limit, limit], and scales that are shared along `axes`."""
    scale = values.detach().abs().amax(axes, keepdim=True).clamp(min=1e-12) / limit
    return (values.detach() / scale).round(), scale


def _quantise_kernels(module: TextCNN, width: int) -> tuple[Tensor, Tensor]:
    """Quantise each filter (filters, embedding_size, width) with the embedding scales folded in."""
    kernels = module.get_parameter(f"conv{width}.weight")
    scaled_kernels = kernels * module.get_buffer("embedding.scale")[:, None]
    return _quantise_tensor(scaled_kernels, (1, 2), MAX_WEIGHT)


def quantise_weights(module: TextCNN, config: TextCNNConfig) -> TextCNNConfig:
    """Quantise the embeddings and kernels of `module` in place, and return its updated config."""
    values, scale = _quantise_tensor(module.get_parameter("embedding.weight"), (0,), MAX_EMBEDDING)
    module.embedding = embedding = QuantisedEmbedding(*values.shape)
    embedding.weight = (values + ZERO_POINT).byte()
    embedding.scale = scale[0]
    for width in module.widths:
        weights, scales = _quantise_kernels(module, width)
        module.get_parameter(f"conv{width}.weight").data = weights * scales / scale.T
    return config.model_copy(update={"quantised": True})


class IntegerTextCNN(TextCNN):
    """A quantised TextCNN with integer convolutions, which only ONNX Runtime can run.

    The scales are static and integer sums are exact, so the graph matches the quantised torch
    module, and a text's output does not depend on the rest of its batch.
    """

    def __init__(self, module: TextCNN, config: TextCNNConfig) -> None:
        super().__init__(config)
        self.load_state_dict(module.state_dict())
        self.one = nn.Buffer(torch.tensor(1.0))
        self.zero_point = nn.Buffer(torch.tensor(ZERO_POINT, dtype=torch.uint8))
        for width in self.widths:
            weights, scales = _quantise_kernels(module, width)
            self.register_buffer(f"weights{width}", weights.permute(2, 1, 0).flatten(0, 1).char())
            self.register_buffer(f"scales{width}", scales.flatten())

    def apply_convolutions(self, ids: Tensor, embeddings: Tensor) -> list[Tensor]:
        # ONNX resolves the negative padding id to the last row. Windows that contain it are masked.
        shifted = self.slice_offsets(functional.embedding(ids, self.get_buffer("embedding.weight")))
        feature_maps = []
        for width in self.widths:
            windows = torch.cat(shifted[:width], 3)
            weights = self.get_buffer(f"weights{width}")
            scales = self.get_buffer(f"scales{width}")
            bias = self.get_parameter(f"conv{width}.bias")
            inputs = windows, weights, self.one, scales, self.zero_point, None, bias
            shape = *windows.shape[:3], len(bias)
            feature_maps.append(
                torch.onnx.ops.symbolic(MATMUL, inputs, dtype=bias.dtype, shape=shape, version=1)
            )
        return feature_maps
