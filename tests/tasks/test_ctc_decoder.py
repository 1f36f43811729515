from collections import Counter
from itertools import groupby, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from service.preprocessing.numerals import ALPHABET, LINE_ALPHABET, is_number, matches_label
from service.tasks.ctc_decoder import compute_character_confidences, decode_logits


def make_logits(*columns):
    """Each column is one character with probability 1, or a dict of character to probability."""
    logits = np.full((len(ALPHABET), len(columns)), -30.0)
    for index, column in enumerate(columns):
        for character, probability in ({column: 1} if isinstance(column, str) else column).items():
            logits[ALPHABET.index(character), index] = np.log(probability)
    return logits


@pytest.mark.parametrize(
    ("columns", "text"),
    [("_11_1_", "11"), ("00_0_7", "007"), ("-_1.55_0", "-1.50"), ("._5", ".5"), ("9_._-_-", "9")],
)
def test_repeats_collapse_and_trailing_marks_are_stripped(columns, text):
    (best,) = decode_logits(make_logits(*columns)).hypotheses
    assert (best.text, best.probability) == (text, pytest.approx(1))
    assert "".join(columns[column] for column in best.columns) == text


@pytest.mark.parametrize(
    ("columns", "text", "is_single"),
    [
        ("(2,940)", "-2,940", True),
        ("318.45-", "-318.45", True),
        ("250.-", "250", True),
        ("250~", "250", True),
        ("1 250 0_0_0,5", "1250000,5", True),
        ("4821 5678 9012", "482156789012", True),
        ("318.45~", "318.45", False),
        ("(2,940", "2,940", False),
        ("123 45 6", "123456", False),
        ("9 34", "9.34", False),
        ("12" + "_" * 30 + "345", "12345", False),
    ],
)
def test_notation_gives_the_sign_and_irregular_gaps_lower_the_probability(columns, text, is_single):
    decoded = decode_logits(make_logits(*columns))
    assert decoded.hypotheses[0].text == text
    assert decoded.hypotheses[0].probability == pytest.approx(int(is_single), abs=0.01)
    assert decoded.other_probability == pytest.approx(int(not is_single), abs=1e-6)


def test_version_1_classes_have_no_notation():
    (best,) = decode_logits(make_logits(*"318.45-")[: len(LINE_ALPHABET)]).hypotheses
    assert (best.text, best.probability) == ("318.45", pytest.approx(1))


def test_ambiguous_point_lowers_only_its_own_confidence():
    decoded = decode_logits(make_logits("1", "2", {".": 0.6, "_": 0.4}, "5", "0"))
    assert [(each.text, round(each.probability, 3)) for each in decoded.hypotheses] == [
        ("12.50", 0.6),
        ("1250", 0.4),
    ]
    assert compute_character_confidences(decoded.hypotheses) == pytest.approx([1, 1, 0.6, 1, 1])


def test_non_numeric_text_lowers_the_probability():
    decoded = decode_logits(make_logits("4", "_", {"?": 0.9, "_": 0.1}))
    assert decoded.other_probability == pytest.approx(0.9)
    (best,) = decoded.hypotheses
    assert (best.text, best.probability, best.columns) == ("4", pytest.approx(0.1), (0,))
    assert decode_logits(make_logits(*"__-_")).empty_probability == pytest.approx(1)


@given(arrays(float, (3, 3), elements=st.floats(0.2, 1)))
def test_best_hypothesis_sums_the_probability_of_all_its_paths(weights):
    columns = [dict(zip("_12", row / row.sum(), strict=True)) for row in weights]
    exact = Counter()
    for path in product("_12", repeat=len(columns)):
        text = "".join(character for character, _ in groupby(path)).replace("_", "")
        exact[text] += np.prod([column[c] for column, c in zip(columns, path, strict=True)])
    best = decode_logits(make_logits(*columns)).hypotheses[0]
    assert best.probability == pytest.approx(exact[best.text])
    assert best.probability == pytest.approx(max(p for text, p in exact.items() if text))


@given(arrays(np.float32, (len(ALPHABET), 12), elements=st.floats(-40, 40, width=32)))
def test_any_logits_give_valid_probabilities_and_distinct_columns(logits):
    decoded = decode_logits(logits)
    assert (
        sum(hypothesis.probability for hypothesis in decoded.hypotheses) + decoded.empty_probability
        <= 1.0001
    )
    for hypothesis in decoded.hypotheses:
        assert len(hypothesis.columns) == len(hypothesis.text)
        assert len(set(hypothesis.columns)) == len(hypothesis.columns)


def test_label_may_omit_marks_but_not_move_them():
    assert matches_label("-1,234.50", "123450")
    assert matches_label("1,234.50", "1234.50")
    assert not matches_label("1250", "12.50")
    assert not matches_label("1.250", "12.50")
    assert not matches_label("7", "007")
    assert not any(map(is_number, ["", "-", "1-2", "1..2", "1" * 21, "٣"]))
