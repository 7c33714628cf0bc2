"""Compute the flash and RAM of the firmware that `evaluation.firmware` measures, without a compiler.

Array sizes are exact. The sizes of code and stack are constants, from Arm GCC 12 at -O2 for a Cortex-M4.
They are rounded up, so that a budget that the computed footprint meets also holds for the firmware.
"""

import json
from dataclasses import dataclass

import numpy as np

from plantcompress.export.c.schedule import get_kernel_name, plan_schedule
from plantcompress.export.c.weight_layout import count_packed_bytes, get_weights_per_channel
from plantcompress.export.int8_layers import (
    UINT8_MAX,
    Add,
    Convolution,
    Head,
    Int8Graph,
    Layer,
    LeakyRelu,
    Normalization,
)

# The startup code, the application and the parts of model.c that every network has.
COMMON_CODE_BYTES = 4000
KERNEL_CODE_BYTES = {"convolve": 1500, "add_rows": 150, "look_up_values": 130, "pool_maximum": 300}
DEPTHWISE_CODE_BYTES = 250
DEPTHWISE_CODE_BYTES_PER_WEIGHT = 30
LAYER_STRUCT_BYTES = 52
HEAD_STRUCT_BYTES = 24
ADD_PARAMETER_BYTES = 16
# A bias with a multiplier or a scale.
BYTES_PER_OUTPUT_CHANNEL = 8
WORD_BYTES = 4

# The stack, and the scalar members of the state.
COMMON_RAM_BYTES = 560
# For each value of an image row: two 16-bit means in the downscaler, and the application's row buffer.
RAM_BYTES_PER_ROW_VALUE = 5
# Two patches of 16-bit values.
RAM_BYTES_PER_PATCH_VALUE = 4
RAM_BYTES_PER_LAYER = 2
# A depthwise kernel unpacks one channel's weights on the stack. `COMMON_RAM_BYTES` covers a 3x3 kernel.
STACK_BYTES_PER_DEPTHWISE_WEIGHT = 8
COMMON_DEPTHWISE_WEIGHT_COUNT = 9


@dataclass(frozen=True)
class Footprint:
    """The memory of a whole firmware: the model, startup code, a minimal application and the stack."""

    flash_bytes: int
    ram_bytes: int


def compute_footprint(graph: Int8Graph) -> Footprint:
    """Return the footprint of `graph`, which depends only on its shapes, weight types and class names."""
    return Footprint(flash_bytes=_count_flash_bytes(graph), ram_bytes=_count_ram_bytes(graph))


def _count_flash_bytes(graph: Int8Graph) -> int:
    kernel_bytes = {get_kernel_name(layer): _count_kernel_code_bytes(layer) for layer in graph.layers}
    flash_bytes = COMMON_CODE_BYTES + sum(kernel_bytes.values())
    flash_bytes += sum(LAYER_STRUCT_BYTES + _count_parameter_bytes(layer) for layer in graph.layers)
    flash_bytes += sum(_count_head_bytes(head) for head in (graph.head, graph.outlier_detector) if head)
    for class_name in json.loads(graph.metadata["classes"]):
        # A pointer, and a terminated string that is aligned to a word.
        flash_bytes += WORD_BYTES * (2 + len(class_name.encode(errors="replace")) // WORD_BYTES)
    return flash_bytes


def _count_kernel_code_bytes(layer: Layer) -> int:
    if isinstance(layer, Convolution) and layer.is_depthwise:
        return DEPTHWISE_CODE_BYTES + DEPTHWISE_CODE_BYTES_PER_WEIGHT * layer.kernel_size**2
    return KERNEL_CODE_BYTES.get(get_kernel_name(layer), 0)


def _count_parameter_bytes(layer: Layer) -> int:
    channel_count = layer.output.channels
    if isinstance(layer, Convolution):
        weight_bytes = count_packed_bytes(channel_count, get_weights_per_channel(layer), layer.is_int4)
        return weight_bytes + BYTES_PER_OUTPUT_CHANNEL * channel_count
    if isinstance(layer, LeakyRelu | Normalization):
        table_count = channel_count if isinstance(layer, Normalization) else 1
        return table_count * (UINT8_MAX + 1) + 2 * WORD_BYTES
    return ADD_PARAMETER_BYTES if isinstance(layer, Add) else 0


def _count_head_bytes(head: Head) -> int:
    output_count, input_count = head.weights.shape
    weight_bytes = head.weights.nbytes
    if head.weights.dtype == np.int8:
        weight_bytes = count_packed_bytes(output_count, input_count, head.is_int4)
    return HEAD_STRUCT_BYTES + weight_bytes + BYTES_PER_OUTPUT_CHANNEL * output_count


def _count_ram_bytes(graph: Int8Graph) -> int:
    schedule = plan_schedule(graph)
    class_count, feature_count = graph.head.weights.shape
    extra_weight_counts = [
        layer.kernel_size**2 - COMMON_DEPTHWISE_WEIGHT_COUNT
        for layer in graph.layers
        if isinstance(layer, Convolution) and layer.is_depthwise
    ]
    return (
        COMMON_RAM_BYTES
        + STACK_BYTES_PER_DEPTHWISE_WEIGHT * max([0, *extra_weight_counts])
        + schedule.arena_bytes
        + RAM_BYTES_PER_PATCH_VALUE * schedule.max_patch_length
        + RAM_BYTES_PER_ROW_VALUE * graph.image.width * graph.image.channels
        + RAM_BYTES_PER_LAYER * len(graph.layers)
        + WORD_BYTES * (class_count + feature_count)
    )
