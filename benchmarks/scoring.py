"""The table of metrics that the accuracy benchmarks of the shipped models print."""

from collections.abc import Callable, Iterable, Sequence
from operator import eq

import numpy as np

from service.client import RefusedError
from service.evaluation.metrics import compute_calibration_error
from service.schemas import Answer

SCORE_COLUMNS = ["dataset", "items", "accuracy", "flagged", "accuracy if unflagged", "ECE"]


def format_score_row(
    dataset_name: str,
    labels: Sequence[str],
    results: Iterable[Answer | RefusedError],
    is_match: Callable[[str, str], bool] = eq,
) -> list[str]:
    """Return the cells under SCORE_COLUMNS. A refused item counts as incorrect and flagged."""
    outcomes = [
        (False, True, 0.0)
        if isinstance(result, RefusedError)
        else (is_match(result["label"], label), result["uncertain"], result["confidence"])
        for label, result in zip(labels, results, strict=True)
    ]
    is_correct, is_flagged, confidences = map(np.array, zip(*outcomes, strict=True))
    return [
        dataset_name,
        f"{len(labels):,}",
        f"{is_correct.mean():.2%}",
        f"{is_flagged.mean():.2%}",
        f"{is_correct[~is_flagged].mean():.2%}",
        f"{compute_calibration_error(confidences, is_correct):.4f}",
    ]
