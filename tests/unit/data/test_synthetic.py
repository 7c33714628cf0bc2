"""The built-in synthetic datasets."""

from collections import Counter

from plantcompress.data import synthetic
from plantcompress.data.sources import list_samples
from plantcompress.recipe.schema import DataSpec


def test_field_dataset_defines_balanced_splits(isolated_cache, monkeypatch):
    monkeypatch.setattr(synthetic, "FIELD_IMAGES_PER_CLASS", {"train": 3, "val": 1, "test": 2})
    samples = list_samples(DataSpec(path="synthetic-field"))
    assert Counter((sample.split, sample.label) for sample in samples) == {
        (split, class_name): image_count
        for split, image_count in synthetic.FIELD_IMAGES_PER_CLASS.items()
        for class_name in synthetic.FIELD_LESION_STYLES
    }
