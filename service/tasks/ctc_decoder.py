"""From per-column logits to numbers: CTC prefix beam search, and Viterbi search under a format."""

import re
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from service.preprocessing.numerals import (
    ALPHABET,
    BLANK,
    DIGITS,
    GAP,
    LINE_ALPHABET,
    OTHER,
    PUNCTUATION,
    STROKE,
    is_number,
)
from service.runtime.arrays import Array

BEAM_WIDTH = 6
PRUNING_THRESHOLD = 2e-3  # on a class's probability, and on a prefix's relative to the best
MAX_PITCH = 18  # columns; characters further apart are two numbers, even if no gap was emitted
# One number in the network's classes: in parentheses, or with closing marks. Gaps must be regular.
_BODY = r"([-.,\d]*|-?\d{1,3}( \d{3})+([.,]\d+)?|\d{4}( \d{4}|( ?\d{4}){2,}( \d{1,3})?))"
_NOTATION = re.compile(rf"\({_BODY}\)|{_BODY}[-.,~ ]*")
_AMBIGUOUS_DASH = re.compile(r"[.,]\d\d?~$")  # after decimals, a handwritten dash may be a minus
_FADED_POINT = re.compile(r"-?\d+ \d\d")  # reported with its likeliest cause, and flagged
_END = "$"  # the symbol of an accepting state of a format's automaton
_RANKING_KEY = attrgetter("probability", "blank_probability", "text")


@dataclass(slots=True)
class Hypothesis:
    text: str
    probability: float
    columns: tuple[int, ...]  # the logit column of each character
    blank_probability: float = 0.0  # during the search, that of the paths that end in a blank


class DecodedLine(NamedTuple):
    hypotheses: list[Hypothesis]  # by descending probability; one empty text if there is no digit
    empty_probability: float
    other_probability: float  # that the line has non-numeric text


def _parse_prefix(prefix: Hypothesis, has_notation: bool) -> tuple[str, tuple[int, ...], bool]:
    """Return the number in `prefix`, its columns, and whether `prefix` is only one number."""
    raw = prefix.text
    end = len(raw.rstrip(PUNCTUATION + OTHER + GAP + STROKE + "()"))
    pairs = list(zip(raw[:end], prefix.columns, strict=False))
    is_single = OTHER not in raw
    if has_notation:
        is_single = _NOTATION.fullmatch(raw) is not None and not _AMBIGUOUS_DASH.search(raw)
        columns = [column for character, column in pairs if character != GAP]
        is_single &= all(right - left <= MAX_PITCH for left, right in pairwise(columns))
        if _FADED_POINT.fullmatch(raw):
            pairs[-3] = ".", pairs[-3][1]
        if end and (raw[end:] == "-" or raw[0] + raw[-1] == "()"):
            pairs.insert(0, ("-", prefix.columns[0 if raw[0] == "(" else -1]))
    pairs = [pair for pair in pairs if pair[0] in DIGITS + PUNCTUATION]
    return "".join(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs), is_single


def decode_logits(logits: Array, temperature: float = 1) -> DecodedLine:
    """Decode `logits` of shape (classes, columns)."""
    has_notation = len(logits) > len(LINE_ALPHABET)  # classes for gaps and for negative amounts
    merged: dict[str, Hypothesis] = {}
    empty_probability = other_probability = 0.0
    for prefix in _search_prefixes(logits, temperature, ".," if has_notation else PUNCTUATION):
        text, columns, is_single = _parse_prefix(prefix, has_notation)
        if not is_single:
            other_probability += prefix.probability
        elif not text:
            empty_probability += prefix.probability
        if text:
            merged.setdefault(text, Hypothesis(text, 0, columns)).probability += prefix.probability
    # Digits among other text are still reported, scaled by the probability of a numeric line.
    numeric_probability = max(PRUNING_THRESHOLD, 1 - other_probability)
    for hypothesis in merged.values():
        hypothesis.probability = min(1.0, hypothesis.probability * numeric_probability)
    ranked = sorted(merged.values(), key=attrgetter("probability"), reverse=True)
    return DecodedLine(ranked or [Hypothesis("", 0.0, ())], empty_probability, other_probability)


def _search_prefixes(logits: Array, temperature: float, closing_marks: str) -> list[Hypothesis]:
    softmax = np.exp((logits - logits.max(0)) / temperature)
    softmax /= softmax.sum(0)
    blank_probabilities = softmax[0].tolist()
    candidates: dict[int, dict[str, float]] = {}  # column, then character, to probability
    for column, index in np.argwhere(softmax[1:].T > PRUNING_THRESHOLD).tolist():
        candidates.setdefault(column, {})[ALPHABET[index + 1]] = softmax.item(index + 1, column)
    # Marks after the last digit are stripped anyway, so their variants must not fill the beam.
    while candidates and set(closing_marks).issuperset(candidates[next(reversed(candidates))]):
        candidates.popitem()

    beam = [Hypothesis("", 1.0, (), 1.0)]
    for column, characters in candidates.items():
        if column - 1 not in candidates:  # every path has passed a blank
            for prefix in beam:
                prefix.blank_probability = prefix.probability
        beam = _extend_beam(beam, column, blank_probabilities[column], characters)
    return beam


