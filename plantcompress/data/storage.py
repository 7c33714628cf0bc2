"""Memory-mapped arrays on disk, and labeled subsets of the images stored in them."""

import math
import mmap
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike, NDArray

from plantcompress.errors import InputError
from plantcompress.images import ImageArray

IndexArray = NDArray[np.int64]
MAX_RESIDENT_BYTES = 128_000_000
# Linux maps this many bytes of neighboring pages on each page fault.
FAULT_AROUND_BYTES = 65_536


class MemmapArray:
    """A read-only .npy file that releases its mapped pages periodically, to bound resident memory."""

    def __init__(self, file: Path) -> None:
        self.file = file.absolute()
        self.array = np.load(file, mmap_mode="r")
        self._resident_bytes = 0

    def __reduce__(self) -> tuple[type[MemmapArray], tuple[Path]]:
        """Pickle the path instead of the data, so that the receiving process maps the file itself."""
        return MemmapArray, (self.file,)

    def take(self, indices: IndexArray) -> NDArray[Any]:
        """Return a copy of the rows at `indices`."""
        rows = np.take(np.asarray(self.array), indices, axis=0)
        self._resident_bytes += rows.nbytes + FAULT_AROUND_BYTES * len(indices)
        if self._resident_bytes > MAX_RESIDENT_BYTES and hasattr(mmap, "MADV_DONTNEED"):
            self.array.base.madvise(mmap.MADV_DONTNEED)
            self._resident_bytes = 0
        return rows


@dataclass(frozen=True)
class ImageSubset:
    """The images at `indices` of `storage`. `labels` holds one index into `classes` for each of them."""

    storage: MemmapArray
    indices: IndexArray
    labels: IndexArray
    classes: list[str]

    def __len__(self) -> int:
        return len(self.indices)

    def read_images(self, selection: IndexArray | slice) -> ImageArray:
        """Return the images at `selection`, which indexes this subset, as [count, height, width, 3]."""
        return self.storage.take(self.indices[selection])

    def map_labels(self, classes: list[str]) -> IndexArray:
        """Return the labels as indices into `classes`, with -1 for a class that `classes` lacks."""
        class_to_index = {name: index for index, name in enumerate(classes)}
        label_map = np.array([class_to_index.get(name, -1) for name in self.classes])
        return label_map[self.labels]

    def sample_indices(self, count: int) -> IndexArray:
        """Return up to `count` random indices into this subset. The seed is fixed."""
        return np.random.default_rng(0).permutation(len(self))[:count]

    def select(self, selection: IndexArray) -> ImageSubset:
        """Return the subset at `selection`, which indexes this subset."""
        return replace(self, indices=self.indices[selection], labels=self.labels[selection])

    def sample(self, count: int) -> ImageSubset:
        """Return the subset at `sample_indices(count)`."""
        return self.select(self.sample_indices(count))

    def list_batch_slices(self, batch_size: int) -> list[slice]:
        """Return consecutive slices of at most `batch_size` images that cover this subset."""
        return [slice(start, start + batch_size) for start in range(0, len(self), batch_size)]


@contextmanager
def create_array_file(file: Path, shape: tuple[int, ...], dtype: DTypeLike) -> Iterator[BinaryIO]:
    """Create a .npy file in a cache entry and yield the stream to write its rows to, in C order.

    On a full disk a stream raises `OSError`, whereas a writable memory map would raise SIGBUS.
    """
    file.unlink(missing_ok=True)
    required_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    free_bytes = shutil.disk_usage(file.parent).free
    if required_bytes > free_bytes:
        raise InputError(
            f"The cache at {file.parents[1]} requires {required_bytes / 1e9:.2f} GB more, but its disk has "
            f"{free_bytes / 1e9:.2f} GB free. Free disk space, reduce data.image_size, "
            "or set PLANTCOMPRESS_CACHE."
        )
    with file.open("wb") as stream:
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(stream, header)
        yield stream
