"""Fine-tune the shipped sliding LeNet on a user's images of numbers."""

import copy
from collections.abc import Sequence
from functools import partial
from math import ceil
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from service.datasets.images import ImageExample, read_examples
from service.errors import InvalidError
from service.evaluation.calibration import MIN_VALIDATION_ITEMS
from service.evaluation.metrics import report_validation
from service.evaluation.scoring import HeldOutPrediction
from service.export.publish import TrainingResult
from service.models.sliding_lenet.config import SlidingLeNetConfig
from service.models.sliding_lenet.module import SlidingLeNet
from service.preprocessing.limits import Limits
from service.preprocessing.numerals import MAX_CHARACTERS, is_number, matches_label
from service.runtime.arrays import Array
from service.store.catalog import Store
from service.store.version import Manifest, read_artifacts
from service.tasks.ctc_decoder import decode_logits
from service.tasks.number import NumberTask
from service.terminal import print_status
from service.training.loading import load_examples
from service.training.loop import TrainingOptions, fit_module
from service.training.number import ctc
from service.training.splits import group_duplicates, make_holdout_split

BASE_MODEL = "numbers"
EPOCHS = 100
BATCH_SIZE = 32
LEARNING_RATE = 1e-3
MAX_TOTAL_WIDTH = 9_000_000  # pixels, over all default epochs: about 5 minutes on one core
DISTORTION_STRENGTH = 2.1
MAX_STRETCH = 0.2
WIDTH_JITTER = 24  # pixels
VALIDATION_FRACTION = 0.15
MAX_VALIDATION_ITEMS = 1_000
FINAL_EPOCH_RATIO = 0.25  # extra epochs, after calibration, that include the validation items
TEMPERATURES = np.geomspace(0.7, 3, 16).tolist()
MIN_CONFIDENCE = 0.95  # below that of the shipped model, which trained on synthetic images only
LABEL_NOISE = 0.01  # bounds the effect of a mislabelled item on the temperature


@torch.no_grad()
def compute_logits(network: SlidingLeNet, lines: Sequence[ctc.LabelledLine]) -> list[Array]:
    """Return each line's logits (classes, columns), without the padding of a batch."""
    batches = (ctc.stack_lines([line]).to(next(network.parameters()).device) for line in lines)
    return [network(batch)["output"][0, :, 0].cpu().numpy() for batch in batches]


def calibrate_manifest(
    manifest: Manifest, logits: Sequence[Array], labels: Sequence[str]
) -> list[str]:
    """Set the temperature and the validation scores of `manifest`, and return the decoded texts."""

    def compute_loss(temperature: float) -> float:
        loss = 0.0
        for row, label in zip(logits, labels, strict=True):
            ranked = decode_logits(row, temperature).hypotheses
            matches = [item.probability for item in ranked if matches_label(item.text, label)]
            loss -= np.log(sum(matches) + LABEL_NOISE)
        return loss

    if len(labels) >= MIN_VALIDATION_ITEMS:
        manifest.calibration.temperature = round(min(TEMPERATURES, key=compute_loss), 4)
    best = [decode_logits(row, manifest.calibration.temperature).hypotheses[0] for row in logits]
    texts = [item.text for item in best]
    is_correct = np.fromiter(map(matches_label, texts, labels), bool)
    confidence = np.array([item.probability for item in best])
    report_validation(manifest, is_correct, confidence, len(labels))
    return texts


def _load_line(task: NumberTask, network: SlidingLeNet, example: ImageExample) -> ctc.LabelledLine:
    if not is_number(example.label):
        syntax = f"up to {MAX_CHARACTERS} digits, with '.' or ',' inside and '-' in front"
        raise InvalidError(
            "bad_data", f"the label {example.label[:40]!r} is not a number: {syntax}"
        )
    line = ctc.LabelledLine(task.decode(example.read_file(), Limits()).crop.ink, example.label)
    if not line.text.startswith("-"):
        return line
    # The target is the notation of a negative amount that the base model finds in the image.
    notations = [line.text, f"({line.text[1:]})", f"{line.text[1:]}-"]
    logits = torch.tensor(compute_logits(network, [line])[0]).expand(len(notations), -1, -1)
    return line._replace(text=notations[int(ctc.compute_ctc_loss(logits, notations).argmin())])


