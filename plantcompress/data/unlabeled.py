"""Images without labels: `data.unlabeled` and `data.negatives`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from plantcompress.cache import compute_digest
from plantcompress.console import log_status
from plantcompress.data.directories import scan_data_directory
from plantcompress.data.image_index import ImageIndex, index_images
from plantcompress.data.pixel_cache import hash_data_code
from plantcompress.data.splits import UNRECORDED
from plantcompress.data.storage import ImageSubset, IndexArray
from plantcompress.data.training_record import TrainingRecord, find_recorded_splits
from plantcompress.errors import InputError


@dataclass(frozen=True)
class UnlabeledDataset:
    """The images at `indices` of `image_index`, ordered by content digest."""

    image_index: ImageIndex
    indices: IndexArray

    @cached_property
    def cache_key(self) -> str:
        """A digest of everything that determines the pixels."""
        content_digest = self.image_index.hash_contents(self.indices)
        return compute_digest(content_digest, self.image_index.stored_image_size, hash_data_code())

    def with_image_size(self, image_size: int) -> UnlabeledDataset:
        """Return these images with the stored size for a model input of `image_size` pixels."""
        return replace(self, image_index=self.image_index.with_image_size(image_size))

    def get_images(self) -> ImageSubset:
        """Return the images at the stored size, with placeholder labels of 0 and no classes."""
        labels = np.zeros_like(self.indices)
        return ImageSubset(self.image_index.open_storage(), self.indices, labels, classes=[])


def open_unlabeled_dataset(
    directory: str, image_size: int, *, key: str, excluded: Sequence[TrainingRecord], excluded_name: str
) -> UnlabeledDataset:
    """Open the distinct readable images below `directory` that duplicate no image of `excluded`.

    Messages name the recipe `key` of `directory`, and call the images of `excluded` by `excluded_name`.
    """
    if not Path(directory).is_dir():
        raise InputError(f"{directory}: no such directory ({key}).")
    scan = scan_data_directory(Path(directory))
    if not scan.image_paths:
        raise InputError(f"{directory}: no images ({key}).")
    image_index = index_images(scan.image_paths, image_size)
    is_excluded = image_index.find_copies(find_recorded_splits(excluded, image_index) != UNRECORDED)
    indices = np.setdiff1d(image_index.get_readable_indices(), np.flatnonzero(is_excluded))
    _, first_occurrences = np.unique(image_index.digests[indices], return_index=True)
    indices = indices[first_occurrences]
    if len(indices) == 0:
        raise InputError(f"{directory}: no readable images other than duplicates of {excluded_name} ({key}).")
    skipped_count = len(scan.image_paths) + len(scan.skipped) - len(indices)
    if skipped_count:
        log_status(
            f"Skipped {skipped_count:,} files in {key}: not readable images, repeated, or duplicates of "
            f"{excluded_name}."
        )
    return UnlabeledDataset(image_index, indices)
