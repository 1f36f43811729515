"""Stream a directory's files, a text file's lines, and the rows of CSV, TSV and .xlsx files."""

import csv
import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from itertools import chain, islice, takewhile, tee
from pathlib import Path
from typing import Any
from xml.parsers import expat
from zipfile import BadZipFile

from service.errors import InvalidError
from service.terminal import print_status

MAX_CELL_LINES = 10_000  # a TSV quote that is still open after this many lines is a literal quote
MAX_TEXT_SIZE = 2**24  # characters of a cell, or bytes of a file that is one text
csv.field_size_limit(MAX_TEXT_SIZE)  # an unclosed quote must not load a whole file into memory
_SPLIT_NAME = re.compile(
    r"(?<![a-z])(train|test|val|valid|validation|dev|eval)(?:ing)?(?:set|data|images)?(?![a-z])"
)
# Hidden files, and the thumbnails, recycle bins and snapshots of desktop and NAS systems.
_SYSTEM_NAME = re.compile(
    r"\..*|(eh)?thumbs\.db|desktop\.ini|icon\r|__macosx|lost\+found|system volume information"
    r"|\$recycle\.bin|[@#](eadir|recycle|snapshot|recently-snapshot|__thumb|tmp)",
    re.IGNORECASE,
)
_NON_IMAGE_SUFFIXES = {".txt", ".md", ".csv", ".json", ".xml", ".yaml", ".aae", ".tsv", ".xlsx"}

type RawRow = tuple[int, list[str]]  # the number of the row's first line, from 1; and its cells


def _list_visible_paths(directory: Path) -> list[Path]:
    return sorted(path for path in directory.iterdir() if not _SYSTEM_NAME.fullmatch(path.name))


def list_subdirectories(directory: Path) -> list[Path]:
    return [path for path in _list_visible_paths(directory) if path.is_dir()]


def list_files(directory: Path, kind: str) -> Iterator[Path]:
    """Yield the .txt files, or every file that may be an image, in `directory` recursively."""
    if not os.access(directory, os.R_OK | os.X_OK):
        yield directory  # reading it fails too, so it is reported as one bad item
        return
    for path in _list_visible_paths(directory):
        suffix = path.suffix.lower()
        if path.is_dir():
            yield from list_files(path, kind)
        elif suffix == ".txt" if kind == "text" else suffix not in _NON_IMAGE_SUFFIXES:
            yield path


def list_class_files(root: Path, kind: str) -> Iterator[tuple[Path, str]]:
    """Yield each file below a subdirectory of `root`, with that subdirectory's name as label."""
    directories = list_subdirectories(root)
    matches = {directory: _SPLIT_NAME.search(directory.name.lower()) for directory in directories}
    splits = {directory: match[1] for directory, match in matches.items() if match}
    for directory in directories:
        # Reject training_set/ beside test_set/, but not the class train/ beside car/.
        has_other_split = splits.get(directory) == "train" and len(set(splits.values())) > 1
        if has_other_split and (len(splits) == len(directories) or list_subdirectories(directory)):
            detail = f"{root} contains splits, not classes. Pass one of them, such as {directory}."
            raise InvalidError("bad_data", detail)
        if not (paths := list(list_files(directory, kind))):
            print_status(f"Skipped {directory}: it contains no {kind} files.")
        yield from ((path, unicodedata.normalize("NFC", directory.name.strip())) for path in paths)


def stream_lines(path: Path, encoding: str) -> Iterator[str]:
    line_count = 0
    try:
        with path.open(encoding=encoding) as file:
            for line_count, line in enumerate(file, 1):
                yield line.removeprefix("\ufeff") if line_count == 1 else line
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):  # `object` is the chunk that was being decoded
            line_count += error.object.count(b"\n", 0, error.start)
        raise InvalidError(
            "bad_data",
            f"{path}, line {line_count + 1}: this is not {encoding} text. Save it as UTF-8, or "
            "pass its --encoding, such as cp1252 (Western Europe), gb18030 (Chinese), cp932 "
            '(Japanese) or utf-16 ("Unicode text").',
        ) from error
    except LookupError as error:
        raise InvalidError("bad_data", f"Unknown --encoding {encoding!r}.") from error


