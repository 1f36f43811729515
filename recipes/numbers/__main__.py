"""Generate text lines, train the `numbers` model on them, and publish it to a store."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import torch
from torch import Tensor

from recipes.muon import Muon
from recipes.numbers.alignment import compute_aligned_loss
from recipes.numbers.dataset import LineGroup, SceneMix, generate_lines, merge_groups
from service.export.publish import TrainingResult, publish_model
from service.models.sliding_lenet.config import SlidingLeNetConfig
from service.models.sliding_lenet.module import SlidingLeNet
from service.preprocessing.numerals import ALPHABET, is_number
from service.preprocessing.segmentation.grey_line import BACKGROUND_LEVEL, INPUT_SCALE
from service.preprocessing.specs import LineSpec
from service.store.catalog import Store
from service.store.version import Calibration, Manifest, read_artifacts
from service.training.loop import TrainingOptions, fit_module
from service.training.number import ctc
from service.training.number.trainer import calibrate_manifest, compute_logits


class Stage(NamedTuple):
    """A stage adds its lines to those of the earlier stages, and trains on all of them."""

    mix: SceneMix
    line_count: int
    first_seed: int
    epoch_count: int
    learning_rate: float
    distortion: float


STAGES = (
    Stage(SceneMix(0.58, 0.13, 0.14, 0.07, 0.07, 0.01), 128_000, 0, 5, 2e-3, 0.7),
    # More of what is slow to learn: handwriting, labels, gaps, negatives and plain ones.
    Stage(SceneMix(0.58, 0.02, 0.17, 0.02, 0.03, 0, 0.1, 0.08), 64_000, 1000, 2, 9e-4, 0.5),
)
CONFIG = SlidingLeNetConfig(classes=len(ALPHABET), filters=(16, 32, 48, 64, 128, 128, 128, 128))
WEIGHT_DECAY = 0.05
# Added to the logits. Worn printers smear a point into a comma more often than the generator does.
CLASS_BIASES = {".": 0.5, ",": -1.5}
VALIDATION_LINE_COUNT = 2_000
MIN_CONFIDENCE = 0.97  # at 0.98, over a fifth of real receipts are flagged


def initialise_network() -> SlidingLeNet:
    """Start from version 1, whose features already suit handwriting. New units start small."""
    network = SlidingLeNet(CONFIG)
    base_weights = read_artifacts(Store().locate_version("numbers", 1)).weights
    for name, parameter in network.state_dict().items():
        parameter *= 0.3
        if (array := base_weights.get(name)) is not None:
            parameter[*map(slice, array.shape)] = torch.tensor(array)
        elif parameter.ndim > 1:  # a new layer starts near the identity
            parameter += torch.nn.init.dirac_(torch.empty_like(parameter))
    return network


def train_network(
    network: SlidingLeNet,
    groups: list[LineGroup],
    stage: Stage,
    batch_size: int,
    options: TrainingOptions,
) -> None:
    rng = options.seed_generators()
    inks = [torch.from_numpy(group.inks).to(options.device) for group in groups]
    masks = [torch.from_numpy(group.emission_masks).to(options.device) for group in groups]
    batch_counts = [math.ceil(len(group.texts) / batch_size) for group in groups]

    def iterate_epoch() -> Iterator[tuple[int, np.ndarray]]:
        """Yield the index of a group, and the rows of a batch in it."""
        batches = [
            (index, rows)
            for index, group in enumerate(groups)
            for rows in np.array_split(rng.permutation(len(group.texts)), batch_counts[index])
        ]
        return (batches[position] for position in rng.permutation(len(batches)))

    def compute_loss(batch: tuple[int, np.ndarray]) -> Tensor:
        index, rows = batch
        inputs = (inks[index][rows, None].float() - BACKGROUND_LEVEL) * INPUT_SCALE
        with torch.device(options.device):
            inputs = ctc.distort_lines(inputs, stage.distortion)
        logits = network(inputs)["output"][:, :, 0]
        loss = compute_aligned_loss(logits, groups[index].texts[rows].tolist(), masks[index][rows])
        return loss * (len(rows) / batch_size)  # a rare width has small batches

    network.to(options.device).to(memory_format=torch.channels_last)
    _, *kernels, _ = (tensor for tensor in network.parameters() if tensor.ndim > 1)  # hidden layers
    others = [tensor for tensor in network.parameters() if not any(tensor is k for k in kernels)]
    optimiser = Muon([*kernels], [*others], stage.learning_rate, WEIGHT_DECAY)
    steps = stage.epoch_count, sum(batch_counts)
    fit_module(network, optimiser, iterate_epoch, steps, compute_loss)
    network.cpu().to(memory_format=torch.contiguous_format)


@click.command(help=__doc__)
@click.argument("data_directory", type=click.Path(path_type=Path))
@click.argument("store_directory", type=click.Path(path_type=Path))
@click.option(
    "--fonts", "font_directory", type=click.Path(path_type=Path), default="/usr/share/fonts"
)
@click.option("--scale", default=1.0, show_default=True, help="Multiplies the number of lines.")
@click.option("--batch-size", default=64, show_default=True)
@click.option("--device", default="cpu", show_default=True)
def main(
    data_directory: Path,
    store_directory: Path,
    font_directory: Path,
    scale: float,
    batch_size: int,
    device: str,
) -> None:
    generate = partial(generate_lines, data_directory, font_directory)
    options = TrainingOptions(device=device)
    options.seed_generators()
    network = initialise_network()
    groups: list[LineGroup] = []
    for stage in STAGES:
        groups += generate(stage.mix, round(scale * stage.line_count), stage.first_seed)
        groups = merge_groups(groups)
        train_network(network, groups, stage, batch_size, options)
    for character, bias in CLASS_BIASES.items():
        network.state_dict()["output.bias"][ALPHABET.index(character)] += bias

    validation = [
        ctc.LabelledLine(ink, text)
        for group in generate(STAGES[0].mix, VALIDATION_LINE_COUNT, 0, held_out=True)
        for ink, text in zip(group.inks, group.texts.tolist(), strict=True)
        if is_number(text)
    ]
    manifest = Manifest(
        architecture=CONFIG,
        labels=list(ALPHABET),
        preprocessing=LineSpec(kind="grey_line"),
        calibration=Calibration(min_confidence=MIN_CONFIDENCE),
        data=["generated"],
        recipe={"items": sum(len(group.texts) for group in groups), "scale": scale, "seed": 0},
    )
    labels = [line.text for line in validation]
    calibrate_manifest(manifest, compute_logits(network, validation), labels)
    version = publish_model(Store(store_directory), "numbers", TrainingResult(network, manifest))
    click.echo(f"Published numbers version {version}: {manifest.scores}")


if __name__ == "__main__":
    main()
