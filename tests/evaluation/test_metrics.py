import numpy as np
import pytest

from service.evaluation.metrics import compute_wilson_interval, report_validation
from service.store.catalog import Store
from service.store.version import read_manifest


def test_the_wilson_interval_matches_reference_values():
    assert compute_wilson_interval(0.5, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)
    assert compute_wilson_interval(1, 10) == pytest.approx((0.7225, 1), abs=1e-4)


def test_validation_scores_match_a_worked_example(capsys):
    manifest = read_manifest(Store().locate_version("digits"))
    is_correct = np.array([True, True, False, False])
    report_validation(manifest, is_correct, np.full(4, 0.9), 4, np.array([0, 0, 0, 2]))
    assert manifest.scores == {
        "validation_items": 4,
        "validation_accuracy": 0.5,
        "validation_baseline": 0.75,
        "validation_mean_recall": 0.3333,
        "validation_calibration_error": 0.4,
    }
    assert "The lowest: '2' 0% of 1, '0' 67% of 3." in capsys.readouterr().err
    report_validation(manifest, is_correct[:0], np.zeros(0), 0)
    assert manifest.scores == {"validation_items": 0}
