"""`convserve models`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from service.cli import flags
from service.cli.publishing import format_activate_command, publish_result
from service.datasets.records import TableFormat
from service.errors import InvalidError
from service.local import Classifier
from service.store.catalog import HELD_FILE, Store, is_held
from service.store.version import read_artifacts, read_manifest
from service.terminal import escape_control_characters, print_status, print_table

if TYPE_CHECKING:
    from service.export.publish import TrainingResult

FLOATS = flags.make_list_type(float)


@click.group()
def models() -> None:
    """List, inspect, pin and import versions."""


def _describe_versions(catalog: Store, name: str) -> Iterator[dict[str, Any]]:
    candidates = catalog.list_candidates(name)
    for version, directory in catalog.list_versions(name).items():
        if directory in candidates[:1]:
            state = "pinned" if catalog.get_pinned_version(name) else "active"
        else:
            state = "held" if is_held(directory) else ""
        row: dict[str, Any] = {"name": name, "version": version, "state": state}
        try:
            manifest = read_manifest(directory)
            row.update(kind=manifest.kind, accuracy=manifest.scores.get("validation_accuracy"))
        except InvalidError as error:
            print_status(str(error))
            row.update(state="broken", kind=None, accuracy=None)
        yield row | {"store": "yours" if catalog.is_user_version(directory) else "shipped"}


@models.command("list")
@flags.readable_store
@flags.as_json
def list_versions(store: Path | None, as_json: bool) -> None:
    """List every version."""
    catalog = Store(store)
    rows: list[dict[str, Any]] = []
    for name in catalog.list_names():
        try:
            rows += _describe_versions(catalog, name)
        except OSError as error:
            print_status(f"Cannot read {name}: {error}")
    if as_json:
        print(json.dumps(rows))
    else:
        header = ["name", "version", "state", "kind", "validation accuracy", "store"]
        print_table(header, [[cell or "-" for cell in row.values()] for row in rows])


@models.command("show")
@click.argument("name")
@flags.readable_store
@flags.version
@flags.as_json
def show_version(name: str, store: Path | None, version: int | None, as_json: bool) -> None:
    """Verify a version's checksums, and print its manifest and its layers."""
    directory = Store(store).locate_version(name, version)
    manifest = read_artifacts(directory).manifest
    fields = {"name": name, "version": int(directory.name), "folder": str(directory)}
    fields |= manifest.model_dump()
    if is_held(directory):
        fields["held"] = (directory / HELD_FILE).read_text("utf-8", "replace").strip()
    layers = manifest.architecture.describe_layers()
    if as_json:
        print(json.dumps({**fields, "layers": layers}))
        return
    del fields["checksums"]
    for key, value in fields.items():
        print(escape_control_characters(f"{key}: {json.dumps(value, ensure_ascii=False)}"))
    print()
    rows = [[layer["layer"], layer["shape"], f"{layer['parameters']:,}"] for layer in layers]
    print_table(["layer", "shape", "parameters"], rows)


@models.command("activate")
@click.argument("name")
@click.argument("version")
@flags.writable_store
def activate_version(name: str, version: str, store: Path) -> None:
    """Pin a version, or with `latest`, follow the newest version that is not held."""
    catalog = Store(store)
    if version == "latest":
        newest = max(catalog.list_versions(name), default=0)
        newest_directory = catalog.locate_version(name, newest)
        catalog.pin_version(name, None)
        if is_held(newest_directory):
            command = format_activate_command(store, name, newest)
            print_status(f"Version {newest} is held. To activate it: {command}")
        print(f"{name} follows its newest version, now {catalog.locate_version(name).name}.")
        return
    if not version.isdecimal() or not int(version):
        raise click.BadParameter("must be a version number or `latest`", param_hint="VERSION")
    Classifier(name, int(version), store)  # raises unless the version loads
    catalog.pin_version(name, int(version))
    print(f"{name} is pinned to version {version}.")
    print_status(f"To follow new versions again: {format_activate_command(store, name, 'latest')}")


@models.command("import")
@click.argument("weights", type=flags.FILE)
@publish_result()
@click.option("--labels", required=True, help="In output order: comma-separated, or a file.")
@click.option("--key", help="The checkpoint's key for the state dict. Default: detected.")
@click.option("--vocabulary", type=flags.FILE, help="TextCNN's tokens in row order.")
@click.option("--padding-token", help="Default: the token named like <pad>, or else row 0.")
@click.option("--unknown-token", help="Default: the token named like <unk>, or else the padding.")
@click.option(
    "--preprocessing",
    type=click.Choice(["resize", "sign", "ink", "words", "spaces"]),
    help="Default: resize for LeNet, words for TextCNN.",
)
@click.option("--activation", type=click.Choice(["relu", "sigmoid", "tanh"]), default="relu")
@flags.pooling
@click.option("--size", type=int, help="Image side in pixels. Default: 32 for resize, or else 20.")
@click.option("--mean", type=FLOATS, default="0", help="One value, or one per channel.")
@click.option("--std", type=FLOATS, default="1", help="One value, or one per channel.")
@click.option(
    "--margin",
    type=click.Choice(["black", "zero"]),
    default="black",
    help="The padding of a --size below 32: black pixels, or zeros as in a padded convolution.",
)
@click.option("--temperature", type=float, default=1.0, help="Divides the logits.")
@click.option("--check", "data", type=flags.PATH, help="Labelled data, as for `evaluate`.")
@flags.table_format
def import_checkpoint(data: Path | None, **options: Any) -> "TrainingResult":
    """Publish weights trained elsewhere: safetensors, or a torch state dict.

    Weights do not determine the activation, the pooling or the preprocessing. Each assumption
    about them is printed, and --check tests them.
    """
    from service.export.checkpoint.importer import import_model, validate_import

    get_source = click.get_current_context().get_parameter_source
    omitted_flags = [flag for flag in options if get_source(flag) is ParameterSource.DEFAULT]
    result = import_model(options, omitted_flags)
    if data:
        validate_import(result, data, flags.build_from_options(TableFormat, options))
    return result
