"""Options and parameter types that several commands share."""

from collections.abc import Callable
from dataclasses import fields
from functools import partial, reduce
from pathlib import Path
from typing import Any

import click

PATH = click.Path(path_type=Path)
EXISTING_PATH = click.Path(exists=True, path_type=Path)
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
OUTPUT_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)
DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)
POSITIVE_INT = click.IntRange(min=1)


def combine_options(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return partial(reduce, lambda command, option: option(command), options[::-1])


def build_from_options(dataclass_type: Any, options: dict[str, Any]) -> Any:
    """Return an instance of `dataclass_type` from those of a command's `options` that it has."""
    names = options.keys() & {field.name for field in fields(dataclass_type)}
    return dataclass_type(**{name: options[name] for name in names})


def make_list_type(item_type: Callable[[str], Any]) -> Callable[[str], tuple[Any, ...]]:
    """Return a parameter type for comma-separated values."""

    def values(text: str) -> tuple[Any, ...]:  # click shows this name as the metavar
        return tuple(item_type(part.strip()) for part in text.split(","))

    return values


_store = partial(click.option, "--store", envvar="CONVSERVE_STORE")
readable_store = _store(type=DIRECTORY, help="Your models' directory, beside the shipped ones.")
writable_store = _store(
    type=click.Path(file_okay=False, path_type=Path),
    required=True,
    help="The directory of your models. It is created if missing.",
)
version = click.option("--version", type=POSITIVE_INT, help="Default: the active version.")
workers = click.option("--workers", "worker_count", type=POSITIVE_INT, help="Default: CPU quota.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
pooling = click.option("--pooling", type=click.Choice(["max", "average", "sum"]), default="max")
image_options = combine_options(
    click.option("--crop", metavar="LEFT,TOP,WIDTH,HEIGHT", help="Use this part of each image."),
    click.option("--format", help="A number's pattern: # is a digit, and #+ one or more."),
)
table_format = combine_options(
    click.option("--text-column", default="text"),
    click.option("--label-column", default="label"),
    click.option("--sheet", help="The .xlsx worksheet. Default: the one that has those columns."),
    click.option("--encoding", default="utf-8", help="The encoding of text files."),
)
