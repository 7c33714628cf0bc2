"""torch-pruning's dependency graph, restricted to the operations whose channel mapping is known."""

import math
from typing import Any

import torch
import torch_pruning
from torch import Tensor, nn
from torch_pruning.ops import OPTYPE

# Layer normalization, standalone parameters, splits and slices are excluded: they couple a channel count to
# more than the layers that consume those channels.
PRUNABLE_OPERATIONS = (
    OPTYPE.CONV,
    OPTYPE.DEPTHWISE_CONV,
    OPTYPE.BN,
    OPTYPE.LINEAR,
    OPTYPE.PRELU,
    OPTYPE.ELEMENTWISE,
    OPTYPE.RESHAPE,
    OPTYPE.CONCAT,
)
CHANNEL_AXIS = 1


class _DependencyGraph(torch_pruning.DependencyGraph):
    """A graph in which no dependency passes through an operation outside `PRUNABLE_OPERATIONS`.

    The base class guesses the index mapping of splits and reshapes from the neighbouring layers' widths,
    which fails on channel shuffles. This class reads the traced shapes instead.
    """

    def _build_dependency(self, module2node: dict[Any, Any]) -> None:
        super()._build_dependency(module2node)
        for node in module2node.values():
            node.type = _classify_node(node)
            if node.type not in PRUNABLE_OPERATIONS:
                node.dependencies.clear()
            elif node.type == OPTYPE.CONCAT:
                node.module.concat_sizes = _list_input_widths(node)


def trace_dependencies(network: nn.Module, example_input: Tensor) -> torch_pruning.DependencyGraph:
    """Trace `network` on `example_input` [batch, 3, height, width]. Enables gradients and sets eval mode."""
    network.requires_grad_().eval()
    with torch.enable_grad():
        return _DependencyGraph().build_dependency(
            network, example_input, forward_fn=nn.Module.__call__, verbose=False
        )


def _classify_node(node: Any) -> OPTYPE:
    """Return the operation type of `node`; `CUSTOMIZED` if it rearranges channels."""
    if node.type in (OPTYPE.SPLIT, OPTYPE.SLICE, OPTYPE.UNBIND):
        return OPTYPE.CUSTOMIZED
    if node.type == OPTYPE.EXPAND:
        return OPTYPE.ELEMENTWISE
    if node.type != OPTYPE.RESHAPE:
        return node.type
    input_shape = _get_output_shape(*node.grad_fn.next_functions[0])
    output_shape = _get_output_shape(node.grad_fn)
    if (
        min(len(input_shape), len(output_shape)) <= CHANNEL_AXIS
        or max(len(input_shape), len(output_shape)) > 4
    ):
        return OPTYPE.CUSTOMIZED
    # A feature map is square, so any other split of the last axis is one into attention heads.
    splits_into_heads = len(input_shape) < len(output_shape) and output_shape[-1] != output_shape[-2]
    keeps_channels_first = input_shape[CHANNEL_AXIS] == output_shape[CHANNEL_AXIS]
    if input_shape[-1] == output_shape[-1] or (keeps_channels_first and not splits_into_heads):
        return OPTYPE.ELEMENTWISE
    is_flatten = output_shape == (input_shape[0], math.prod(input_shape[1:]))
    return OPTYPE.RESHAPE if is_flatten else OPTYPE.CUSTOMIZED


def _list_input_widths(node: Any) -> list[int] | None:
    """Return the channel count of each input of a concatenation, or None if an input is not in the graph."""
    shapes = [_get_output_shape(*edge) for edge in node.grad_fn.next_functions]
    if len(shapes) != len(node.inputs) or any(len(shape) <= CHANNEL_AXIS for shape in shapes):
        return None
    return [shape[CHANNEL_AXIS] for shape in shapes]


def _get_output_shape(grad_fn: Any, output_index: int = 0) -> tuple[int, ...]:
    """Return the shape of a forward output of the autograd node `grad_fn`; empty for a constant."""
    return () if grad_fn is None else tuple(grad_fn._input_metadata[output_index].shape)
