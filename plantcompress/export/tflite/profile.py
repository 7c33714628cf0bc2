"""The static cost of a .tflite file: its operators, parameters, MACs and tflite-micro's arena."""

import math
from dataclasses import dataclass

from ai_edge_litert import schema_py_generated as schema

from plantcompress.export.memory_plan import Buffer, compute_peak_bytes, plan_arena_bytes
from plantcompress.export.tflite.editor import BUFFER_ALIGNMENT, ModelEditor

LAYER_OPERATORS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
ELEMENT_BYTES = {schema.TensorType.INT8: 1, schema.TensorType.UINT8: 1}
DEFAULT_ELEMENT_BYTES = 4
# As in an ONNX file, the parameters and the MACs exclude the outlier detector.
DETECTOR_PREFIX = b"outlier"

# The interpreter's own structures, on a 64-bit host. They are smaller on a microcontroller.
ARENA_FIXED_BYTES = 1024
ARENA_BYTES_PER_TENSOR = 24
ARENA_BYTES_PER_OPERATOR = 224
# A multiplier and a shift.
ARENA_BYTES_PER_CHANNEL = 8
# CMSIS-NN unfolds two windows of 16-bit values.
SCRATCH_BYTES_PER_WINDOW_VALUE = 4


@dataclass(frozen=True, kw_only=True)
class TfliteProfile:
    """The cost of one inference."""

    operators: list[str]
    """The distinct builtin operators, which a tflite-micro application must register."""
    arena_bytes: int
    peak_activation_bytes: int
    image_size: int
    parameter_count: int
    macs: int


def profile_tflite(content: bytes) -> TfliteProfile:
    """Return the cost of the .tflite file `content`, computed without running it."""
    editor = ModelEditor(schema.ModelT.InitFromPackedBuf(content))
    subgraph = editor.subgraph
    activation_buffers = _list_activation_buffers(editor)
    scratch_buffers = []
    channel_count = 0
    parameter_count = 0
    macs = 0
    for step, operator in enumerate(subgraph.operators):
        if editor.get_operator_name(operator) not in LAYER_OPERATORS:
            continue
        output_shape = editor.get_shape(operator.outputs[0])
        weight_count = math.prod(editor.get_shape(operator.inputs[1]))
        window_length = weight_count // output_shape[-1]
        channel_count += output_shape[-1]
        if not (subgraph.tensors[operator.outputs[0]].name or b"").startswith(DETECTOR_PREFIX):
            parameter_count += weight_count + output_shape[-1]
            macs += math.prod(output_shape) * window_length
        scratch_bytes = SCRATCH_BYTES_PER_WINDOW_VALUE * window_length
        # int4 weights are unpacked for each inference.
        if subgraph.tensors[operator.inputs[1]].type == schema.TensorType.INT4:
            scratch_bytes += weight_count
        scratch_buffers.append(Buffer(scratch_bytes, first_step=step, last_step=step))

    persistent_bytes = (
        ARENA_FIXED_BYTES
        + ARENA_BYTES_PER_TENSOR * len(subgraph.tensors)
        + ARENA_BYTES_PER_OPERATOR * len(subgraph.operators)
        + ARENA_BYTES_PER_CHANNEL * channel_count
    )
    planned_bytes = plan_arena_bytes(activation_buffers + scratch_buffers, BUFFER_ALIGNMENT)
    return TfliteProfile(
        operators=sorted({editor.get_operator_name(operator) for operator in subgraph.operators}),
        arena_bytes=persistent_bytes + planned_bytes,
        peak_activation_bytes=compute_peak_bytes(activation_buffers),
        image_size=editor.get_shape(subgraph.inputs[0])[1],
        parameter_count=parameter_count,
        macs=macs,
    )


def _list_activation_buffers(editor: ModelEditor) -> list[Buffer]:
    subgraph = editor.subgraph

    def create_buffer(tensor: int, step: int) -> Buffer:
        element_bytes = ELEMENT_BYTES.get(subgraph.tensors[tensor].type, DEFAULT_ELEMENT_BYTES)
        return Buffer(element_bytes * math.prod(editor.get_shape(tensor)), first_step=step, last_step=step)

    buffers = {tensor: create_buffer(tensor, step=0) for tensor in subgraph.inputs}
    for step, operator in enumerate(subgraph.operators):
        for tensor in buffers.keys() & set(operator.inputs):
            buffers[tensor].last_step = step
        buffers.update({tensor: create_buffer(tensor, step) for tensor in operator.outputs})
    for tensor in subgraph.outputs:
        buffers[tensor].last_step = len(subgraph.operators) - 1
    return list(buffers.values())