def train_number(data: Sequence[Path], options: TrainingOptions) -> TrainingResult:
    rng = options.seed_generators()
    base = read_artifacts(Store().locate_version(BASE_MODEL))
    assert isinstance(base.manifest.architecture, SlidingLeNetConfig)
    network = SlidingLeNet(base.manifest.architecture)
    network.load_state_dict({name: torch.tensor(array) for name, array in base.weights.items()})
    network.to(options.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    base_network = copy.deepcopy(network).requires_grad_(False)

    listed = [example for directory in data for example in read_examples(directory, "train")]
    loaded = load_examples(listed, partial(_load_line, NumberTask(base), network))
    examples, lines = zip(*loaded, strict=True)
    groups = group_duplicates(line.ink.tobytes() for line in lines)
    targets = np.zeros(len(lines), int)  # numbers have no classes to stratify by
    split = make_holdout_split(targets, groups, rng, VALIDATION_FRACTION, MAX_VALIDATION_ITEMS)
    training = [lines[row] for row in split.training]
    validation = [lines[row] for row in split.validation]
    labels = [examples[row].label for row in split.validation]
    print_status(f"Starting from the shipped {BASE_MODEL} model. Device: {options.device}.")
    if len(validation) >= MIN_VALIDATION_ITEMS:
        decoded = map(decode_logits, compute_logits(network, validation))
        texts = [line.hypotheses[0].text for line in decoded]
        accuracy = sum(map(matches_label, texts, labels)) / len(labels)
        print_status(f"Before training: {accuracy:.2%} on validation")

    def compute_loss(batch: list[ctc.LabelledLine]) -> Tensor:
        inputs = ctc.distort_lines(ctc.stack_lines(batch), DISTORTION_STRENGTH, MAX_STRETCH)
        logits = network(inputs.to(options.device))["output"][:, :, 0]
        base_logits = base_network(inputs.to(options.device))["output"][:, :, 0]
        return ctc.compute_fine_tuning_loss(logits, base_logits, [line.text for line in batch])

    def fit_lines(subset: Sequence[ctc.LabelledLine], epoch_count: int, rate: float) -> None:
        iterate_epoch = partial(ctc.iterate_batches, subset, BATCH_SIZE, rng, WIDTH_JITTER)
        steps = epoch_count, ceil(len(subset) / BATCH_SIZE)
        optimiser = torch.optim.AdamW(network.parameters(), rate, fused=True)
        fit_module(network, optimiser, iterate_epoch, steps, compute_loss)

    max_epochs = MAX_TOTAL_WIDTH // sum(line.ink.shape[1] for line in training)
    epochs = options.epochs or max(1, min(EPOCHS, max_epochs))
    fit_lines(training, epochs, LEARNING_RATE)
    manifest = base.manifest.model_copy(deep=True)
    manifest.calibration.min_confidence = MIN_CONFIDENCE
    manifest.data = [directory.resolve().name for directory in data]
    manifest.recipe = {"base": BASE_MODEL, "items": len(lines), "epochs": epochs}
    manifest.recipe["seed"] = options.seed
    texts = calibrate_manifest(manifest, compute_logits(network, validation), labels)
    held_out = [*map(HeldOutPrediction, (examples[row] for row in split.validation), labels, texts)]
    if final_epochs := int(epochs * FINAL_EPOCH_RATIO):
        fit_lines(lines, final_epochs, LEARNING_RATE / 2)
    trained_on = examples if final_epochs else [examples[row] for row in split.training]
    network.to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    return TrainingResult(network, manifest, [], held_out, trained_on)
