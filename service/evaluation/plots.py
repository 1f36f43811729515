"""The confusion matrix and the reliability diagram of an evaluation report."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

MAX_ANNOTATED_CLASSES = 30  # with more, the tick labels and counts overlap


def _plot_confusion(report: dict[str, Any], axes: Axes) -> None:
    labels = list(report["classes"])
    counts = np.array(report["confusion"])
    fractions = counts / np.maximum(1, counts.sum(1, keepdims=True))
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    axes.set(title=f"Accuracy {report['accuracy']:.2%}", xlabel="predicted", ylabel="true")
    if len(labels) <= MAX_ANNOTATED_CLASSES:
        axes.set_xticks(range(len(labels)), labels, parse_math=False, rotation=45)
        axes.set_yticks(range(len(labels)), labels, parse_math=False)
        for row, column in np.argwhere(counts).tolist():
            colour = "white" if fractions[row, column] > 0.5 else "black"
            count = str(counts[row, column])
            axes.text(column, row, count, color=colour, ha="center", va="center")


def save_plots(report: dict[str, Any], path: Path) -> None:
    """Save the reliability diagram, beside the confusion matrix if `report` has classes."""
    figure = Figure(figsize=(12, 5.5), layout="constrained")
    axes = figure.subplots(1, 2 if report["classes"] else 1, squeeze=False)[0]
    if report["classes"]:
        _plot_confusion(report, axes[0])
    points = [(entry["confidence"], entry["accuracy"]) for entry in report["reliability"]]
    axes[-1].plot([0, 1], [0, 1], ":", color="grey")
    axes[-1].plot(*np.reshape(points, (-1, 2)).T, "o-")
    title = f"Expected calibration error {report['calibration_error']:.3f}"
    axes[-1].set(title=title, xlabel="confidence", ylabel="accuracy")
    figure.savefig(path, dpi=120)
