"""Batching, augmentation and the CTC loss (Graves et al. 2006) for line crops."""

from collections.abc import Iterator, Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from service.models.sliding_lenet.config import COLUMN_WIDTH
from service.preprocessing.numerals import ALPHABET, BLANK, DIGITS, OTHER
from service.preprocessing.segmentation.grey_line import BACKGROUND_LEVEL, convert_to_input
from service.preprocessing.specs import LINE_HEIGHT
from service.runtime.arrays import Array

MASKED_LOG_PROBABILITY = -1e4  # a masked log probability; -inf would give NaN gradients


class LabelledLine(NamedTuple):
    ink: Array  # uint8 (LINE_HEIGHT, width)
    text: str


def iterate_batches(
    lines: Sequence[LabelledLine], batch_size: int, rng: np.random.Generator, width_jitter: float
) -> Iterator[list[LabelledLine]]:
    """Yield shuffled batches of similar width. `width_jitter` (pixels) varies their members."""
    widths = [line.ink.shape[1] for line in lines] + rng.random(len(lines)) * (1 + width_jitter)
    batches = np.array_split(np.argsort(widths), ceil(len(lines) / batch_size))
    for index in rng.permutation(len(batches)):
        yield [lines[row] for row in batches[index]]


def stack_lines(lines: Sequence[LabelledLine]) -> Tensor:
    """Return a batch (lines, 1, LINE_HEIGHT, width) of inputs, zero-padded on the right."""
    width = max(line.ink.shape[1] for line in lines)
    batch = np.full((len(lines), 1, LINE_HEIGHT, width), BACKGROUND_LEVEL, np.uint8)
    for row, line in zip(batch, lines, strict=True):
        row[0, :, : line.ink.shape[1]] = line.ink
    return torch.from_numpy(convert_to_input(batch))


def compute_ctc_loss(logits: Tensor, texts: Sequence[str]) -> Tensor:
    """Return each text's negative log probability under `logits` (lines, classes, columns)."""
    targets = [ALPHABET.index(character) for text in texts for character in text]
    return functional.ctc_loss(
        logits.log_softmax(1).permute(2, 0, 1),
        torch.tensor(targets, dtype=torch.long, device=logits.device),
        torch.full((len(texts),), logits.shape[2]),
        torch.tensor([len(text) for text in texts]),
        reduction="none",
        zero_infinity=True,
    )


def compute_fine_tuning_loss(logits: Tensor, base_logits: Tensor, labels: Sequence[str]) -> Tensor:
    """Return a CTC loss in which a separator or gap that a label omits is optional.

    Such a separator is merged with the CTC blank. As the labels then cannot distinguish the two,
    a KL term keeps their relative probabilities close to those of `base_logits`.
    """
    flags = [[c not in BLANK + DIGITS + OTHER + label for c in ALPHABET] for label in labels]
    is_omitted = torch.tensor(flags, device=logits.device)[..., None]
    is_blank = is_omitted.clone()
    is_blank[:, 0] = True
    blank_logits = logits.masked_fill(~is_blank, MASKED_LOG_PROBABILITY)
    character_logits = logits.masked_fill(is_omitted, MASKED_LOG_PROBABILITY)[:, 1:]
    merged = torch.cat([blank_logits.logsumexp(1, keepdim=True), character_logits], 1)
    base_blanks = base_logits.masked_fill(~is_blank, MASKED_LOG_PROBABILITY).softmax(1)
    divergence = functional.kl_div(blank_logits.log_softmax(1), base_blanks, reduction="none")
    weight = (base_logits.softmax(1) * is_blank).sum(1)
    return (compute_ctc_loss(merged, labels) + (divergence.sum(1) * weight).sum(1)).mean()


def distort_lines(batch: Tensor, strength: float, stretch: float = 0) -> Tensor:
    """Apply affine and elastic distortions; vary the stroke weight, and the width by `stretch`."""
    count, _, _, width = batch.shape
    pixel_size = torch.tensor([2 / width, 2 / LINE_HEIGHT])
    strengths = torch.rand(count, 1, 1) * strength
    deviation = torch.tensor([[0, 0.17 * LINE_HEIGHT / width, 2 / width], [0.05, 0.08, 0.06]])
    affine = torch.eye(2, 3) + torch.randn(count, 2, 3) * deviation * strengths
    affine[:, 0, 0] += torch.rand(count) * stretch
    # Displace about two columns of control points per character, and interpolate between them.
    coarse = functional.affine_grid(affine, [count, 1, 4, 2 + width // 12], align_corners=True)
    coarse += torch.randn_like(coarse) * strengths[..., None] * pixel_size
    width = COLUMN_WIDTH * 2 * round(width * (1 + stretch * (float(torch.rand(1)) * 2 - 0.5)) / 8)
    grid = functional.interpolate(
        coarse.permute(0, 3, 1, 2), (LINE_HEIGHT, width), mode="bilinear", align_corners=True
    )
    batch = functional.grid_sample(batch, grid.permute(0, 2, 3, 1), "bilinear", "border", True)
    # A curved response makes the strokes thinner or bolder.
    gain, curvature = torch.randn(2, count, 1, 1, 1) * strengths[..., None]
    return torch.add(batch * (0.1 * gain).exp(), 0.08 * curvature * batch.abs())
