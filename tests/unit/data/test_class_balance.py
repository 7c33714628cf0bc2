import numpy as np
import pytest

from plantcompress.data.class_balance import (
    compute_accuracy_drop,
    compute_balanced_accuracy,
    sample_balanced_indices,
)

LABELS = np.repeat([0, 1], [190, 10])


@pytest.mark.parametrize(("balance", "expected_score"), [("auto", 0.5), ("none", 0.95)])
def test_majority_predictor_scores_chance_unless_balance_is_none(balance, expected_score):
    assert compute_balanced_accuracy(LABELS == 0, LABELS, balance) == pytest.approx(expected_score)


def test_score_of_nearly_balanced_data_is_the_accuracy():
    labels = np.repeat([0, 1], [60, 40])
    assert compute_balanced_accuracy(labels == 0, labels, "auto") == 0.6


def test_class_with_one_image_has_a_fifth_of_the_weight():
    labels = np.repeat([0, 1], [50, 1])
    assert compute_balanced_accuracy(labels == 0, labels, "auto") == pytest.approx(1 / 1.2)


def test_drop_is_the_larger_of_the_plain_and_the_balanced_drop():
    parent_correct = np.ones(200, bool)
    assert compute_accuracy_drop(parent_correct, LABELS == 0, LABELS, "auto") == pytest.approx(0.5)
    assert compute_accuracy_drop(parent_correct, LABELS == 1, LABELS, "auto") == pytest.approx(0.95)
    assert compute_accuracy_drop(parent_correct, LABELS == 0, LABELS, "none") == pytest.approx(0.05)


def test_balanced_sample_has_every_rare_image_and_equal_counts_of_the_rest():
    labels = np.repeat([0, 1, 2], [1000, 300, 4])
    indices = sample_balanced_indices(labels, 44)
    assert len(set(indices)) == 44
    assert np.bincount(labels[indices]).tolist() == [20, 20, 4]
