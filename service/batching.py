"""Reads any number of items, and classifies them in batches within the request limits."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from service.errors import InvalidError, ServiceError, TooLargeError, UnreadableError
from service.settings import MAX_PIXELS

MAX_ITEMS = 256
MAX_BATCH_CHARACTERS = 500_000  # both are well under the server's default limits
MAX_BATCH_BYTES = 4_000_000
MAX_FILE_BYTES = 4 * MAX_PIXELS  # the largest image that is decoded, as uncompressed RGBA
_SIZE_CODES = "batch_too_large", "body_too_large", "answer_too_large"
_TOO_LARGE = "The file exceeds the limit of {:,} bytes."

Content = str | bytes | ServiceError


def read_file(path: Path | str, max_bytes: int = MAX_FILE_BYTES) -> bytes:
    """Return the file's content, or raise a `ServiceError`. An oversized file is not read."""
    try:
        with Path(path).open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe
            if size <= max_bytes and len(data := file.read(size or max_bytes + 1)) <= max_bytes:
                return data
    except (OSError, ValueError) as error:  # ValueError: a NUL in the path
        detail = f"Cannot read {str(path)[:200]!r}: {getattr(error, 'strerror', error)}."
        raise UnreadableError("unreadable_file", detail) from error
    raise TooLargeError("file_too_large", _TOO_LARGE.format(max_bytes))


def read_item(item: object, kind: str, max_bytes: int) -> Content:
    """Return the text or the file content of `item`, or the error that prevents that."""
    if isinstance(item, bytes) and len(item) > max_bytes:
        return TooLargeError("file_too_large", _TOO_LARGE.format(max_bytes))
    if isinstance(item, (ServiceError, str if kind == "text" else bytes)):
        return item
    if kind == "image" and isinstance(item, str | Path):
        try:
            return read_file(item, max_bytes)
        except ServiceError as error:
            return error.with_traceback(None)  # its frames may hold the content of a pipe
    return InvalidError("wrong_model_kind", f"A {type(item).__name__} is not a valid {kind}.")


def classify_in_batches[Outcome](
    items: Iterable[object],
    kind: str,
    classify: Callable[[list[str | bytes]], list[Outcome]],
    max_file_bytes: int = MAX_FILE_BYTES,
) -> Iterator[Outcome | ServiceError]:
    """Yield an outcome for each item, in order. A failed item yields its error."""
    batch: list[Content] = []
    size = 0
    max_size = MAX_BATCH_CHARACTERS if kind == "text" else MAX_BATCH_BYTES
    for content in (read_item(item, kind, max_file_bytes) for item in items):
        length = 0 if isinstance(content, ServiceError) else len(content)
        if len(batch) == MAX_ITEMS or size + length > max_size:
            yield from _classify_with_bisection(batch, classify)
            batch = []
            size = 0
        batch.append(content)
        size += length
    yield from _classify_with_bisection(batch, classify)


def _classify_with_bisection[Outcome](
    batch: list[Content], classify: Callable[[list[str | bytes]], list[Outcome]]
) -> list[Outcome | ServiceError]:
    """Classify `batch`. If it is rejected for its size, retry it in two halves."""
    valid_items = [item for item in batch if not isinstance(item, ServiceError)]
    try:
        answers: Iterator[Any] = iter(classify(valid_items) if valid_items else ())
    except ServiceError as error:
        if error.status != 413:
            raise
        answers = iter([error] * len(batch))
    outcomes = [item if isinstance(item, ServiceError) else next(answers) for item in batch]
    if len(batch) > 1 and any(getattr(outcome, "code", "") in _SIZE_CODES for outcome in outcomes):
        halves = batch[: len(batch) // 2], batch[len(batch) // 2 :]
        return [outcome for half in halves for outcome in _classify_with_bisection(half, classify)]
    return outcomes
