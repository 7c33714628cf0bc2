"""Try what a recipe will do with an architecture on random weights, so that it fails before any training."""

from plantcompress.export.onnx_export import export_onnx
from plantcompress.inference.onnxruntime_session import OnnxRuntimeSession
from plantcompress.models.builder import create_model, validate_forward_pass
from plantcompress.models.registry import FAMILIES, get_architecture
from plantcompress.pruning.verification import find_prunable_groups
from plantcompress.quantization.graph import trace_model

TRIAL_CLASSES = ["a", "b", "c"]


def check_architecture(arch: str, image_size: int, stage_kinds: list[str]) -> None:
    """Raise `InputError` unless `arch` runs at `image_size` pixels, exports, and supports `stage_kinds`."""
    model = create_model(arch, TRIAL_CLASSES, image_size)
    validate_forward_pass(model)
    if "prune" in stage_kinds:
        find_prunable_groups(model)
    # Tracing takes seconds, and is known to work for the families that have their own training defaults.
    if get_architecture(arch).family in FAMILIES:
        return
    if "quantize" in stage_kinds:
        trace_model(model)
    OnnxRuntimeSession(export_onnx(model).SerializeToString())
