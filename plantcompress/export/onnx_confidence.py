"""Apply a `Calibration` to an ONNX model, and read its outlier detector back. No torch is imported.

The detector is a side branch from the input of the head to the output `outlier_score`. Its tensors have the
name prefix `DETECTOR_PREFIX`.
"""

import json
from collections import Counter

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from plantcompress.formats.calibration import Calibration, OutlierDetector, get_detector_shape
from plantcompress.inference.onnxruntime_session import FEATURES_OUTPUT, OUTLIER_OUTPUT, OnnxRuntimeSession

LAYER_OP_TYPES = ("Conv", "Gemm", "MatMul")
# Scaling the first input of one of these operators scales its output.
HOMOGENEOUS_OP_TYPES = ("Reshape", "Flatten", "Squeeze", "Transpose", "Div")
DETECTOR_PREFIX = "outlier_"

NodeInput = tuple[onnx.NodeProto, int]


def apply_calibration(model: onnx.ModelProto, calibration: Calibration) -> None:
    """Add the fitted values of `calibration` to the uncalibrated `model`, in place."""
    if calibration.calibration_temperature is not None:
        _scale_logits(model.graph, np.float32(1 / calibration.calibration_temperature))
    if calibration.outlier_detector is not None:
        _add_outlier_detector(model, calibration.outlier_detector)
    if calibration.unsure_below is not None:
        model.metadata_props.add(key="unsure_below", value=json.dumps(calibration.unsure_below))
    if calibration.logit_range is not None:
        model.metadata_props.add(key="logit_range", value="[{:g},{:g}]".format(*calibration.logit_range))


def add_placeholder_calibration(model: onnx.ModelProto) -> None:
    """Give the uncalibrated `model` arbitrary calibration values of the size of the fitted ones, in place."""
    session = OnnxRuntimeSession(serialize_with_features(model))
    _, features = session.compute_features(np.zeros((1, session.image_size, session.image_size, 3), np.uint8))
    unit_count, input_count = get_detector_shape(features.shape[1])
    detector = OutlierDetector.from_arrays(
        weight=np.full((unit_count, input_count), np.iinfo(np.int8).max, np.int8),
        scale=np.full(unit_count, 1e-4, np.float32),
        bias=np.full(unit_count, -1, np.float32),
    )
    placeholder = Calibration(
        calibration_temperature=1, unsure_below=0.1234, outlier_detector=detector, logit_range=(-100, 100)
    )
    apply_calibration(model, placeholder)


def measure_calibration_bytes(model: onnx.ModelProto) -> int:
    """Return the number of bytes that calibration adds to the uncalibrated `model`."""
    calibrated_model = onnx.ModelProto()
    calibrated_model.CopyFrom(model)
    add_placeholder_calibration(calibrated_model)
    return calibrated_model.ByteSize() - model.ByteSize()


def serialize_with_features(model: onnx.ModelProto) -> bytes:
    """Serialize `model` with the head's input as the additional output `features`, [batch, feature count]."""
    graph = model.graph
    node_count = len(graph.node)
    graph.node.extend(_create_feature_nodes(model, FEATURES_OUTPUT))
    graph.output.append(helper.make_tensor_value_info(FEATURES_OUTPUT, onnx.TensorProto.FLOAT, shape=None))
    content = model.SerializeToString()
    del graph.node[node_count:]
    del graph.output[-1]
    return content


def read_outlier_detector(model: onnx.ModelProto) -> OutlierDetector | None:
    """Return the detector of `model`, or None if the file has none."""
    arrays = {
        tensor.name.removeprefix(DETECTOR_PREFIX): numpy_helper.to_array(tensor)
        for tensor in model.graph.initializer
        if tensor.name.startswith(DETECTOR_PREFIX)
    }
    if not arrays:
        return None
    return OutlierDetector.from_arrays(arrays["weight"], arrays["scale"], arrays["bias"])


def remove_outlier_detector(model: onnx.ModelProto) -> None:
    """Remove the detector's nodes, initializers and output from `model` in place, if it has them."""
    graph = model.graph
    for node in [node for node in graph.node if _is_detector_node(node)]:
        graph.node.remove(node)
    # The detector's entries are the last of both lists.
    for entries in (graph.initializer, graph.output):
        while entries and entries[-1].name.startswith(DETECTOR_PREFIX):
            del entries[-1]


def find_head(model: onnx.ModelProto) -> onnx.NodeProto:
    """Return the last convolution or matrix multiplication on the way to `logits`."""
    layers = [node for node in model.graph.node if node.op_type in LAYER_OP_TYPES]
    return next(node for node in reversed(layers) if not _is_detector_node(node))


def _is_detector_node(node: onnx.NodeProto) -> bool:
    return node.output[0].startswith(DETECTOR_PREFIX)


