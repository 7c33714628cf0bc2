"""FLOP counts and file size estimates of a torch network, computed without exporting it."""

import json

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from plantcompress.models.model import Model

FLOAT_WEIGHT_FRACTION = 0.008
"""The largest fraction of a quantized model's weights that is stored in float32 by default."""
FLOAT32_BYTES = 4

# Bytes of a quantized ONNX file in addition to its weights.
BYTES_PER_CHANNEL = 8  # A scale and a bias.
BYTES_PER_WEIGHTED_LAYER = 300  # Graph nodes and their quantization parameters.
BYTES_PER_WEIGHTLESS_LAYER = 150
BYTES_PER_FILE = 500


def count_gflops(model: Model) -> float:
    """Return the GFLOPs of a forward pass on one image. A multiply-accumulate counts as two FLOPs."""
    device = next(model.network.parameters()).device
    example_input = model.normalize_images(model.create_blank_images(count=1), device)
    # FlopCounterMode counts no FLOPs for fused attention kernels, so the unfused backend is selected.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter, torch.enable_grad():
        model.network.eval()(example_input)
    return counter.get_total_flops() / 1e9


def estimate_int8_bytes(model: Model) -> float:
    """Estimate the size in bytes of the ONNX file that the `quantize` stage would produce from `model`."""
    overhead_bytes = BYTES_PER_FILE + len(json.dumps(model.metadata.classes))
    weight_counts = []
    for layer in model.network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            weight_counts.append(layer.weight.numel())
            overhead_bytes += BYTES_PER_CHANNEL * len(layer.weight) + BYTES_PER_WEIGHTED_LAYER
        elif isinstance(layer, nn.LeakyReLU | nn.MaxPool2d):
            overhead_bytes += BYTES_PER_WEIGHTLESS_LAYER
        elif not isinstance(layer, nn.BatchNorm2d):  # Batch normalization is folded into the convolution.
            parameter_count = sum(parameter.numel() for parameter in layer.parameters(recurse=False))
            overhead_bytes += FLOAT32_BYTES * parameter_count
    float_weight_count = _estimate_float_weight_count(model.network, weight_counts)
    return overhead_bytes + sum(weight_counts) + (FLOAT32_BYTES - 1) * float_weight_count


def _estimate_float_weight_count(network: nn.Module, weight_counts: list[int]) -> float:
    """Estimate how many weights stay in float32, given the weight count of each layer in module order.

    Only a layer that computes in float can keep float32 weights. That is the head alone, unless the network
    has smooth activation functions.
    """
    max_count = FLOAT_WEIGHT_FRACTION * sum(weight_counts)
    if any(isinstance(layer, nn.Hardswish | nn.SiLU | nn.GELU) for layer in network.modules()):
        return max_count
    head_weight_count = weight_counts[-1]
    return head_weight_count if head_weight_count <= max_count else 0
