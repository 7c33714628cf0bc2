"""Profile an ONNX model: file size, parameters, multiply-accumulates (MACs) and peak activation memory."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import onnx

from plantcompress.export.memory_plan import Buffer, compute_peak_bytes
from plantcompress.export.onnx_confidence import LAYER_OP_TYPES, remove_outlier_detector
from plantcompress.formats.report import ModelCost
from plantcompress.inference.onnxruntime_session import create_ort_session

TensorShapes = Mapping[str, list[int]]

INPUT_NAME = "image"
QDQ_OP_TYPES = ("QuantizeLinear", "DequantizeLinear")
FUSED_OP_TYPES = ("Relu", "Clip")
IN_PLACE_OP_TYPES = (*QDQ_OP_TYPES, *FUSED_OP_TYPES, "Reshape", "Flatten", "Squeeze", "Unsqueeze")
PARAMETER_DATA_TYPES = (
    onnx.TensorProto.FLOAT,
    onnx.TensorProto.FLOAT16,
    onnx.TensorProto.INT8,
    onnx.TensorProto.INT4,
)
# Shape inference replaces initializers with more elements than this by generated zeros.
MAX_RETAINED_INITIALIZER_ELEMENTS = 100_000


def profile_onnx_model(content: bytes) -> ModelCost:
    """Return the cost of the serialized ONNX model `content`, for one image.

    MACs are those of convolutions and matrix multiplications, attention included. Only the size
    includes the outlier detector.
    """
    model = onnx.load_from_string(content)
    remove_outlier_detector(model)
    image_size = model.graph.input[0].type.tensor_type.shape.dim[1].dim_value
    parameter_count = _count_parameters(model.graph)
    mac_nodes = [node for node in model.graph.node if node.op_type in LAYER_OP_TYPES]
    activation_nodes = _list_activation_nodes(model.graph)

    tensor_names = {INPUT_NAME}
    for node in mac_nodes:
        tensor_names.update(node.input[:2], node.output[:1])
    for node in activation_nodes:
        if not _is_sequence_conversion(node):
            tensor_names.update(name for name in node.output if name)
    shapes = _infer_shapes(model, sorted(tensor_names), image_size)

    macs = sum(_count_macs(node, shapes) for node in mac_nodes)
    peak_activation_bytes = _compute_peak_activation_bytes(activation_nodes, shapes)
    return ModelCost(
        size_bytes=len(content),
        ram_bytes=peak_activation_bytes,
        params=parameter_count,
        gflops=2 * macs / 1e9,
        macs=macs,
        peak_activation_bytes=peak_activation_bytes,
        image_size=image_size,
        sha256=hashlib.sha256(content).hexdigest(),
    )


def _count_macs(node: onnx.NodeProto, shapes: TensorShapes) -> int:
    output_element_count = math.prod(shapes[node.output[0]])
    if node.op_type == "Conv":
        weight_shape = shapes[node.input[1]]
        return output_element_count * math.prod(weight_shape[1:])
    return output_element_count * shapes[node.input[0]][-1]


def _count_parameters(graph: onnx.GraphProto) -> int:
    """Count learned values. Quantization parameters, input normalization, scalars and shapes are excluded."""
    element_counts = {
        tensor.name: math.prod(tensor.dims)
        for tensor in graph.initializer
        if tensor.data_type in PARAMETER_DATA_TYPES
    }
    # Input normalization is the sequence Cast, Sub, Mul.
    normalization_tensors: set[str] = set()
    parameter_count = 0
    for node in graph.node:
        is_normalization = node.op_type in ("Sub", "Mul") and node.input[0] in normalization_tensors
        if node.op_type == "Cast" or (is_normalization and node.op_type == "Sub"):
            normalization_tensors.add(node.output[0])
        input_names = list(node.input)
        if is_normalization or node.op_type in QDQ_OP_TYPES:
            input_names = input_names[:1]
        for name in input_names:
            if element_counts.get(name, 0) > 1:
                parameter_count += element_counts[name]
    return parameter_count


def _list_activation_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return the nodes that depend on the input's values, in execution order."""
    activation_names = {INPUT_NAME}
    nodes = []
    for node in graph.node:
        if node.op_type != "Shape" and activation_names.intersection(node.input):
            activation_names.update(node.output)
            nodes.append(node)
    return nodes