def _extend_beam(
    beam: list[Hypothesis], column: int, blank_probability: float, characters: dict[str, float]
) -> list[Hypothesis]:
    """Extend each prefix by one column, and return the most probable in descending order."""
    extended = {}
    for prefix in beam:
        probability = prefix.probability * blank_probability
        extended[prefix.text] = Hypothesis(prefix.text, probability, prefix.columns, probability)
    for prefix in beam:
        for character, weight in characters.items():
            probability = prefix.probability * weight
            if prefix.text.endswith(character):  # a repeat collapses, unless a blank precedes it
                extended[prefix.text].probability += probability
                probability = prefix.blank_probability * weight
                extended[prefix.text].probability -= probability
            if existing := extended.get(text := prefix.text + character):
                if probability > existing.probability:
                    existing.columns = (*prefix.columns, column)
                existing.probability += probability
            elif probability > PRUNING_THRESHOLD * beam[0].probability:
                extended[text] = Hypothesis(text, probability, (*prefix.columns, column))
    beam = sorted(extended.values(), key=_RANKING_KEY, reverse=True)[:BEAM_WIDTH]
    min_probability = PRUNING_THRESHOLD * beam[0].probability
    return [prefix for prefix in beam if prefix.probability >= min_probability]


def compute_character_confidences(hypotheses: list[Hypothesis]) -> list[float]:
    """For each character of the best hypothesis, sum the hypotheses with it in that column ±1."""
    best, *others = hypotheses
    confidences = [best.probability] * len(best.text)
    for other in others:
        by_column = dict(zip(other.columns, other.text, strict=True))
        for index, column in enumerate(best.columns):
            if best.text[index] in map(by_column.get, (column, column - 1, column + 1)):
                confidences[index] += other.probability
    return confidences


def _compile_format(pattern: str) -> list[list[tuple[str, int]]]:
    """Return each state's transitions (symbol, target). A state counts the symbols that remain."""
    automaton = [[(_END, 0)]]
    for state, (symbol, quantifier) in enumerate(re.findall(r"(.)([+?]?)", pattern)[::-1], 1):
        alternatives = {"": [], "+": [(symbol, state)], "?": automaton[-1]}[quantifier]
        automaton.append([(symbol, state - 1), *alternatives])
    return automaton


def apply_format(pattern: str, hypotheses: list[Hypothesis], logits: Array) -> list[Hypothesis]:
    """Return the `hypotheses` that fit `pattern`, or else the best path of `logits` that does.

    Probabilities are not renormalised, so that a pattern never makes a reading more confident.
    """
    fits = re.compile(pattern.replace(".", r"\.").replace("#", r"\d")).fullmatch
    # `is_number` bounds the length, and with it the backtracking.
    if fitting := [each for each in hypotheses if is_number(each.text) and fits(each.text)]:
        return fitting
    automaton = _compile_format(pattern)
    # From a state and the last class, to the best path's sum of logits, text and columns.
    paths = {(len(automaton) - 1, BLANK): (0.0, "", tuple[int, ...]())}
    for column, values in enumerate(logits.T.tolist()):
        scores = dict(zip(ALPHABET, values, strict=False))
        for mark in ".,":  # a gap may be a faded separator
            scores[mark] = max(scores[mark], scores.get(GAP, scores[mark]))
        digit = max(DIGITS, key=scores.__getitem__)
        previous_paths, paths = paths, {}
        for (state, last), (score, text, columns) in previous_paths.items():
            steps = [(BLANK, state, text, columns), (last, state, text, columns)]
            for symbol, target in automaton[state]:
                if (character := symbol.replace("#", digit)) not in (last, _END):
                    steps.append((character, target, text + character, (*columns, column)))
            for character, target, new_text, new_columns in steps:
                path = score + scores[character], new_text, new_columns
                paths[target, character] = max(path, paths.get((target, character), path))
    complete = [path for (state, _), path in paths.items() if (_END, 0) in automaton[state]]
    # A line with fewer columns than `pattern` needs has no complete path.
    _, text, columns = max(complete, default=(0.0, hypotheses[0].text, hypotheses[0].columns))
    return [Hypothesis(text, 0.0, columns)]
