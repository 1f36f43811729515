"""A CTC loss that is restricted to alignments which emit each character at its true position.

Plain CTC may emit a character anywhere in the receptive field, which would misplace its box.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from service.models.sliding_lenet.config import COLUMN_WIDTH
from service.preprocessing.numerals import ALPHABET, OTHER
from service.runtime.arrays import Array
from service.training.number.ctc import compute_ctc_loss

BLANK_INDEX = 0
OTHER_INDEX = ALPHABET.index(OTHER)
MASKED_LOG_PROBABILITY = -1e4  # finite, since -inf would give NaN gradients


class Scene(NamedTuple):
    grey: Array  # a crop as a user would send it
    text: str
    span_points: Array  # (3, 2 * characters): each character's ends, in homogeneous coordinates


class AlignedLine(NamedTuple):
    ink: Array  # (32, width), uint8
    text: str
    emission_mask: Array  # (classes, columns), bool: where each class may be emitted


def align_line(ink: Array, characters: str, spans: Array) -> AlignedLine:
    """`spans` (characters, 2) holds the left and right x of each character in `ink`, in pixels."""
    column_count = ink.shape[1] // COLUMN_WIDTH
    column_centres = np.arange(column_count) + 0.5
    mask = np.zeros((len(ALPHABET), column_count), bool)
    mask[BLANK_INDEX] = True
    text = ""
    for character, (left, right) in zip(characters, spans / COLUMN_WIDTH, strict=True):
        distance = np.abs(column_centres - np.clip((left + right) / 2, 0, column_count))
        mask[ALPHABET.index(character), distance <= max(1.3, (right - left) / 4)] = True
        if character == OTHER and text.endswith(OTHER):  # a run of letters is a single label
            mask[OTHER_INDEX, np.argmax(mask[OTHER_INDEX]) : np.argmin(distance)] = True
        else:
            text += character
        if character == OTHER:  # must be emitted over the letter's full width
            is_inside = distance <= max(0.5, (right - left) / 2 - 1)
            mask[OTHER_INDEX] |= is_inside
            mask[BLANK_INDEX] &= ~is_inside
    return AlignedLine(ink, text, mask)


def compute_aligned_loss(logits: Tensor, texts: Sequence[str], emission_masks: Tensor) -> Tensor:
    """Return the mean loss of `logits` (lines, classes, columns) under masks of the same shape."""
    masked = logits.log_softmax(1).masked_fill(~emission_masks, MASKED_LOG_PROBABILITY)
    # `compute_ctc_loss` renormalises each column; the second term undoes that.
    losses = compute_ctc_loss(masked, texts) - masked.logsumexp(1).sum(1)
    has_alignment = losses < -MASKED_LOG_PROBABILITY / 2  # overlapping characters may have none
    return (losses * has_alignment).mean()
