"""Cross-layer equalization (Nagel et al. 2019): give a tensor's channels similar ranges, for one int8 scale.

A convolution scales up its low-range output channels and its consumers scale them back down, so the graph
computes the same function.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor, fx
from torch.nn import functional

from plantcompress.quantization.calibration import (
    SATURATION_BOUNDS_KEY,
    ActivationObserver,
    get_saturation_bounds,
)
from plantcompress.quantization.graph import (
    RANGE_PRESERVING_OPS,
    Layer,
    aten,
    find_layers,
    get_attribute_parameter,
)

EQUALIZABLE_ACTIVATION_OPS = (aten.relu.default, aten.hardswish.default)
GATE_OPS = (aten.hardsigmoid.default, aten.sigmoid.default)
# A channel with a small range on the calibration images may have a larger one on other images.
MAX_CHANNEL_GAIN = 64
# A consumer that mixes channels absorbs their imbalance into its weights, so it is equalized only in part.
DENSE_CONSUMER_EXPONENT = 0.5


@dataclass
class EqualizationGroup:
    """A convolution, its activation, and the nodes that read its channels before they are mixed."""

    producer: Layer
    producer_bias: fx.Node
    activation: fx.Node
    consumers: list[Layer] = field(default_factory=list)
    other_uses: list[tuple[fx.Node, fx.Node]] = field(default_factory=list)
    """(tensor, user) for each user that has no weight to absorb the scaling."""


def scale_channels(values: Tensor, channel_scales: Tensor) -> Tensor:
    """Multiply `values`, [batch, channels, height, width], by `channel_scales`, [channels]."""
    return values * channel_scales[:, None, None]


def apply_scaled_hardsigmoid(values: Tensor, channel_scales: Tensor) -> Tensor:
    """Return the hard sigmoid of `scale_channels(values, channel_scales)`."""
    return functional.hardsigmoid(scale_channels(values, channel_scales))


@torch.no_grad()
def equalize_channel_ranges(
    graph: fx.GraphModule, batches: list[Tensor], frozen_nodes: Collection[str]
) -> set[str]:
    """Equalize `graph` in place on `batches` of normalized images. Return the names of the changed weights.

    The tensors named in `frozen_nodes` keep their values. This may insert calls of `scale_channels` and
    `apply_scaled_hardsigmoid`, whose second argument is a constant tensor.
    """
    convolutions = {layer.node: layer for layer in find_layers(graph).values() if layer.is_convolution}
    groups: dict[fx.Node, EqualizationGroup] = {}
    for node, layer in convolutions.items():
        group = _find_group(layer, convolutions, frozen_nodes)
        if group is not None:
            groups[node] = group

    channel_maxima = _measure_channel_maxima(graph, groups.keys(), batches)
    changed_weights: set[str] = set()
    for node, group in groups.items():
        maxima = channel_maxima[node]
        relative_ranges = (maxima / maxima.max()).clamp(min=1 / MAX_CHANNEL_GAIN)
        if any(consumer.weight_shape[1] > 1 for consumer in group.consumers):
            relative_ranges = relative_ranges**DENSE_CONSUMER_EXPONENT
        _rescale_group(graph, group, relative_ranges)
        changed_weights.update(str(layer.weight.target) for layer in (group.producer, *group.consumers))
    return changed_weights


def _find_group(
    producer: Layer, convolutions: dict[fx.Node, Layer], frozen_nodes: Collection[str]
) -> EqualizationGroup | None:
    """Return the group that starts at `producer`, or None if its output cannot be equalized."""
    activation, *other_users = producer.node.users
    if other_users or activation.target not in EQUALIZABLE_ACTIVATION_OPS or producer.bias is None:
        return None
    group = EqualizationGroup(producer=producer, producer_bias=producer.bias, activation=activation)
    # Breadth-first traversal: the list grows during the loop.
    scaled_tensors = [activation]
    for tensor in scaled_tensors:
        for user in tensor.users:
            if user in convolutions:
                group.consumers.append(convolutions[user])
            elif _is_scale_equivariant(user, tensor):
                scaled_tensors.append(user)
            else:
                group.other_uses.append((tensor, user))
    is_frozen = any(node.name in frozen_nodes for node in (producer.node, *scaled_tensors))
    if is_frozen or not group.consumers:
        return None
    return group


def _is_scale_equivariant(node: fx.Node, input_node: fx.Node) -> bool:
    """Return whether scaling a channel of `input_node` scales that channel of `node` by the same factor."""
    if node.target is aten.mul.Tensor:
        other_inputs = [operand for operand in node.all_input_nodes if operand is not input_node]
        return len(other_inputs) == 1 and other_inputs[0].target in GATE_OPS
    is_spatial_mean = node.target is aten.mean.dim and node.args[1:] == ([2, 3], True)
    return is_spatial_mean or node.target in (*RANGE_PRESERVING_OPS, aten.adaptive_avg_pool2d.default)


def _measure_channel_maxima(
    graph: fx.GraphModule, nodes: Collection[fx.Node], batches: list[Tensor]
) -> dict[fx.Node, Tensor]:
    """Return the per-channel absolute maximum of each of `nodes`, ignoring values that saturate."""
    maxima = dict.fromkeys(nodes, torch.tensor(1e-9))

    def update_maxima(node: fx.Node, value: Tensor) -> None:
        if node in maxima:
            bounds = get_saturation_bounds(node)
            clamped = value.clamp(*bounds) if bounds else value.relu()
            maxima[node] = maxima[node].maximum(clamped.abs().amax((0, 2, 3)))

    for batch in batches:
        ActivationObserver(graph, update_maxima).run(batch)
    return maxima


def _rescale_group(graph: fx.GraphModule, group: EqualizationGroup, channel_scales: Tensor) -> None:
    """Divide the producer's output channels by `channel_scales`, and multiply them back in every user."""

    def insert_call(function: Callable[..., Tensor], input_node: fx.Node, next_node: fx.Node) -> fx.Node:
        with graph.graph.inserting_before(next_node):
            node = graph.graph.call_function(function, (input_node, channel_scales))
        node.meta["val"] = input_node.meta["val"]
        return node

    get_attribute_parameter(graph, group.producer.weight).div_(channel_scales.view(-1, 1, 1, 1))
    get_attribute_parameter(graph, group.producer_bias).div_(channel_scales)
    if group.activation.target is aten.hardswish.default:
        # hardswish(x) = x * hardsigmoid(x), and the hard sigmoid must still receive the unscaled x.
        convolution = group.producer.node
        convolution.meta[SATURATION_BOUNDS_KEY] = [
            bound / channel_scales[:, None, None] for bound in get_saturation_bounds(convolution)
        ]
        gate = insert_call(apply_scaled_hardsigmoid, convolution, next_node=group.activation)
        group.activation.args = (convolution, gate)
        group.activation.target = aten.mul.Tensor
    for consumer in group.consumers:
        weight = get_attribute_parameter(graph, consumer.weight)
        scales_by_group = channel_scales.view(-1, weight.shape[1], 1, 1)
        outputs_per_group = len(weight) // len(scales_by_group)
        weight.mul_(scales_by_group.repeat_interleave(outputs_per_group, 0))
    for tensor, user in group.other_uses:
        user.replace_input_with(tensor, insert_call(scale_channels, tensor, next_node=user))
