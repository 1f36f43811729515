"""Sample the text of a line, and derive its label."""

import re
import string

import numpy as np

from recipes.numbers.layout import THIN_SPACE
from service.preprocessing.numerals import ALPHABET, BLANK, DIGITS, GAP, OTHER, STROKE

# Of 1, 2, ... digits. Short numbers give the same training signal for less computation.
LENGTH_PROBABILITIES = np.array([11, 17, 18, 20, 16, 9, 4, 2, 1, 1, 0.5, 0.5]) / 100
# A repeated character has a higher sampling weight.
IGNORED_SYMBOLS = "$$€£#*+"  # omitted from the label, so the model learns to skip them
LETTERS = "aacdeefhkmnnprrttuvwxyAABCEEFGHKLMNPRRTUVWXY"  # none resembles a digit
INFIX_SYMBOLS = ":::://--%@&"
CLOSING_MARKS = (".", ".", ".", ",", "." + STROKE, "," + STROKE, STROKE, THIN_SPACE + STROKE)


def sample_digits(rng: np.random.Generator, count: int | np.integer = 0) -> str:
    count = count or 1 + rng.choice(len(LENGTH_PROBABILITIES), p=LENGTH_PROBABILITIES)
    digits = [DIGITS[digit] for digit in rng.integers(10, size=count)]
    for index in range(1, count):
        if rng.random() < 0.08:
            digits[index] = digits[index - 1]
    for index, probability in (0, 0.15), (-1, 0.04):  # a 1 at either end resembles a border
        if rng.random() < probability:
            digits[index] = "1"
    if rng.random() < 0.15:  # a round amount
        zero_count = int(rng.integers(count))
        digits[count - zero_count :] = "0" * zero_count
    return "".join(digits)


def sample_number(rng: np.random.Generator) -> str:
    characters = list(sample_digits(rng))
    variate = rng.random()
    decimal_mark, group_separator = rng.permutation([".", ","])
    integer_length = len(characters)
    if variate < 0.25:
        min_integer_length = int(rng.random() < 0.8)  # few numbers start with the decimal mark
        integer_length = max(min_integer_length, integer_length - int(rng.choice([1, 2, 2, 2, 3])))
        characters.insert(integer_length, decimal_mark)
    if 0.1 < variate < 0.45:
        for index in range(integer_length - 3, 0, -3):
            characters.insert(index, group_separator if variate < 0.41 else GAP)
    return ("-" if rng.random() < 0.07 else "") + "".join(characters)


def sample_amount(rng: np.random.Generator) -> str:
    """Return a price with two decimals."""
    digits = sample_digits(rng, rng.choice([3, 3, 3, 4, 4, 4, 5, 6]))
    if rng.random() < 0.15:
        digits = "0" + digits[-2:]
    decimal_mark, group_separator = ".," if rng.random() < 0.8 else ",."
    integer = digits[:-2] if len(digits) < 6 else digits[0] + group_separator + digits[1:-2]
    return ("-" if rng.random() < 0.08 else "") + integer + decimal_mark + digits[-2:]


def sample_non_number(rng: np.random.Generator) -> str:
    """Return a word, a letter, or digits mixed with other characters."""
    letters = list(LETTERS + (string.ascii_lowercase if rng.random() < 0.5 else ""))
    word = "".join([rng.choice(list(LETTERS)), *rng.choice(letters, rng.integers(6))])
    variate = rng.random()
    digits = sample_digits(rng)[:4]
    if variate < 0.25:
        infix = rng.choice(list(INFIX_SYMBOLS + LETTERS[::6]))
        return f"{digits[-2:]}{infix}{sample_digits(rng)[:2]}"
    if variate < 0.42:
        return (" " * rng.integers(2)).join(rng.permutation([word[:3], digits]))
    return word[0] if variate < 0.58 else word


def _insert_gap(text: str, gap: str, rng: np.random.Generator) -> str:
    """Insert `gap` between two adjacent digits of `text`, if it has any."""
    indices = [match.end() for match in re.finditer(r"\d(?=\d)", text)]
    index = rng.choice(indices) if indices else 0
    return text[:index] + gap * bool(indices) + text[index:]


def add_handwritten_notation(text: str, rng: np.random.Generator) -> str:
    text = text.replace(GAP, THIN_SPACE if rng.random() < 0.7 else GAP)
    variate = rng.random()
    if variate < 0.1:
        text = _insert_gap(text, GAP if variate < 0.04 else THIN_SPACE, rng)
    variate = rng.random()
    if variate < 0.015:
        return f"({text.lstrip('-')})"
    return text + rng.choice(CLOSING_MARKS) if variate < 0.22 else text


def add_printed_notation(text: str, rng: np.random.Generator) -> str:
    """Randomly add a gap, a currency symbol, and an accountant's notation of a negative."""
    if rng.random() < 0.07:
        text = _insert_gap(text, GAP * rng.choice([1, 1, 1, 2, 3]), rng)
    if rng.random() < 0.1:
        symbol = rng.choice(list(IGNORED_SYMBOLS))
        space = " " * rng.integers(2)
        is_suffix = symbol in "€*" and rng.random() < 0.5
        text = text + space + symbol if is_suffix else symbol + space + text
    variate = rng.random()
    if variate < 0.04:
        return f"({text.replace('-', '')})"
    if variate < 0.085:
        return text.replace("-", "") + rng.choice(["-", "-", "-", "-", " -", ".-", ",-"])
    return text


def sample_notation(rng: np.random.Generator) -> str:
    """Return a number in a notation that `add_printed_notation` undersamples, or a near miss."""
    number = sample_amount(rng) if rng.random() < 0.6 else sample_number(rng)
    variate = rng.random()
    if variate < 0.22:
        return number.replace(".", GAP)
    if variate < 0.42:
        return _insert_gap(sample_digits(rng), GAP, rng)
    if variate < 0.62:
        return rng.choice(["({})", "{}-"]).format(number.replace("-", ""))
    return number if variate < 0.8 else sample_digits(rng)


def derive_label(text: str) -> tuple[str, list[int]]:
    """Return the label of `text`, and the index in `text` of each of its characters."""
    gap_indices = {match.start() for match in re.finditer(r"(?<=\d) +(?=\d)", text)}
    unlabelled = IGNORED_SYMBOLS + GAP + THIN_SPACE + BLANK
    indices = [
        index
        for index, character in enumerate(text)
        if character not in unlabelled or index in gap_indices
    ]
    return "".join(text[index] if text[index] in ALPHABET else OTHER for index in indices), indices
