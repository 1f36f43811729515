"""The steps before and after `train` or `models import` builds a model."""

import csv
import shlex
import tempfile
from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from service.cli import flags
from service.cli.output import format_csv_cell, open_output
from service.datasets.images import LABELS_FILE
from service.errors import InvalidError
from service.evaluation.label_audit import LabelCheck
from service.evaluation.promotion import get_hold_reason
from service.store.catalog import Store
from service.terminal import print_status

if TYPE_CHECKING:
    from service.export.publish import TrainingResult

MAX_LISTED_ITEMS = 10
MIN_SUSPECT_ODDS = 3  # of the predicted label to the given one; less suggests an ambiguous item


def format_activate_command(store: Path, name: str, version: int | str) -> str:
    return f"convserve models activate {shlex.join([name, str(version), '--store', str(store)])}"


def _check_report_path(path: Path, store: Path, options: dict[str, Any]) -> None:
    inputs = [value for value in (*options["data"], *options.values()) if isinstance(value, Path)]
    inputs += [directory / LABELS_FILE for directory in inputs]
    if path.resolve() in map(Path.resolve, inputs) or store.resolve() in path.resolve().parents:
        raise InvalidError("bad_flags", "--report must not be an input file, or inside --store.")
    tempfile.TemporaryFile(dir=path.parent).close()


def _print_label_checks(checks: Sequence[LabelCheck]) -> None:
    suspects = []
    conflicts = []
    for item, label, label_probability, predicted, confidence, copy, text in checks:
        subject = f"{item}{f' ({text[:60]!r})' if text else ''} is labelled {label!r}"
        if confidence > MIN_SUSPECT_ODDS * label_probability:
            suspects.append(f"{subject}, but predicted {predicted!r} at {confidence:.2f}")
        if copy:
            conflicts.append(f"{subject}, unlike its copy {copy}")
    for title, lines in ("Possibly mislabelled", suspects), ("Conflicting labels", conflicts):
        if lines:
            print_status(f"{title}: {len(lines):,}. --report FILE lists all; the likeliest errors:")
        for line in lines[:MAX_LISTED_ITEMS]:
            print_status(f"  {line}")


def _publish_model(result: "TrainingResult", store: Path, name: str, activate: bool | None) -> None:
    from service.export.publish import publish_model

    catalog = Store(store)
    catalog.check_writable(name, result.manifest.kind)  # an import's kind was unknown until now
    hold_reason = None if activate else "It was published with --no-activate."
    if activate is None:
        hold_reason = get_hold_reason(catalog, name, result.manifest, result.held_out)
    print_status("Exporting the ONNX graph and checking its parity with torch.")
    version = publish_model(catalog, name, result, hold_reason, move_pin=bool(activate))

    accuracy = result.manifest.scores.get("validation_accuracy")
    item_count = result.manifest.scores.get("validation_items")
    score = "" if accuracy is None else f": {accuracy:.2%} on {item_count:,.0f} validation items"
    print(f"Published {name} version {version}{score}.")
    pinned_version = catalog.get_pinned_version(name)
    if hold_reason or pinned_version not in (None, version):
        reason = hold_reason or f"Version {pinned_version} is pinned."
        print_status(f"Version {version} is not active. {reason}")
        arguments = shlex.join(["--version", str(version), "--store", str(store)])
        print_status(f"To check it: convserve evaluate {name} DATA {arguments}")
        print_status(f"To activate it: {format_activate_command(store, name, version)}")
    else:
        endpoint = f"/classify/{result.manifest.kind}?model={name}"
        print_status(f"`convserve serve --store {store}` serves it at {endpoint}")


def publish_result(kind: str | None = None) -> Callable[[Any], Callable[..., None]]:
    """Decorate a command so that its model, of the input `kind`, becomes a version of --name."""

    def decorate_command(build_model: Callable[..., "TrainingResult"]) -> Callable[..., None]:
        @click.option("--name", required=True, help="The model to add a version to.")
        @flags.writable_store
        @click.option("--activate/--no-activate", default=None, help="Default: unless it is held.")
        @wraps(build_model)
        def run_command(name: str, store: Path, activate: bool | None, **options: Any) -> None:
            Store(store).check_writable(name, kind)  # before the training, which takes minutes
            if report_path := options.pop("report", None):
                _check_report_path(report_path, store, options)
            result = build_model(**options)
            _print_label_checks(result.label_checks)
            _publish_model(result, store, name, activate)
            if report_path:  # last, so that an error here cannot lose the model
                with open_output(report_path, is_csv=True) as file:
                    rows = [LabelCheck._fields, *result.label_checks]
                    csv.writer(file).writerows(map(format_csv_cell, row) for row in rows)

        return run_command

    return decorate_command