def parse_rows(
    path: Path, lines: Iterator[str], start: int, delimiter: str, column_count: int
) -> Iterator[RawRow]:
    """Parse `lines`, of which the first has the line number `start`."""
    if column_count == 1:  # a comma is then part of the text, so use a delimiter that never occurs
        delimiter = "\t" if path.suffix.lower() == ".tsv" else "\x1f"
    if delimiter == "\t":
        yield from _parse_tsv(lines, start, column_count)
        return
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = start
    try:
        for cells in reader:
            yield line_number, cells
            line_number = start + reader.line_num
    except csv.Error as error:
        detail = f'{path}, line {line_number}: a quote is not closed or not doubled ("") ({error}).'
        raise InvalidError("bad_data", detail) from error


def _parse_tsv(lines: Iterator[str], line_number: int, column_count: int) -> Iterator[RawRow]:
    """Parse TSV, which spreadsheets write with quoted cells and scripts with literal quotes."""
    (lines,) = tee(lines, 1)  # a tee iterator can be copied, for lookahead
    for line in lines:
        quoted_row = _parse_quoted_row(line, copy(lines), column_count) if '"' in line else None
        cells, line_count = quoted_row or (line.rstrip("\n").split("\t"), 1)
        yield line_number, cells
        line_number += line_count
        for _ in range(line_count - 1):
            next(lines)


def _parse_quoted_row(
    line: str, lookahead: Iterator[str], column_count: int
) -> tuple[list[str], int] | None:
    """Return a row's cells and its line count, or None if its quotes are literal."""
    lookahead = islice(lookahead, MAX_CELL_LINES)
    tab_count = column_count - 1
    if line.count("\t") >= tab_count:  # a quote never joins two lines that are both complete rows
        lookahead = takewhile(lambda next_line: next_line.count("\t") < tab_count, lookahead)
    reader = csv.reader(chain([line], lookahead), delimiter="\t", strict=True)
    try:
        cells = next(reader)
    except csv.Error:
        return None
    if len(cells) < column_count and line.count("\t") == tab_count:
        return None
    return cells, reader.line_num


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (BadZipFile, KeyError, SyntaxError, expat.ExpatError, ValueError) as error:
        detail = f"{path} is not a valid .xlsx workbook, or it is password-protected: {error}"
        raise InvalidError("bad_data", detail) from error


def _stream_sheet(path: Path, sheet: Any) -> Iterator[RawRow]:
    """Yield the rows. A merged cell's value is repeated in each row that it spans."""
    from openpyxl.utils.cell import range_boundaries
    from openpyxl.utils.escape import unescape

    last_rows = {}  # of each merged range, by the row and column of its first cell

    def record_range(tag: str, attributes: dict[str, str]) -> None:
        if tag.endswith("mergeCell"):
            column, first_row, _, last_row = range_boundaries(attributes["ref"])
            last_rows[first_row, column] = last_row or 0

    parser = expat.ParserCreate()  # openpyxl reports these ranges only if it loads the whole sheet
    parser.StartElementHandler = record_range
    sheet.reset_dimensions()  # some programs store a wrong size, which would truncate the sheet
    with _translate_errors(path), sheet._get_source() as xml:
        parser.ParseFile(xml)
        previous_cells: list[str] = []
        for line_number, row in enumerate(sheet.iter_rows(values_only=True), 1):
            # Excel stores a carriage return as _x000D_, and other control characters likewise.
            texts = ("" if value is None else str(value) for value in row)
            cells = [unescape(text).replace("\r\n", "\n") for text in texts]
            for column, value in enumerate(previous_cells, 1):
                if (last_row := last_rows.pop((line_number - 1, column), 0)) >= line_number:
                    last_rows[line_number, column] = last_row  # the rest of the range
                    cells += [""] * (column - len(cells))
                    cells[column - 1] = value
            previous_cells = cells.copy()
            yield line_number, cells


def read_sheets(path: Path, name: str | None) -> dict[str, Iterator[RawRow]]:
    """Return the rows of the sheet `name` or, if it is None, of every visible sheet."""
    import openpyxl

    with _translate_errors(path):
        sheets = openpyxl.load_workbook(path, read_only=True, data_only=True).worksheets
    names = [name] if name else [sheet.title for sheet in sheets if sheet.sheet_state == "visible"]
    if not (selected := [sheet for sheet in sheets if sheet.title in names]):
        detail = f"{path} has no sheet {name!r}, only {[sheet.title for sheet in sheets]}."
        raise InvalidError("bad_data", detail)
    return {sheet.title: _stream_sheet(path, sheet) for sheet in selected}
