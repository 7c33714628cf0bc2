"""Graph passes that rewrite an ONNX model into patterns for which ONNX Runtime has fast, exact kernels.

Each pass takes a node and returns the value that replaces its output, or None to keep the node.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
import onnxscript.optimizer
from numpy.typing import NDArray

from plantcompress.export.onnx_confidence import LAYER_OP_TYPES
from plantcompress.quantization.quantizer import UINT8_OFFSET

QUANTIZE_OP = "QuantizeLinear"
DEQUANTIZE_OP = "DequantizeLinear"

NodeInput = ir.Value | NDArray[Any] | None


def optimize_for_onnxruntime(model: ir.Model) -> None:
    """Apply onnxscript's optimizer and then the passes of this module to `model`, in place."""
    onnxscript.optimizer.optimize_ir(model)
    rewrite_passes = (
        _replace_spatial_mean,
        _expand_hard_sigmoid_gate,
        _remove_input_requantization,
        _fold_weight_transpose,
        _rewrite_dequantization,
        _remove_redundant_relu,
    )
    for rewrite_node in rewrite_passes:
        for node in list(model.graph):
            output = node.outputs[0]
            if not output.uses():
                continue
            replacement = rewrite_node(node)
            if replacement is not None:
                output.replace_all_uses_with(replacement)
        onnxscript.optimizer.remove_unused_nodes(model)


def get_constant(value: ir.Value | None) -> NDArray[Any] | None:
    """Return the array of an initializer or of a Constant node's output, or else None."""
    if value is None:
        return None
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def insert_node(before: ir.Node, op_type: str, *inputs: NodeInput, **attributes: Any) -> ir.Value:
    """Insert a node ahead of `before` and return its output. Arrays in `inputs` become Constant nodes."""
    input_values: list[ir.Value | None] = []
    for node_input in inputs:
        if isinstance(node_input, np.ndarray):
            input_values.append(insert_node(before, "Constant", value=ir.tensor(node_input)))
        else:
            input_values.append(node_input)
    node = ir.node(op_type, input_values, attributes)
    before.prepend(node)
    return node.outputs[0]


def insert_float_cast(before: ir.Node, node_input: NodeInput) -> ir.Value:
    """Insert a Cast of `node_input` to float32 ahead of `before` and return its output."""
    return insert_node(before, "Cast", node_input, to=int(ir.DataType.FLOAT))


def _replace_spatial_mean(node: ir.Node) -> ir.Value | None:
    """Replace a mean over height and width, which has no int8 or NCHWc kernel, with GlobalAveragePool."""
    if node.op_type != "ReduceMean" or len(node.inputs) < 2 or not node.attributes.get_int("keepdims", 1):
        return None
    features = node.inputs[0]
    if features is None or features.shape is None or len(features.shape) != 4:
        return None
    axes = get_constant(node.inputs[1])
    if axes is None or sorted(axes % 4) != [2, 3]:
        return None
    return insert_node(node, "GlobalAveragePool", features)


def _expand_hard_sigmoid_gate(node: ir.Node) -> ir.Value | None:
    """Write the gate of `x * HardSigmoid(y)` as Mul, Add and Clip: OpenCV fuses it as if `y` were `x`."""
    if node.op_type != "HardSigmoid" or all(user.op_type != "Mul" for user in _list_users(node)):
        return None
    slope = np.array(node.attributes.get_float("alpha", 0.2), np.float32)
    offset = np.array(node.attributes.get_float("beta", 0.5), np.float32)
    linear = insert_node(node, "Add", insert_node(node, "Mul", node.inputs[0], slope), offset)
    return insert_node(node, "Clip", linear, np.array(0, np.float32), np.array(1, np.float32))


def _remove_input_requantization(node: ir.Node) -> ir.Value | None:
    """Bypass the normalization and quantization of the input if together they reproduce its pixels."""
    chain = _match_producer_chain(node, QUANTIZE_OP, "Mul", "Sub", "Cast", "Transpose")
    if not chain:
        return None
    _, multiply, subtract, _, transpose = chain
    image = transpose.inputs[0]
    if image is None or not image.is_graph_input():
        return None
    scale = get_constant(node.inputs[1])
    zero_point = get_constant(node.inputs[2])
    normalization_scale = get_constant(multiply.inputs[1])
    normalization_shift = get_constant(subtract.inputs[1])
    if scale is None or zero_point is None or normalization_scale is None or normalization_shift is None:
        return None
    if np.allclose(normalization_scale, scale) and np.allclose(normalization_shift, zero_point):
        return transpose.outputs[0]
    return None


