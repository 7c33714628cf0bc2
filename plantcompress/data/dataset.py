"""A labeled dataset with its splits, readable at any image size."""

import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from plantcompress.cache import compute_digest
from plantcompress.data.image_index import ImageIndex
from plantcompress.data.listing import DatasetListing, find_data_root, relativize_paths
from plantcompress.data.pixel_cache import hash_data_code
from plantcompress.data.samples import SPLITS, Split, normalize_label
from plantcompress.data.sources import SYNTHETIC_CREDIT
from plantcompress.data.splits import (
    TRAIN,
    find_groups_across_splits,
)
from plantcompress.data.storage import ImageSubset, IndexArray, MemmapArray
from plantcompress.data.training_record import (
    TrainingRecord,
    create_record,
    merge_records,
)
from plantcompress.data.unlabeled import UnlabeledDataset
from plantcompress.formats.image_ids import encode_image_ids
from plantcompress.formats.report import DataSummary


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """Labeled images and their splits.

    Attributes:
        listing: The samples, and how they were found.
        image_index: The file of every sample, including those that are in no split.
        classes: The sorted class names.
        labels: An index into `classes` for each file of `image_index`.
        split_indices: The files of each split, sorted by class and content digest, so that results do not
            depend on the names or the order of the files.
        name: The last component of `data.path`.
        credit: The authors and license of the images.
        excluded_duplicate_count: The number of images excluded as duplicates of val or test images.
        excluded_trained_count: The number of val and test images excluded because a model trained on them.
        unlabeled: The images of `data.unlabeled`.
        negatives: The images of `data.negatives`.
    """

    listing: DatasetListing
    image_index: ImageIndex
    classes: list[str]
    labels: IndexArray
    split_indices: dict[Split, IndexArray]
    name: str
    credit: str | None = None
    excluded_duplicate_count: int = 0
    excluded_trained_count: int = 0
    unlabeled: UnlabeledDataset | None = None
    negatives: UnlabeledDataset | None = None
    # The open pixel arrays by split (None for all files) and image size. `with_image_size` shares them.
    _storages: dict[tuple[Split | None, int], MemmapArray] = field(default_factory=dict)

    def compute_fingerprint(self, split: Split) -> str:
        """Return a digest of the file contents and labels of `split`. Reports and models store it."""
        indices = self.split_indices[split]
        labels, counts = np.unique(self.labels[indices], return_counts=True)
        class_names = [self.classes[label] for label in labels]
        return compute_digest(self.image_index.hash_contents(indices), class_names, counts.tolist())

    @cached_property
    def splits_fingerprint(self) -> str:
        """A digest of all splits, which is independent of the image size and the code version."""
        return compute_digest([self.compute_fingerprint(split) for split in self.split_indices])

    @cached_property
    def cache_key(self) -> str:
        """A digest of everything that determines the labeled pixels."""
        return compute_digest(self.splits_fingerprint, self.image_index.stored_image_size, hash_data_code())

    @cached_property
    def root(self) -> Path:
        """The directory that stored paths are relative to."""
        return find_data_root(self.listing)

    def with_image_size(self, image_size: int) -> Dataset:
        """Return the same splits, with the pixels and cache keys for inputs of up to `image_size` pixels."""
        return replace(
            self,
            image_index=self.image_index.with_image_size(image_size),
            unlabeled=self.unlabeled and self.unlabeled.with_image_size(image_size),
            negatives=self.negatives and self.negatives.with_image_size(image_size),
        )

    def list_paths(self, split: Split) -> list[str]:
        """Return the file of each image of `split`, in the order of `get_eval_images`."""
        return [self.image_index.paths[index] for index in self.split_indices[split]]

    def list_relative_paths(self, split: Split) -> list[str]:
        """Return `list_paths(split)` as POSIX paths relative to `root`."""
        return relativize_paths(self.list_paths(split), self.root)

    def get_train_images(self) -> ImageSubset:
        """Return the train split at the stored size, which includes the headroom for random crops."""
        return self._get_stored_images("train")

    def get_eval_images(self, split: Split, image_size: int) -> ImageSubset:
        """Return `split` at `image_size` pixels, resized directly from the files as `predict` does."""
        if image_size == self.image_index.stored_image_size:
            return self._get_stored_images(split)
        indices = self.split_indices[split]
        if (split, image_size) not in self._storages:
            self._storages[split, image_size] = self.image_index.open_resized_storage(indices, image_size)
        storage = self._storages[split, image_size]
        return ImageSubset(storage, np.arange(len(indices)), self.labels[indices], self.classes)

    def create_training_record(self) -> TrainingRecord:
        """Return the record of a model that was trained on this dataset's labeled images."""
        records = [
            create_record(self.image_index, indices, SPLITS.index(split))
            for split, indices in self.split_indices.items()
        ]
        # With `keep_duplicates`, a val or test image may be a copy of a training image.
        is_train = np.isin(np.arange(len(self.labels)), self.split_indices["train"])
        copy_indices = np.flatnonzero(self.image_index.find_copies(is_train) & ~is_train)
        return merge_records([*records, create_record(self.image_index, copy_indices, TRAIN)])

    def summarize(self) -> DataSummary:
        """Return the description of this dataset that a report stores."""
        counts = {
            str(split): np.bincount(self.labels[indices], minlength=len(self.classes)).tolist()
            for split, indices in self.split_indices.items()
        }
        unreadable = []
        for index, message in self.image_index.decode_errors.items():
            path = self.image_index.paths[index]
            short_path = normalize_label("/".join(Path(os.path.relpath(path, self.root)).parts[-2:]))
            unreadable.append(f"{short_path}: {message.replace(path, short_path)}")
        return DataSummary(
            name=self.name,
            credit=self.credit,
            synthetic=self.credit == SYNTHETIC_CREDIT,
            layout=self.listing.layout,
            columns=self.listing.columns,
            fold=self.listing.fold,
            merged_labels=self.listing.merged_labels,
            classes=self.classes,
            counts=counts,
            fingerprint=self.splits_fingerprint,
            test_fingerprint=self.compute_fingerprint("test"),
            test_ids=encode_image_ids(self.image_index.get_image_ids(self.split_indices["test"])),
            unlabeled=len(self.unlabeled.indices) if self.unlabeled else 0,
            negatives=len(self.negatives.indices) if self.negatives else 0,
            duplicates_left_out=self.excluded_duplicate_count,
            trained_on_left_out=self.excluded_trained_count,
            groups_across_splits=len(find_groups_across_splits(self.listing.samples)),
            unreadable=unreadable,
            skipped=self.listing.count_skip_reasons(),
        )

    def _get_stored_images(self, split: Split) -> ImageSubset:
        key = (None, self.image_index.stored_image_size)
        if key not in self._storages:
            self._storages[key] = self.image_index.open_storage()
        indices = self.split_indices[split]
        return ImageSubset(self._storages[key], indices, self.labels[indices], self.classes)
