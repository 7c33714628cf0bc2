"""Convert the float scales of each layer to the integers with which the generated code computes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plantcompress.export.int8_layers import (
    UINT8_MAX,
    Add,
    Convolution,
    GlobalAveragePool,
    Head,
    LeakyRelu,
    Normalization,
)

INT32_MAX = 2**31 - 1
MULTIPLIER_BITS = 32
# From this factor on, every accumulator but 0 saturates the output.
MAX_REQUANTIZATION_FACTOR = 256

IntegerArray = NDArray[np.int64]


@dataclass(frozen=True)
class Requantization:
    """Maps a sum of uint8 values times weights to `round((sum * gain + bias) * multiplier / 2**32)`.

    `biases` and `multipliers` hold one int32 per channel. `gain` is a power of two, above 1 only if a
    multiplier would otherwise exceed int32.
    """

    gain: int
    biases: IntegerArray
    multipliers: IntegerArray


@dataclass(frozen=True)
class FixedPointAdd:
    """Maps two uint8 values to `(first * first_multiplier + second * second_multiplier + bias) >> shift`."""

    first_multiplier: int
    second_multiplier: int
    bias: int
    shift: int


def convert_convolution(layer: Convolution) -> tuple[NDArray[np.int8], Requantization]:
    """Return weights like `layer.weights` and their requantization, such that no int32 can overflow."""
    weights = layer.weights.reshape(len(layer.weights), -1).astype(np.int64)
    biases = layer.quantize_bias().astype(np.int64)
    factors = layer.input.scale * layer.weight_scales.astype(np.float64) / layer.output.scale
    gain = _compute_gain(factors)
    # A dead channel has a tiny weight scale and so a huge bias. Its weights lose bits, which cannot change
    # its output. Half of the int32 range is left for the rounding.
    accumulator_bounds = np.abs(biases) + 2 * UINT8_MAX * np.abs(weights).sum(axis=1)
    divisors = 1 + accumulator_bounds // (INT32_MAX // (2 * gain))
    weights = np.rint(weights / divisors[:, None]).astype(np.int64)
    biases = np.rint(biases / divisors).astype(np.int64) - layer.input.zero_point * weights.sum(axis=1)
    requantization = _create_requantization(biases, factors * divisors, gain)
    return weights.astype(np.int8).reshape(layer.weights.shape), requantization


def convert_pooling(layer: GlobalAveragePool) -> Requantization:
    """Return the requantization of a channel's sum. Its one bias and multiplier serve all channels."""
    pixel_count = layer.input.height * layer.input.width
    factors = np.array([layer.input.scale / (layer.output.scale * pixel_count)])
    biases = np.array([-layer.input.zero_point * pixel_count])
    return _create_requantization(biases, factors, _compute_gain(factors))


def convert_add(layer: Add) -> FixedPointAdd:
    """Return the parameters of `layer` with the largest shift at which no int32 can overflow."""
    first, second = layer.inputs
    first_factor = first.scale / layer.output.scale
    second_factor = second.scale / layer.output.scale
    bound = (UINT8_MAX + 1) * (first_factor + second_factor + 1)
    shift = max(1, int(np.log2(INT32_MAX / bound)))
    first_multiplier = round(first_factor * 2**shift)
    second_multiplier = round(second_factor * 2**shift)
    rounded_zero_point = (2 * layer.output.zero_point + 1) << (shift - 1)
    bias = rounded_zero_point - first.zero_point * first_multiplier - second.zero_point * second_multiplier
    return FixedPointAdd(first_multiplier, second_multiplier, bias, shift)


def create_lookup_tables(layer: LeakyRelu | Normalization) -> NDArray[np.uint8]:
    """Return the output for each input value, with shape (1, 256), or (channels, 256) if they differ."""
    quantized_values = np.arange(UINT8_MAX + 1, dtype=np.float32)[None]
    values = (quantized_values - layer.input.zero_point) * np.float32(layer.input.scale)
    if isinstance(layer, Normalization):
        values = (values - layer.shifts[:, None]) * layer.factors[:, None]
    else:
        values = np.where(values < 0, values * np.float32(layer.negative_slope), values)
    outputs = np.rint(values / np.float32(layer.output.scale)) + layer.output.zero_point
    return np.asarray(outputs.clip(0, UINT8_MAX), np.uint8)


def compute_head_scales(head: Head) -> NDArray[np.float32]:
    """Return the real value of one unit of each output's sum of weights times quantized features."""
    return head.weight_scales * np.float32(head.input.scale)


def _compute_gain(factors: NDArray[Any]) -> int:
    """Return the smallest power of two that brings all `factors` below 0.5."""
    _, exponent = np.frexp(min(factors.max(), MAX_REQUANTIZATION_FACTOR))
    return 1 << max(0, int(exponent) + 1)


def _create_requantization(biases: IntegerArray, factors: NDArray[Any], gain: int) -> Requantization:
    multipliers = np.rint(factors / gain * 2**MULTIPLIER_BITS).clip(max=INT32_MAX)
    return Requantization(gain, biases * gain, multipliers.astype(np.int64))
