"""Weight scales, and GPTQ rounding (Frantar et al. 2023) for linear layers and convolutions.

GPTQ rounds one input column at a time and compensates its error in the columns not yet rounded.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from plantcompress.quantization.graph import Layer

# A layer with more inputs per output is rounded to nearest, since its Hessian would be too large.
MAX_INPUT_FEATURES = 4608
HESSIAN_SAMPLES_PER_BATCH = 768
HESSIAN_DAMPING = 0.03
BLOCK_SIZE = 64
MAX_QUANTIZED_BIAS = 2**29
# The stride, padding and dilation of `aten.conv2d`, which an exported graph omits when they are trailing.
CONVOLUTION_DEFAULTS = ([1, 1], [0, 0], [1, 1])


def estimate_hessian(layer: Layer, inputs: Tensor, generator: torch.Generator) -> Tensor | None:
    """Return X^T X, as [groups, features, features], for a sample X of the vectors that `layer` multiplies.

    `inputs` is one batch of the layer's input. Returns None above `MAX_INPUT_FEATURES`.
    """
    feature_count = layer.weight_shape[1:].numel()
    if feature_count > MAX_INPUT_FEATURES:
        return None
    if layer.is_convolution:
        inputs = _extract_patches(layer, inputs)
        position_shape = inputs.shape[:3]
    else:
        position_shape = inputs.shape[:-1]
    flat_indices = torch.randperm(position_shape.numel(), generator=generator)[:HESSIAN_SAMPLES_PER_BATCH]
    samples = inputs[torch.unravel_index(flat_indices, position_shape)]
    samples = samples.reshape(len(flat_indices), -1, feature_count).transpose(0, 1)
    return samples.mT @ samples


def _extract_patches(layer: Layer, inputs: Tensor) -> Tensor:
    """Return the receptive fields of a convolution, as [batch, height, width, channels, *kernel_size]."""
    arguments: tuple[Any, ...] = layer.node.args[3:6]
    arguments += CONVOLUTION_DEFAULTS[len(arguments) :]
    stride, padding, dilation = arguments
    kernel_size = layer.weight_shape[2:]
    patches = functional.pad(inputs, (padding[-1], padding[-1], padding[0], padding[0]))
    # An argument may hold one value for both axes, so index -1 selects the width.
    for dimension, index in ((2, 0), (3, -1)):
        window_size = dilation[index] * (kernel_size[index] - 1) + 1
        patches = patches.unfold(dimension, window_size, stride[index])[..., :: dilation[index]]
    return patches.permute(0, 2, 3, 1, 4, 5)


def compute_absmax_scale(weight: Tensor, quant_max: int) -> Tensor:
    """Return the scale of each output channel that maps its largest absolute weight to `quant_max`."""
    return weight.flatten(1).abs().amax(1) / quant_max


def compute_mse_scale(weight: Tensor, quant_max: int) -> Tensor:
    """Return the scale of each output channel that minimizes the squared rounding and clipping error.

    With few quantization levels, clipping the largest weights lowers the total error.
    """
    weight = weight.flatten(1)
    clip_ratios = torch.linspace(0.5, 1, 11)[:, None]
    candidate_scales = clip_ratios * weight.abs().amax(1).clamp(min=1e-12) / quant_max
    errors = []
    for scale in candidate_scales[..., None]:
        quantized = (weight / scale).round().clamp(-quant_max, quant_max) * scale
        errors.append((quantized - weight).square().sum(1))
    best_indices = torch.stack(errors).argmin(0, keepdim=True)
    return candidate_scales.gather(0, best_indices)[0]


def compute_min_weight_scale(bias: Tensor, input_scale: Tensor) -> Tensor:
    """Return the smallest weight scale of each output channel at which the quantized `bias` fits int32.

    Runtimes quantize the bias with the scale `input_scale * weight_scale`.
    """
    return bias.detach().abs() / (input_scale * MAX_QUANTIZED_BIAS)


def quantize_weights_gptq(weight: Tensor, scale: Tensor, quant_max: int, hessian: Tensor | None) -> Tensor:
    """Round `weight` to integer multiples of `scale` within ±`quant_max`, and return it as floats.

    `scale` is [out_channels]. `hessian` is [groups, features, features]; with None, round to nearest.
    """
    levels = weight.detach().flatten(1) / scale[:, None]
    if hessian is not None:
        levels = _round_with_error_compensation(levels, quant_max, hessian)
    levels = levels.round().clamp(-quant_max, quant_max)
    return (levels * scale[:, None]).view(weight.shape)


def _round_with_error_compensation(levels: Tensor, quant_max: int, hessian: Tensor) -> Tensor:
    """Run GPTQ on `levels`, the weights in units of their scale, as [out_channels, features]."""
    group_count, feature_count, _ = hessian.shape
    damping = HESSIAN_DAMPING * hessian.diagonal(dim1=1, dim2=2).mean(1) + 1e-8
    damped_hessian = hessian + damping[:, None, None] * torch.eye(feature_count)
    # With damped_hessian = U U^T and U upper triangular, U[:j, j] propagates earlier errors to column j.
    upper = torch.linalg.cholesky(damped_hessian.flip(1, 2)).flip(1, 2)
    propagation = upper / upper.diagonal(dim1=1, dim2=2)[:, None]

    unrounded = levels.view(group_count, -1, feature_count).mT.contiguous()
    errors = torch.zeros_like(unrounded)
    for start in range(0, feature_count, BLOCK_SIZE):
        block = slice(start, start + BLOCK_SIZE)
        compensated = unrounded[:, block] + propagation[:, :start, block].mT @ errors[:, :start]
        for offset, column in enumerate(range(feature_count)[block]):
            rounded = compensated[:, offset].round().clamp_(-quant_max, quant_max)
            errors[:, column] = unrounded[:, column] - rounded
            compensated.addcmul_(propagation[:, column, block, None], errors[:, column, None])
    return (unrounded - errors).mT.reshape(levels.shape)
