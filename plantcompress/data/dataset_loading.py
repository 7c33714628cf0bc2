"""Open a `Dataset` from a `DataSpec`: list, decode, deduplicate, split and validate its images."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from plantcompress.console import log_status, log_warning
from plantcompress.data.class_map import apply_class_map
from plantcompress.data.dataset import Dataset
from plantcompress.data.image_index import ImageIndex, index_images
from plantcompress.data.listing import DatasetListing
from plantcompress.data.samples import SPLITS, Sample, normalize_label
from plantcompress.data.sources import BUILTIN_CREDITS, list_dataset, list_samples
from plantcompress.data.splits import (
    EXCLUDED,
    TEST,
    TRAIN,
    VAL,
    find_groups_across_splits,
    split_indexed_samples,
    split_without_duplicates,
)
from plantcompress.data.storage import IndexArray
from plantcompress.data.training_record import (
    TrainingRecord,
    create_record,
    find_recorded_splits,
)
from plantcompress.data.unlabeled import UnlabeledDataset, open_unlabeled_dataset
from plantcompress.errors import InputError, suggest_match
from plantcompress.recipe.schema import DataSpec

MAX_UNREADABLE_FRACTION = 0.05
MAX_REPORTED_DECODE_ERRORS = 3


def open_dataset(spec: DataSpec, image_size: int, records: Sequence[TrainingRecord] = ()) -> Dataset:
    """Open the dataset of `spec` for training at input sizes of up to `image_size` pixels.

    `records` are those of the models that training starts from. Their images keep their recorded splits
    unless the data defines others, and no training image of theirs is in val or test.
    """
    dataset = _split_dataset(_list_and_log(spec), spec, image_size, records)
    _validate_splits(dataset, spec)
    return replace(
        dataset,
        unlabeled=_open_unlabeled(dataset, spec, image_size),
        negatives=_open_negatives(dataset, spec, image_size),
    )


def open_test_set(
    spec: DataSpec, image_size: int, class_map: str | None = None, records: Sequence[TrainingRecord] = ()
) -> Dataset:
    """Open a dataset for evaluation only: the predefined test split of `spec`, or else all its samples.

    `class_map` is a CSV file for `apply_class_map`. The training images of `records` are excluded.
    """
    listing = _list_and_log(spec)
    samples = _select_test_samples(listing.samples)
    if class_map:
        samples = apply_class_map(samples, Path(class_map), {sample.label for sample in listing.samples})
    return _open_test_samples(replace(listing, samples=samples), spec, image_size, records)


def open_evaluation_set(spec: DataSpec, image_size: int, records: Sequence[TrainingRecord]) -> Dataset:
    """Open the test split that `open_dataset` gives, without requiring the other splits."""
    listing = _list_and_log(spec)
    test_samples = [sample for sample in listing.samples if sample.split == "test"]
    if test_samples:
        _warn_of_groups_across_splits(listing.samples)
        return _open_test_samples(replace(listing, samples=test_samples), spec, image_size, records)
    log_status(
        "The data has no test split, so it is split as in `run`. To evaluate all images, put them in test/."
    )
    dataset = _split_dataset(listing, spec, image_size, records)
    _require_test_images(dataset, spec)
    return dataset


def _list_and_log(spec: DataSpec) -> DatasetListing:
    listing = list_dataset(spec)
    listing.log_summary()
    return listing


def _select_test_samples(samples: list[Sample]) -> list[Sample]:
    return [sample for sample in samples if sample.split == "test"] or samples


def _split_dataset(
    listing: DatasetListing, spec: DataSpec, image_size: int, records: Sequence[TrainingRecord]
) -> Dataset:
    samples = listing.samples
    _warn_of_groups_across_splits(samples)
    image_index = _index_samples(samples, image_size, spec)
    recorded_splits = find_recorded_splits(records, image_index)
    split_samples = split_indexed_samples if spec.keep_duplicates else split_without_duplicates
    split_ids = split_samples(samples, image_index, spec.split_seed, recorded_splits)
    duplicate_count = int((split_ids == EXCLUDED).sum()) - len(image_index.decode_errors)
    dataset = _create_dataset(listing, image_index, split_ids, recorded_splits, spec)
    return replace(dataset, excluded_duplicate_count=duplicate_count)


def _open_test_samples(
    listing: DatasetListing, spec: DataSpec, image_size: int, records: Sequence[TrainingRecord]
) -> Dataset:
    """Return a dataset with only a test split: the samples of `listing` that no record has in train."""
    image_index = _index_samples(listing.samples, image_size, spec)
    split_ids = np.full(len(listing.samples), EXCLUDED)
    split_ids[image_index.get_readable_indices()] = TEST
    dataset = _create_dataset(
        listing, image_index, split_ids, find_recorded_splits(records, image_index), spec
    )
    _require_test_images(dataset, spec)
    return replace(dataset, split_indices={"test": dataset.split_indices["test"]})


def _open_unlabeled(dataset: Dataset, spec: DataSpec, image_size: int) -> UnlabeledDataset | None:
    if not spec.unlabeled:
        return None
    held_out_indices = np.concatenate([dataset.split_indices[split] for split in SPLITS[VAL:]])
    held_out = [create_record(dataset.image_index, held_out_indices, TEST)]
    for extra_test in spec.extra_tests.values():
        samples = _select_test_samples(list_samples(DataSpec(path=extra_test.path)))
        image_index = index_images([sample.path for sample in samples], image_size)
        held_out.append(create_record(image_index, image_index.get_readable_indices(), TEST))
    return open_unlabeled_dataset(
        spec.unlabeled,
        image_size,
        key="data.unlabeled",
        excluded=held_out,
        excluded_name="val or test images",
    )


def _open_negatives(dataset: Dataset, spec: DataSpec, image_size: int) -> UnlabeledDataset | None:
    if not spec.negatives:
        return None
    labeled = [dataset.create_training_record()]
    return open_unlabeled_dataset(
        spec.negatives, image_size, key="data.negatives", excluded=labeled, excluded_name="labeled images"
    )


def _warn_of_groups_across_splits(samples: list[Sample]) -> None:
    groups = find_groups_across_splits(samples)
    if groups:
        log_warning(
            f'{len(groups):,} groups, such as "{groups[0]}", cross the splits that the data defines, so test '
            "accuracy may be too high. Put each group in one split, or remove the splits."
        )


def _index_samples(samples: list[Sample], image_size: int, spec: DataSpec) -> ImageIndex:
    """Index the images of `samples`. Raise `InputError` if too many, or a whole class, are unreadable."""
    image_index = index_images([sample.path for sample in samples], image_size)
    decode_errors = image_index.decode_errors
    class_counts = Counter(sample.label for sample in samples)
    error_counts = Counter(samples[index].label for index in decode_errors)
    unreadable_classes = [label for label, count in class_counts.items() if error_counts[label] == count]
    if unreadable_classes:
        reason = f'including every image of class "{unreadable_classes[0]}"'
    elif len(decode_errors) > MAX_UNREADABLE_FRACTION * len(samples):
        reason = f"which exceeds the limit of {MAX_UNREADABLE_FRACTION:.0%}"
    else:
        return image_index
    examples = [f"{samples[index].path} ({message})" for index, message in decode_errors.items()]
    raise InputError(
        f"{spec.path}: {len(decode_errors)} of {len(samples)} images are unreadable, {reason}: "
        f"{'; '.join(examples[:MAX_REPORTED_DECODE_ERRORS])}. "
        "Replace or remove them; `plantcompress audit` lists them all."
    )


def _create_dataset(
    listing: DatasetListing,
    image_index: ImageIndex,
    split_ids: IndexArray,
    recorded_splits: IndexArray,
    spec: DataSpec,
) -> Dataset:
    """Return the dataset of `split_ids`, without the val and test images whose recorded split is train."""
    is_leaked = (split_ids > TRAIN) & image_index.find_copies(recorded_splits == TRAIN)
    leaked_count = int(is_leaked.sum())
    if leaked_count:
        log_warning(
            f"{spec.path}: {leaked_count:,} images are not scored, since they are training images of a model "
            "or copies of them."
        )
    classes = sorted({sample.label for sample in listing.samples})
    class_to_index = {name: index for index, name in enumerate(classes)}
    labels = np.array([class_to_index[sample.label] for sample in listing.samples])
    order = np.lexsort((image_index.digests, labels))
    ordered_split_ids = np.where(is_leaked, EXCLUDED, split_ids)[order]
    source = str(spec.path)
    return Dataset(
        listing=listing,
        image_index=image_index,
        classes=classes,
        labels=labels,
        split_indices={split: order[ordered_split_ids == split_id] for split_id, split in enumerate(SPLITS)},
        name=normalize_label(Path(source).name),
        credit=BUILTIN_CREDITS.get(source, spec.credit),
        excluded_trained_count=leaked_count,
    )


def _require_test_images(dataset: Dataset, spec: DataSpec) -> None:
    if len(dataset.split_indices["test"]) == 0:
        raise InputError(
            f"{spec.path}: no test images. Training images of the model and their copies are never scored. "
            "Put other images in test/."
        )


def _validate_splits(dataset: Dataset, spec: DataSpec) -> None:
    """Raise `InputError` unless there are two classes, each with training images, and no split is empty."""
    if len(dataset.classes) < 2:
        raise InputError(f'{spec.path}: only one class, "{dataset.classes[0]}". At least 2 are required.')
    train_labels = np.unique(dataset.labels[dataset.split_indices["train"]])
    train_classes = [dataset.classes[label] for label in train_labels]
    missing_classes = set(dataset.classes) - set(train_classes)
    if missing_classes:
        name = min(missing_classes)
        suggestion = suggest_match(name, train_classes)
        train_samples = [sample for sample in dataset.listing.samples if sample.split == "train"]
        if dataset.excluded_duplicate_count and any(sample.label == name for sample in train_samples):
            hint = (
                "All of them are duplicates of validation or test images; "
                "set data.keep_duplicates: true to keep them."
            )
        elif suggestion.endswith("?"):
            hint = suggestion
        else:
            hint = "Add training images, or exclude the class with data.classes."
        raise InputError(f'{spec.path}: class "{name}" has no training images. {hint}')
    for split, indices in dataset.split_indices.items():
        if len(indices) == 0:
            raise InputError(
                f"{spec.path}: the {split} split is empty. Each class requires at least 3 images or groups, "
                "and val and test exclude the training images of a loaded model."
            )
