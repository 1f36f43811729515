"""Reading another program's vocabulary, and remapping it so that row 0 is padding."""

import re
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from service.datasets.files import stream_lines
from service.errors import InvalidError, format_validation_error
from service.preprocessing.tokenizer import PAD, PIECE_PREFIX, UNKNOWN, split_words

# The spellings of torchtext, BERT, Keras, fastai and TensorFlow's tutorials. "pad" is a word.
_PADDING_TOKEN = re.compile(r"(?i:[<\[_]+(pad|padding|blank)[/>\]_]*|xxpad)|PAD")
_UNKNOWN_TOKEN = re.compile(r"(?i:[<\[_]+(unk|unknown|oov)[/>\]_]*|xxunk)|UNK|OOV")
_SPECIAL_TOKEN = re.compile(r"<.+>|\[.+\]|")
_PICKLE_SIGNATURES = (b"\x80", b"PK\x03\x04", b"\x93NUMPY")  # pickle, torch.save, numpy.save
_JSON_ENTRIES = TypeAdapter[list[str] | dict[str, int]](list[str] | dict[str, int])


def read_entries(path: Path, encoding: str) -> list[str]:
    """Read entries in index order: one per line, a JSON list, or a JSON object of indices."""
    with path.open("rb") as file:
        is_pickle = file.read(8).startswith(_PICKLE_SIGNATURES)
    if is_pickle or path.suffix in (".pkl", ".pickle"):
        raise InvalidError(
            "bad_data",
            f"{path} is a pickle, which is not loaded because it can run code. Save it as JSON: "
            "json.dump(token_to_index, file), or torchtext's vocab.get_itos().",
        )
    text = "".join(stream_lines(path, encoding))
    if path.suffix.lower() != ".json":
        return [line.strip(" \t") for line in text.rstrip("\n").split("\n")]
    try:
        entries = _JSON_ENTRIES.validate_json(text)
    except ValidationError as error:
        detail = f"{path} must contain a JSON list of strings, or an object of their indices"
        raise InvalidError("bad_data", f"{detail}: {format_validation_error(error)}") from error
    if isinstance(entries, list):
        return entries
    if 0 not in entries.values():  # Keras indexes from 1, and reserves row 0 for padding
        entries[PAD] = 0
    if sorted(entries.values()) != list(range(len(entries))):
        raise InvalidError("bad_data", f"The indices in {path} must be consecutive from 0.")
    return sorted(entries, key=entries.__getitem__)


def _find_row(tokens: list[str], token: str | None, pattern: re.Pattern[str]) -> int | None:
    """Return the row of `token`, or if that is None, the first row that matches `pattern`."""
    if token is None:
        return next((row for row, entry in enumerate(tokens) if pattern.fullmatch(entry)), None)
    if token not in tokens:
        raise InvalidError("bad_data", f"The vocabulary has no token {token!r}.")
    return tokens.index(token)


def _check_reachability(tokens: list[str], split_on_spaces: bool) -> list[str]:
    """Raise if the tokeniser can never emit most tokens. If only some, return that assumption."""

    def is_reachable(token: str) -> bool:
        if split_on_spaces:
            return token.lower().split() == [token]
        return split_words(word := token.removeprefix(PIECE_PREFIX)) == [word]

    words = [token for token in tokens if not _SPECIAL_TOKEN.fullmatch(token)]
    unreachable = [token for token in words if not is_reachable(token)]
    summary = f"{len(unreachable):,} of {len(words):,} tokens, such as {unreachable[:3]},"
    if 2 * len(unreachable) > len(words):
        raise InvalidError(
            "bad_data",
            f"In the vocabulary, {summary} can never be matched. It needs one lower-case token per "
            "line, with no counts. For texts tokenised by spaces, use --preprocessing spaces.",
        )
    return [f"{summary} which can never be matched, are not needed"] if unreachable else []


def remap_vocabulary(
    tokens: list[str], padding_token: str | None, unknown_token: str | None, split_on_spaces: bool
) -> tuple[list[str], list[int], list[str]]:
    """Move the padding row to index 0, and rename the special tokens to PAD and UNKNOWN.

    Return the tokens, the row of each in the original embedding, and the assumptions made.
    """
    padding_row = _find_row(tokens, padding_token, _PADDING_TOKEN)
    unknown_row = _find_row(tokens, unknown_token, _UNKNOWN_TOKEN)
    names = [token.replace("\n", " ") for token in tokens]
    if unknown_row is not None:
        names = [f"<{name}>" if name == UNKNOWN else name for name in names]
        names[unknown_row] = UNKNOWN
    first_row = padding_row or 0
    assumptions = []
    if padding_token is None:
        assumptions.append(f"row {first_row}, {tokens[first_row]!r}, is padding (--padding-token)")
    if unknown_token is None:
        row = first_row if unknown_row is None else unknown_row
        assumptions.append(f"row {row}, {tokens[row]!r}, is the unknown token (--unknown-token)")
    # A padding row that is also a word or the unknown token is duplicated.
    is_padding_only = padding_row is not None and padding_row != unknown_row
    other_rows = [row for row in range(len(tokens)) if row != first_row or not is_padding_only]
    remapped = [PAD, *(names[row] for row in other_rows)]
    assumptions += _check_reachability(remapped, split_on_spaces)
    return remapped, [first_row, *other_rows], assumptions
