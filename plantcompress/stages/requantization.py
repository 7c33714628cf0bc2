"""For `export`: make a full-integer form of a model whose ONNX file has float arithmetic."""

from collections.abc import Mapping

import onnx

from plantcompress.export.int8_trace import trace_int8_graph
from plantcompress.export.litert_graph import CalibrationLoader
from plantcompress.export.onnx_export import export_onnx
from plantcompress.models.model import Model
from plantcompress.quantization.mixed_precision import MixedPrecisionPlanner


def export_full_int8_onnx(
    model: Model, metadata: Mapping[str, str], load_calibration_batches: CalibrationLoader
) -> bytes:
    """Quantize every layer of `model`, and return it as an ONNX file with `metadata`.

    Raises `UnsupportedLayerError`, before any calibration, if a layer has no int8 form.
    """
    float_model = model.to_float().update(**vars(model.metadata.get_calibration()))
    trace_int8_graph(float_model)
    planner = MixedPrecisionPlanner(float_model, "ptq", load_calibration_batches())
    int8_model = planner.quantize_model(planner.graph, planner.fastest_plan, model.metadata.int4_layers)
    onnx_model = export_onnx(int8_model)
    onnx.helper.set_model_props(onnx_model, dict(metadata))
    return onnx_model.SerializeToString()
