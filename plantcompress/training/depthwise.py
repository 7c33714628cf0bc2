"""The backward pass of depthwise convolutions, expressed in operations that have fast CPU kernels.

With a stride, or a kernel wider than 3, torch falls back to kernels that are 10 to 60 times slower.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.grad import conv2d_weight
from torch.overrides import TorchFunctionMode

FAST_KERNEL_SIZE = 3
CONV2D_ARGUMENT_COUNT = 7


class FastDepthwiseMode(TorchFunctionMode):
    """Within this mode, depthwise convolutions with a slow CPU backward pass use `_DepthwiseConv2d`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is not torch.conv2d or len(args) != CONV2D_ARGUMENT_COUNT or not _has_slow_backward(*args):
            return func(*args, **(kwargs or {}))
        inputs, weight, bias, stride, padding = args[:5]
        dtype = torch.bfloat16 if torch.is_autocast_enabled("cpu") else inputs.dtype
        outputs = _DepthwiseConv2d.apply(inputs.to(dtype), weight.to(dtype), stride[0], padding[0])
        if bias is None:
            return outputs
        return outputs + bias.to(dtype)[:, None, None]


def _has_slow_backward(
    inputs: Tensor, weight: Tensor, _bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> bool:
    """Return whether these `torch.conv2d` arguments are a slow case that `_DepthwiseConv2d` implements."""
    kernel_size = weight.shape[-1]
    is_depthwise = groups > 1 and weight.shape == (groups, 1, kernel_size, kernel_size)
    has_same_padding = kernel_size % 2 == 1 and padding == (kernel_size // 2, kernel_size // 2)
    is_supported = is_depthwise and has_same_padding and dilation == (1, 1) and stride in ((1, 1), (2, 2))
    is_slow = kernel_size > FAST_KERNEL_SIZE or (kernel_size == FAST_KERNEL_SIZE and stride[0] > 1)
    return inputs.is_cpu and is_supported and is_slow


class _DepthwiseConv2d(torch.autograd.Function):
    """Convolve `inputs` [batch, channels, height, width] with `weight` [channels, 1, kernel, kernel]."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.stride = stride
        ctx.padding = padding
        return functional.conv2d(inputs, weight, stride=stride, padding=padding, groups=len(weight))

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        inputs, weight = ctx.saved_tensors
        output_gradient = output_gradient.contiguous(memory_format=torch.channels_last)
        input_gradient = _compute_input_gradient(inputs, weight, output_gradient, ctx.stride, ctx.padding)
        weight_gradient = _compute_weight_gradient(inputs, weight, output_gradient, ctx.stride, ctx.padding)
        return input_gradient, weight_gradient, None, None


def _compute_input_gradient(
    inputs: Tensor, weight: Tensor, output_gradient: Tensor, stride: int, padding: int
) -> Tensor:
    """Compute the transposed convolution as a forward convolution of the zero-dilated `output_gradient`."""
    dilated_gradient = output_gradient
    if stride > 1:
        dilated_gradient = torch.zeros_like(inputs)
        dilated_gradient[..., ::stride, ::stride] = output_gradient
    return functional.conv2d(dilated_gradient, weight.flip(2, 3), padding=padding, groups=len(weight))


def _compute_weight_gradient(
    inputs: Tensor, weight: Tensor, output_gradient: Tensor, stride: int, padding: int
) -> Tensor:
    """Compute a wide kernel's gradient in slices of 3 columns, each from an offset window of `inputs`."""
    channel_count = len(weight)
    kernel_size = weight.shape[-1]
    if kernel_size == FAST_KERNEL_SIZE:
        return conv2d_weight(
            inputs, weight.shape, output_gradient, stride=stride, padding=padding, groups=channel_count
        )
    weight_gradient = torch.empty_like(weight)
    padded_inputs = functional.pad(inputs, [padding] * 4)
    window_width = stride * (output_gradient.shape[-1] - 1) + FAST_KERNEL_SIZE
    slice_shape = (channel_count, 1, kernel_size, FAST_KERNEL_SIZE)
    last_offset = kernel_size - FAST_KERNEL_SIZE
    for offset in {min(column, last_offset) for column in range(0, kernel_size, FAST_KERNEL_SIZE)}:
        window = padded_inputs[..., offset : offset + window_width]
        window = window.contiguous(memory_format=torch.channels_last)
        weight_gradient[..., offset : offset + FAST_KERNEL_SIZE] = conv2d_weight(
            window, slice_shape, output_gradient, stride=stride, groups=channel_count
        )
    return weight_gradient
