"""What the `load` stage infers from predictions and images."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from plantcompress.data.model_classes import match_class_spelling
from plantcompress.stages.load_checks import find_permuted_classes, read_center_crop

LABELS = np.repeat(np.arange(8), 12)


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.permutations(range(8)))
def test_any_permutation_is_found_despite_errors(permutation):
    predicted = np.array(permutation)[LABELS]
    predicted[::6] = -1
    expected = {label: target for label, target in enumerate(permutation) if label != target}
    assert find_permuted_classes(LABELS, predicted) == expected


def test_random_or_constant_predictions_are_not_a_permutation():
    rng = np.random.default_rng(0)
    assert find_permuted_classes(LABELS, np.zeros_like(LABELS)) == {}
    assert not any(find_permuted_classes(LABELS, rng.integers(8, size=len(LABELS))) for _ in range(50))


def test_center_crop_excludes_the_border_of_a_wide_image(tmp_path):
    image = Image.new("RGB", (200, 100))
    image.paste((255, 255, 255), (70, 20, 130, 80))
    image.save(tmp_path / "image.png")
    assert read_center_crop(str(tmp_path / "image.png"), 16, crop_fraction=0.5).min() == 255
    assert read_center_crop(str(tmp_path / "image.png"), 16, crop_fraction=1).min() == 0


def test_class_names_take_the_spelling_of_the_data():
    assert match_class_spelling(["Leaf_Spot", "aphids", "rust"], ["leaf spot", "rust"]) == [
        "leaf spot",
        "aphids",
        "rust",
    ]
