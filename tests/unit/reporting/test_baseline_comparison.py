"""The statistical behavior of the comparison with a baseline, on simulated per-image results."""

import numpy as np
import pytest

from plantcompress.formats.bitset import BoolArray, encode_bitset
from plantcompress.formats.report import DataSummary, ModelResult
from plantcompress.recipe.schema import ToleranceSpec
from plantcompress.reporting.pairing import list_test_classes
from plantcompress.reporting.regression import compare_costs, compare_predictions

CLASS_COUNTS = [5, *[160] * 33]
DATA = DataSummary(classes=[f"class {index}" for index in range(34)], counts={"test": CLASS_COUNTS})
BASELINE_SIZE_BYTES = 100_000


def create_model_result(correct: BoolArray, size_bytes: int) -> ModelResult:
    return ModelResult(
        name="model",
        stage="train",
        file="",
        size_bytes=size_bytes,
        params=1,
        gflops=1,
        latency_ms=1,
        correct=encode_bitset(correct),
        accuracy=correct.mean(),
    )


def list_failed_checks(
    baseline_correct: BoolArray, correct: BoolArray, size_bytes: int = BASELINE_SIZE_BYTES
) -> list[str]:
    baseline_model = create_model_result(baseline_correct, BASELINE_SIZE_BYTES)
    model = create_model_result(correct, size_bytes)
    tolerances = ToleranceSpec()
    results = compare_costs(baseline_model, model, tolerances.max_size_increase)
    results += compare_predictions(
        model.name,
        baseline_correct=baseline_correct,
        correct=correct,
        class_names=list_test_classes(DATA),
        tolerances=tolerances,
    )
    return [result.check for result in results if not result.passed]


def simulate_correct(seed: int, accuracy: float = 0.985) -> BoolArray:
    return np.random.default_rng(seed).random(sum(CLASS_COUNTS)) < accuracy


def test_equally_accurate_models_pass():
    for seed in range(1, 100):
        assert list_failed_checks(simulate_correct(0), simulate_correct(seed)) == []


def test_two_point_accuracy_drop_fails():
    for seed in range(1, 100):
        assert "accuracy" in list_failed_checks(simulate_correct(0), simulate_correct(seed, accuracy=0.965))


@pytest.mark.parametrize(
    ("misclassified", "expected_failures"),
    [
        pytest.param(slice(0, 5), ["class recall"], id="all-of-a-small-class"),
        pytest.param(slice(5, 45), ["class recall"], id="quarter-of-a-large-class"),
        pytest.param(slice(0, 2), [], id="above-tolerance-but-not-significant"),
    ],
)
def test_class_recall_drop_fails_only_if_significant(misclassified, expected_failures):
    baseline_correct = simulate_correct(0, accuracy=1)
    correct = baseline_correct.copy()
    correct[misclassified] = False
    assert list_failed_checks(baseline_correct, correct) == expected_failures


@pytest.mark.parametrize(("size_bytes", "expected_failures"), [(101_000, []), (101_001, ["size_bytes"])])
def test_size_may_increase_by_one_percent(size_bytes, expected_failures):
    correct = simulate_correct(0)
    assert list_failed_checks(correct, correct, size_bytes) == expected_failures
