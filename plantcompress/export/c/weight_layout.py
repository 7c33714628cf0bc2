"""The order and packing of weights in flash.

The kernels compute two output channels at a time, so the channel count is padded to an even number. int8
weights are stored channel by channel. int4 weights take one byte for each weight of a channel pair:
`16 * second + (first + 8)`.
"""

import math

import numpy as np
from numpy.typing import NDArray

from plantcompress.export.int8_layers import INT4_MIN, Convolution

# A dense convolution reads each row of its window in words of this many values.
VALUES_PER_WORD = 4


def get_row_length(layer: Convolution) -> int:
    """Return the number of stored weights in one kernel row of one output channel."""
    _, _, kernel_width, input_channels = layer.weights.shape
    if layer.is_depthwise:
        return kernel_width
    return VALUES_PER_WORD * math.ceil(kernel_width * input_channels / VALUES_PER_WORD)


def get_weights_per_channel(layer: Convolution) -> int:
    return layer.kernel_size * get_row_length(layer)


def count_packed_bytes(channel_count: int, weights_per_channel: int, is_int4: bool) -> int:
    """Return the length of the result of `pack_weights`."""
    pair_count = math.ceil(channel_count / 2)
    return pair_count * weights_per_channel * (1 if is_int4 else 2)


def pack_convolution_weights(layer: Convolution, weights: NDArray[np.int8]) -> NDArray[np.int8]:
    """Pack `weights`, shaped like those of `layer`, with zeros that complete each kernel row."""
    rows = weights.reshape(len(weights), layer.kernel_size, -1)
    padded_rows = np.pad(rows, ((0, 0), (0, 0), (0, get_row_length(layer) - rows.shape[2])))
    return pack_weights(padded_rows.reshape(len(weights), -1), layer.is_int4)


def pack_weights(weights: NDArray[np.int8], is_int4: bool) -> NDArray[np.int8]:
    """Return the bytes of `weights` (output channels, weights per channel)."""
    paired_weights = np.pad(weights, ((0, len(weights) % 2), (0, 0)))
    if is_int4:
        return (16 * paired_weights[1::2] + (paired_weights[::2] - INT4_MIN)).ravel()
    return paired_weights.ravel()
