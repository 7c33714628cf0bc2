"""Plan the ring buffers through which the generated code streams activations, one row at a time.

Each image row starts one pass over the layers, in which every layer whose input rows exist computes its next
row. `_simulate_passes` replays `run_pass` of the C code, to find how many rows each buffer must hold.
"""

from dataclasses import dataclass

from plantcompress.export.c.weight_layout import VALUES_PER_WORD, get_weights_per_channel
from plantcompress.export.int8_graph import UnsupportedLayerError
from plantcompress.export.int8_layers import (
    Activation,
    Add,
    Convolution,
    GlobalAveragePool,
    Int8Graph,
    Layer,
    LeakyRelu,
    MaxPool,
    Normalization,
    WindowLayer,
)
from plantcompress.export.memory_plan import Buffer, assign_offsets

# The C code stores sizes in 16 bits.
MAX_DIMENSION = 65_000
KERNEL_NAMES: dict[type[Layer], str] = {
    Convolution: "convolve",
    Add: "add_rows",
    LeakyRelu: "look_up_values",
    Normalization: "look_up_values",
    MaxPool: "pool_maximum",
    GlobalAveragePool: "pool_average",
}


@dataclass
class RowBuffer:
    """A ring of rows of `activation` in the arena. Adjacent rows share one border of `padding` pixels."""

    activation: Activation
    height: int
    """The number of rows that the producer computes. Global pooling takes one step per input row."""
    padding: int = 0
    row_capacity: int = 1
    is_persistent: bool = False
    """Whether the content must outlive a pass. Other buffers share their bytes."""
    offset: int = 0
    """The arena index of the first border."""

    @property
    def border_bytes(self) -> int:
        return self.padding * self.activation.channels

    @property
    def row_stride(self) -> int:
        return self.activation.width * self.activation.channels + self.border_bytes

    @property
    def size_bytes(self) -> int:
        return self.border_bytes + self.row_capacity * self.row_stride


@dataclass(frozen=True)
class Schedule:
    """The buffer of the image and of each layer's output, in execution order."""

    buffers: dict[Activation, RowBuffer]
    arena_bytes: int
    max_patch_length: int
    """The largest number of values in the window of a dense convolution."""


def get_kernel_name(layer: Layer) -> str:
    """Return the name of the C function that computes a row of `layer`."""
    if isinstance(layer, Convolution) and layer.is_depthwise:
        return f"convolve_depthwise_{layer.kernel_size}x{layer.kernel_size}"
    return KERNEL_NAMES[type(layer)]


def get_window(layer: Layer) -> tuple[int, int, int]:
    """Return the (kernel_size, stride, padding) with which `layer` reads its input rows."""
    if isinstance(layer, WindowLayer):
        return layer.kernel_size, layer.stride, layer.padding
    return 1, 1, 0


def plan_schedule(graph: Int8Graph) -> Schedule:
    """Size and allocate the buffers of `graph`, or raise `UnsupportedLayerError` if it cannot stream."""
    _check_streamable(graph)
    buffers = {graph.image: RowBuffer(graph.image, graph.image.height)}
    for layer in graph.layers:
        height = layer.input.height if isinstance(layer, GlobalAveragePool) else layer.output.height
        buffers[layer.output] = RowBuffer(layer.output, height)
        _, _, padding = get_window(layer)
        if padding > buffers[layer.input].padding:
            buffers[layer.input].padding = padding
            buffers[layer.input].is_persistent = True
    _simulate_passes(graph, buffers)
    _allocate_buffers(graph, buffers)
    buffers_end = max(buffer.offset + buffer.size_bytes for buffer in buffers.values())
    patch_lengths = [
        get_weights_per_channel(layer)
        for layer in graph.layers
        if isinstance(layer, Convolution) and not layer.is_depthwise
    ]
    # A convolution reads whole words, the last of which can extend past its window.
    arena_bytes = buffers_end + VALUES_PER_WORD - 1
    return Schedule(buffers, arena_bytes, max(patch_lengths, default=VALUES_PER_WORD))


def _check_streamable(graph: Int8Graph) -> None:
    pooling_layers = [layer for layer in graph.layers if isinstance(layer, GlobalAveragePool)]
    if pooling_layers != list(graph.layers[-1:]) or not pooling_layers:
        raise UnsupportedLayerError(
            "the layer GlobalAveragePool must occur once, directly before the classifier"
        )
    for layer in graph.layers:
        largest_dimension = max(layer.input.height, layer.input.width, layer.output.channels)
        if largest_dimension > MAX_DIMENSION:
            raise UnsupportedLayerError(
                f"the layer {type(layer).__name__} has a dimension of {largest_dimension:,}, "
                f"above the limit {MAX_DIMENSION:,}"
            )


def _simulate_passes(graph: Int8Graph, buffers: dict[Activation, RowBuffer]) -> None:
    """Set `row_capacity` and `is_persistent` of `buffers`. Rows of padding count as rows."""
    row_counts = dict.fromkeys(buffers, 0)
    producers = {layer.output: layer for layer in graph.layers}
    windows = {layer: get_window(layer) for layer in graph.layers}
    consumers: dict[Activation, list[Layer]] = {activation: [] for activation in buffers}
    for layer in graph.layers:
        for source in layer.inputs:
            consumers[source].append(layer)

    def get_first_input_row(layer: Layer) -> int:
        _, stride, padding = windows[layer]
        return row_counts[layer.output] * stride - padding

    def has_input_rows(layer: Layer) -> bool:
        kernel_size, _, _ = windows[layer]
        return all(row_counts[source] >= get_first_input_row(layer) + kernel_size for source in layer.inputs)

    def count_live_rows(activation: Activation) -> int:
        live_row_count = 0
        for layer in consumers[activation]:
            if row_counts[layer.output] < buffers[layer.output].height:
                live_row_count = max(live_row_count, row_counts[activation] - get_first_input_row(layer))
        return live_row_count

    features = graph.head.input
    while row_counts[features] < buffers[features].height:
        written_activations = []
        for activation, buffer in buffers.items():
            row_index = row_counts[activation]
            if row_index == buffer.height + buffer.padding:
                continue
            is_computed = activation in producers and row_index < buffer.height
            if is_computed and not has_input_rows(producers[activation]):
                continue
            row_counts[activation] += 1
            buffer.row_capacity = max(buffer.row_capacity, count_live_rows(activation))
            written_activations.append(activation)
        for activation in written_activations:
            if not buffers[activation].is_persistent:
                buffers[activation].is_persistent = count_live_rows(activation) > 0


def _allocate_buffers(graph: Int8Graph, buffers: dict[Activation, RowBuffer]) -> None:
    """Set the `offset` of `buffers`: the persistent ones first, and then by descending size."""
    first_uses = {activation: index for index, activation in enumerate(buffers)}
    last_uses = dict(first_uses)
    for layer in graph.layers:
        last_uses.update(dict.fromkeys(layer.inputs, first_uses[layer.output]))

    def get_lifetime(buffer: RowBuffer) -> Buffer:
        if buffer.is_persistent:
            return Buffer(buffer.size_bytes, first_step=0, last_step=len(buffers))
        return Buffer(buffer.size_bytes, first_uses[buffer.activation], last_uses[buffer.activation])

    ordered = sorted(buffers.values(), key=lambda buffer: (not buffer.is_persistent, -buffer.size_bytes))
    offsets = assign_offsets([get_lifetime(buffer) for buffer in ordered])
    for buffer, offset in zip(ordered, offsets, strict=True):
        buffer.offset = offset
