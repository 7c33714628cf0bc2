"""The record of the images that a model has seen, which keeps its training images out of any test set."""

import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from plantcompress.data.duplicates import SIGNATURE_BYTES, SignatureArray, match_signatures
from plantcompress.data.image_index import ImageIndex
from plantcompress.data.splits import TEST, TRAIN, UNRECORDED
from plantcompress.data.storage import IndexArray
from plantcompress.errors import InputError, get_first_line
from plantcompress.formats.image_ids import ImageIds


@dataclass(frozen=True, kw_only=True)
class TrainingRecord:
    """Images and their splits. It holds no file name and no label.

    Attributes:
        image_ids: The sorted, distinct identifiers of the images.
        signatures: The signature of each image, by which copies are recognized.
        split_ids: The split of each image. `TRAIN` includes the training images of parents and teachers.
        is_complete: False if an ancestor of the model came without a record.
    """

    image_ids: ImageIds
    signatures: SignatureArray
    split_ids: IndexArray
    is_complete: bool = True

    def find_splits(self, image_index: ImageIndex) -> IndexArray:
        """Return the recorded split ID of each file of `image_index` or of its original, or `UNRECORDED`."""
        split_ids = np.full(len(image_index.paths), UNRECORDED)
        indices = image_index.get_readable_indices()
        image_ids = image_index.get_image_ids(indices)
        is_recorded = np.isin(image_ids, self.image_ids)
        record_indices = np.searchsorted(self.image_ids, image_ids[is_recorded])
        split_ids[indices[is_recorded]] = self.split_ids[record_indices]

        unknown_indices = indices[~is_recorded]
        matches = match_signatures(image_index.signatures.take(unknown_indices), self.signatures)
        np.minimum.at(split_ids, unknown_indices[matches[:, 0]], self.split_ids[matches[:, 1]])
        return split_ids

    def select_training_images(self) -> TrainingRecord:
        """Return this record without its validation and test images."""
        is_train = self.split_ids == TRAIN
        return TrainingRecord(
            image_ids=self.image_ids[is_train],
            signatures=self.signatures[is_train],
            split_ids=self.split_ids[is_train],
            is_complete=self.is_complete,
        )

    def write(self, file: Path) -> None:
        """Write this record as a NumPy archive."""
        np.savez_compressed(
            file,
            image_ids=self.image_ids,
            signatures=self.signatures,
            split_ids=self.split_ids.astype(np.int8),
            is_complete=self.is_complete,
        )


# The record of a model whose training images are unknown.
ABSENT_RECORD = TrainingRecord(
    image_ids=np.empty(0, np.uint64),
    signatures=np.empty((0, SIGNATURE_BYTES), np.uint8),
    split_ids=np.empty(0, np.int64),
    is_complete=False,
)


def read_training_record(file: Path) -> TrainingRecord:
    """Read `file`, or return `ABSENT_RECORD` if it does not exist. Raise `InputError` if it is corrupt."""
    if not file.is_file():
        return ABSENT_RECORD
    try:
        with file.open("rb") as stream, np.load(stream) as arrays:
            image_count = len(arrays["image_ids"])
            record = TrainingRecord(
                image_ids=arrays["image_ids"].astype(np.uint64).reshape(image_count),
                signatures=arrays["signatures"].astype(np.uint8).reshape(image_count, SIGNATURE_BYTES),
                split_ids=arrays["split_ids"].astype(np.int64).reshape(image_count).clip(TRAIN, TEST),
                is_complete=bool(arrays["is_complete"]),
            )
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{file}: corrupt record of training images ({get_first_line(error)}). Copy the model again."
        ) from None
    return merge_records([record])


def create_record(image_index: ImageIndex, indices: IndexArray, split_id: int) -> TrainingRecord:
    """Return the record of the files at `indices`, which are all in the split `split_id`."""
    image_ids, first_occurrences = np.unique(image_index.get_image_ids(indices), return_index=True)
    return TrainingRecord(
        image_ids=image_ids,
        signatures=image_index.signatures.take(indices[first_occurrences]),
        split_ids=np.full(len(image_ids), split_id),
    )


def merge_records(records: Sequence[TrainingRecord]) -> TrainingRecord:
    """Return the union of `records`. For an image in several splits, train precedes val, and val test."""
    image_ids = np.concatenate([record.image_ids for record in records])
    split_ids = np.concatenate([record.split_ids for record in records])
    order = np.lexsort((split_ids, image_ids))
    _, first_occurrences = np.unique(image_ids[order], return_index=True)
    indices = order[first_occurrences]
    return TrainingRecord(
        image_ids=image_ids[indices],
        signatures=np.concatenate([record.signatures for record in records])[indices],
        split_ids=split_ids[indices],
        is_complete=all(record.is_complete for record in records),
    )


def find_recorded_splits(records: Sequence[TrainingRecord], image_index: ImageIndex) -> IndexArray:
    """Return the lowest split ID that any of `records` has for each file of `image_index`.

    The records are not merged first: one model's test image may be a copy of another's training image.
    """
    split_ids = np.full(len(image_index.paths), UNRECORDED)
    for record in records:
        if len(record.image_ids) > 0:
            split_ids = np.minimum(split_ids, record.find_splits(image_index))
    return split_ids