def _get_producers(graph: onnx.GraphProto) -> dict[str, onnx.NodeProto]:
    return {name: node for node in graph.node for name in node.output}


def _create_feature_nodes(model: onnx.ModelProto, output_name: str) -> list[onnx.NodeProto]:
    """Return nodes that compute the head's input, pooled and flattened, as the tensor `output_name`."""
    head = find_head(model)
    input_name = head.input[0]
    nodes = []
    if head.op_type == "Conv":
        nodes.append(helper.make_node("GlobalAveragePool", [input_name], [f"{output_name}_map"]))
        input_name = nodes[0].output[0]
    else:
        # A second consumer of a Reshape of dequantized values would stop ONNX Runtime from fusing the head.
        producers = _get_producers(model.graph)
        reshape = producers[input_name]
        if reshape.op_type == "Reshape" and producers[reshape.input[0]].op_type == "DequantizeLinear":
            input_name = reshape.input[0]
    return [*nodes, helper.make_node("Flatten", [input_name], [output_name])]


def _add_outlier_detector(model: onnx.ModelProto, detector: OutlierDetector) -> None:
    graph = model.graph

    def add_constant(name: str, values: NDArray[np.generic]) -> str:
        graph.initializer.append(numpy_helper.from_array(values, DETECTOR_PREFIX + name))
        return DETECTOR_PREFIX + name

    def add_node(op_type: str, *inputs: str, **attributes: int) -> str:
        output_name = f"{DETECTOR_PREFIX}{op_type.lower()}"
        graph.node.append(helper.make_node(op_type, inputs, [output_name], **attributes))  # type: ignore[arg-type]
        return output_name

    features = f"{DETECTOR_PREFIX}input"
    graph.node.extend(_create_feature_nodes(model, features))
    feature_axis = add_constant("axis", np.array([1], np.int64))
    start = add_constant("start", np.array([0], np.int64))
    end = add_constant("end", np.array(detector.weight.shape[1:], np.int64))
    inputs = add_node("Slice", features, start, end, feature_axis)
    weight = add_node("Cast", add_constant("weight", detector.weight), to=onnx.TensorProto.FLOAT)
    weight = add_node("Mul", weight, add_constant("scale", detector.scale[:, None]))
    activations = add_node(
        "Relu", add_node("Gemm", inputs, weight, add_constant("bias", detector.bias), transB=1)
    )
    graph.node.append(
        helper.make_node("ReduceSum", [activations, feature_axis], [OUTLIER_OUTPUT], keepdims=0)
    )
    graph.output.append(helper.make_tensor_value_info(OUTLIER_OUTPUT, onnx.TensorProto.FLOAT, ["batch"]))


def _scale_logits(graph: onnx.GraphProto, factor: np.float32) -> None:
    """Multiply `logits` by `factor` in the head's constants or, after a nonlinear head, in a new node."""
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    producers = _get_producers(graph)
    use_counts = Counter(name for node in graph.node for name in node.input)

    def find_constant_inputs(node: onnx.NodeProto) -> list[NodeInput] | None:
        """Return the constant inputs that scale the output of `node` together, or None if there are none."""
        constant_inputs = []
        for index in _list_scaling_input_indices(node):
            name = node.input[index]
            upstream_inputs = None
            if name in initializers and initializers[name].data_type == onnx.TensorProto.FLOAT:
                upstream_inputs = [(node, index)]
            elif name in producers and use_counts[name] == 1:
                upstream_inputs = find_constant_inputs(producers[name])
            if upstream_inputs is None:
                return None
            constant_inputs += upstream_inputs
        return constant_inputs or None

    last_node = producers["logits"]
    constant_inputs = find_constant_inputs(last_node)
    if constant_inputs is None:
        last_node.output[0] = "unscaled_logits"
        graph.initializer.append(numpy_helper.from_array(np.asarray(factor), "logit_scale"))
        graph.node.append(helper.make_node("Mul", ["unscaled_logits", "logit_scale"], ["logits"]))
        return
    for node, index in constant_inputs:
        tensor = initializers[node.input[index]]
        values = np.asarray(numpy_helper.to_array(tensor) * factor)
        if use_counts[tensor.name] > 1:
            tensor = graph.initializer.add(name=f"{node.output[0]}_{index}")
            node.input[index] = tensor.name
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def _list_scaling_input_indices(node: onnx.NodeProto) -> list[int]:
    """Return the inputs of `node` that, all multiplied by one factor, multiply its output by that factor."""
    if node.op_type in LAYER_OP_TYPES:
        return [index for index in range(1, len(node.input)) if node.input[index]]
    if node.op_type == "Add":
        return [0, 1]
    if node.op_type in ("Mul", "DequantizeLinear"):
        return [1]
    return [0] if node.op_type in HOMOGENEOUS_OP_TYPES else []
