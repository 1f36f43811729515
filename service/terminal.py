"""Terminal output, with control characters in user-supplied text escaped."""

import sys
from collections.abc import Iterable, Sequence
from itertools import chain, islice

SIZING_ROWS = 256  # column widths come from this many rows, so that the rest can stream


def escape_control_characters(text: str) -> str:
    """Escape control characters, which a terminal would interpret."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def print_status(message: str) -> None:
    print(escape_control_characters(message), file=sys.stderr)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = ([escape_control_characters(str(cell)) for cell in row] for row in rows)
    first_rows = [header, *islice(cells, SIZING_ROWS)]
    widths = [max(map(len, column)) for column in zip(*first_rows, strict=True)]
    for row in chain(first_rows, cells):
        print("  ".join(map(str.ljust, row, widths)).rstrip())
