"""Confidence intervals, McNemar's test and the Pareto front."""

import numpy as np
import pytest
from scipy.stats import binomtest

from plantcompress.evaluation.statistics import (
    compute_mcnemar_p_value,
    compute_wilson_interval,
    find_pareto_front,
)
from plantcompress.formats.report import ModelResult

BASELINE_CORRECT = np.random.default_rng(1).random(5000) < 0.7
CANDIDATE_CORRECT = np.random.default_rng(2).random(5000) < 0.69


def create_model_result(name: str, accuracy: float, size_bytes: int) -> ModelResult:
    return ModelResult(
        name=name,
        stage="train",
        file="",
        accuracy=accuracy,
        size_bytes=size_bytes,
        params=1,
        gflops=1,
        latency_ms=1,
    )


def test_mcnemar_p_value_matches_scipy():
    regression_count = int((BASELINE_CORRECT & ~CANDIDATE_CORRECT).sum())
    discordant_count = int((BASELINE_CORRECT != CANDIDATE_CORRECT).sum())
    expected = binomtest(regression_count, discordant_count, alternative="greater").pvalue
    assert compute_mcnemar_p_value(BASELINE_CORRECT, CANDIDATE_CORRECT) == pytest.approx(expected)


def test_wilson_interval_matches_scipy():
    expected = binomtest(int(BASELINE_CORRECT.sum()), len(BASELINE_CORRECT)).proportion_ci(method="wilson")
    assert compute_wilson_interval(BASELINE_CORRECT) == pytest.approx(expected)


def test_pareto_front_excludes_only_dominated_models():
    models = [
        create_model_result("large", accuracy=0.9, size_bytes=900),
        create_model_result("small", accuracy=0.8, size_bytes=100),
        create_model_result("dominated", accuracy=0.8, size_bytes=200),
    ]
    assert [model.name for model in find_pareto_front(models)] == ["large", "small"]
