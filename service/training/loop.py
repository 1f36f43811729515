"""The training loop that all networks share."""

import copy
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import ceil
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from service.terminal import print_status

MAX_EPOCHS = 250  # caps the extra epochs that a small data set gets by default


@dataclass(frozen=True)
class TrainingOptions:
    epochs: int | None = None
    seed: int = 0
    device: str = "cpu"

    def seed_generators(self) -> np.random.Generator:
        torch.manual_seed(self.seed)
        torch.backends.cudnn.deterministic = True
        return np.random.default_rng(self.seed)

    def choose_epoch_count(self, default: int, batch_count: int, min_steps: int) -> int:
        return self.epochs or max(default, min(ceil(min_steps / batch_count), MAX_EPOCHS))


def create_progress_bar(title: str, total: int, unit: str) -> "tqdm[NoReturn]":
    """Return a progress bar. If stderr is not a terminal, print `title` once instead."""
    bar = tqdm(desc=title, total=total, unit=unit, disable=None, leave=False)
    if bar.disable:
        print_status(f"{title}.")
    return bar


def fit_module[Batch](
    network: nn.Module,
    optimiser: torch.optim.Optimizer,
    iterate_epoch: Callable[[], Iterable[Batch]],
    steps: tuple[int, int],  # the number of epochs, and of batches per epoch
    compute_loss: Callable[[Batch], Tensor],
    compute_score: Callable[[], float] | None = None,
    title: str = "Training",
) -> None:
    """Train on a one-cycle schedule, and leave `network` in eval mode.

    With `compute_score` (a validation score from 0 to 1) the best epoch is kept, else the last.
    """
    epoch_count, batch_count = steps
    max_rates = [group["lr"] for group in optimiser.param_groups]
    step_count = epoch_count * batch_count
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, max_rates, max(step_count, 20), pct_start=0.15, cycle_momentum=False
    )
    best_score = -1.0
    best_state = None
    with create_progress_bar(title, step_count, "batch") as progress:
        for epoch in range(1, epoch_count + 1):
            network.train()
            for batch in iterate_epoch():
                optimiser.zero_grad()
                compute_loss(batch).backward()
                optimiser.step()
                scheduler.step()
                progress.update()
            network.eval()
            if compute_score:
                with torch.no_grad():
                    score = compute_score()
                tqdm.write(f"Epoch {epoch} of {epoch_count}: {score:.2%} on validation", sys.stderr)
                if score >= best_score:
                    best_score = score
                    best_state = copy.deepcopy(network.state_dict())
    if best_state:
        network.load_state_dict(best_state)