def _is_sequence_conversion(node: onnx.NodeProto) -> bool:
    """Match operators such as SplitToSequence, whose output has no shape, but not SequenceAt."""
    return "Sequence" in node.op_type and not node.op_type.startswith("Sequence")


def _infer_shapes(model: onnx.ModelProto, tensor_names: list[str], image_size: int) -> TensorShapes:
    """Return the shapes of `tensor_names` at batch size 1. This modifies `model`.

    It runs the model, because static shape inference fails on shapes that depend on the batch size.
    """
    del model.graph.output[:]
    _replace_large_initializers(model.graph)
    for name in tensor_names:
        output_name = f"shape/{name}"
        model.graph.node.append(onnx.helper.make_node("Shape", [name], [output_name]))
        output_info = onnx.helper.make_tensor_value_info(output_name, onnx.TensorProto.INT64, shape=None)
        model.graph.output.append(output_info)
    session = create_ort_session(model.SerializeToString(), optimize=False)
    shapes = session.run(None, {INPUT_NAME: np.zeros((1, image_size, image_size, 3), np.uint8)})
    return {name: np.asarray(shape).tolist() for name, shape in zip(tensor_names, shapes, strict=True)}


def _replace_large_initializers(graph: onnx.GraphProto) -> None:
    """Replace large initializers by ConstantOfShape nodes.

    Shapes do not depend on the weights, and each copy of a large model's weights takes gigabytes.
    """
    for tensor in graph.initializer:
        if math.prod(tensor.dims) <= MAX_RETAINED_INITIALIZER_ELEMENTS:
            continue
        if tensor.data_type == onnx.TensorProto.INT4:  # ConstantOfShape does not support int4.
            continue
        shape_name = f"dims/{tensor.name}"
        zero = onnx.helper.make_tensor(name="", data_type=tensor.data_type, dims=[1], vals=[0])
        graph.node.insert(
            0, onnx.helper.make_node("ConstantOfShape", [shape_name], [tensor.name], value=zero)
        )
        tensor.CopyFrom(onnx.numpy_helper.from_array(np.array(tensor.dims, np.int64), shape_name))


def _compute_peak_activation_bytes(nodes: list[onnx.NodeProto], shapes: TensorShapes) -> int:
    """Return the maximum size of simultaneously live activations.

    Each buffer is freed after its last use, and int8 layers are fused as runtimes fuse them.
    """
    consumer_op_types: defaultdict[str, set[str]] = defaultdict(set)
    for node in reversed(nodes):
        # A fused clamp is part of its producer, whose consumers are then those of the clamp.
        op_types = consumer_op_types[node.output[0]] if node.op_type in FUSED_OP_TYPES else {node.op_type}
        for name in node.input:
            consumer_op_types[name].update(op_types)

    image_buffer = Buffer(size_bytes=math.prod(shapes[INPUT_NAME]), first_step=0, last_step=0)
    buffers = [image_buffer]
    buffer_by_tensor = {INPUT_NAME: image_buffer}
    for step, node in enumerate(nodes):
        input_buffers = [buffer_by_tensor[name] for name in node.input if name in buffer_by_tensor]
        for buffer in input_buffers:
            buffer.last_step = step
        # A device reads the camera buffer in its NHWC layout, so transposing it to NCHW allocates nothing.
        is_input_transpose = (
            node.op_type == "Transpose" and len(input_buffers) == 1 and input_buffers[0] is image_buffer
        )
        for name in node.output:
            if name not in shapes:
                continue
            if node.op_type in IN_PLACE_OP_TYPES or is_input_transpose:
                buffer_by_tensor[name] = input_buffers[0]
                continue
            bytes_per_element = 1 if consumer_op_types[name] == {"QuantizeLinear"} else 4
            size_bytes = bytes_per_element * math.prod(shapes[name])
            buffer_by_tensor[name] = Buffer(size_bytes=size_bytes, first_step=step, last_step=step)
            buffers.append(buffer_by_tensor[name])

    return compute_peak_bytes(buffers)
