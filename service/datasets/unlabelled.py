"""Open the inputs of `predict` as one table, in which each record's value is an item."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from service.batching import MAX_FILE_BYTES
from service.datasets import images, records
from service.datasets.files import list_files, stream_lines
from service.datasets.records import TABLE_SUFFIXES, Record, Table, TableFormat, open_table
from service.datasets.texts import parse_text
from service.errors import InvalidError

STDIN = "-"
_FILE_SUFFIXES = (".txt", ".md", ".doc", ".docx", ".pdf", *TABLE_SUFFIXES)
_ONE_WORD_PATH = re.compile(r"[\w./\\~:-]*\w\.[a-z]{2,5}|[.~]*/\S+/\S*|\.+/\S+", re.ASCII)


def _make_table(named_items: Iterable[tuple[str, object]]) -> Table:
    rows = (Record("", {"input": name}, [item]) for name, item in named_items)
    return Table("plain", rows, ["input"])


def _parse_items(table: Table, parse: Callable[[Record], object]) -> Table:
    """Replace each record's values with its item, or with the error that is reported for it."""

    def parse_record(record: Record) -> Record:
        try:
            item = parse(record)
        except ValueError as error:
            position = record.position[0].upper() + record.position[1:]
            item = InvalidError("bad_row", f"{position}: {error}.")
        return Record("", record.fields, [item])

    return table._replace(records=map(parse_record, table.records))


def _open_texts(table_format: TableFormat, as_lines: bool, argument: str) -> Table:
    path = Path("/dev/stdin" if argument == STDIN else argument)
    if not (argument and os.path.exists(path)):  # noqa: PTH110 - Path: ENAMETOOLONG
        if argument.strip().lower().endswith(_FILE_SUFFIXES) or _ONE_WORD_PATH.fullmatch(argument):
            detail = f"There is no file {argument!r}. If it is a text, pipe it to the input `-`."
            raise InvalidError("bad_data", detail)
        return _make_table([(argument, argument)])
    if as_lines and path.is_dir():
        return open_inputs(list(map(str, list_files(path, "text"))), "text", table_format, as_lines)
    if as_lines:
        return records.read_plain_lines(path, stream_lines(path, table_format.encoding))
    return _parse_items(open_table(path, table_format, labelled=False), parse_text)


def _open_images(table_format: TableFormat, argument: str) -> Table:
    if argument == STDIN:
        return _make_table([(argument, sys.stdin.buffer.read(MAX_FILE_BYTES + 1))])
    if images.is_idx_dataset(path := Path(argument)):
        examples = images.read_examples(path, "test")
        return _make_table((example.location, example.read_file()) for example in examples)
    if not path.exists():
        raise InvalidError("bad_data", f"There is no file or directory {argument!r}.")
    if path.is_file() and path.suffix.lower() in TABLE_SUFFIXES:
        table = open_table(path, replace(table_format, text_column="file"), labelled=False)
        return _parse_items(table, partial(images.resolve_image_path, path))
    files = map(str, list_files(path, "image") if path.is_dir() else [path])
    return _make_table((file, file) for file in files)


def open_inputs(
    arguments: Sequence[str], kind: str, table_format: TableFormat, as_lines: bool
) -> Table:
    """Open every input eagerly, so that a bad path or header aborts the run before any output."""
    open_images = partial(_open_images, table_format)
    open_input = partial(_open_texts, table_format, as_lines) if kind == "text" else open_images

    def reopen_lazily(argument: str) -> Iterator[Record]:  # bounds the number of open files
        yield from open_input(argument).records

    tables: list[Table] = []
    for argument in arguments:
        tables.append(open_input(argument))
        if len(tables) > 1 and os.path.isfile(argument):  # noqa: PTH113 - Path: ENAMETOOLONG
            tables[-1] = tables[-1]._replace(records=reopen_lazily(argument))
    kinds = {table.kind for table in tables}
    return Table(
        kinds.pop() if len(kinds) == 1 else "jsonl",
        chain.from_iterable(table.records for table in tables),
        chain.from_iterable(table.columns for table in tables),
    )
