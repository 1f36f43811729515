"""Read labelled and unlabelled texts from tables and directories."""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import batched
from pathlib import Path
from typing import NamedTuple

from service.datasets.records import DELIMITERS, Record, SkippedItems, TableFormat, open_table
from service.errors import InvalidError
from service.preprocessing.tokenizer import split_words
from service.terminal import print_status

# What pandas, databases and spreadsheets write for a missing value.
_MISSING = re.compile(r"|NaN|nan|<NA>|NULL|null|\\N|#(N/A|REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!)")
_AMBIGUOUS_LABELS = {"NA", "N/A", "n/a", "None"}  # as often a class as a missing value
_LABEL_SEPARATOR = re.compile(r"[,;|/+、\n]")
_SEVERAL_LABELS = "it has several labels, {}, but a model predicts one"
CHECKED_ROWS = 1024  # rows whose labels are collected before any is checked for stray quotes


class LabelledText(NamedTuple):
    text: str
    label: str
    certainty: float  # the probability that the label is correct
    location: str


def parse_text(record: Record) -> str:
    """Return the text of `record`, or raise ValueError."""
    if record.error:
        raise ValueError(record.error)
    text = value.strip() if isinstance(value := record.values[0], str) else ""
    # `isalnum` avoids tokenising most texts only to learn that they have a word.
    if _MISSING.fullmatch(text) or not (text[0].isalnum() or split_words(text)):
        raise ValueError("the text is empty, missing or not a string")
    text.encode()  # rejects a lone surrogate, which JSON allows and UTF-8 does not
    return text


def parse_label(record: Record) -> str:
    """Return the label of `record`, or raise ValueError."""
    label = record.values[1]
    if isinstance(label, list):  # doccano's export format
        if len(label) > 1:
            raise ValueError(_SEVERAL_LABELS.format(label[:5]))
        label = label[0] if label else None
    if isinstance(label, int | float):
        label = json.dumps(label)
    if not isinstance(label, str) or _MISSING.fullmatch(label.strip()):
        raise ValueError("the label is empty, missing (NaN, null) or not a string")
    label.encode()
    return unicodedata.normalize("NFC", label.strip())


def _parse_certainty(cell: object) -> float:
    """Parse 0.9, 0,9 or 90%. In a value below 1, a comma can only be a decimal separator."""
    text = unicodedata.normalize("NFKC", str(cell)).strip().replace(",", ".")
    with suppress(ValueError):
        if 0 < (value := float(text[:-1]) / 100 if text.endswith("%") else float(text)) <= 1:
            return value
    raise ValueError(f"the certainty must be a number above 0 and at most 1; got {text[:30]!r}")


def _parse_row(record: Record, location: str) -> LabelledText:
    text = parse_text(record)
    certainty = _parse_certainty(record.values[2]) if len(record.values) > 2 else 1.0
    return LabelledText(text, parse_label(record), certainty, location)


def _check_merged_rows(row: LabelledText, labels: set[str]) -> None:
    """Reject a text whose lines are table rows: two stray quotes in a CSV form one valid cell."""
    lines = [re.split(f"[{DELIMITERS}]", line) for line in row.text.split("\n")]
    row_count = sum(len(cells) > 1 and bool({cells[0], cells[-1]} & labels) for cells in lines)
    if row_count >= max(2, len(lines) / 3):
        raise InvalidError(
            "bad_data",
            f"{row.location}: a quote joins {len(lines)} rows into one text. Enclose a text "
            'that contains a quote in quotes, and double that quote ("").',
        )


def stream_rows(
    path: Path, table_format: TableFormat, skipped: SkippedItems
) -> Iterator[LabelledText]:
    """Yield the usable rows of a table, or of a directory of .txt files for each class."""
    table = open_table(path, table_format)
    labels: set[str] = set()
    for rows in batched(skipped.parse_records(path, table, _parse_row), CHECKED_ROWS):
        labels.update(row.label for row in rows)
        for row in rows:
            if table.kind == "csv" and "\n" in row.text:
                _check_merged_rows(row, labels)
            yield row


def read_rows(paths: Sequence[Path], table_format: TableFormat) -> list[LabelledText]:
    """Read training rows. Each label gets its most frequent spelling."""
    skipped = SkippedItems()
    rows = [row for path in paths for row in stream_rows(path, table_format, skipped)]
    spellings: dict[str, list[str]] = defaultdict(list)  # in descending frequency
    for label, _ in Counter(row.label for row in rows).most_common():
        spellings[normalise_label(label)].append(label)
    kept_rows = []
    for row in rows:
        key = normalise_label(row.label)
        parts = [part.strip(" []'\"") for part in _LABEL_SEPARATOR.split(key)]
        if len(parts) > 1 and all(part in spellings for part in parts):  # "billing, delivery"
            skipped.add(row.location, _SEVERAL_LABELS.format(parts[:5]))
        else:
            kept_rows.append(row._replace(label=spellings[key][0]))
    skipped.check_and_report(len(kept_rows))
    for label in sorted(_AMBIGUOUS_LABELS & {row.label for row in rows}):
        print_status(f"Read {label!r} as a class. If it marks a missing label, clear those cells.")
    for labels in spellings.values():
        if len(labels) > 1:
            print_status(f"Merged the labels {labels} into {labels[0]!r}.")
    return kept_rows


def read_texts(path: Path, table_format: TableFormat) -> list[str]:
    """Return a table's text column, a plain file's lines, or a directory's .txt files."""
    skipped = SkippedItems()
    table = open_table(path, table_format, labelled=False)
    texts = list(skipped.parse_records(path, table, lambda record, _: parse_text(record)))
    skipped.check_and_report(len(texts))
    return texts


def normalise_label(label: str) -> str:
    """Return a key that is equal for spellings of one label: "Spam" and "spam.", "1" and "1.0"."""
    return re.sub(r"(?<=\w)\.$|(?<=\d)\.0$", "", unicodedata.normalize("NFKC", label).casefold())
