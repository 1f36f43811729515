import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from service.preprocessing.numerals import ALPHABET, check_format
from service.tasks.ctc_decoder import apply_format, decode_logits
from tests.tasks.test_ctc_decoder import make_logits

PATTERNS = ["###", "#+", "-?#+.##", "##?#?", "-#,#", "#+,?#+.?#?"]


def decode_with_format(pattern, logits):
    return apply_format(pattern, decode_logits(logits).hypotheses, logits)


@pytest.mark.parametrize("pattern", ["", "12", ".", "#-#", "+#", "#++", "# .##", "#*", "#" * 41])
def test_malformed_pattern_is_rejected(pattern):
    with pytest.raises(ValueError, match="%23"):
        check_format(pattern)


def test_fitting_hypothesis_keeps_its_unconditional_probability():
    logits = make_logits("6", {".": 0.3, "_": 0.7}, "5", "0")
    (best,) = decode_with_format("#+.##", logits)
    assert (best.text, best.probability) == ("6.50", pytest.approx(0.3))


@pytest.mark.parametrize(
    ("pattern", "columns", "text"),
    [
        ("###", ["1", "_", {"_": 1, "7": 1e-5}, "_", "2"], "172"),
        ("##", ["1", "_", {"7": 1, "_": 1e-5}, "_", "2"], "12"),
        ("#+,###", "12_ _345", "12,345"),
    ],
)
def test_reading_beyond_the_beam_is_found_with_zero_probability(pattern, columns, text):
    (best,) = decode_with_format(pattern, make_logits(*columns))
    assert (best.text, best.probability) == (text, 0)


def test_pattern_longer_than_the_line_gives_the_free_reading_with_zero_probability():
    (best,) = decode_with_format("#####", make_logits(*"12"))
    assert (best.text, best.probability) == ("12", 0)


@given(
    st.sampled_from(PATTERNS),
    arrays(np.float32, (len(ALPHABET), 12), elements=st.floats(-40, 40, width=32)),
)
def test_result_fits_the_pattern_and_is_never_more_probable(pattern, logits):
    unconditional = {each.text: each.probability for each in decode_logits(logits).hypotheses}
    for each in decode_with_format(check_format(pattern), logits):
        assert re.fullmatch(pattern.replace(".", r"\.").replace("#", r"\d"), each.text)
        assert each.probability <= unconditional.get(each.text, 0)
        assert len(each.columns) == len(each.text)
