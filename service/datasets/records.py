"""Stream the records of a table, a text file or a directory, and report the unusable ones."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice
from pathlib import Path
from typing import NamedTuple

from service.datasets import files
from service.datasets.files import MAX_TEXT_SIZE, RawRow, parse_rows, read_sheets, stream_lines
from service.errors import InvalidError
from service.terminal import print_status

MAX_PRINTED_ITEMS = 20
MAX_SKIP_RATE = 0.1  # above this, a wrong format is more likely than individual bad rows
DELIMITERS = ",;\t|"
HEADER_SEARCH_LINES = 30  # a title and notes may precede the header
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
EXCEL_SUFFIXES = (".xlsx", ".xlsm")
UNSUPPORTED_SUFFIXES = (".xls", ".xlsb", ".ods", ".numbers", ".parquet", ".arrow", ".gz", ".zip")
TABLE_SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES, *EXCEL_SUFFIXES, *UNSUPPORTED_SUFFIXES)
_JSON_DECODER = json.JSONDecoder(parse_constant=lambda _: None)  # pandas writes NaN for null
_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)")
_ID_NAME = re.compile(r"(.*[\W_])?(id|uuid|guid|index|key|file|filename|path|url)")
_ID_VALUE = re.compile(r"[\W\d_]*|(?=.*\d)[!-~]+")  # no letters, or one ASCII word with a digit


@dataclass(frozen=True)
class TableFormat:
    text_column: str = "text"
    label_column: str = "label"
    certainty_column: str | None = None
    encoding: str = "utf-8"
    sheet: str | None = None


class Record(NamedTuple):
    position: str  # such as "line 5"
    fields: dict[str, object]  # the complete row, by column name
    values: Sequence[object]  # of the required columns: text, then label, then certainty
    error: str | None = None  # if set, `values` is unusable


class Table(NamedTuple):
    kind: str  # "csv" for any table with fixed columns, "jsonl" for any JSON, or "plain"
    records: Iterator[Record]
    columns: Iterable[str]  # lazy for JSON, where it takes a pass over the file


@dataclass
class SkippedItems:
    """Reports unusable rows and files, and aborts the run if there are too many."""

    count: int = 0
    first_message: str = ""

    def add(self, location: str, reason: object) -> None:
        self.count += 1
        self.first_message = self.first_message or f"{location}: {reason}"
        if self.count <= MAX_PRINTED_ITEMS:
            print_status(f"Skipped {location}: {reason}")

    def parse_records[Row](
        self, path: Path, table: Table, parse: Callable[[Record, str], Row]
    ) -> Iterator[Row]:
        """Yield `parse(record, location)` for each record, and skip those that raise ValueError."""
        for record in table.records:
            try:
                yield parse(record, location := f"{path}, {record.position}")
            except ValueError as error:
                self.add(location, error)

    def check_and_report(self, kept_count: int) -> None:
        if self.count > MAX_SKIP_RATE * (total := self.count + kept_count):
            detail = f"{self.count:,} of {total:,} items cannot be used, first {self.first_message}"
            raise InvalidError("bad_data", detail)
        if not kept_count:
            raise InvalidError("bad_data", "The data contains no items.")
        if self.count > MAX_PRINTED_ITEMS:
            print_status(f"Skipped {self.count - MAX_PRINTED_ITEMS:,} more.")


class _Header(NamedTuple):  # of several candidates, the minimum is selected
    lacks_label: bool  # a title that says "Text" must lose against a header with a label column
    line_number: int
    cells: list[str]
    indices: list[int]  # of the required columns
    delimiter: str


def _normalise_name(name: str) -> str:
    return name.strip().casefold()


def deduplicate_names(names: Iterable[str]) -> list[str]:
    """Append a counter to repeated names: a, a.1, a.2."""
    used_names: dict[str, None] = {}  # an ordered set
    for name in names:
        candidates = (f"{name}.{repeat}" if repeat else name for repeat in count())
        used_names[next(unique for unique in candidates if unique not in used_names)] = None
    return list(used_names)


def _select_values(position: str, fields: object, required: list[str]) -> Record:
    if not isinstance(fields, dict):
        return Record(position, {"input": fields}, (), "it is not one JSON object")
    values = {_normalise_name(name): value for name, value in fields.items()}
    if missing := [name for name in required if name not in values]:
        return Record(position, fields, (), f"it has no {missing[0]!r}, only {list(fields)[:10]}")
    return Record(position, fields, [values[name] for name in required])


def _stream_json_lines(lines: Iterable[str]) -> Iterator[tuple[str, object]]:
    for number, line in _enumerate_lines(lines):
        try:
            yield f"line {number}", _JSON_DECODER.decode(line)
        except (ValueError, RecursionError):
            yield f"line {number}", line


def _read_json_array(path: Path, lines: Iterable[str]) -> Iterator[tuple[str, object]]:
    try:
        if not isinstance(values := _JSON_DECODER.decode("".join(lines)), list):
            raise ValueError("it must start with [")
    except (ValueError, RecursionError) as error:
        raise InvalidError("bad_data", f"{path} is not a valid JSON array: {error}.") from error
    return ((f"item {number}", value) for number, value in enumerate(values, 1))


def _parse_fasttext_line(number: int, line: str, required: list[str]) -> Record:
    labels = _FASTTEXT_LABEL.findall(line)
    label = labels[0] if len(labels) == 1 else labels
    fields = {"label": label, "text": _FASTTEXT_LABEL.sub("", line).strip()}
    return _select_values(f"line {number}", fields, required)


def _is_text_column(name: str, index: int, rows: Sequence[RawRow]) -> bool:
    """Return False if the column's name or most of its cells look like identifiers."""
    cells = [cell.strip() for _, row in rows for cell in row[index : index + 1] if cell.strip()]
    id_count = sum(bool(_ID_VALUE.fullmatch(cell[:200])) for cell in cells)
    return not _ID_NAME.fullmatch(name) and 2 * id_count <= len(cells)


