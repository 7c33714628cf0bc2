"""Export a float or quantized model as the content of `model.onnx`."""

import json
from functools import cache

import onnx
import onnx_ir
import torch
from onnxscript._framework_apis import torch_2_11 as onnxscript_torch_api
from torch.nn.attention import SDPBackend, sdpa_kernel

from plantcompress.errors import InputError, get_first_line
from plantcompress.export.onnx_confidence import apply_calibration
from plantcompress.export.onnx_passes import optimize_for_onnxruntime
from plantcompress.export.onnx_size import fit_protobuf_limit, pack_int4_weights, strip_model
from plantcompress.export.static_export import convert_static_network
from plantcompress.models.model import Model, NormalizedInputModule, get_dynamic_batch_shapes
from plantcompress.quantization.quantizer import create_qdq_network

# int4 tensors need opset 21. Other models use opset 20, which older runtimes support.
DEFAULT_OPSET = 20
INT4_OPSET = 21

# Without this cache, the exporter parses the source of its 500 operators again for every model.
onnxscript_torch_api.get_torchlib_ops = cache(onnxscript_torch_api.get_torchlib_ops)


def export_onnx(model: Model) -> onnx.ModelProto:
    """Export `model` with input `image`, uint8 [batch, height, width, 3], and output `logits`.

    This moves `model.network` to the CPU and puts it in evaluation mode.
    """
    model.network.cpu().eval().to(memory_format=torch.contiguous_format)
    if model.metadata.layer_modes:
        model = model.update(create_qdq_network(model))
    opset = INT4_OPSET if model.metadata.int4_layers else DEFAULT_OPSET
    onnx_model = convert_static_network(model, opset) or _convert_to_onnx_ir(model, opset)
    optimize_for_onnxruntime(onnx_model)
    if model.metadata.int4_layers:
        pack_int4_weights(onnx_model)
    fit_protobuf_limit(onnx_model)
    strip_model(onnx_model)
    proto = onnx_ir.to_proto(onnx_model)
    # ONNX Runtime refuses an IR version newer than its own, even if the graph uses nothing of it.
    proto.ir_version = onnx.helper.find_min_ir_version_for(proto.opset_import)
    classes_json = json.dumps(model.metadata.classes, ensure_ascii=False, separators=(",", ":"))
    onnx.helper.set_model_props(proto, {"classes": classes_json})
    apply_calibration(proto, model.metadata.get_calibration())
    return proto


# With an attention bias, the exporter's passes would select kernels whose outputs have different strides.
@sdpa_kernel(SDPBackend.MATH)
def _convert_to_onnx_ir(model: Model, opset: int) -> onnx_ir.Model:
    """Run torch's exporter on the network and its input normalization, without optimization."""
    try:
        program = torch.onnx.export(
            NormalizedInputModule(model).eval(),
            (model.create_blank_images(),),
            input_names=["image"],
            output_names=["logits"],
            dynamic_shapes=get_dynamic_batch_shapes(),
            opset_version=opset,
            optimize=False,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        reason = get_first_line(error.__cause__ or error)
        raise InputError(f'Cannot export "{model.metadata.arch}" to ONNX: {reason}') from None
    assert program is not None
    return program.model
