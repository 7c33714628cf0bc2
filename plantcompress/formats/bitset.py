"""Boolean arrays stored as base64 text, one bit for each element."""

import base64

import numpy as np
from numpy.typing import NDArray

BoolArray = NDArray[np.bool_]


def encode_bitset(bits: BoolArray) -> str:
    """Pack `bits`, of shape (N,), most significant bit first, and return the bytes in base64."""
    return base64.b64encode(np.packbits(bits).tobytes()).decode()


def decode_bitset(text: str, count: int) -> BoolArray:
    """Return the first `count` bits that `encode_bitset` stored in `text`, with shape (count,)."""
    packed_bytes = np.frombuffer(base64.b64decode(text), np.uint8)
    return np.unpackbits(packed_bytes, count=count).astype(bool)
