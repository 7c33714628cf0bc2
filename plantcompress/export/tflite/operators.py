"""Translate the layers of an `Int8Graph` into TFLite operators. Each function returns its output tensor."""

import math

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from plantcompress.export.int8_layers import (
    UINT8_MAX,
    Activation,
    Add,
    Convolution,
    GlobalAveragePool,
    Head,
    Layer,
    LeakyRelu,
    MaxPool,
    Normalization,
    WindowLayer,
)
from plantcompress.export.tflite.editor import ModelEditor
from plantcompress.inference.onnxruntime_session import OUTLIER_OUTPUT

INT8_MIN = -128
INT8_MAX = 127
RELU6_MAX = 6
# The operator versions that introduced each kernel.
INT8_VERSION = 2
PER_CHANNEL_CONVOLUTION_VERSION = 3
INT4_CONVOLUTION_VERSION = 7
INT8_FULLY_CONNECTED_VERSION = 4
# At this scale the int8 value 0 is the outlier threshold, 1. A unit that saturates is already above it.
OUTLIER_SCALE = 1 / 128


def add_activation(editor: ModelEditor, name: str, activation: Activation) -> int:
    """Add the int8 tensor [1, height, width, channels] that holds the uint8 `activation` minus 128."""
    shape = (1, activation.height, activation.width, activation.channels)
    return editor.add_activation(name, shape, (activation.scale, activation.zero_point + INT8_MIN))


def add_layer(editor: ModelEditor, name: str, layer: Layer, inputs: list[int]) -> int:
    """Add the operators of `layer`, whose input tensors are `inputs`. Its tensors are named after `name`."""
    output = _add_operation(editor, name, layer, inputs)
    has_full_range = (layer.output_min, layer.output_max) == (0, UINT8_MAX)
    if has_full_range or _get_fused_activation(layer) != schema.ActivationFunctionType.NONE:
        return output
    for operator_name, bound in (("MAXIMUM", layer.output_min), ("MINIMUM", layer.output_max)):
        clamp_name = f"{name}/{operator_name.lower()}"
        values = np.array([bound + INT8_MIN], np.int8)
        operands = [output, editor.add_constant(f"{clamp_name}/bound", values, *editor.get_qparams(output))]
        clamped = add_activation(editor, clamp_name, layer.output)
        output = editor.add_operator(operator_name, INT8_VERSION, operands, clamped)
    return output


def add_spatial_mean(editor: ModelEditor, name: str, source: int, output: int) -> int:
    axes = editor.add_constant(f"{name}/axes", np.array([1, 2], np.int32))
    return editor.add_operator("MEAN", INT8_VERSION, [source, axes], output, schema.ReducerOptionsT(True))


def add_reshape(editor: ModelEditor, name: str, source: int, shape: list[int]) -> int:
    output = editor.add_activation(name, shape, editor.get_qparams(source))
    shape_tensor = editor.add_constant(f"{name}/shape", np.array(shape, np.int32))
    return editor.add_operator("RESHAPE", 1, [source, shape_tensor], output)


def add_head(editor: ModelEditor, name: str, head: Head, features: int, output: Activation) -> int:
    """Add `head` as a 1x1 convolution: older tflite-micro builds miscompute a per-channel linear layer."""
    weights = head.weights
    weight_scales = head.weight_scales
    if weights.dtype != np.int8:
        weight_scales = np.abs(weights).max(axis=1).clip(min=1e-6) / np.float32(INT8_MAX)
        weights = np.rint(weights / weight_scales[:, None]).astype(np.int8)
    unread_feature_count = head.input.channels - weights.shape[1]
    layer = Convolution(
        inputs=(head.input,),
        output=output,
        kernel_size=1,
        stride=1,
        padding=0,
        weights=np.pad(weights, ((0, 0), (0, unread_feature_count)))[:, None, None, :],
        weight_scales=weight_scales,
        bias=head.bias,
        is_depthwise=False,
    )
    return add_layer(editor, name, layer, [features])


def add_outlier_score(editor: ModelEditor, detector: Head, features: int) -> int:
    """Add the outlier score, [1, 1], of the tensor `features`. The range of the units applies their ReLU."""
    unit_count = len(detector.weights)
    units = add_head(editor, "outlier", detector, features, Activation(1, 1, unit_count, OUTLIER_SCALE, 0))
    ones = editor.add_constant("sum", np.full((1, unit_count), INT8_MAX, np.int8), scales=1 / INT8_MAX)
    score = editor.add_activation(OUTLIER_OUTPUT, (1, 1), (OUTLIER_SCALE, INT8_MIN))
    bias = editor.add_constant("sum/b", np.zeros(1, np.int32), scales=OUTLIER_SCALE / INT8_MAX)
    options = schema.FullyConnectedOptionsT()
    return editor.add_operator(
        "FULLY_CONNECTED", INT8_FULLY_CONNECTED_VERSION, [units, ones, bias], score, options
    )