def _find_headers(
    path: Path, rows: list[RawRow], required: list[str], label_column: str, delimiter: str = ","
) -> Iterator[_Header]:
    """Yield the rows that name every `required` column."""
    label_column = _normalise_name(label_column)
    for line_number, cells in rows:
        names = [_normalise_name(cell) for cell in cells]
        has_label = label_column in names
        other_names = set(names) - {"", label_column}
        if required[0] == "text" and has_label and len(other_names) == 1:
            index = names.index(other_names.pop())  # the only other column may have any name
            if _is_text_column(names[index], index, rows[line_number:]):
                names[index] = "text"
        if set(required) <= set(names):
            if duplicates := [name for name in required if names.count(name) > 1]:
                detail = f"{path}, line {line_number}: two columns are named {duplicates[0]!r}."
                raise InvalidError("bad_data", detail)
            indices = [names.index(name) for name in required]
            yield _Header(not has_label, line_number, cells, indices, delimiter)


def _is_prose(header: _Header, head: list[str]) -> bool:
    """Distinguish the plain lines "text" and "Call, text, or write" from the header "id, text"."""
    is_name_list = header.line_number == 1 and all(len(cell.split()) == 1 for cell in header.cells)
    return len(header.cells) == 1 or (", " in head[header.line_number - 1] and not is_name_list)


def _has_columns(head: list[str], delimiter: str) -> bool:
    """Return whether all lines have a tab, or end in a cell that repeats as a label does."""
    parts = [line.rpartition(delimiter) for _, line in _enumerate_lines(head)]
    cells = [cell for _, found, cell in parts if found and cell[:1].strip()]  # prose has a space
    return len(cells) == len(parts) > 0 and (delimiter == "\t" or 2 * len(set(cells)) <= len(cells))


def _make_header_error(path: Path, required: list[str], first_line: str) -> InvalidError:
    return InvalidError(
        "bad_data",
        f"{path} has no header with the columns {' and '.join(map(repr, required))}; it starts "
        f"with {first_line[:80]!r}. Add one. For texts, --text-column and --label-column name "
        "other columns, and `predict --lines` reads whole lines.",
    )


def _build_table(header: _Header, rows: Iterable[RawRow]) -> Table:
    columns = deduplicate_names(header.cells)
    width = len(columns)
    names = [_normalise_name(cell) for cell in header.cells]

    def stream_records() -> Iterator[Record]:
        for line_number, cells in rows:
            if not "".join(cells).strip() and not len(cells) == width == 1:
                continue
            may_be_header = width > 1 and _normalise_name(cells[0]) == names[0]
            if may_be_header and list(map(_normalise_name, cells)) == names:
                continue  # concatenated files repeat their header
            cells += [""] * (width - len(cells))
            error = None
            if "".join(cells[width:]).strip():
                cells[width - 1 :] = [header.delimiter.join(cells[width - 1 :])]
                error = f"it has more cells than the header; quote a text with {header.delimiter!r}"
            fields: dict[str, object] = dict(zip(columns, cells, strict=False))
            values = [cells[index] for index in header.indices]
            yield Record(f"line {line_number}", fields, values, error)

    return Table("csv", stream_records(), columns)


