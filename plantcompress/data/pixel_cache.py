"""Cache the decoded pixels of a list of files. A new entry copies the rows that earlier entries have."""

import json
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from plantcompress.cache import compute_digest, find_entries, get_or_build_entry, hash_file, hash_source_code
from plantcompress.concurrency import map_in_threads
from plantcompress.console import track_progress
from plantcompress.data.duplicates import SIGNATURE_BYTES, SignatureArray, compute_signature
from plantcompress.data.storage import MemmapArray, create_array_file
from plantcompress.errors import InputError
from plantcompress.images import ImageArray, ImageDecodeError, decode_image, resize_image

DigestArray = NDArray[np.bytes_]
"""The hexadecimal content digest of each file; empty for a file that cannot be read."""

PIXELS_FILE = "pixels.npy"
SIGNATURES_FILE = "signatures.npy"
DIGESTS_FILE = "digests.npy"
CHECKSUMS_FILE = "row-checksums.npy"
DECODE_ERRORS_FILE = "decode-errors.json"
# Entries of one image size and code version share this many leading characters of their keys.
KEY_PREFIX_LENGTH = 12


class DecodedImage(NamedTuple):
    """One row of a pixels entry."""

    pixels: ImageArray
    signature: SignatureArray

    def compute_checksum(self, digest: bytes) -> int:
        """Return a checksum of this row and of the content `digest` of its file."""
        return xxhash.xxh3_64_intdigest(b"".join([digest, self.signature.data, self.pixels.data]))


class _EarlierEntry:
    """An entry to copy rows from. Each row has its own checksum, so that only the copied rows are read."""

    def __init__(self, directory: Path) -> None:
        self.pixels = MemmapArray(directory / PIXELS_FILE)
        self.signatures = MemmapArray(directory / SIGNATURES_FILE)
        self.checksums = np.load(directory / CHECKSUMS_FILE)

    def read_row(self, row_index: int, digest: bytes) -> DecodedImage | None:
        """Return the row of the file with `digest`, or None if it is corrupt or the file was undecodable."""
        indices = np.array([row_index])
        row = DecodedImage(self.pixels.take(indices)[0], self.signatures.take(indices)[0])
        return row if row.compute_checksum(digest) == self.checksums[row_index] else None


def hash_data_code() -> str:
    """Return a digest of the code and the library versions that determine decoded pixels and splits."""
    return hash_source_code(("data", "images", "concurrency"), ("pillow", "pillow-heif", "numpy"))


def combine_digests(digests: DigestArray) -> str:
    """Return one digest of `digests`, in that order."""
    return xxhash.xxh3_128_hexdigest(digests.tobytes())


def hash_image_file(path: str) -> bytes:
    """Return the element of a `DigestArray` for `path`."""
    with suppress(OSError, ValueError):
        return hash_file(path).encode()
    return b""


def get_or_build_pixels_entry(paths: list[str], digests: DigestArray, image_size: int) -> Path:
    """Return the cache entry with the pixels, signatures and decode errors of `paths`.

    `PIXELS_FILE` is [len(paths), image_size, image_size, 3]. The row of an undecodable file is zero.
    """
    key_prefix = compute_digest(image_size, hash_data_code())[:KEY_PREFIX_LENGTH]
    image_shape = (image_size, image_size, 3)
    empty_row = DecodedImage(np.zeros(image_shape, np.uint8), np.zeros(SIGNATURE_BYTES, np.uint8))

    def build_pixels_entry(directory: Path) -> None:
        decode_errors = {}
        signatures = np.zeros((len(paths), SIGNATURE_BYTES), np.uint8)
        checksums = np.zeros(len(paths), np.uint64)
        with create_array_file(directory / PIXELS_FILE, (len(paths), *image_shape), np.uint8) as stream:
            for index, row in enumerate(_load_rows(paths, digests, image_size, key_prefix)):
                if isinstance(row, str):
                    decode_errors[index] = row
                    row = empty_row
                else:
                    checksums[index] = row.compute_checksum(digests[index])
                signatures[index] = row.signature
                stream.write(row.pixels.data)
        np.save(directory / SIGNATURES_FILE, signatures)
        np.save(directory / DIGESTS_FILE, digests)
        np.save(directory / CHECKSUMS_FILE, checksums)
        (directory / DECODE_ERRORS_FILE).write_text(json.dumps(decode_errors))

    key = key_prefix + combine_digests(digests)[KEY_PREFIX_LENGTH:]
    return get_or_build_entry("pixels", key, build_pixels_entry)


def read_decode_errors(directory: Path) -> dict[int, str]:
    """Return the error message of each undecodable file of the entry `directory`, by index."""
    decode_errors = json.loads((directory / DECODE_ERRORS_FILE).read_text())
    return {int(index): message for index, message in decode_errors.items()}


def _load_rows(
    paths: list[str], digests: DigestArray, image_size: int, key_prefix: str
) -> Iterator[DecodedImage | str]:
    """Yield each file's row, or its decode error. Only files that no earlier entry has are decoded."""

    def decode_row(index: int) -> DecodedImage | str:
        # A row under the digest of other content would be copied into every later entry.
        if hash_image_file(paths[index]) != digests[index]:
            raise InputError(f"{paths[index]}: modified during the run. Rerun the command.")
        try:
            image = decode_image(paths[index], image_size)
        except ImageDecodeError as error:
            return str(error)
        return DecodedImage(resize_image(image, image_size), compute_signature(image))

    earlier_rows = _find_earlier_rows(digests, key_prefix)
    new_indices = [index for index in range(len(paths)) if index not in earlier_rows]
    with (
        track_progress("Decoding images", len(new_indices)) as advance,
        closing(row for row in map_in_threads(decode_row, new_indices)) as new_rows,
    ):
        for index in range(len(paths)):
            if index in earlier_rows:
                entry, row_index = earlier_rows[index]
                yield entry.read_row(row_index, digests[index]) or decode_row(index)
            else:
                yield next(new_rows)
                advance(1)


def _find_earlier_rows(digests: DigestArray, key_prefix: str) -> dict[int, tuple[_EarlierEntry, int]]:
    """Return an entry and its row index for each index of `digests` that an earlier entry has."""
    earlier_rows = {}
    missing_indices = np.arange(len(digests))
    for directory in find_entries("pixels", key_prefix):
        # The entry is not locked, so it may be corrupt or be deleted by `cache clear`.
        with suppress(OSError, ValueError, EOFError):
            entry_digests = np.load(directory / DIGESTS_FILE)
            is_found = np.isin(digests[missing_indices], entry_digests)
            if not is_found.any():
                continue
            entry = _EarlierEntry(directory)
            row_indices = {digest: row_index for row_index, digest in enumerate(entry_digests.tolist())}
            for index in missing_indices[is_found].tolist():
                earlier_rows[index] = (entry, row_indices[digests[index]])
            missing_indices = missing_indices[~is_found]
    return earlier_rows
