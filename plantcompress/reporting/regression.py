"""Check a model's cost, accuracy, class recall and latency against those of a baseline model."""

from pathlib import Path

import numpy as np

from plantcompress.evaluation.statistics import SIGNIFICANCE_LEVEL, compute_mcnemar_p_value
from plantcompress.formats.bitset import BoolArray
from plantcompress.formats.report import ModelResult
from plantcompress.recipe.schema import ToleranceSpec
from plantcompress.reporting.checks import BUDGETS, EPSILON, Budget, CheckResult
from plantcompress.reporting.number_formats import format_percent

BENCHMARK_SESSION_COUNT = 5
BENCHMARK_ROUNDS_PER_SESSION = 12


def compare_costs(baseline_model: ModelResult, model: ModelResult, max_increase: float) -> list[CheckResult]:
    """Check the relative increase of size, GFLOPs and, if both models have it, RAM."""
    budgets = [BUDGETS["max_size"], BUDGETS["max_gflops"]]
    if baseline_model.ram_bytes is not None and model.ram_bytes is not None:
        budgets.append(BUDGETS["max_ram"])
    return [_check_increase(baseline_model, model, budget, max_increase) for budget in budgets]


def compare_predictions(
    model_name: str,
    *,
    baseline_correct: BoolArray,
    correct: BoolArray,
    class_names: np.ndarray,
    tolerances: ToleranceSpec,
) -> list[CheckResult]:
    """Check accuracy and class recall. A drop fails only if it is also significant.

    The three arrays have shape (N,), for the same N images in the same order.
    """
    accuracy_outcome = _evaluate_accuracy_drop(
        baseline_correct, correct, tolerances.max_accuracy_drop, SIGNIFICANCE_LEVEL
    )
    recall_outcome = _evaluate_class_recall_drops(
        baseline_correct, correct, class_names, tolerances.max_class_drop
    )
    return [
        CheckResult(model_name, "accuracy", *accuracy_outcome),
        CheckResult(model_name, "class recall", *recall_outcome),
    ]


def check_slowdown(model_name: str, latency_ratio: float, max_slowdown: float) -> CheckResult:
    """Check `latency_ratio` against the relative increase `max_slowdown`."""
    max_ratio = 1 + max_slowdown
    detail = f"{latency_ratio:.2f}x the baseline's latency, with {max_ratio:.2f}x allowed"
    return CheckResult(model_name, "slowdown", passed=latency_ratio <= max_ratio, detail=detail)


def measure_latency_ratio(baseline_file: Path, model_file: Path) -> float:
    """Return the median, over interleaved rounds, of the model's latency divided by the baseline's."""
    # Imported here so that only a latency comparison loads ONNX Runtime.
    from plantcompress.evaluation.benchmark import benchmark_interleaved
    from plantcompress.inference.onnxruntime_session import OnnxRuntimeSession

    ratios: list[float] = []
    # A session's memory layout biases its latency, so the rounds are spread over several new sessions.
    for _ in range(BENCHMARK_SESSION_COUNT):
        sessions = [OnnxRuntimeSession(baseline_file), OnnxRuntimeSession(model_file)]
        baseline_stats, model_stats = benchmark_interleaved(sessions, BENCHMARK_ROUNDS_PER_SESSION)
        ratios += np.divide(model_stats.rounds_ms, baseline_stats.rounds_ms).tolist()
    return float(np.median(ratios))


def _check_increase(
    baseline_model: ModelResult, model: ModelResult, budget: Budget, max_increase: float
) -> CheckResult:
    """Check the relative increase of `budget.metric`. Any increase from zero counts as 100%."""
    baseline_value = getattr(baseline_model, budget.metric)
    value = getattr(model, budget.metric)
    if baseline_value:
        increase = value / baseline_value - 1
    elif value > 0:
        increase = 1.0
    else:
        increase = 0.0
    detail = (
        f"{budget.format_value(baseline_value)} to {budget.format_value(value)}: "
        f"{increase:+.1%}, with {max_increase:.1%} allowed"
    )
    return CheckResult(model.name, budget.metric, passed=increase <= max_increase + EPSILON, detail=detail)


def _evaluate_accuracy_drop(
    baseline_correct: BoolArray, correct: BoolArray, max_drop: float, significance_level: float
) -> tuple[bool, str]:
    """Return whether the drop passes, and its description. Both arrays have shape (N,), one bit an image.

    A drop fails if it exceeds `max_drop` and McNemar's one-sided test is significant.
    """
    baseline_accuracy = float(baseline_correct.mean())
    accuracy = float(correct.mean())
    drop = baseline_accuracy - accuracy
    p_value = compute_mcnemar_p_value(baseline_correct, correct)
    # A class of five images cannot reach a Bonferroni-corrected level, so a recall of zero is tested
    # at the uncorrected level.
    has_collapsed = not correct.any() and p_value < SIGNIFICANCE_LEVEL
    is_significant = p_value < significance_level or has_collapsed
    passed = drop <= max_drop + EPSILON or not is_significant
    detail = (
        f"{format_percent(baseline_accuracy)} to {format_percent(accuracy)}: {-100 * drop:+z.2f} points, "
        f"with a drop of {100 * max_drop:g}% allowed (McNemar's p = {p_value:.2g})"
    )
    return passed, detail


def _evaluate_class_recall_drops(
    baseline_correct: BoolArray, correct: BoolArray, class_names: np.ndarray, max_drop: float
) -> tuple[bool, str]:
    """Apply `_evaluate_accuracy_drop` to each class, with a Bonferroni correction for the class count."""
    classes, labels, class_counts = np.unique(class_names, return_inverse=True, return_counts=True)
    baseline_correct_counts = np.bincount(labels[baseline_correct], minlength=len(classes))
    correct_counts = np.bincount(labels[correct], minlength=len(classes))

    failure_details = []
    for label in np.flatnonzero(baseline_correct_counts - correct_counts > max_drop * class_counts):
        mask = labels == label
        passed, detail = _evaluate_accuracy_drop(
            baseline_correct[mask], correct[mask], max_drop, SIGNIFICANCE_LEVEL / len(classes)
        )
        if not passed:
            failure_details.append(f'"{classes[label]}": {detail}')
    if failure_details:
        return False, "; ".join(failure_details)
    return True, f"none of {len(classes)} classes has a significant drop above `max_class_drop`"
