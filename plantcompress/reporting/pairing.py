"""Match the test images of several runs, so that their models are compared image by image.

A run never scores its models' training images, so no run trained on an image that all of them score.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from plantcompress.data.storage import IndexArray
from plantcompress.formats.bitset import BoolArray, decode_bitset
from plantcompress.formats.image_ids import decode_image_ids
from plantcompress.formats.report import DataSummary, ModelResult

# Runs are comparable if they share this many test images, or this fraction of the first run's.
MIN_SHARED_COUNT = 30
MIN_SHARED_FRACTION = 0.5
MAX_LISTED_CLASSES = 10

ImageKey = tuple[str, int, int]
"""A test image's class, its identifier, and its rank among the identical images of that class."""


class IncomparableRunsError(Exception):
    """The runs' test images cannot be paired. The message is a clause that gives the cause."""


@dataclass(frozen=True)
class ScoredSubset:
    """The images at the sorted `indices` of the test split of `data`."""

    data: DataSummary
    indices: IndexArray

    @property
    def class_names(self) -> np.ndarray:
        """The class name of each image of this subset."""
        return list_test_classes(self.data)[self.indices]

    def read_correct(self, model: ModelResult) -> BoolArray:
        """Return whether `model`, of the run with `data`, classifies each image of this subset correctly."""
        return decode_bitset(model.correct, count_test_images(self.data))[self.indices]

    def get_complement(self) -> ScoredSubset:
        """Return the other test images of `data`."""
        return ScoredSubset(self.data, np.setdiff1d(np.arange(count_test_images(self.data)), self.indices))


def count_test_images(data: DataSummary) -> int:
    """Return the size of the test split."""
    return sum(data.counts.get("test", []))


def list_test_classes(data: DataSummary) -> np.ndarray:
    """Return the class name of each test image, in the order of `ModelResult.correct`."""
    return np.repeat(np.array(data.classes, object), data.counts.get("test", 0))


def find_shared_images(summaries: Sequence[DataSummary]) -> list[ScoredSubset]:
    """Return, for each run, its test images that all runs have with the same label, in the same order.

    Raises:
        IncomparableRunsError: Too few images are shared, or a report does not identify its images.
    """
    fingerprints = {data.test_fingerprint for data in summaries}
    if len(fingerprints) == 1 and all(fingerprints):
        return [ScoredSubset(data, np.arange(count_test_images(data))) for data in summaries]

    # Every run sorts its test images by class name and then by content, so the shared ones keep their order.
    key_lists = [_list_image_keys(data) for data in summaries]
    if all(keys == key_lists[0] for keys in key_lists):
        raise IncomparableRunsError("`test_fingerprint` contradicts `test_ids` in one of the reports")
    shared_keys = set.intersection(*map(set, key_lists))
    require_enough_images(len(shared_keys), len(key_lists[0]))
    return [
        ScoredSubset(data, np.flatnonzero([key in shared_keys for key in keys]))
        for data, keys in zip(summaries, key_lists, strict=True)
    ]


def require_enough_images(shared_count: int, first_run_count: int) -> None:
    """Raise `IncomparableRunsError` if a paired test on `shared_count` images would miss a large drop."""
    if shared_count < min(MIN_SHARED_COUNT, MIN_SHARED_FRACTION * first_run_count):
        raise IncomparableRunsError(
            f"only {shared_count:,} of {first_run_count:,} test images are shared with the same label"
        )


def describe_unshared_images(model: ModelResult, shared: ScoredSubset, known_classes: list[str]) -> list[str]:
    """Return phrases with the accuracy of `model` on new images of `known_classes`, and on new classes."""
    unshared = shared.get_complement()
    correct = unshared.read_correct(model)
    class_names = unshared.class_names
    new_classes = sorted(set(shared.data.classes) - set(known_classes))
    is_known = ~np.isin(class_names, new_classes)
    phrases = []
    if is_known.any():
        phrases.append(f"{is_known.sum():,} new test images: accuracy {correct[is_known].mean():.2%}")
    for name in new_classes[:MAX_LISTED_CLASSES]:
        class_correct = correct[class_names == name]
        recall = (
            f"recall {class_correct.mean():.2%} on {len(class_correct):,}" if len(class_correct) else "no"
        )
        phrases.append(f'new class "{name}": {recall} test images')
    if len(new_classes) > MAX_LISTED_CLASSES:
        phrases.append(f"{len(new_classes) - MAX_LISTED_CLASSES:,} more new classes")
    return phrases


def _list_image_keys(data: DataSummary) -> list[ImageKey]:
    try:
        image_ids = decode_image_ids(data.test_ids).tolist()
        images = list(zip(list_test_classes(data), image_ids, strict=True))
    except ValueError:
        images = []
    if not images:
        raise IncomparableRunsError(
            "the test sets differ, and a report does not list its images (`test_ids`)"
        )
    occurrences: Counter[tuple[str, int]] = Counter()
    keys = []
    for image in images:
        keys.append((*image, occurrences[image]))
        occurrences[image] += 1
    return keys
