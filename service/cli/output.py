"""The output formats of `predict`. Each streams, and escapes user text for its destination."""

import csv
import json
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any, TextIO

from tqdm import tqdm

from service.datasets.records import Table, deduplicate_names
from service.terminal import escape_control_characters, print_table

type Fields = dict[str, Any]  # of an input, an answer, or {"error": {"code": ..., "detail": ...}}
MAX_CELL_LENGTH = 200  # characters, in a terminal table
_ANSWER_KEYS = ("label", "confidence", "uncertain", "uncertain_reason")
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_NUMBER = re.compile(r"\s*[+-][\d.,]+(e[+-]?\d+|%)?\s*", re.IGNORECASE)
_CSV_WRITER = csv.writer(SimpleNamespace(write=str))  # `writerow` then returns the line


def format_csv_cell(value: object) -> str:
    """A leading apostrophe keeps a spreadsheet from evaluating the cell as a formula."""
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value
    if isinstance(value, (bool, float)):  # as in JSON, at a tenth of its cost
        return str(value).lower()
    return "" if value is None else json.dumps(value, ensure_ascii=False)


@contextmanager
def open_output(path: Path, *, is_csv: bool) -> Iterator[TextIO]:
    """Open a temporary file, which replaces `path` only if the block succeeds."""
    encoding = "utf-8-sig" if is_csv else "utf-8"  # Excel requires the byte-order mark
    target = path.resolve()  # a symbolic link stays a link
    is_stream = path.exists() and not path.is_file()  # a pipe or a device cannot be replaced
    directory = None if is_stream else target.parent.resolve(strict=True)
    with TemporaryDirectory(prefix=".convserve-", dir=directory) as root:
        draft = path if is_stream else Path(root, path.name)
        with draft.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
            yield file
        if target.is_file():
            shutil.copymode(target, draft)
        if not is_stream:
            draft.replace(target)


class ResultWriter:
    """Writes csv, jsonl or plain rows to `path`, or else to standard output."""

    def __init__(self, table: Table, output_format: str, top_k: int, path: Path | None) -> None:
        self._format = output_format
        self._path = path
        self._is_terminal = not path and sys.stdout.isatty()
        self._is_table = table.kind != "plain"
        self._columns = [] if output_format == "jsonl" else list(dict.fromkeys(table.columns))
        if not self._is_table:
            self._columns.sort(key=lambda column: column == "input")  # the widest comes last
        added = ["prediction", "confidence", "uncertain", "uncertain_reason", "error"]
        added += [f"{name}_{rank}" for rank in range(2, top_k + 1) for name in added[:2]]
        self._csv_header = deduplicate_names(self._columns + added)
        self.error_count = 0

    def format_row(self, fields: Fields, answer: Fields | Exception) -> tuple[Any, bool]:
        """Return the line or the terminal table's cells for one input, and whether it failed."""
        if isinstance(answer, Exception):
            answer = {"error": {"code": getattr(answer, "code", ""), "detail": str(answer)}}
        detail = answer["error"]["detail"] if "error" in answer else None
        if self._format == "csv":
            values = [*map(fields.get, self._columns), *map(answer.get, _ANSWER_KEYS), detail]
            values += chain(*islice(answer.get("probabilities", {}).items(), 1, None))
            return self._format_csv_line(values), bool(detail)
        if self._format == "jsonl":
            if self._is_table:  # nest the answer, because the row may have a `label` of its own
                answer = {deduplicate_names([*fields, "prediction"])[-1]: answer}
            return json.dumps(fields | answer) + "\n", bool(detail)
        cells = [str(fields.get(column, ""))[:MAX_CELL_LENGTH] for column in self._columns]
        if detail:
            return ["error", "", "", *cells[:-1], f"{cells[-1]}: {detail}"], True
        confidences = " ".join(f"{value:.3f}" for value in answer["probabilities"].values())
        uncertain = f"yes:{answer.get('uncertain_reason', '')}" if answer["uncertain"] else "no"
        return [" ".join(answer["probabilities"]), confidences, uncertain, *cells], False

    def _format_csv_line(self, values: Sequence[object]) -> Any:
        cells = [*map(format_csv_cell, values), *[""] * (len(self._csv_header) - len(values))]
        if self._is_terminal:
            cells = list(map(escape_control_characters, cells))
        return _CSV_WRITER.writerow(cells)  # with a list, the call is atomic across threads

    def _count_errors(self, rows: Iterable[tuple[Any, bool]]) -> Iterator[Any]:
        disable_progress = self._is_terminal or None  # None: unless standard error is a terminal
        for content, is_error in tqdm(rows, unit="item", delay=1, disable=disable_progress):
            self.error_count += is_error
            yield content

    def write_rows(self, rows: Iterable[tuple[Any, bool]]) -> None:
        contents = self._count_errors(rows)
        if self._format == "plain":  # its columns are never user-supplied names
            print_table(["label", "confidence", "uncertain", *self._columns], contents)
            return
        if is_csv := self._format == "csv":
            contents = chain([self._format_csv_line(self._csv_header)], contents)
        with open_output(self._path, is_csv=is_csv) if self._path else nullcontext() as file:
            (file or sys.stdout).writelines(contents)
