"""Fine-tune the network on the corpus."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from recipes.sentiment.datasets import Example
from recipes.sentiment.network import SentimentNetwork
from service.runtime.arrays import Array, collate_batch
from service.training.loop import TrainingOptions, fit_module
from service.training.text.learner import find_batch_boundaries

BATCH_SIZE = 128
LEARNING_RATE = 2e-4
EMBEDDING_LEARNING_RATE = 1.2e-2
# At Adam's default, a rare word takes a full step on any gradient, which only adds noise to it.
EMBEDDING_EPSILON = 2e-4
NEUTRAL_LOSS_WEIGHT = 0.2  # of the `positive` loss at `opinion` 0; at `opinion` 1 it is 1


def fine_tune_network(network: SentimentNetwork, corpus: Sequence[Example]) -> None:
    """Minimise the binary cross-entropy of both targets for one epoch."""
    rng = TrainingOptions().seed_generators()
    token_ids = network.encode_texts(example.text for example in corpus)
    lengths = np.array(list(map(len, token_ids)))
    target_pairs = [(example.positive, example.opinion) for example in corpus]
    targets = torch.from_numpy(np.array(target_pairs, np.float32))  # None becomes NaN
    loss_weights = ~targets.isnan() * torch.tensor([[example.weight] for example in corpus]).float()
    opinions = targets[:, 1].nan_to_num(1)
    loss_weights[:, 0] *= NEUTRAL_LOSS_WEIGHT + (1 - NEUTRAL_LOSS_WEIGHT) * opinions
    batch_slices = find_batch_boundaries(np.sort(lengths), BATCH_SIZE)

    def generate_batches() -> Iterator[Array]:
        """Bucket by length to minimise padding, with jitter that mixes the sources."""
        order = np.argsort(lengths * rng.uniform(0.95, 1.05, len(lengths)))
        return (order[batch_slices[index]] for index in rng.permutation(len(batch_slices)))

    def compute_loss(indices: Array) -> Tensor:
        ids = torch.tensor(collate_batch([token_ids[index] for index in indices]))
        return functional.binary_cross_entropy_with_logits(
            network.compute_logits(ids), targets[indices].nan_to_num(), loss_weights[indices]
        )

    network.module.dropout.p = 0  # its noise would move the network away from version 2
    table, *other_parameters = network.module.parameters()
    optimiser = torch.optim.AdamW(other_parameters, LEARNING_RATE, weight_decay=0, fused=True)
    table_options = {"lr": EMBEDDING_LEARNING_RATE, "eps": EMBEDDING_EPSILON}
    optimiser.add_param_group({"params": [table], **table_options})
    fit_module(network.module, optimiser, generate_batches, (1, len(batch_slices)), compute_loss)
