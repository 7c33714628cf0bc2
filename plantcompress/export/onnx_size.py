"""Graph passes that reduce the size of an ONNX file. Each modifies its model in place."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes import common as common_passes

from plantcompress.errors import InputError
from plantcompress.export.int8_layers import fits_int4
from plantcompress.export.onnx_passes import DEQUANTIZE_OP, get_constant, insert_float_cast, insert_node
from plantcompress.quantization.quantizer import INT8_WEIGHT_MAX

# A protobuf message is limited to 2 GiB, of which the graph needs a part.
MAX_INITIALIZER_BYTES = 2_100_000_000
FLOAT16_SAVED_BYTES_PER_WEIGHT = 2
INT8_SAVED_BYTES_PER_WEIGHT = 3
CONV_ATTRIBUTE_DEFAULTS: dict[str, Any] = {
    "auto_pad": "NOTSET",
    "group": 1,
    "dilations": (1, 1),
    "strides": (1, 1),
    "pads": (0, 0, 0, 0),
}


def pack_int4_weights(model: ir.Model) -> None:
    """Store int8 weights as int4 where they fit. They are cast back at load time, so int8 kernels run."""
    for node in list(model.graph):
        if node.op_type not in (DEQUANTIZE_OP, "Cast"):
            continue
        weight = get_constant(node.inputs[0])
        if weight is not None and fits_int4(weight):
            int4_weight = weight.astype(ir.DataType.INT4.numpy())
            node.replace_input_with(0, insert_node(node, "Cast", int4_weight, to=ir.DataType.INT8))


def fit_protobuf_limit(model: ir.Model) -> None:
    """Store the largest float32 weights as float16, or if necessary int8, to fit `MAX_INITIALIZER_BYTES`.

    They are cast back to float32 at load time. A model within the limit is not changed.
    """
    initializers = {
        value: value.const_value.numpy()
        for value in model.graph.initializers.values()
        if value.const_value is not None
    }
    excess_bytes = sum(array.nbytes for array in initializers.values()) - MAX_INITIALIZER_BYTES
    weights = {
        value: array for value, array in initializers.items() if array.dtype == np.float32 and array.ndim > 1
    }
    weight_count = sum(weight.size for weight in weights.values())
    if excess_bytes > INT8_SAVED_BYTES_PER_WEIGHT * weight_count:
        raise InputError(
            f"The model exceeds the ONNX file limit of {MAX_INITIALIZER_BYTES:,} bytes even with int8 "
            "weights. Choose a smaller `arch`."
        )
    use_int8 = excess_bytes > FLOAT16_SAVED_BYTES_PER_WEIGHT * weight_count
    first_node = model.graph[0]
    for value, weight in sorted(weights.items(), key=lambda item: -item[1].size):
        if excess_bytes <= 0:
            break
        if use_int8:
            replacement = _insert_int8_weight(first_node, weight)
            excess_bytes -= INT8_SAVED_BYTES_PER_WEIGHT * weight.size
        else:
            replacement = insert_float_cast(first_node, weight.astype(np.float16))
            excess_bytes -= FLOAT16_SAVED_BYTES_PER_WEIGHT * weight.size
        value.replace_all_uses_with(replacement)


def _insert_int8_weight(before: ir.Node, weight: NDArray[Any]) -> ir.Value:
    """Insert `weight` as int8 with one scale per index of its first axis. Return its dequantized value."""
    reduced_axes = tuple(range(1, weight.ndim))
    channel_maxima = np.abs(weight).max(reduced_axes, keepdims=True).clip(1e-12)
    scale = channel_maxima / np.float32(INT8_WEIGHT_MAX)
    int8_weight = (weight / scale).round().astype(np.int8)
    return insert_node(before, "Mul", insert_float_cast(before, int8_weight), scale)


def strip_model(model: ir.Model) -> None:
    """Remove the names, shapes, metadata and duplicates that a runtime does not need.

    They are a quarter of a small file, and the metadata contains paths of the exporting machine.
    """
    cleanup_passes = (
        common_passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common_passes.DeduplicateInitializersPass(size_limit=16),
        common_passes.CommonSubexpressionEliminationPass(),
        common_passes.RemoveUnusedNodesPass(),
        common_passes.RemoveUnusedOpsetsPass(),
        common_passes.TopologicalSortPass(),
        common_passes.ClearMetadataAndDocStringPass(),
    )
    for cleanup_pass in cleanup_passes:
        cleanup_pass(model)
    graph = model.graph
    _strip_internal_values(graph)
    for node in graph:
        node.name = None
        if node.op_type == "Conv":
            _remove_default_conv_attributes(node)
    for value in (*graph.inputs, *graph.outputs):
        value.metadata_props.clear()
        assert value.shape is not None
        value.shape = ir.Shape(["batch", *value.shape[1:]])
    graph.metadata_props.clear()
    model.metadata_props.clear()
    model.producer_name = "plantcompress"
    model.producer_version = None


def _strip_internal_values(graph: ir.Graph) -> None:
    """Rename initializers and intermediate values to base-36 numbers, and remove their type information."""
    values = list(graph.initializers.values())
    for node in graph:
        values.extend(node.outputs)
    internal_values = [value for value in values if not value.is_graph_output()]
    for index, value in enumerate(internal_values):
        value.metadata_props.clear()
        value.name = np.base_repr(index, 36)
        value.shape = None
        value.type = None


def _remove_default_conv_attributes(node: ir.Node) -> None:
    for name, default in CONV_ATTRIBUTE_DEFAULTS.items():
        if name in node.attributes and np.array_equal(node.attributes[name].value, default):
            del node.attributes[name]
