"""Detect the classes that a model lost and its parent knew."""

import numpy as np

from plantcompress.data.storage import IndexArray
from plantcompress.evaluation.statistics import compute_mcnemar_p_value
from plantcompress.formats.bitset import BoolArray
from plantcompress.formats.report import CollapsedClass

MIN_PARENT_RECALL = 0.5
# A collapse leaves at most this fraction of the parent's recall.
MAX_RETAINED_FRACTION = 1 / 3
# At this level, a collapse needs at least 5 lost images.
MAX_P_VALUE = 0.05


def find_collapsed_classes(
    parent_correct: BoolArray, correct: BoolArray, labels: IndexArray, classes: list[str]
) -> list[CollapsedClass]:
    """Return the classes whose recall collapsed by more than chance explains (one-sided McNemar's test).

    The three arrays have one element for each held-out image, and `labels` indexes `classes`.
    """
    collapsed_classes = []
    for label in np.unique(labels):
        is_in_class = labels == label
        parent_recall = parent_correct[is_in_class].mean()
        recall = correct[is_in_class].mean()
        if parent_recall < MIN_PARENT_RECALL or recall > MAX_RETAINED_FRACTION * parent_recall:
            continue
        if compute_mcnemar_p_value(parent_correct[is_in_class], correct[is_in_class]) <= MAX_P_VALUE:
            collapsed_classes.append(
                CollapsedClass(
                    name=classes[label],
                    parent_recall=parent_recall,
                    recall=recall,
                    image_count=is_in_class.sum(),
                )
            )
    return collapsed_classes
