"""Array types and conversions shared by all packages."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Box = tuple[int, int, int, int]  # left, top, width, height
BATCH_PADDING_ID = -1  # the token id that pads the texts of a batch to one length


def collate_batch(items: Sequence[Array], min_length: int = 0) -> Array:
    """Stack items into a batch. Sequences are padded to the longest, or to `min_length`."""
    if len(items) == 1 and not min_length:
        return items[0][None]
    if items[0].ndim > 1:
        return np.array(items)
    lengths = np.array(list(map(len, items)))
    batch = np.full((len(items), max(int(lengths.max()), min_length)), BATCH_PADDING_ID)
    batch[np.arange(batch.shape[1]) < lengths[:, None]] = np.concatenate(items)
    return batch


def round_for_json(values: Array) -> list[Any]:
    """Round to 5 decimals. Unrounded, a float32 prints 17 digits and triples the JSON size."""
    return [row.tolist() for row in values.astype(np.float64).round(5)]
