import numpy as np
import pytest

from service.evaluation import promotion


def describe_regression(outcomes, recorded_accuracy, recorded_count):
    scores = {"validation_accuracy": recorded_accuracy, "validation_items": recorded_count}
    columns = map(np.array, zip(*outcomes, strict=True))
    return promotion.describe_regression(*columns, scores if recorded_accuracy else {})


def make_outcomes(count, candidate, baseline, unseen=False, labels="abc"):
    """Return `count` outcomes per label, with exactly the given accuracy for each model."""
    return [
        (label, index < candidate * count, count - index <= baseline * count, unseen)
        for index in range(count)
        for label in labels
    ]


# Each case is the outcomes, and the baseline's recorded accuracy. An imported model may have none.
EQUIVALENT = {
    "data that the baseline memorised": (make_outcomes(50, 0.8, 1), 0.82),
    "more in-domain data": (make_outcomes(50, 0.8, 1) + make_outcomes(20, 0.8, 0.8, True), 0.8),
    "harder data": (make_outcomes(50, 0.7, 1) + make_outcomes(20, 0.6, 0.4, True), 0.95),
    "too few items": (make_outcomes(2, 0.5, 1), 0.7),
    "an import that may have memorised the data": (make_outcomes(50, 0.8, 1), None),
}
REGRESSIONS = {
    "far worse than an import": (make_outcomes(50, 0.5, 1), None),
    "undertrained": (make_outcomes(50, 0.6, 1), 0.9),
    "worse on unseen items": (make_outcomes(50, 0.7, 0.95, True), 0.7),
    "no recall of the rare class": (
        make_outcomes(950, 1, 0.98, True, "a") + make_outcomes(50, 0.04, 0.8, True, "b"),
        0.96,
    ),
}


@pytest.mark.parametrize("case", EQUIVALENT | REGRESSIONS)
def test_only_a_significant_regression_is_reported(case):
    outcomes, accuracy = (EQUIVALENT | REGRESSIONS)[case]
    evidence = describe_regression(outcomes, accuracy, 150)
    assert bool(evidence) == (case in REGRESSIONS)


@pytest.mark.parametrize(
    ("outcomes", "expected"),
    [
        (make_outcomes(50, 0.36, 0), False),
        (make_outcomes(50, 0.5, 0), True),
        (make_outcomes(2, 0.5, 0), False),
        (make_outcomes(2, 1, 0, labels="ab"), True),
        (make_outcomes(50, 0.02, 0, labels=[""]), False),
        (make_outcomes(950, 1, 0, labels="a") + make_outcomes(50, 0, 0, labels="b"), False),
    ],
)
def test_chance_level_accounts_for_the_sample_size_and_class_balance(outcomes, expected):
    labels, is_correct, *_ = map(np.array, zip(*outcomes, strict=True))
    assert promotion.is_above_chance(labels, is_correct) == expected


def test_the_false_positive_rate_is_at_most_three_percent(rng):
    def sample_regression():
        candidate, baseline, recorded = (rng.random((3, 200)) < 0.8).tolist()
        outcomes = [
            ("abcd"[index % 4], candidate[index], baseline[index], index % 2 == 0)
            for index in range(200)
        ]
        return bool(describe_regression(outcomes, sum(recorded) / 200, 200))

    assert sum(sample_regression() for _ in range(300)) <= 9