def _add_operation(editor: ModelEditor, name: str, layer: Layer, inputs: list[int]) -> int:
    """Add `layer`, with its clamp only if that is a fused activation function."""
    output = add_activation(editor, name, layer.output)
    if isinstance(layer, Normalization):
        layer = _convert_normalization(layer)
    if isinstance(layer, Convolution):
        return _add_convolution(editor, name, layer, inputs[0], output)
    if isinstance(layer, MaxPool):
        source, padding = _add_padding(editor, name, layer, inputs[0])
        options = schema.Pool2DOptionsT(
            padding=padding,
            strideW=layer.stride,
            strideH=layer.stride,
            filterWidth=layer.kernel_size,
            filterHeight=layer.kernel_size,
        )
        return editor.add_operator("MAX_POOL_2D", INT8_VERSION, [source], output, options)
    if isinstance(layer, Add):
        options = schema.AddOptionsT(fusedActivationFunction=_get_fused_activation(layer))
        return editor.add_operator("ADD", INT8_VERSION, inputs, output, options)
    if isinstance(layer, LeakyRelu):
        options = schema.LeakyReluOptionsT(alpha=layer.negative_slope)
        return editor.add_operator("LEAKY_RELU", INT8_VERSION, inputs, output, options)
    if isinstance(layer, GlobalAveragePool):
        return add_spatial_mean(editor, name, inputs[0], output)
    raise TypeError(f"{type(layer).__name__} has no TFLite operator.")


def _add_convolution(editor: ModelEditor, name: str, layer: Convolution, source: int, output: int) -> int:
    source, padding = _add_padding(editor, name, layer, source)
    # Depthwise weights have the shape [1, height, width, channels].
    channel_axis = 3 if layer.is_depthwise else 0
    weights = editor.add_constant(
        f"{name}/w",
        layer.weights.swapaxes(0, channel_axis),
        scales=layer.weight_scales,
        channel_axis=channel_axis,
        is_int4=layer.is_int4,
    )
    bias_scales = np.float32(layer.input.scale) * layer.weight_scales
    bias = editor.add_constant(f"{name}/b", layer.quantize_bias(), scales=bias_scales)
    fields = {
        "padding": padding,
        "strideW": layer.stride,
        "strideH": layer.stride,
        "fusedActivationFunction": _get_fused_activation(layer),
    }
    version = INT4_CONVOLUTION_VERSION if layer.is_int4 else PER_CHANNEL_CONVOLUTION_VERSION
    inputs = [source, weights, bias]
    if layer.is_depthwise:
        options = schema.DepthwiseConv2DOptionsT(depthMultiplier=1, **fields)
        return editor.add_operator("DEPTHWISE_CONV_2D", version, inputs, output, options)
    return editor.add_operator("CONV_2D", version, inputs, output, schema.Conv2DOptionsT(**fields))


def _add_padding(editor: ModelEditor, name: str, layer: WindowLayer, source: int) -> tuple[int, int]:
    """Return the input tensor and the padding mode of `layer`, adding an operator if no mode is equivalent.

    With a stride of 2 and an even size, the mode SAME pads only the bottom and the right.
    """
    if layer.padding == 0:
        return source, schema.Padding.VALID
    if _has_same_padding(layer, layer.input.height) and _has_same_padding(layer, layer.input.width):
        return source, schema.Padding.SAME
    amounts = np.array([[0, 0], [layer.padding] * 2, [layer.padding] * 2, [0, 0]], np.int32)
    scale, zero_point = editor.get_qparams(source)
    padded_shape = (editor.get_shape(source) + amounts.sum(axis=1)).tolist()
    padded = editor.add_activation(f"{name}/padded", padded_shape, (scale, zero_point))
    inputs = [source, editor.add_constant(f"{name}/pad", amounts)]
    if isinstance(layer, MaxPool):
        minimum = editor.add_constant(f"{name}/fill", np.array([INT8_MIN], np.int8), scale, zero_point)
        return editor.add_operator("PADV2", INT8_VERSION, [*inputs, minimum], padded), schema.Padding.VALID
    return editor.add_operator("PAD", INT8_VERSION, inputs, padded), schema.Padding.VALID


def _has_same_padding(layer: WindowLayer, input_size: int) -> bool:
    """Return whether the mode SAME gives the windows of `layer` along an axis of `input_size` pixels."""
    output_size = math.ceil(input_size / layer.stride)
    total_padding = (output_size - 1) * layer.stride + layer.kernel_size - input_size
    is_centered = layer.kernel_size == 2 * layer.padding + 1
    return is_centered and total_padding // 2 == layer.padding


def _get_fused_activation(layer: Layer) -> int:
    """Return the TFLite activation function that clamps to the output range of `layer`, or else NONE."""
    zero_point = layer.output.zero_point
    relu6_max = min(UINT8_MAX, zero_point + round(RELU6_MAX / layer.output.scale))
    output_range = (layer.output_min, layer.output_max)
    if output_range == (0, UINT8_MAX) or not isinstance(layer, Convolution | Add):
        return schema.ActivationFunctionType.NONE
    if output_range == (zero_point, UINT8_MAX):
        return schema.ActivationFunctionType.RELU
    if output_range == (zero_point, relu6_max):
        return schema.ActivationFunctionType.RELU6
    return schema.ActivationFunctionType.NONE


def _convert_normalization(layer: Normalization) -> Convolution:
    """Return `layer` as a 1x1 depthwise convolution."""
    return Convolution(
        inputs=layer.inputs,
        output=layer.output,
        kernel_size=1,
        stride=1,
        padding=0,
        weights=np.full((len(layer.factors), 1, 1, 1), INT8_MAX, np.int8),
        weight_scales=layer.factors / np.float32(INT8_MAX),
        bias=-layer.shifts * layer.factors,
        is_depthwise=True,
    )