def _fold_weight_transpose(node: ir.Node) -> ir.Value | None:
    """Store the quantized weight of a per-token linear layer transposed, as MatMul reads it."""
    chain = _match_producer_chain(node, "Transpose", DEQUANTIZE_OP)
    if not chain:
        return None
    _, dequantize = chain
    weight = get_constant(dequantize.inputs[0])
    if weight is None or weight.ndim != 2:
        return None
    return insert_node(node, DEQUANTIZE_OP, np.ascontiguousarray(weight.T), *dequantize.inputs[1:], axis=1)


def _rewrite_dequantization(node: ir.Node) -> ir.Value | None:
    """Replace DequantizeLinear with Cast and Mul at the inputs of layers that use float arithmetic.

    ONNX Runtime constant-folds a weight behind Cast and Mul at load time, but never DequantizeLinear. It
    would also requantize, inaccurately, a float layer between DequantizeLinear and QuantizeLinear.
    """
    if node.op_type != DEQUANTIZE_OP:
        return None
    scale = get_constant(node.inputs[1])
    if scale is None:
        return None
    weight = get_constant(node.inputs[0])
    if weight is not None:
        return _rewrite_weight_dequantization(node, weight, scale)
    for user in _list_users(node):
        if user.op_type in LAYER_OP_TYPES and not _is_int8_arithmetic_weight(user.inputs[1]):
            zero_point = np.asarray(get_constant(node.inputs[2]), np.float32)
            centered = insert_node(node, "Sub", insert_float_cast(node, node.inputs[0]), zero_point)
            user.replace_input_with(0, insert_node(node, "Mul", centered, scale))
    return None


def _rewrite_weight_dequantization(node: ir.Node, weight: NDArray[Any], scale: NDArray[Any]) -> ir.Value:
    """Drop the zero points of an int8 `weight`, or store a uint8 `weight` as int8 behind Cast and Mul."""
    channel_axis = node.attributes.get_int("axis", 1)
    if weight.dtype == np.int8:
        return insert_node(node, DEQUANTIZE_OP, node.inputs[0], scale, axis=channel_axis)
    scale_shape = [-1 if axis == channel_axis else 1 for axis in range(weight.ndim)]
    signed_weight = (weight.astype(np.int16) - UINT8_OFFSET).astype(np.int8)
    return insert_node(node, "Mul", insert_float_cast(node, signed_weight), scale.reshape(scale_shape))


def _remove_redundant_relu(node: ir.Node) -> ir.Value | None:
    """Remove a Relu whose users all quantize with a zero point of 0, which already clamps negative values."""
    if node.op_type != "Relu":
        return None
    for user in _list_users(node):
        if user.op_type != QUANTIZE_OP or get_constant(user.inputs[2]) != 0:
            return None
    return node.inputs[0]


def _is_int8_arithmetic_weight(value: ir.Value | None) -> bool:
    """Return whether `value` is a dequantized int8 constant. Weights for float arithmetic are uint8."""
    producer = _get_producer(value)
    if producer is None or producer.op_type != DEQUANTIZE_OP:
        return False
    weight = get_constant(producer.inputs[0])
    return weight is not None and weight.dtype == np.int8


def _match_producer_chain(node: ir.Node | None, *op_types: str) -> list[ir.Node]:
    """Return `node` and the successive producers of its first input if they have `op_types`, or else []."""
    chain = []
    for op_type in op_types:
        if node is None or node.op_type != op_type:
            return []
        chain.append(node)
        node = _get_producer(node.inputs[0])
    return chain


def _get_producer(value: ir.Value | None) -> ir.Node | None:
    return None if value is None else value.producer()


def _list_users(node: ir.Node) -> list[ir.Node]:
    return [use.node for use in node.outputs[0].uses()]
