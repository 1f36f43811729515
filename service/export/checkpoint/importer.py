"""Build a model from the files and flags of `models import`, and test the assumptions made."""

from collections.abc import Collection
from dataclasses import replace
from itertools import product
from math import ceil
from pathlib import Path
from typing import Any, get_args

import numpy as np

from service.datasets.records import SkippedItems, TableFormat
from service.errors import InvalidError, ServiceError
from service.evaluation.metrics import compute_validation_scores
from service.evaluation.promotion import MIN_ITEM_COUNT, compute_recall_gain, is_above_chance
from service.evaluation.scoring import HeldOutPrediction, stream_labelled_items
from service.export.checkpoint.vocabulary import read_entries, remap_vocabulary
from service.export.checkpoint.weights import load_lenet, load_textcnn, read_state_dict
from service.export.publish import TrainingResult
from service.inference.engines.torch_engine import TorchEngine
from service.models.lenet.config import Activation, Pooling
from service.models.registry import AnyArchitecture
from service.preprocessing.limits import Limits
from service.runtime.arrays import Array
from service.store.version import Manifest
from service.tasks import create_task
from service.terminal import print_status

MAX_VARIANT_ITEMS = 1_000  # enough to distinguish activations


def import_model(options: dict[str, Any], omitted_flags: Collection[str]) -> TrainingResult:
    """Load a TextCNN if the command's `options` have a vocabulary, and a LeNet otherwise."""
    entries = options["labels"].split(",")
    if len(entries) == 1:
        entries = read_entries(Path(options["labels"]), options["encoding"])
    labels = [entry.strip() for entry in entries if entry.strip()]
    tokens = read_entries(path, options["encoding"]) if (path := options["vocabulary"]) else []
    state_dict = read_state_dict(options["weights"], options["key"])
    kind = options["preprocessing"] or ("words" if tokens else "resize")
    spec = {"kind": kind}
    settings = {flag: options[flag] for flag in ("activation", "pooling")}
    config: AnyArchitecture
    if tokens:
        if settings != {"activation": "relu", "pooling": "max"}:
            raise InvalidError("bad_weights", "TextCNN supports only ReLU and max pooling.")
        config, module = load_textcnn(state_dict, classes=len(labels), vocabulary_size=len(tokens))
        special_tokens = options["padding_token"], options["unknown_token"]
        tokens, rows, assumptions = remap_vocabulary(tokens, *special_tokens, kind == "spaces")
        config = config.model_copy(update={"vocabulary_size": len(rows)})
        embedding = module.get_parameter("embedding.weight")
        embedding.data = embedding.data[rows]
        assumptions += [
            f"kernel widths {list(config.widths)} are concatenated in order",
            f"a text is right-padded to {max(config.widths)} tokens at most, and never truncated",
        ]
    else:
        config, module = load_lenet(state_dict, classes=len(labels), **settings)
        spec |= {flag: options[flag] for flag in ("mean", "std", "margin")}
        spec["size"] = options["size"] or (32 if kind == "resize" else 20)
        assumptions = []
    values = options | spec | {"preprocessing": kind}
    for flag in *settings, "preprocessing", *spec:
        if flag in omitted_flags:
            assumptions.append(f"the {flag} is {values[flag]} (--{flag})")
    for assumption in assumptions:
        print_status(f"Assuming that {assumption}.")
    recipe = {"imported": options["weights"].name, "assumptions": assumptions}
    recipe["guessed"] = [flag for flag in settings if flag in omitted_flags]
    fields = {"architecture": config, "labels": labels, "preprocessing": spec, "recipe": recipe}
    fields["calibration"] = {"temperature": options["temperature"]}
    manifest = Manifest.model_validate(fields)
    return TrainingResult(module, manifest, tokens)


def _predict_labels(result: TrainingResult, inputs: list[Array], **overrides: str) -> Array:
    """Run the weights, with `overrides` applied to the architecture's config."""
    config = result.manifest.architecture.model_copy(update=overrides)
    manifest = result.manifest.model_copy(update={"architecture": config})
    rows = TorchEngine(replace(result.to_artifacts(), manifest=manifest), "cpu").forward(inputs)
    return np.array([manifest.labels[logits.argmax()] for (logits,) in rows])


def _check_variants(result: TrainingResult, inputs: list[Array], labels: Array) -> None:
    """Raise if another activation or pooling is significantly more accurate than the chosen one."""
    variants = {}
    for activation, pooling in product(get_args(Activation), get_args(Pooling)):
        predicted = _predict_labels(result, inputs, activation=activation, pooling=pooling)
        variants[f"--activation {activation} --pooling {pooling}"] = predicted == labels
    flags, is_correct = max(variants.items(), key=lambda variant: variant[1].mean())
    chosen_is_correct = _predict_labels(result, inputs) == labels
    gain, margin = compute_recall_gain(labels, is_correct, chosen_is_correct)
    if gain > margin and is_above_chance(labels, is_correct):
        detail = f"With {flags} the accuracy is {is_correct.mean():.2%}, so the model was probably"
        raise InvalidError("bad_weights", f"{detail} trained with those. Nothing was published.")


def validate_import(result: TrainingResult, path: Path, table_format: TableFormat) -> None:
    """Record the accuracy on `path` in `result`, and raise if it contradicts an assumption."""
    manifest = result.manifest
    task = create_task(result.to_artifacts())
    skipped = SkippedItems()
    examples = []  # (item, label)
    inputs = []
    entries = stream_labelled_items(manifest, path, table_format, SkippedItems())
    for item, label, location in entries:
        try:
            content = item if isinstance(item, str) else item.read_file()
            inputs.append(task.prepare(task.decode(content, Limits())).array)
            examples.append((item, label))
        except ServiceError as error:
            skipped.add(location, error)
    skipped.check_and_report(len(inputs))
    items, labels = zip(*examples, strict=True)
    predicted = _predict_labels(result, inputs)
    result.held_out = list(map(HeldOutPrediction, items, labels, predicted))
    is_correct = predicted == labels
    manifest.scores.update(compute_validation_scores(is_correct))
    manifest.recipe["checked_on"] = path.name
    print_status(f"Accuracy: {is_correct.mean():.2%} on the {len(items):,} items of {path}.")
    if manifest.kind == "image":
        step = ceil(len(inputs) / MAX_VARIANT_ITEMS)
        _check_variants(result, inputs[::step], np.array(labels[::step]))
    if len(items) >= MIN_ITEM_COUNT and not is_above_chance(np.array(labels), is_correct):
        advice = "Check the order of --labels and each assumption above. Nothing was published."
        raise InvalidError("bad_weights", f"The accuracy is at chance level. {advice}")
