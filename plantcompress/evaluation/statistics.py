"""Confidence intervals, paired significance tests and the Pareto front."""

import math

import numpy as np

from plantcompress.formats.bitset import BoolArray
from plantcompress.formats.report import Interval, ModelResult

SIGNIFICANCE_LEVEL = 0.05
Z_SCORE_95 = 1.959964
COST_METRICS = ("size_bytes", "gflops", "latency_ms")


def compute_wilson_interval(correct: BoolArray) -> Interval:
    """Return the 95% Wilson score interval of the accuracy. `correct` has one value per image."""
    count = len(correct)
    accuracy = float(correct.mean())
    z_squared = Z_SCORE_95 * Z_SCORE_95
    center = accuracy + z_squared / (2 * count)
    margin = Z_SCORE_95 * math.sqrt(accuracy * (1 - accuracy) / count + z_squared / (4 * count * count))
    denominator = 1 + z_squared / count
    lower_bound = max(0.0, (center - margin) / denominator)
    upper_bound = min(1.0, (center + margin) / denominator)
    return lower_bound, upper_bound


def compute_mcnemar_p_value(baseline_correct: BoolArray, candidate_correct: BoolArray) -> float:
    """Return the p-value of McNemar's exact one-sided test that the candidate is less accurate.

    Both arrays have one value per image, for the same images in the same order.
    """
    from scipy.special import bdtr

    regression_count = int((baseline_correct & ~candidate_correct).sum())
    improvement_count = int((candidate_correct & ~baseline_correct).sum())
    return float(bdtr(improvement_count, regression_count + improvement_count, 0.5))


def compute_two_sided_p_value(first_correct: BoolArray, second_correct: BoolArray) -> float:
    """Return the p-value of McNemar's exact two-sided test that two models differ in accuracy."""
    one_sided_p_value = min(
        compute_mcnemar_p_value(first_correct, second_correct),
        compute_mcnemar_p_value(second_correct, first_correct),
    )
    return min(1, 2 * one_sided_p_value)


def find_pareto_front(
    models: list[ModelResult], cost_metrics: tuple[str, ...] = COST_METRICS
) -> list[ModelResult]:
    """Return the `models` that no other model dominates in accuracy and the `cost_metrics` fields."""
    objectives = np.array([_get_objectives(model, cost_metrics) for model in models])
    front = []
    for model, model_objectives in zip(models, objectives, strict=True):
        is_no_worse = (objectives <= model_objectives).all(axis=1)
        is_better = (objectives < model_objectives).any(axis=1)
        if not (is_no_worse & is_better).any():
            front.append(model)
    return front


def _get_objectives(model: ModelResult, cost_metrics: tuple[str, ...]) -> list[float]:
    """Return the values to minimize: the negated accuracy, then each cost."""
    accuracy = model.accuracy or 0
    costs = [getattr(model, metric) for metric in cost_metrics]
    return [-accuracy, *costs]


def compute_chance_recall(class_count: int) -> float:
    """Return the macro recall of guessing. A split with one class counts as two."""
    return 1 / max(class_count, 2)


def is_near_chance(macro_recall: float, class_count: int) -> bool:
    chance = compute_chance_recall(class_count)
    return macro_recall < min(2 * chance + 0.05, chance + 0.15)
