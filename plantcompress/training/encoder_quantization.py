"""Quantize the ONNX model of a frozen encoder with ONNX Runtime's tools, in a few seconds.

Transformers get dynamic quantization of their matrix products. Convolutional networks get static
quantization, because ONNX Runtime has no fast kernel for a dynamically quantized convolution.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from onnxruntime import quantization
from torch import Tensor
from torch.nn import functional

from plantcompress.inference.onnxruntime_session import create_ort_session

# `reduce_range` limits weights to `WEIGHT_MAX`, so that 16-bit sums do not saturate on CPUs without VNNI.
WEIGHT_OPTIONS: dict[str, Any] = {"per_channel": True, "reduce_range": True}
WEIGHT_MAX = 64
STATIC_OP_TYPES = ["Conv", "Add", "Relu", "Clip", "LeakyRelu", "MaxPool", "Concat"]
# The first convolutions cause most of the error, so this fraction of them stays in float32.
FLOAT_CONVOLUTION_FRACTION = 0.1
CALIBRATION_BATCH_SIZE = 4

type InputFeed = dict[str, Any]


class _CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, feeds: list[InputFeed]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> InputFeed | None:
        return next(self._feeds, None)


def quantize_encoder(float_content: bytes, int8_file: Path, calibration_inputs: Tensor) -> None:
    """Quantize the operator, MatMul or Conv, that has more weights. The inputs are [count, 3, size, size]."""
    model = onnx.load_from_string(float_content)
    if _count_weights(model, "MatMul") > _count_weights(model, "Conv"):
        quantization.quantize_dynamic(model, int8_file, op_types_to_quantize=["MatMul"], **WEIGHT_OPTIONS)
        return

    nodes = list(model.graph.node)
    convolution_indices = [index for index, node in enumerate(nodes) if node.op_type == "Conv"]
    first_int8_index = convolution_indices[int(FLOAT_CONVOLUTION_FRACTION * len(convolution_indices))]
    input_name = model.graph.input[0].name
    feeds = [{input_name: batch.numpy()} for batch in calibration_inputs.split(CALIBRATION_BATCH_SIZE)]
    _correct_biases(model, [node for node in nodes[first_int8_index:] if node.op_type == "Conv"], feeds)
    quantization.quantize_static(
        model,
        int8_file,
        _CalibrationReader(feeds),
        op_types_to_quantize=STATIC_OP_TYPES,
        nodes_to_exclude=[node.name for node in nodes[:first_int8_index]],
        activation_type=quantization.QuantType.QUInt8,
        **WEIGHT_OPTIONS,
    )


def _count_weights(model: onnx.ModelProto, op_type: str) -> int:
    weight_names = {node.input[1] for node in model.graph.node if node.op_type == op_type}
    return sum(math.prod(tensor.dims) for tensor in model.graph.initializer if tensor.name in weight_names)


def _correct_biases(
    model: onnx.ModelProto, convolutions: list[onnx.NodeProto], feeds: list[InputFeed]
) -> None:
    """Round the weights of `convolutions` in place, with bias correction (Nagel et al. 2019).

    Each bias absorbs the mean output error that the rounding causes on `feeds`.
    """
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}
    mean_inputs = _compute_mean_activations(model, sorted({node.input[0] for node in convolutions}), feeds)
    for node in convolutions:
        tensors = [initializers[name] for name in node.input[1:] if name in initializers]
        if len(tensors) < 2:  # The convolution has no bias, or computes its weight.
            continue
        weight, bias = (torch.tensor(numpy_helper.to_array(tensor)) for tensor in tensors)
        scale = weight.abs().amax(dim=(1, 2, 3), keepdim=True).clamp(min=1e-12) / WEIGHT_MAX
        rounded_weight = (weight / scale).round() * scale
        attributes = {entry.name: onnx.helper.get_attribute_value(entry) for entry in node.attribute}
        output_error = functional.conv2d(
            mean_inputs[node.input[0]],
            weight - rounded_weight,
            stride=attributes["strides"],
            padding=attributes["pads"][:2],
            dilation=attributes["dilations"],
            groups=attributes["group"],
        )
        corrected_bias = bias + output_error.mean(dim=(1, 2))
        for tensor, values in zip(tensors, (rounded_weight, corrected_bias), strict=True):
            tensor.CopyFrom(numpy_helper.from_array(values.numpy(), tensor.name))


def _compute_mean_activations(
    model: onnx.ModelProto, names: list[str], feeds: list[InputFeed]
) -> dict[str, Tensor]:
    """Return the mean over images, [channels, height, width], of each tensor in `names`."""
    output_count = len(model.graph.output)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = create_ort_session(model.SerializeToString(), optimize=False)
    del model.graph.output[output_count:]
    means: dict[str, Tensor] = {}
    for feed in feeds:
        for name, values in zip(names, session.run(names, feed), strict=True):
            means[name] = means.get(name, 0) + torch.from_numpy(np.mean(values, axis=0)) / len(feeds)
    return means
