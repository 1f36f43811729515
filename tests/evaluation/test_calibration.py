import numpy as np
import pytest

from service.evaluation.calibration import fit_calibration, fit_rare_class_bias, softmax
from service.evaluation.metrics import compute_calibration_error


def test_the_temperature_corrects_overconfidence(rng):
    true_logits = rng.normal(0, 2, (5000, 3))
    targets = sample_targets(rng, true_logits)
    temperature = fit_calibration(true_logits * 3, targets).temperature
    assert temperature == pytest.approx(3, rel=0.1)
    is_correct = true_logits.argmax(1) == targets
    assert (
        compute_calibration_error(softmax(true_logits * 3 / temperature).max(1), is_correct) < 0.03
    )
    assert compute_calibration_error(softmax(true_logits * 3).max(1), is_correct) > 0.1


def sample_targets(rng, logits):
    return np.array([rng.choice(len(row), p=row) for row in softmax(logits)])


def test_unflagged_predictions_reach_the_target_accuracy_on_new_items(rng):
    validation_logits, test_logits = rng.normal(0, 3, (2, 3000, 4))
    calibration = fit_calibration(validation_logits, sample_targets(rng, validation_logits))
    is_correct = test_logits.argmax(1) == sample_targets(rng, test_logits)
    is_certain = softmax(test_logits / calibration.temperature).max(1) >= calibration.min_confidence
    assert is_correct.mean() < 0.8
    assert 0.94 < is_correct[is_certain].mean() < 0.98
    assert is_certain.mean() > 0.25


def test_random_logits_are_never_certain(rng):
    logits = rng.normal(0, 5, (400, 2))
    calibration = fit_calibration(logits, rng.integers(2, size=400))
    assert softmax(logits / calibration.temperature).max() < calibration.min_confidence


@pytest.mark.parametrize(("logit_scale", "expected_fraction"), [(30, 0.05), (3, 0.1)])
def test_familiarity_flags_a_small_fraction_of_valid_items(rng, logit_scale, expected_fraction):
    logits = rng.normal(0, logit_scale, (1000, 2))
    familiarity = rng.normal(size=1000)
    threshold = fit_calibration(logits, sample_targets(rng, logits), familiarity).min_familiarity
    assert (familiarity < threshold).mean() == pytest.approx(expected_fraction, abs=0.005)
    assert fit_calibration(logits[:3], np.arange(3) % 2, familiarity[:3]).min_familiarity is None


def test_errors_that_are_unfamiliar_do_not_raise_min_confidence(rng):
    logits = rng.normal(0, 4, (3000, 4))
    targets = sample_targets(rng, logits)
    familiarity = (logits.argmax(1) == targets) + rng.normal(0, 0.3, 3000)
    alone = fit_calibration(logits, targets).min_confidence
    assert fit_calibration(logits, targets, familiarity).min_confidence < alone - 0.05


def test_an_accurate_model_flags_few_answers(rng):
    logits = rng.normal(0, 15, (3000, 4))
    calibration = fit_calibration(logits, sample_targets(rng, logits))
    confidence = softmax(logits / calibration.temperature).max(1)
    assert 0.01 < (confidence < calibration.min_confidence).mean() < 0.05


def test_the_bias_recovers_a_rare_class(rng):
    targets = np.repeat([0, 1], [950, 50])
    logits = np.stack([np.zeros(1000), rng.normal(2 * targets - 4.5, 1)], 1)
    assert (logits.argmax(1) == 1)[950:].mean() < 0.1
    predicted = (logits + fit_rare_class_bias(logits, targets, np.array([1, 9.5]))).argmax(1)
    assert predicted[950:].mean() > 0.6
    assert predicted[:950].mean() < 0.15
    assert not fit_rare_class_bias(logits, targets, np.ones(2)).any()
