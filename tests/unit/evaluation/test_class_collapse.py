import numpy as np
import pytest

from plantcompress.evaluation.class_collapse import find_collapsed_classes

CLASSES = ["common", "rare"]


def find_rare_collapse(image_count, parent_count, child_count):
    """Return the collapses if the parent and the child get so many of the rare class's images correct."""
    labels = np.repeat([0, 1], [200, image_count])
    positions = np.arange(len(labels))
    return find_collapsed_classes(
        positions < 200 + parent_count, positions < 200 + child_count, labels, CLASSES
    )


@pytest.mark.parametrize(
    ("image_count", "parent_count", "child_count"), [(31, 29, 0), (5, 5, 0), (20, 18, 5)]
)
def test_lost_class_is_named_with_both_recalls(image_count, parent_count, child_count):
    (collapsed_class,) = find_rare_collapse(image_count, parent_count, child_count)
    assert collapsed_class.model_dump() == {
        "name": "rare",
        "parent_recall": parent_count / image_count,
        "recall": child_count / image_count,
        "image_count": image_count,
    }


@pytest.mark.parametrize(
    ("image_count", "parent_count", "child_count"),
    [
        pytest.param(4, 4, 0, id="too-few-images"),
        pytest.param(100, 30, 0, id="unknown-to-parent"),
        pytest.param(100, 95, 60, id="moderate-drop"),
    ],
)
def test_other_drops_are_not_collapses(image_count, parent_count, child_count):
    assert find_rare_collapse(image_count, parent_count, child_count) == []


@pytest.mark.parametrize("images_per_class", [2, 5, 8])
def test_independent_models_of_equal_recall_rarely_raise_an_alarm(images_per_class):
    class_count = 1000
    labels = np.repeat(np.arange(class_count), images_per_class)
    parent_correct, correct = np.random.default_rng(0).random((2, len(labels))) < 0.85
    classes = [str(label) for label in range(class_count)]
    assert len(find_collapsed_classes(parent_correct, correct, labels, classes)) <= 1
