"""Index a list of image files: content digests, decode errors, signatures and near-duplicates."""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from plantcompress.cache import compute_digest, get_or_build_entry
from plantcompress.console import track_progress
from plantcompress.data.duplicates import (
    SignatureArray,
    find_connected_components,
    find_equal_pairs,
    find_near_duplicate_pairs,
)
from plantcompress.data.pixel_cache import (
    DECODE_ERRORS_FILE,
    DIGESTS_FILE,
    PIXELS_FILE,
    SIGNATURES_FILE,
    DigestArray,
    combine_digests,
    get_or_build_pixels_entry,
    hash_data_code,
    hash_image_file,
    read_decode_errors,
)
from plantcompress.data.storage import IndexArray, MemmapArray
from plantcompress.formats.image_ids import ImageIds, compute_image_ids
from plantcompress.images import open_image

# Images are stored at up to this multiple of the input size, so that random crops need no upsampling.
CROP_HEADROOM = 1.25
SIZE_ESTIMATE_SAMPLE_COUNT = 32

NEAR_DUPLICATES_FILE = "near-duplicates.npy"
MEDIAN_SIZE_FILE = "median-size.txt"


@dataclass(frozen=True, kw_only=True)
class ImageIndex:
    """Content-derived properties of a list of image files. Every index refers to `paths`.

    Attributes:
        paths: The image files.
        digests: The content digest of each file.
        decode_errors: The error message of each file that cannot be decoded, by index.
        signatures: The signature of each file, for duplicate detection.
        near_duplicate_pairs: Index pairs, as [pair_count, 2].
        median_image_size: The estimated median longer side of the files, in pixels.
        stored_image_size: The side of the cached square images, in pixels.
    """

    paths: list[str]
    digests: DigestArray
    decode_errors: dict[int, str]
    signatures: MemmapArray
    near_duplicate_pairs: IndexArray
    median_image_size: int
    stored_image_size: int

    def with_image_size(self, image_size: int) -> ImageIndex:
        """Return this index with the stored size for a model input of `image_size` pixels."""
        return replace(self, stored_image_size=_compute_stored_size(self.median_image_size, image_size))

    def get_readable_indices(self) -> IndexArray:
        """Return the sorted indices of the files that can be decoded."""
        return _list_readable_indices(len(self.paths), self.decode_errors)

    def find_canonical_indices(self) -> IndexArray:
        """Return, for each file, the lowest index among itself and its exact or near-duplicates."""
        exact_pairs = find_equal_pairs(self.digests, self.get_readable_indices())
        pairs = np.concatenate([exact_pairs, self.near_duplicate_pairs])
        return find_connected_components(len(self.paths), pairs)

    def find_copies(self, is_original: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Return whether each file is one of the originals or a duplicate of one."""
        canonical_indices = self.find_canonical_indices()
        return np.isin(canonical_indices, canonical_indices[is_original])

    def hash_contents(self, indices: IndexArray) -> str:
        """Return one digest of the contents of the files at `indices`, in that order."""
        return combine_digests(self.digests[indices])

    def get_image_ids(self, indices: IndexArray) -> ImageIds:
        """Return the identifiers of the readable files at `indices`."""
        return compute_image_ids(self.digests[indices])

    def open_storage(self) -> MemmapArray:
        """Open the pixels, as [len(paths), stored_image_size, stored_image_size, 3]."""
        directory = get_or_build_pixels_entry(self.paths, self.digests, self.stored_image_size)
        return MemmapArray(directory / PIXELS_FILE)

    def open_resized_storage(self, indices: IndexArray, image_size: int) -> MemmapArray:
        """Open the pixels of the files at `indices`, as [len(indices), image_size, image_size, 3]."""
        paths = [self.paths[index] for index in indices]
        return MemmapArray(get_or_build_pixels_entry(paths, self.digests[indices], image_size) / PIXELS_FILE)


def index_images(paths: list[str], image_size: int) -> ImageIndex:
    """Hash and decode `paths` for a model input of `image_size` pixels, or read the result from the cache."""
    digests = _hash_files(paths)

    def build_index_entry(directory: Path) -> None:
        # Sampling by digest makes the stored size independent of the names and the order of the files.
        sampled_paths = [paths[index] for index in np.argsort(digests)[:SIZE_ESTIMATE_SAMPLE_COUNT]]
        median_size = estimate_median_image_size(sampled_paths)
        (directory / MEDIAN_SIZE_FILE).write_text(str(median_size))
        stored_size = _compute_stored_size(median_size, image_size)
        pixels_directory = get_or_build_pixels_entry(paths, digests, stored_size)
        for name in (DECODE_ERRORS_FILE, SIGNATURES_FILE):
            shutil.copyfile(pixels_directory / name, directory / name)
        readable_indices = _list_readable_indices(len(paths), read_decode_errors(directory))
        signatures: SignatureArray = np.load(directory / SIGNATURES_FILE)[readable_indices]
        np.save(directory / NEAR_DUPLICATES_FILE, readable_indices[find_near_duplicate_pairs(signatures)])

    # A separate cache entry, so that all image sizes share one split, and so that a fully cached run does
    # not verify the checksum of the pixels.
    cache_key = compute_digest(combine_digests(digests), hash_data_code())
    index_directory = get_or_build_entry("index", cache_key, build_index_entry)
    median_image_size = int((index_directory / MEDIAN_SIZE_FILE).read_text())
    return ImageIndex(
        paths=paths,
        digests=digests,
        decode_errors=read_decode_errors(index_directory),
        signatures=MemmapArray(index_directory / SIGNATURES_FILE),
        near_duplicate_pairs=np.load(index_directory / NEAR_DUPLICATES_FILE),
        median_image_size=median_image_size,
        stored_image_size=_compute_stored_size(median_image_size, image_size),
    )


def estimate_median_image_size(paths: list[str]) -> int:
    """Return the median longer side, in pixels, of an evenly spaced sample of `paths`; 0 if none opens."""
    stride = len(paths) // (SIZE_ESTIMATE_SAMPLE_COUNT + 1) + 1
    image_sizes = []
    for path in paths[::stride]:
        # Unreadable files are reported later, when they are decoded.
        with suppress(Exception), open_image(path) as image:
            image_sizes.append(max(image.size))
    return int(np.median(image_sizes)) if image_sizes else 0


def _compute_stored_size(median_image_size: int, image_size: int) -> int:
    return int(np.clip(median_image_size, image_size, CROP_HEADROOM * image_size))


def _hash_files(paths: list[str]) -> DigestArray:
    """Return the content digest of each file. The result is cached until any file's metadata changes."""

    def build_digests_entry(directory: Path) -> None:
        digests = np.zeros(len(paths), "S32")
        with track_progress("Hashing images", len(paths)) as advance:
            for index, path in enumerate(paths):
                digests[index] = hash_image_file(path)
                advance(1)
        np.save(directory / DIGESTS_FILE, digests)

    digests_directory = get_or_build_entry("digests", _hash_file_metadata(paths), build_digests_entry)
    return np.asarray(np.load(digests_directory / DIGESTS_FILE))


def _hash_file_metadata(paths: list[str]) -> str:
    """Return one digest of the path, size and timestamps of every file."""
    hasher = xxhash.xxh3_128()
    for path in paths:
        hasher.update(os.fsencode(path))
        with suppress(OSError, ValueError):
            stat = os.stat(path)  # noqa: PTH116 - constructing a Path for each file doubles the time
            # ctime is included because a program can restore mtime after modifying a file.
            hasher.update(b"\0%d %d %d\0" % (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return hasher.hexdigest()


def _list_readable_indices(file_count: int, decode_errors: dict[int, str]) -> IndexArray:
    return np.setdiff1d(np.arange(file_count), list(decode_errors))