def _open_workbook(path: Path, table_format: TableFormat, required: list[str]) -> Table:
    tables = {}
    for name, rows in read_sheets(path, table_format.sheet).items():
        head = list(islice(rows, HEADER_SEARCH_LINES))
        if headers := list(_find_headers(path, head, required, table_format.label_column)):
            tables[name] = _build_table(min(headers), chain(head[min(headers).line_number :], rows))
    if len(tables) > 1:
        detail = f"{path} has matching tables in the sheets {list(tables)}. Pass --sheet."
        raise InvalidError("bad_data", detail)
    if not tables:  # quote the last sheet
        cells = (cell for _, row in head for cell in row if cell)
        raise _make_header_error(path, required, ",".join(cells))
    return tables.popitem()[1]


def _read_text_file(path: Path, label: str, encoding: str) -> Record:
    """Read a whole file as one text."""
    record = Record(f"file {path}", {"input": str(path)}, ())
    try:
        if path.stat().st_size > MAX_TEXT_SIZE:
            return record._replace(error=f"it exceeds the limit of {MAX_TEXT_SIZE:,} bytes")
        return record._replace(values=["".join(stream_lines(path, encoding)), label])
    except (InvalidError, OSError) as error:
        return record._replace(error=str(error).removesuffix("."))


def _enumerate_lines(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Yield the line number and the stripped content of each non-blank line."""
    return ((number, line.strip()) for number, line in enumerate(lines, 1) if line.strip())


def read_plain_lines(path: Path, lines: Iterable[str]) -> Table:
    name = str(path).replace("/dev/stdin", "stdin")
    records = (
        Record(f"line {number}", {"file": name, "line": number, "input": line}, [line])
        for number, line in _enumerate_lines(lines)
    )
    return Table("plain", records, ["file", "line", "input"])


def _stream_json_columns(path: Path, table_format: TableFormat) -> Iterator[str]:
    if not path.is_file():
        raise InvalidError("bad_data", "JSON input from a pipe requires JSON Lines output.")
    for record in open_table(path, table_format, labelled=False).records:
        yield from record.fields


def open_table(path: Path, table_format: TableFormat, *, labelled: bool = True) -> Table:
    """Detect the file type. Unless `labelled`, a text column or plain lines are sufficient."""
    names = (table_format.text_column, table_format.label_column, table_format.certainty_column)
    required = [_normalise_name(name) for name in names if name][: None if labelled else 1]
    if path.is_dir():
        unlabelled_files = ((file, "") for file in files.list_files(path, "text"))
        entries = files.list_class_files(path, "text") if labelled else unlabelled_files
        records = (_read_text_file(file, label, table_format.encoding) for file, label in entries)
        return Table("plain", records, ["input"])
    if (suffix := path.suffix.lower()) in UNSUPPORTED_SUFFIXES:
        detail = f"{path}: {suffix} files are not supported. Save the table as CSV or .xlsx."
        raise InvalidError("bad_data", detail)
    if suffix in EXCEL_SUFFIXES:
        return _open_workbook(path, table_format, required)
    lines = stream_lines(path, table_format.encoding)
    head = list(islice(lines, HEADER_SEARCH_LINES))
    lines = chain(head, lines)  # `path` may be a pipe, so it is read only once
    first_line = next((line.strip() for line in head if line.strip()), "")
    if first_line.startswith("__label__"):
        records = (_parse_fasttext_line(*entry, required) for entry in _enumerate_lines(lines))
        return Table("csv", records, ["label", "text"])
    if suffix in JSON_SUFFIXES or re.match(r'\s*(\[\s*)?\{\s*"', "".join(head)):
        is_array = first_line[:1] == "[" or (suffix == ".json" and first_line[-1:] != "}")
        values = _read_json_array(path, lines) if is_array else _stream_json_lines(lines)
        records = (_select_values(position, value, required) for position, value in values)
        return Table("jsonl", records, _stream_json_columns(path, table_format))
    headers: list[_Header] = []
    for delimiter in DELIMITERS:
        readers = (csv.reader([line], delimiter=delimiter, skipinitialspace=True) for line in head)
        rows = list(enumerate(map(next, readers), 1))
        headers += _find_headers(path, rows, required, table_format.label_column, delimiter)
    allow_plain = not (labelled or suffix in TABLE_SUFFIXES or table_format.text_column != "text")
    if headers := [entry for entry in headers if not (allow_plain and _is_prose(entry, head))]:
        _, line_number, cells, _, delimiter = header = min(headers)
        body = islice(lines, line_number, None)
        return _build_table(header, parse_rows(path, body, line_number + 1, delimiter, len(cells)))
    if not allow_plain or any(_has_columns(head, delimiter) for delimiter in DELIMITERS):
        raise _make_header_error(path, required, first_line)
    return read_plain_lines(path, lines)
