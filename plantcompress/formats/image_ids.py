"""Image identifiers, which reports and training records store: the first 8 bytes of a content digest."""

import base64

import numpy as np
from numpy.typing import NDArray

ImageIds = NDArray[np.uint64]
STORED_DTYPE = np.dtype(">u8")


def compute_image_ids(digests: NDArray[np.bytes_]) -> ImageIds:
    """Return the identifier of each hexadecimal digest."""
    return np.array([int(digest[: 2 * STORED_DTYPE.itemsize], 16) for digest in digests], np.uint64)


def encode_image_ids(image_ids: ImageIds) -> str:
    """Return the concatenated bytes of `image_ids` in base64."""
    return base64.b64encode(image_ids.astype(STORED_DTYPE).tobytes()).decode()


def decode_image_ids(text: str) -> ImageIds:
    """Return the identifiers that `encode_image_ids` stored in `text`. Raise ValueError if it is invalid."""
    return np.frombuffer(base64.b64decode(text), STORED_DTYPE).astype(np.uint64)
