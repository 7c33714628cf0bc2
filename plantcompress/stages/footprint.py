"""Predict the deployed size and RAM of a model that is not yet quantized, or not yet calibrated."""

import math
from copy import deepcopy

import onnx
import torch
from torch import Tensor, nn

from plantcompress.errors import InputError
from plantcompress.evaluation.backends.base import create_backend
from plantcompress.export.int8_graph import UnsupportedLayerError, parse_int8_graph
from plantcompress.export.int8_layers import Activation, Int8Graph, Normalization
from plantcompress.export.int8_trace import trace_int8_graph
from plantcompress.export.memory_plan import Buffer, compute_peak_bytes
from plantcompress.export.onnx_confidence import add_placeholder_calibration, measure_calibration_bytes
from plantcompress.formats.calibration import MAX_WEIGHT_COUNT
from plantcompress.models.complexity import FLOAT32_BYTES, estimate_int8_bytes
from plantcompress.models.model import Model
from plantcompress.targets import TARGETS, Target, TargetFootprint

# The outlier detector's weights, its nodes and the confidence threshold in an ONNX file.
ONNX_CALIBRATION_BYTES = MAX_WEIGHT_COUNT + 900


def estimate_footprint(model: Model, target_name: str) -> TargetFootprint:
    """Return the deployed size and RAM of `model` with int8 weights and an outlier detector.

    Raises `InputError`, which names the layer, if the target cannot run the network.
    """
    target = TARGETS[target_name]
    if not target.is_full_integer:
        size_bytes = math.ceil(estimate_int8_bytes(model)) + ONNX_CALIBRATION_BYTES
        return TargetFootprint(size_bytes, _estimate_onnx_peak_bytes(model))
    try:
        return create_backend(target).compute_footprint(trace_int8_graph(model))
    except UnsupportedLayerError as error:
        raise InputError(
            f'The target "{target_name}" cannot run "{model.metadata.arch}": {error}. '
            "Choose an `arch` such as leafnet2-s, or the target onnxruntime."
        ) from None


def compute_calibrated_size(model: onnx.ModelProto, target: Target) -> int:
    """Return the deployed bytes of the uncalibrated `model` after validation. This may modify `model`."""
    if not target.is_full_integer:
        return model.ByteSize() + measure_calibration_bytes(model)
    add_placeholder_calibration(model)
    return create_backend(target).compute_footprint(parse_int8_graph(model)).size_bytes


def _estimate_onnx_peak_bytes(model: Model) -> int:
    try:
        return _compute_int8_peak_bytes(trace_int8_graph(model))
    except UnsupportedLayerError:
        return _estimate_float_peak_bytes(model)


def _compute_int8_peak_bytes(graph: Int8Graph) -> int:
    """Return the peak activation memory that `onnx_profile` counts for the ONNX file of `graph`."""

    def count_values(activation: Activation) -> int:
        return activation.height * activation.width * activation.channels

    buffers = {graph.image: Buffer(count_values(graph.image), first_step=0, last_step=0)}
    for step, layer in enumerate(graph.layers):
        for activation in layer.inputs:
            buffers[activation].last_step = step
        buffers[layer.output] = Buffer(count_values(layer.output), first_step=step, last_step=step)
    # Normalization has a float32 input and a float32 intermediate result.
    has_normalization = isinstance(graph.layers[0], Normalization)
    normalization_bytes = 2 * FLOAT32_BYTES * count_values(graph.image) if has_normalization else 0
    return max(normalization_bytes, compute_peak_bytes(list(buffers.values())))


@torch.no_grad()
def _estimate_float_peak_bytes(model: Model) -> int:
    """Return the largest float32 input and output of one module. Skip connections are not counted."""
    value_counts = []

    def count_values(_: nn.Module, inputs: tuple[object, ...], output: object) -> None:
        value_counts.append(sum(value.numel() for value in (*inputs, output) if isinstance(value, Tensor)))

    network = deepcopy(model.network).cpu().eval()
    for module in network.modules():
        module.register_forward_hook(count_values)
    network(model.normalize_images(model.create_blank_images(count=1)))
    return FLOAT32_BYTES * max(value_counts)
