"""The alphabet and syntax of numbers, and the comparison of a transcription with its label."""

import re

DIGITS = "0123456789"
PUNCTUATION = ".,-"
BLANK = "_"  # the CTC blank
OTHER = "?"  # any character that cannot be part of a number
GAP = " "  # between two digits, wider than the line's character spacing
STROKE = "~"  # a handwritten dash after a number, which closes the field and is no minus sign
ALPHABET = BLANK + DIGITS + PUNCTUATION + OTHER + GAP + "()" + STROKE
LINE_ALPHABET = ALPHABET[: ALPHABET.index(GAP)]  # of versions with the `line` preprocessing
MAX_CHARACTERS = 20
_NUMBER_PATTERN = re.compile(r"-?[.,]?[0-9]+(?:[.,][0-9]+)*")
MAX_FORMAT_LENGTH = 24  # bounds the time of matching and of decoding
_FORMAT_PATTERN = re.compile(r"(?=.*#)(-\??)?(#[+?]?|[.,]\??)+")


def check_format(pattern: str) -> str:
    if len(pattern) > MAX_FORMAT_LENGTH or not _FORMAT_PATTERN.fullmatch(pattern):
        raise ValueError(
            f"expected up to {MAX_FORMAT_LENGTH} characters, such as ##### or -?#+.##, where # is "
            "a digit, #+ is one or more, and ? makes a symbol optional; in a URL, write # as %23 "
            "and + as %2B"
        )
    return pattern


def is_number(text: str) -> bool:
    return len(text) <= MAX_CHARACTERS and _NUMBER_PATTERN.fullmatch(text) is not None


def matches_label(text: str, label: str) -> bool:
    """Ignore the marks that `label` lacks, as many data sets list only digits."""
    return "".join(each for each in text if each in label or each not in PUNCTUATION) == label
