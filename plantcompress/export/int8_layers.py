"""The layers of a full-int8 network, as plain data from which the C and LiteRT files are written."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

UINT8_MAX = 255
INT4_MIN = -8
INT4_MAX = 7


@dataclass(frozen=True, eq=False)
class Activation:
    """A uint8 tensor (height, width, channels) of the real values `(value - zero_point) * scale`.

    Activations compare and hash by identity.
    """

    height: int
    width: int
    channels: int
    scale: float
    zero_point: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Layer:
    """An operation on activations. Its output is clamped to [output_min, output_max], a fused ReLU."""

    inputs: tuple[Activation, ...]
    output: Activation
    output_min: int = 0
    output_max: int = UINT8_MAX

    @property
    def input(self) -> Activation:
        """The first input, which is the only one except in `Add`."""
        return self.inputs[0]


@dataclass(frozen=True, eq=False, kw_only=True)
class WindowLayer(Layer):
    """A layer that slides a square window over its input, with `padding` pixels on all four sides."""

    kernel_size: int
    stride: int
    padding: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Convolution(WindowLayer):
    """A dense or depthwise convolution with symmetric weights and one scale per output channel."""

    weights: NDArray[np.int8]
    """Shape (output channels, kernel_size, kernel_size, input channels); the last is 1 if depthwise."""
    weight_scales: NDArray[np.float32]
    bias: NDArray[np.float32]
    """Real values, one per output channel."""
    is_depthwise: bool

    @property
    def is_int4(self) -> bool:
        return fits_int4(self.weights)

    def quantize_bias(self) -> NDArray[np.int32]:
        """Return the bias in units of `input.scale * weight_scales`, rounded as in ONNX Runtime."""
        accumulator_scales = np.float32(self.input.scale) * self.weight_scales
        limits = np.iinfo(np.int32)
        rounded_bias = np.rint(self.bias / accumulator_scales).astype(np.float64)
        return np.asarray(rounded_bias.clip(limits.min, limits.max), np.int32)


class MaxPool(WindowLayer):
    """Max pooling. The output has the scale and zero point of the input."""


class Add(Layer):
    """The sum of two inputs of one shape."""


class GlobalAveragePool(Layer):
    """The mean of each channel. The output's height and width are 1."""


@dataclass(frozen=True, eq=False, kw_only=True)
class LeakyRelu(Layer):
    """Multiplies negative values by `negative_slope`."""

    negative_slope: float


@dataclass(frozen=True, eq=False, kw_only=True)
class Normalization(Layer):
    """Computes `(pixel - shifts) * factors` by channel, in a model whose channels differ in mean or std.

    Its input is the image, with scale 1 and zero point 0. Other models read the pixels directly.
    """

    shifts: NDArray[np.float32]
    factors: NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Head:
    """A linear layer on the features in float arithmetic: `(weights @ real input) * weight_scales + bias`."""

    input: Activation
    """The pooled features, with height and width 1."""
    weights: NDArray[Any]
    """Shape (outputs, inputs): int8, or float32 for a float head. The inputs are the first features."""
    weight_scales: NDArray[np.float32]
    bias: NDArray[np.float32]

    @property
    def is_int4(self) -> bool:
        return fits_int4(self.weights)


@dataclass(frozen=True, eq=False)
class Int8Graph:
    """A network from the uint8 RGB `image` to logits. Each layer follows those that produce its inputs."""

    image: Activation
    layers: tuple[Layer, ...]
    head: Head
    metadata: dict[str, str]
    """The key-value metadata of the ONNX file."""
    outlier_detector: Head | None = None
    """The outlier score is the sum of the positive outputs of this layer."""


def fits_int4(weights: NDArray[Any]) -> bool:
    """Return whether `weights` are integers that 4 bits can store."""
    return bool(weights.dtype == np.int8 and weights.min() >= INT4_MIN and weights.max() <= INT4_MAX)


def compute_output_size(input_size: int, kernel_size: int, stride: int, padding: int) -> int:
    """Return the number of window positions along an axis of `input_size` pixels."""
    return (input_size + 2 * padding - kernel_size) // stride + 1
