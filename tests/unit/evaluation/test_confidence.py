import numpy as np
import pytest

from plantcompress.evaluation.confidence import (
    MAX_UNSURE_THRESHOLD,
    compute_calibration_error,
    compute_coverage_curve,
    compute_reliability_bins,
    compute_unsure_threshold,
    compute_upper_quantile,
    fit_temperature,
)
from plantcompress.inference.session import compute_unsure_mask, softmax

CONFIDENCE = np.linspace(1, 0.01, 100, dtype=np.float32)


def sample_calibrated_logits(rng, image_count, class_count, scale):
    """Return logits, and labels drawn from their softmax (the Gumbel-max method)."""
    logits = rng.normal(0, scale, (image_count, class_count)).astype(np.float32)
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


@pytest.mark.parametrize(("class_count", "temperature"), [(2, 0.4), (34, 1), (1000, 3)])
def test_fitted_temperature_recovers_the_scale_of_the_logits(class_count, temperature):
    logits, labels = sample_calibrated_logits(np.random.default_rng(0), 2000, class_count, scale=3)
    assert fit_temperature(logits * temperature, labels) == pytest.approx(temperature, rel=0.15)


@pytest.mark.parametrize("image_count", [1, 10, 100])
def test_validation_split_without_errors_does_not_claim_certainty(image_count):
    labels = np.arange(image_count) % 3
    logits = 3 * np.eye(3, dtype=np.float32)[labels]
    confidence = softmax(logits / fit_temperature(logits, labels)).max(axis=1)
    assert confidence == pytest.approx(1 - 0.5 / (image_count + 1), abs=1e-3)
    threshold = compute_unsure_threshold(confidence, np.ones(image_count, bool))
    assert threshold == pytest.approx(min(confidence.min(), MAX_UNSURE_THRESHOLD), abs=1e-3)


def test_unsure_threshold_rises_as_accuracy_falls():
    thresholds = [compute_unsure_threshold(CONFIDENCE, np.arange(100) < count) for count in (100, 88, 75, 65)]
    assert thresholds[0] == thresholds[1] == pytest.approx(0.04, abs=0.001)
    assert thresholds[1] < thresholds[2] < thresholds[3] < MAX_UNSURE_THRESHOLD


def test_unsure_threshold_is_highest_when_every_prediction_is_wrong():
    assert compute_unsure_threshold(CONFIDENCE, np.zeros(100, bool)) == MAX_UNSURE_THRESHOLD


@pytest.mark.parametrize("seed", range(5))
def test_confidence_threshold_of_an_accurate_model_leaves_room_for_the_outlier_detector(seed):
    logits, labels = sample_calibrated_logits(np.random.default_rng(seed), 4000, class_count=9, scale=11)
    confidence = softmax(logits).max(axis=1)
    correct = logits.argmax(axis=1) == labels
    is_answered = confidence[1000:] >= compute_unsure_threshold(confidence[:1000], correct[:1000])
    assert correct.mean() == pytest.approx(0.9, abs=0.02)
    assert 0.93 < is_answered.mean() < 0.99
    assert correct[1000:][is_answered].mean() > correct[1000:].mean()


@pytest.mark.parametrize(("count", "expected"), [(1, 1), (10, 10), (99, 95)])
def test_upper_quantile_is_the_conformal_order_statistic(count, expected):
    assert compute_upper_quantile(np.arange(count, 0, -1, np.float32), 0.05) == expected


def test_calibration_error_weights_each_bin_by_its_sample_count():
    confidence = np.array([0.9, 0.9, 0.9, 0.5], np.float32)
    correct = np.array([True, True, False, True])
    expected = 3 / 4 * abs(0.9 - 2 / 3) + 1 / 4 * abs(0.5 - 1)
    assert compute_calibration_error(confidence, correct) == pytest.approx(expected)
    np.testing.assert_allclose(
        compute_reliability_bins(confidence, correct), [(0.5, 1, 1), (0.9, 2 / 3, 3)], 1e-6
    )


def test_coverage_curve_answers_outliers_last():
    confidence = np.array([0.99, 0.6, 0.9, 0.8], np.float32)
    outlier_scores = np.array([5, 0, 0.5, 0], np.float32)
    correct = np.array([False, False, True, True])
    expected = [(0.25, 1), (0.5, 1), (0.75, 2 / 3), (1, 0.5)]
    assert compute_coverage_curve(confidence, outlier_scores, correct) == expected


def test_low_confidence_high_outlier_score_and_nan_are_unsure():
    confidence = np.array([0.5, 0.4, 0.9, np.nan], np.float32)
    outlier_scores = np.array([1, 0, 1.1, 0], np.float32)
    assert compute_unsure_mask(confidence, outlier_scores, 0.5).tolist() == [False, True, True, True]
