"""Temperature scaling, the thresholds of `unsure`, and the metrics of calibration and selective prediction.

Unless stated otherwise, an array has one value for each of N images.
"""

import math

import numpy as np

from plantcompress.data.storage import IndexArray
from plantcompress.evaluation.statistics import compute_wilson_interval
from plantcompress.formats.bitset import BoolArray
from plantcompress.inference.session import OUTLIER_THRESHOLD, FloatArray

CALIBRATION_BIN_COUNT = 15
COVERAGE_POINT_COUNT = 20
STORED_DECIMALS = 4
MIN_TEMPERATURE = 0.05
MAX_TEMPERATURE = 1000
# A prediction with this calibrated confidence is never `unsure` for its confidence.
MAX_UNSURE_THRESHOLD = 0.9
# The fractions of the validation images that each criterion may reject. The sum leaves a margin for sampling
# noise, so that a model with `RELIABLE_ACCURACY` answers 85% of new images.
OUTLIER_REJECTION_FRACTION = 0.05
CONFIDENCE_REJECTION_FRACTION = 0.04
RELIABLE_ACCURACY = 0.9
# For each point of accuracy below `RELIABLE_ACCURACY`, a model may reject this many more points of images.
REJECTION_PER_ACCURACY_DEFICIT = 5


def fit_temperature(logits: FloatArray, labels: IndexArray) -> float:
    """Return the divisor of `logits` (N, classes) that best calibrates the confidence: temperature scaling.

    The loss is the binary cross-entropy of the top class being correct. Unlike the loss over all classes, it
    ignores the other classes' probabilities, which class balancing distorts. The targets assume half an image
    more of each outcome, as in Platt scaling; otherwise a set without errors drives the temperature to zero.
    """
    from scipy.optimize import minimize_scalar
    from scipy.special import logsumexp

    sorted_logits = np.sort(logits, axis=1)
    competing_logits = sorted_logits[:, :-1] - sorted_logits[:, -1:]
    prior = 0.5 / (len(labels) + 1)
    error_targets = np.where(logits.argmax(axis=1) == labels, prior, 1 - prior)

    def compute_cross_entropy(log_temperature: float) -> float:
        error_log_odds = logsumexp(competing_logits / math.exp(log_temperature), axis=1).astype(np.float64)
        return float(np.mean(np.logaddexp(0, error_log_odds) - error_targets * error_log_odds))

    bounds = (math.log(MIN_TEMPERATURE), math.log(MAX_TEMPERATURE))
    result = minimize_scalar(compute_cross_entropy, bounds=bounds, method="bounded", options={"xatol": 1e-3})
    return round(math.exp(result.x), STORED_DECIMALS)


def compute_upper_quantile(values: FloatArray, fraction: float) -> float:
    """Return the value that a new sample exceeds with probability `fraction` at most (a conformal quantile).

    If there are too few `values` for that guarantee, return their maximum.
    """
    rank = math.ceil((len(values) + 1) * (1 - fraction))
    return float(np.sort(values)[np.clip(rank, 1, len(values)) - 1])


def compute_unsure_threshold(confidence: FloatArray, correct: BoolArray) -> float:
    """Return the calibrated confidence below which a prediction is `unsure`.

    It is `MAX_UNSURE_THRESHOLD`, lowered until it rejects no more of the images than their accuracy allows.
    """
    _, max_accuracy = compute_wilson_interval(correct)
    accuracy_deficit = max(0, RELIABLE_ACCURACY - max_accuracy)
    max_rejection = CONFIDENCE_REJECTION_FRACTION + REJECTION_PER_ACCURACY_DEFICIT * accuracy_deficit
    threshold = MAX_UNSURE_THRESHOLD
    if max_rejection < 1:
        threshold = min(threshold, -compute_upper_quantile(-confidence, max_rejection))
    return math.floor(threshold * 10**STORED_DECIMALS) / 10**STORED_DECIMALS


def compute_reliability_bins(confidence: FloatArray, correct: BoolArray) -> list[tuple[float, float, int]]:
    """Return the mean confidence, the accuracy and the image count of each nonempty equal-width bin."""
    bin_indices = np.minimum(confidence * CALIBRATION_BIN_COUNT, CALIBRATION_BIN_COUNT - 1).astype(int)
    masks = [bin_indices == bin_index for bin_index in np.unique(bin_indices)]
    return [(float(confidence[mask].mean()), float(correct[mask].mean()), int(mask.sum())) for mask in masks]


def compute_calibration_error(confidence: FloatArray, correct: BoolArray) -> float:
    """Return the expected calibration error (ECE) over the bins of `compute_reliability_bins`."""
    bins = compute_reliability_bins(confidence, correct)
    total_error = sum(abs(mean_confidence - accuracy) * count for mean_confidence, accuracy, count in bins)
    return total_error / len(correct)


def compute_coverage_curve(
    confidence: FloatArray, outlier_scores: FloatArray, correct: BoolArray
) -> list[tuple[float, float]]:
    """Return (coverage, accuracy) at even steps, answering the most confident images first and outliers last.

    Every value of `unsure_below` selects a point of this curve.
    """
    order = np.lexsort((-confidence, outlier_scores > OUTLIER_THRESHOLD))
    accuracies = np.cumsum(correct[order]) / np.arange(1, len(correct) + 1)
    steps = np.arange(1, COVERAGE_POINT_COUNT + 1)
    counts = np.unique(np.ceil(steps * len(correct) / COVERAGE_POINT_COUNT).astype(int))
    return [(count / len(correct), float(accuracies[count - 1])) for count in counts.tolist()]
