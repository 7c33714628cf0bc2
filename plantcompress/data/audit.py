"""Audit a dataset for unreadable files, duplicates and background bias, which distort its accuracy.

The field names of the dataclasses in this module are the keys of `plantcompress audit --json`.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from plantcompress.data.duplicates import THUMBNAIL_SIZE
from plantcompress.data.image_index import estimate_median_image_size, index_images
from plantcompress.data.pixel_cache import DigestArray
from plantcompress.data.samples import SPLITS, Sample
from plantcompress.data.sources import list_dataset
from plantcompress.data.splits import (
    EXCLUDED,
    TEST,
    TRAIN,
    VAL,
    find_groups_across_splits,
    split_indexed_samples,
)
from plantcompress.data.storage import IndexArray, MemmapArray
from plantcompress.recipe.schema import DataSpec

# Sample counts of the background classifier, for its training set and for its held-out set.
MIN_SAMPLE_COUNT = 20
MIN_SAMPLE_LIMIT = 1000
MAX_SAMPLE_LIMIT = 8000
MAX_SAMPLES_TIMES_CLASSES = 400_000
# Background bias is significant if the accuracy exceeds the majority-class accuracy by both margins.
MIN_ACCURACY_MARGIN = 0.15
MIN_STANDARD_ERRORS = 3
TREE_COUNT = 50
BORDER_WIDTH = 2
FEATURE_CHUNK_SIZE = 256


@dataclass(frozen=True, kw_only=True)
class DuplicateGroup:
    """Files that show the same image, with the label and split of each. `exact` means byte-identical."""

    paths: list[str]
    labels: list[str]
    splits: list[str]
    exact: bool
    across_splits: bool
    two_labels: bool


@dataclass(frozen=True, kw_only=True)
class BackgroundBias:
    """How well the border pixels alone predict the class.

    Attributes:
        accuracy: The held-out accuracy of a classifier of border pixels.
        chance: The held-out accuracy of always predicting the majority class.
        telling: Whether `accuracy` is significantly above `chance`.
    """

    accuracy: float
    chance: float
    telling: bool


@dataclass(frozen=True, kw_only=True)
class AuditReport:
    """The result of `audit_dataset`.

    Attributes:
        photos: The number of listed files.
        counts: The number of readable images, by class and split.
        unreadable: The decode error message of each unreadable file, by path.
        duplicates: The groups of exact or near-duplicates.
        background: None if there are too few images to measure it.
        groups_across_splits: The groups that have images in more than one predefined split.
        layout, tables, columns, fold, merged_labels, skipped: See `DatasetListing`.
    """

    photos: int
    counts: dict[str, dict[str, int]]
    unreadable: dict[str, str]
    duplicates: list[DuplicateGroup]
    background: BackgroundBias | None
    groups_across_splits: list[str]
    layout: str
    tables: list[str]
    columns: dict[str, str]
    fold: int | None
    merged_labels: dict[str, str]
    skipped: dict[str, str]


def audit_dataset(spec: DataSpec) -> AuditReport:
    """Audit the dataset of `spec`, with the splits that a run would use."""
    listing = list_dataset(spec)
    listing.log_summary()
    samples = listing.samples
    paths = [sample.path for sample in samples]
    # Decode at a run's image size, so that the run reuses the cache entry, unless that would upsample.
    native_size = max(estimate_median_image_size(paths), THUMBNAIL_SIZE)
    image_index = index_images(paths, min(spec.image_size, native_size))
    split_ids = split_indexed_samples(samples, image_index, spec.split_seed)
    canonical_indices = image_index.find_canonical_indices()
    is_canonical = canonical_indices == np.arange(len(samples))
    deduplicated_split_ids = np.where(is_canonical, split_ids, EXCLUDED)
    return AuditReport(
        photos=len(samples),
        counts=_count_samples(samples, split_ids),
        unreadable={paths[index]: message for index, message in image_index.decode_errors.items()},
        duplicates=_list_duplicate_groups(samples, split_ids, canonical_indices, image_index.digests),
        background=_measure_background_bias(image_index.open_storage(), samples, deduplicated_split_ids),
        groups_across_splits=find_groups_across_splits(samples),
        layout=listing.layout,
        tables=listing.tables,
        columns=listing.columns,
        fold=listing.fold,
        merged_labels=listing.merged_labels,
        skipped=listing.skipped,
    )


def _count_samples(samples: list[Sample], split_ids: IndexArray) -> dict[str, dict[str, int]]:
    labels = [sample.label for sample in samples]
    counts = Counter(zip(labels, split_ids.tolist(), strict=True))
    return {
        label: {split: counts[label, split_id] for split_id, split in enumerate(SPLITS)}
        for label in sorted(set(labels))
    }


def _list_duplicate_groups(
    samples: list[Sample], split_ids: IndexArray, canonical_indices: IndexArray, digests: DigestArray
) -> list[DuplicateGroup]:
    group_sizes = np.bincount(canonical_indices)[canonical_indices]
    indices_by_group = defaultdict(list)
    for index in np.flatnonzero(group_sizes > 1):
        indices_by_group[canonical_indices[index]].append(index)
    groups = []
    for indices in indices_by_group.values():
        labels = [samples[index].label for index in indices]
        splits = [str(SPLITS[split_ids[index]]) for index in indices]
        group = DuplicateGroup(
            paths=[samples[index].path for index in indices],
            labels=labels,
            splits=splits,
            exact=len(set(digests[indices])) == 1,
            across_splits=len(set(splits)) > 1,
            two_labels=len(set(labels)) > 1,
        )
        groups.append(group)
    return groups


def _measure_background_bias(
    storage: MemmapArray, samples: list[Sample], split_ids: IndexArray
) -> BackgroundBias | None:
    """Fit extremely randomized trees to the border pixels of train, and evaluate them on val and test."""
    from sklearn.ensemble import ExtraTreesClassifier

    classes, labels = np.unique([sample.label for sample in samples], return_inverse=True)
    # Each tree node stores one count per class, so memory grows with samples times classes.
    sample_limit = min(MAX_SAMPLE_LIMIT, max(MIN_SAMPLE_LIMIT, MAX_SAMPLES_TIMES_CLASSES // len(classes)))
    rng = np.random.default_rng(0)
    train_indices = rng.permutation(np.flatnonzero(split_ids == TRAIN))[:sample_limit]
    held_out_indices = rng.permutation(np.flatnonzero(np.isin(split_ids, (VAL, TEST))))[:sample_limit]
    if min(len(train_indices), len(held_out_indices)) < MIN_SAMPLE_COUNT:
        return None

    classifier = ExtraTreesClassifier(TREE_COUNT, min_samples_leaf=2, n_jobs=-1, random_state=0)
    classifier.fit(_extract_border_features(storage, train_indices), labels[train_indices])
    held_out_labels = labels[held_out_indices]
    accuracy = float(classifier.score(_extract_border_features(storage, held_out_indices), held_out_labels))
    majority_accuracy = float(np.bincount(held_out_labels).max() / len(held_out_labels))
    standard_error = (majority_accuracy * (1 - majority_accuracy) / len(held_out_labels)) ** 0.5
    margin = max(MIN_ACCURACY_MARGIN, MIN_STANDARD_ERRORS * standard_error)
    is_significant = accuracy > majority_accuracy + margin
    return BackgroundBias(accuracy=accuracy, chance=majority_accuracy, telling=is_significant)


def _extract_border_features(storage: MemmapArray, indices: IndexArray) -> NDArray[np.float32]:
    """Return color and texture statistics of the four borders of each image, as [len(indices), 48]."""
    feature_chunks = []
    for chunk in np.array_split(indices, len(indices) // FEATURE_CHUNK_SIZE + 1):
        images = storage.take(chunk)
        transposed = images.swapaxes(1, 2)
        top = images[:, :BORDER_WIDTH]
        bottom = images[:, -BORDER_WIDTH:]
        left = transposed[:, :BORDER_WIDTH]
        right = transposed[:, -BORDER_WIDTH:]
        # [image, border, BORDER_WIDTH, image_size, channel]
        borders = np.stack([top, bottom, left, right], axis=1).astype(np.float32)
        median_color = np.median(borders, axis=(2, 3))
        chroma = median_color - median_color.mean(axis=2, keepdims=True)
        standard_deviation = borders.std(axis=(2, 3))
        mean_gradient = np.abs(np.diff(borders, axis=3)).mean(axis=(2, 3))
        features = np.concatenate([median_color, chroma, standard_deviation, mean_gradient], axis=1)
        feature_chunks.append(features.reshape(len(chunk), -1))
    return np.concatenate(feature_chunks)
