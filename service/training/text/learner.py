"""Fit a TextCNN to a corpus, with or without a teacher."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from service.models.textcnn.config import TextCNNConfig
from service.models.textcnn.module import MEAN_EMBEDDING_NORM, TextCNN
from service.runtime.arrays import Array, collate_batch
from service.training import prototypes
from service.training.cross_validation import Learner
from service.training.loop import TrainingOptions, fit_module
from service.training.splits import MAX_CROSS_VALIDATED_ITEMS, Split, oversample_rows
from service.training.text.corpus import OUTLIER, UNLABELLED, Corpus
from service.training.text.distillation import Distillation

EPOCHS = 8
MIN_STEPS = 500
FEW_SHOT_EPOCHS = 6  # the embeddings and the output layer start at regressions; 12 gain nothing
FOLD_EPOCH_FRACTION = 0.3  # with a teacher, a shorter run estimates the score well
MIN_LABELLED_FRACTION = 0.15  # of an epoch; labelled rows are repeated among synthetic ones
LEARNING_RATE = 3e-3
WEIGHT_DECAY = 0.05
BATCH_SIZE = 50
SYNTHETIC_BATCH_SIZE = 96
MAX_BATCHES = 2_000  # per epoch; a large data set gets larger batches
MAX_BATCH_TOKENS = 30_000
COSINE_LOSS_WEIGHT = 3  # on the teacher's sentence vector, relative to the cross-entropy
UNKNOWN_ID = 1
MIN_OUTLIER_RATIO = 0.125  # outliers per labelled text are resampled to between this and 1


class EmbeddingInit(NamedTuple):
    tokens: list[str]
    vectors: Tensor
    distillation: Distillation | None = None
    is_from_file: bool = False
    is_frozen: bool = False


class PretrainedEmbedding(nn.Module):
    """Frozen `vectors`, a learned projection to `size` if theirs differs, and learned offsets.

    The projection generalises to words that training never sees. Only the ids in `trainable` have
    an offset, which keeps most of a large vocabulary out of the optimiser.
    """

    def __init__(self, vectors: Tensor, size: int, trainable: Array) -> None:
        super().__init__()
        self.vectors = nn.Buffer(vectors, persistent=False)
        self.projection: nn.Module = nn.Identity()
        if size != vectors.shape[1]:
            self.projection = nn.Linear(vectors.shape[1], size, bias=False)
        self.offset_ids = nn.Buffer(torch.zeros(len(vectors)).long(), persistent=False)
        self.offset_ids[trainable] = torch.arange(1, len(trainable) + 1)
        self.offset_ids[0] = 0  # padding stays zero
        self.offsets = nn.Embedding.from_pretrained(
            torch.zeros(len(trainable) + 1, size), freeze=False, padding_idx=0
        )

    def forward(self, ids: Tensor) -> Tensor:
        return torch.add(self.projection(self.vectors[ids]), self.offsets(self.offset_ids[ids]))

    @torch.no_grad()
    def build_embedding(self) -> nn.Module:
        table = self(torch.arange(len(self.vectors), device=self.vectors.device))
        return nn.Embedding(len(table), table.shape[1], padding_idx=0, _weight=table)


def find_batch_boundaries(lengths: Array, batch_size: int) -> list[slice]:
    """Split ascending `lengths` into batches of at most MAX_BATCH_TOKENS tokens with padding."""
    batches = []
    start = 0
    for end, length in enumerate(lengths.tolist()):
        size = end - start
        if size and (size == batch_size or (size + 1) * length > MAX_BATCH_TOKENS):
            batches.append(slice(start, end))
            start = end
    return [*batches, slice(start, len(lengths))] if len(lengths) else []


def _concatenate_features(outputs: dict[str, Tensor]) -> Tensor:
    return torch.cat([outputs[name] for name in ("pool", "mean") if name in outputs], 1)


class TextLearner(Learner[TextCNN]):
    def __init__(
        self,
        corpus: Corpus,
        labelled_count: int,  # the user's labelled rows, which come first in `corpus`
        config: TextCNNConfig,
        init: EmbeddingInit,
        options: TrainingOptions,
    ) -> None:
        super().__init__(corpus.labels[:labelled_count], options)
        self.corpus = corpus
        self.token_ids = corpus.encode_texts(init.tokens, max(config.widths))
        self.config = config
        self.init = init
        self.lengths = np.array([len(ids) for ids in self.token_ids])

    def _collate_rows(self, rows: Array) -> Tensor:
        return torch.tensor(collate_batch([self.token_ids[row] for row in rows.tolist()]))

    def iterate_batches(self, rows: Array) -> Iterator[tuple[Array, Tensor]]:
        rows = rows[np.argsort(self.lengths[rows], kind="stable")]
        for batch in find_batch_boundaries(self.lengths[rows], 256):
            yield rows[batch], self._collate_rows(rows[batch]).to(self.device)

    def _select_epoch_rows(self, rows: Array) -> Array:
        """Return `rows` oversampled, plus the outliers and the rows that the teacher labels."""
        parts = [oversample_rows(rows, self.targets)]
        is_outlier = self.corpus.labels == OUTLIER
        if is_outlier.any():
            count = int(np.clip(is_outlier.sum(), MIN_OUTLIER_RATIO * len(parts[0]), len(parts[0])))
            parts.append(np.resize(self.rng.permutation(np.flatnonzero(is_outlier)), count))
        if self.init.distillation:
            encoded = self.init.distillation.encoded_rows
            held_out = np.setdiff1d(np.arange(len(self.targets)), rows)
            is_leak = np.isin(self.corpus.parents[encoded], held_out).any(1)
            parts.append(encoded[(encoded >= len(self.targets)) & ~is_outlier[encoded] & ~is_leak])
        return np.concatenate(parts)

    def _build_projection(self) -> nn.Linear:
        """Return a layer from the features to the teacher's space, initialised to the mean."""
        size = self.config.embedding_size
        pooled_size = self.config.filters * len(self.config.widths)
        layer = nn.Linear(pooled_size + self.config.mean * size, size)
        layer.weight.data *= 0.1 if self.init.distillation else 0
        layer.bias.data.zero_()
        if self.config.mean:
            layer.weight.data[:, pooled_size:] = torch.eye(size) / MEAN_EMBEDDING_NORM
        return layer

    def train_network(self, split: Split, title: str, *, is_fold: bool) -> TextCNN:
        distillation = self.init.distillation
        rows = self._select_epoch_rows(split.training)
        labelled_rows = rows[self.corpus.labels[rows] != UNLABELLED]
        labelled_ids = np.concatenate([self.token_ids[row] for row in np.unique(labelled_rows)])
        token_counts = np.bincount(labelled_ids, minlength=self.config.vocabulary_size)
        network = TextCNN(self.config)
        trainable = np.union1d(labelled_ids, [UNKNOWN_ID])[: 0 if self.init.is_frozen else None]
        embedding = PretrainedEmbedding(self.init.vectors, self.config.embedding_size, trainable)
        network.embedding = embedding
        projection = self._build_projection()
        if distillation:
            regression = distillation.fit_regression(rows, self.config.classes)
            if distillation.is_few_shot and not self.config.hidden:
                # Factor the output layer through the teacher's space, starting at the regression.
                head = nn.Linear(self.config.embedding_size, self.config.classes)
                head.weight.data = (distillation.components.T @ regression).T.contiguous()
                head.bias.data.zero_()
                network.output = nn.Sequential(projection, head)
        # A token becomes UNKNOWN_ID with probability alpha / (alpha + its count).
        alpha = 0.4 if len(self.targets) <= MAX_CROSS_VALIDATED_ITEMS else 2
        if distillation or self.corpus.certainty.min() < 1:
            alpha = 0.05  # soft labels and sentence vectors hold for the exact words only
        word_dropout = torch.from_numpy(alpha / (alpha + token_counts))
        batch_size = max(BATCH_SIZE, len(rows) // MAX_BATCHES)
        if distillation and distillation.has_synthetic:
            word_dropout.zero_()  # splices already drop words
            batch_size = SYNTHETIC_BATCH_SIZE
            repeat_count = int(MIN_LABELLED_FRACTION * len(rows) / len(labelled_rows))
            rows = np.append(rows, labelled_rows.repeat(repeat_count))
        batches = find_batch_boundaries(np.sort(self.lengths[rows]), batch_size)

        def iterate_epoch() -> Iterator[Array]:
            # Jitter the lengths, so that the batches differ between epochs.
            order = rows[np.argsort(self.lengths[rows] * self.rng.uniform(0.85, 1.15, len(rows)))]
            return (order[batches[index]] for index in self.rng.permutation(len(batches)))

        def compute_loss(batch: Array) -> Tensor:
            ids = self._collate_rows(batch)
            ids[(torch.rand(ids.shape) < word_dropout[ids]) & (ids > 0)] = UNKNOWN_ID
            outputs = network(ids.to(self.device))
            targets = self.corpus.make_soft_targets(batch, self.config.classes)
            if not distillation:
                return functional.cross_entropy(outputs["output"], targets.to(self.device))
            vectors = distillation.get_vectors(batch)
            is_unlabelled = torch.from_numpy(self.corpus.labels[batch, None] == UNLABELLED)
            targets = torch.where(is_unlabelled, (vectors @ regression).softmax(1), targets)
            reduced = (vectors @ distillation.components).to(self.device)
            cosines = torch.cosine_similarity(projection(_concatenate_features(outputs)), reduced)
            label_loss = functional.cross_entropy(outputs["output"], targets.to(self.device))
            return label_loss - COSINE_LOSS_WEIGHT * cosines.mean()

        modules = nn.ModuleList([network, projection]).to(self.device)
        # Half the rate limits forgetting in pretrained vectors; the cosine loss does so by itself.
        rate = LEARNING_RATE / 2 if self.init.is_from_file else LEARNING_RATE
        optimiser = torch.optim.AdamW(
            modules.parameters(), rate, weight_decay=WEIGHT_DECAY, fused=True
        )
        self.epoch_count = self.options.choose_epoch_count(EPOCHS, len(batches), MIN_STEPS)
        if isinstance(network.output, nn.Sequential):
            self.epoch_count = self.options.epochs or FEW_SHOT_EPOCHS
        if distillation and is_fold and not self.options.epochs:
            self.epoch_count = round(self.epoch_count * FOLD_EPOCH_FRACTION)
        steps = self.epoch_count, len(batches)
        scorer = self.create_scorer(network, split.validation)
        fit_module(modules, optimiser, iterate_epoch, steps, compute_loss, scorer, title)
        network.embedding = embedding.build_embedding()
        self._finalise_network(network, projection, split.training)
        return network

    @torch.no_grad()
    def _finalise_network(self, network: TextCNN, projection: nn.Linear, rows: Array) -> None:
        """Multiply out a factored output layer, and fit `familiarity`."""
        if isinstance(network.output, nn.Sequential):
            head = network.output[-1]
            weight = head.get_parameter("weight") @ projection.weight
            network.output = nn.Linear(projection.in_features, self.config.classes)
            network.output.weight.data = weight
            network.output.bias.data = head(projection.bias)
        if self.config.mean:
            batches = [*self.iterate_batches(prototypes.sample_rows(rows, self.targets, self.rng))]
            features = torch.cat([_concatenate_features(network(ids)).cpu() for _, ids in batches])
            targets = self.targets[np.concatenate([batch for batch, _ in batches])]
            network.familiarity = prototypes.fit_scorer(
                features, targets, projection.weight, projection.bias, spherical=True
            ).to(self.device)
