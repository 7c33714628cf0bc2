"""The arithmetic of the generated C code in NumPy, on whole images. Its integers are identical to C's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from plantcompress.export.c import fixed_point
from plantcompress.export.int8_layers import (
    Add,
    Convolution,
    GlobalAveragePool,
    Head,
    Int8Graph,
    Layer,
    LeakyRelu,
    MaxPool,
    Normalization,
    WindowLayer,
)
from plantcompress.images import ImageArray
from plantcompress.inference.session import FloatArray, SessionOutputs

Values = NDArray[Any]
"""Integers of shape (height, width, channels)."""


class Simulation:
    """Runs `graph` as its generated code does."""

    def __init__(self, graph: Int8Graph) -> None:
        self.graph = graph
        self._kernels = [_create_kernel(layer) for layer in graph.layers]

    def compute_features(self, image: ImageArray) -> NDArray[np.int32]:
        """Map `image` (height, width, 3) to its quantized pooled features, minus their zero point."""
        values = {self.graph.image: image}
        for layer, kernel in zip(self.graph.layers, self._kernels, strict=True):
            outputs = kernel(*(values[source] for source in layer.inputs))
            values[layer.output] = outputs.clip(layer.output_min, layer.output_max).astype(np.uint8)
        features = self.graph.head.input
        return values[features].ravel().astype(np.int32) - features.zero_point

    def compute_outputs(self, images: ImageArray) -> SessionOutputs:
        """Return the logits and outlier scores of `images` (N, height, width, 3)."""
        features = np.stack([self.compute_features(image) for image in images])
        outlier_scores = np.zeros(len(images), np.float32)
        if self.graph.outlier_detector is not None:
            outlier_scores = _apply_head(self.graph.outlier_detector, features).clip(min=0).sum(axis=1)
        return SessionOutputs(_apply_head(self.graph.head, features), outlier_scores)


def _apply_head(head: Head, features: NDArray[np.int32]) -> FloatArray:
    sums = features[:, : head.weights.shape[1]] @ head.weights.T
    return np.asarray(sums.astype(np.float32) * fixed_point.compute_head_scales(head) + head.bias)


def _create_kernel(layer: Layer) -> Callable[..., Values]:
    """Return the function from the inputs of `layer` to its output before clamping."""
    if isinstance(layer, Convolution):
        return partial(_convolve, layer, *fixed_point.convert_convolution(layer))
    if isinstance(layer, Add):
        return partial(_add_values, fixed_point.convert_add(layer))
    if isinstance(layer, LeakyRelu | Normalization):
        return partial(_look_up_values, fixed_point.create_lookup_tables(layer))
    if isinstance(layer, MaxPool):
        return partial(_pool_maximum, layer)
    assert isinstance(layer, GlobalAveragePool)
    return partial(_pool_average, layer, fixed_point.convert_pooling(layer))


def _convolve(
    layer: Convolution, weights: NDArray[np.int8], requantization: fixed_point.Requantization, values: Values
) -> Values:
    # float64 holds these sums exactly, and has a faster matrix product than integers.
    windows = _extract_windows(layer, values, layer.input.zero_point).astype(np.float64)
    if layer.is_depthwise:
        sums = np.einsum("hwcyx,cyx->hwc", windows, weights[..., 0])
    else:
        sums = np.tensordot(windows, weights.astype(np.float64), axes=([3, 4, 2], [1, 2, 3]))
    return _requantize(sums.astype(np.int64), requantization) + layer.output.zero_point


def _add_values(parameters: fixed_point.FixedPointAdd, first: Values, second: Values) -> Values:
    sums = first.astype(np.int64) * parameters.first_multiplier
    sums += second.astype(np.int64) * parameters.second_multiplier
    return (sums + parameters.bias) >> parameters.shift


def _look_up_values(tables: NDArray[np.uint8], values: Values) -> Values:
    table_indices = np.arange(values.shape[-1]) % len(tables)
    return tables[table_indices, values]


def _pool_maximum(layer: MaxPool, values: Values) -> Values:
    return np.asarray(_extract_windows(layer, values, padding_value=0).max(axis=(3, 4)))


def _pool_average(
    layer: GlobalAveragePool, requantization: fixed_point.Requantization, values: Values
) -> Values:
    sums = values.sum(axis=(0, 1), keepdims=True, dtype=np.int64)
    return _requantize(sums, requantization) + layer.output.zero_point


def _extract_windows(layer: WindowLayer, values: Values, padding_value: int) -> Values:
    """Return a view of shape (output height, output width, channels, kernel_size, kernel_size)."""
    border = (layer.padding, layer.padding)
    padded_values = np.pad(values, (border, border, (0, 0)), constant_values=padding_value)
    windows = sliding_window_view(padded_values, (layer.kernel_size, layer.kernel_size), axis=(0, 1))
    return windows[:: layer.stride, :: layer.stride]


def _requantize(sums: Values, requantization: fixed_point.Requantization) -> Values:
    products = (sums * requantization.gain + requantization.biases) * requantization.multipliers
    rounding = 1 << (fixed_point.MULTIPLIER_BITS - 1)
    return np.asarray((products + rounding) >> fixed_point.MULTIPLIER_BITS)
