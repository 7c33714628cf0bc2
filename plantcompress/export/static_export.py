"""Convert a convolutional network, float or QDQ, to ONNX with the faster TorchScript exporter.

One recorded execution is exact if nothing in it depends on a tensor's values or shape. Any other network is
left to the default exporter. After optimization, both exporters give the same graph.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import onnx
import onnx_ir
import torch
from torch import fx

from plantcompress.console import log_debug
from plantcompress.errors import get_first_line
from plantcompress.models.model import Model, NormalizedInputModule
from plantcompress.models.registry import find_architecture
from plantcompress.models.torchscript_export import OPSET, export_with_torchscript
from plantcompress.quantization.graph import ExportedGraphModule, aten


def convert_static_network(model: Model, opset: int) -> onnx_ir.Model | None:
    """Return the network of `model` with its input normalization, or None if it is not a static CNN."""
    architecture = find_architecture(model.metadata.arch)
    if architecture is None or not architecture.is_convolutional:
        return None
    if isinstance(model.network, ExportedGraphModule) and not _remove_size_queries(model.network.graph):
        return None
    _register_qdq_operators()
    try:
        content = export_with_torchscript(
            NormalizedInputModule(model).eval(),
            model.create_blank_images(),
            input_name="image",
            output_names=["logits"],
            strict=True,
        )
    except Exception as error:  # Tracing runs the network's code, which can raise any exception.
        log_debug(f"The TorchScript exporter failed: {get_first_line(error)}")
        return None
    onnx_model = onnx_ir.from_proto(onnx.load_from_string(content))
    # The next opset only adds types, such as int4, to the operators of a CNN.
    onnx_model.opset_imports[""] = opset
    return None if any(node.op_type == "Shape" for node in onnx_model.graph) else onnx_model


def _remove_size_queries(graph: fx.GraphModule) -> bool:
    """Replace the batch size with -1 in each reshape, in place. Return whether it has no other use.

    The TorchScript exporter would record the batch size of its example as a constant.
    """
    size_nodes = graph.graph.find_nodes(op="call_function", target=aten.sym_size.int)
    for size_node in size_nodes:
        for user in list(size_node.users):
            if user.target is not aten.reshape.default:
                continue
            first_size, *other_sizes = user.args[1]
            if first_size is size_node and -1 not in other_sizes:
                user.update_arg(1, [-1, *other_sizes])
    graph.recompile()
    return not any(size_node.users for size_node in size_nodes)


def _register_qdq_operators() -> None:
    """Define the ONNX form of the operators that PT2E inserts."""
    translations: dict[str, Callable[..., Any]] = {
        "quantize_per_tensor": partial(_translate_activation_operator, "QuantizeLinear"),
        "dequantize_per_tensor": partial(_translate_activation_operator, "DequantizeLinear"),
        "dequantize_per_channel": _translate_weight_dequantization,
    }
    for name, translate in translations.items():
        torch.onnx.register_custom_op_symbolic(f"quantized_decomposed::{name}", translate, OPSET)


def _translate_activation_operator(
    op_type: str, graph: Any, values: Any, scale: Any, zero_point: Any, *_: Any
) -> Any:
    """Return the output of a new node of `op_type`. Activations are uint8, with one scale."""
    scale = graph.op("Constant", value_t=scale.node().t("value").float())
    zero_point = graph.op("Constant", value_t=zero_point.node().t("value").to(torch.uint8))
    return graph.op(op_type, values, scale, zero_point)


def _translate_weight_dequantization(graph: Any, weight: Any, scales: Any, zero_points: Any, *_: Any) -> Any:
    """Return the output of a new DequantizeLinear node. Weights have one scale for each output channel."""
    weight_type = onnx.TensorProto.INT8 if weight.type().dtype() == torch.int8 else onnx.TensorProto.UINT8
    zero_points = graph.op("Cast", zero_points, to_i=weight_type)
    return graph.op("DequantizeLinear", weight, scales, zero_points, axis_i=0)
