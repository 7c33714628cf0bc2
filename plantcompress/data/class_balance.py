"""What the recipe key `balance` means for the loss, for samples and for validation scores.

Every `labels` argument holds one class index for each image. Under `balance` "none", and on data that is
already balanced, every image has the same weight.
"""

import numpy as np
from numpy.typing import NDArray

from plantcompress.data.storage import IndexArray

# Data is imbalanced if its largest class has more than this multiple of the images of its smallest.
MAX_BALANCED_COUNT_RATIO = 1.5
# A class with fewer validation images has proportionally less weight, because its recall is mostly noise.
MIN_FULL_WEIGHT_COUNT = 5
# A network memorizes a class of few images, so its prior is discounted: by half at this image count.
HALF_DISCOUNT_COUNT = 20
MIN_DISCOUNT_FACTOR = 0.2


def should_balance(labels: IndexArray, balance: str) -> bool:
    """Return whether `balance` is "auto" and the classes that occur in `labels` are imbalanced."""
    _, counts = np.unique(labels, return_counts=True)
    return balance == "auto" and bool(counts.max() > MAX_BALANCED_COUNT_RATIO * counts.min())


def compute_class_prior(labels: IndexArray, class_count: int, balance: str) -> NDArray[np.float64] | None:
    """Return the prior of each of `class_count` classes for logit adjustment, or None if it is not needed.

    It is the class's frequency in the training `labels`, discounted for a small class. That widens the margin
    which the loss requires of its images, and so offsets their overfitting.
    """
    if not should_balance(labels, balance):
        return None
    image_counts = np.bincount(labels, minlength=class_count)
    # A class without images gets the largest prior, so that training suppresses its output.
    image_counts[image_counts == 0] = image_counts.max()
    discount_factors = np.maximum(image_counts / (image_counts + HALF_DISCOUNT_COUNT), MIN_DISCOUNT_FACTOR)
    effective_counts = image_counts * discount_factors
    return effective_counts / effective_counts.sum()


def compute_score_weights(labels: IndexArray, balance: str) -> NDArray[np.float64]:
    """Return the relative weight of each validation image, such that all classes have equal weight."""
    if not should_balance(labels, balance):
        return np.ones(len(labels))
    return 1 / np.maximum(np.bincount(labels)[labels], MIN_FULL_WEIGHT_COUNT)


def compute_balanced_accuracy(correct: NDArray[np.bool_], labels: IndexArray, balance: str) -> float:
    """Return the mean of `correct` under `compute_score_weights`: macro recall, or accuracy if unweighted."""
    return float(np.average(correct, weights=compute_score_weights(labels, balance)))


def compute_accuracy_drop(
    parent_correct: NDArray[np.bool_], correct: NDArray[np.bool_], labels: IndexArray, balance: str
) -> float:
    """Return the larger of the drops in accuracy and in balanced accuracy. `max_drop` bounds this value."""
    return max(
        compute_balanced_accuracy(parent_correct, labels, mode)
        - compute_balanced_accuracy(correct, labels, mode)
        for mode in ("none", balance)
    )


def sample_balanced_indices(labels: IndexArray, count: int) -> IndexArray:
    """Return up to `count` distinct indices, taking one from each class in turn. The seed is fixed."""
    shuffled_indices = np.random.default_rng(0).permutation(len(labels))
    shuffled_labels = labels[shuffled_indices]
    ranks_in_class = np.empty(len(labels), np.int64)
    for label in np.unique(labels):
        is_in_class = shuffled_labels == label
        ranks_in_class[is_in_class] = np.arange(is_in_class.sum())
    return shuffled_indices[np.argsort(ranks_in_class, kind="stable")[:count]]
