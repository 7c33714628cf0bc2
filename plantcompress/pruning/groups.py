"""The prunable groups of a network: coupled channels, and the heads of attention blocks."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch_pruning
from timm.layers import Attention
from timm.models.eva import EvaAttention
from torch import Tensor, nn
from torch_pruning.pruner.importance import GroupMagnitudeImportance, GroupTaylorImportance

from plantcompress.models.attention import update_pruned_attention
from plantcompress.models.head import WeightedLayer, find_output_layers
from plantcompress.pruning.dependency_graph import PRUNABLE_OPERATIONS, trace_dependencies

# The query, key, value and output projections of a transformers attention block.
SEPARATE_PROJECTION_NAMES = ("q_proj", "k_proj", "v_proj", "o_proj")


@dataclass(frozen=True)
class LayerAxis:
    """The input or output channels of the module named `layer`. Per-channel layers have only the latter."""

    layer: str
    is_input: bool


@dataclass(frozen=True, eq=False)
class PrunableGroup(ABC):
    """`width` units, channels or attention heads, each of which is removed from several layers at once."""

    width: int
    channels: dict[LayerAxis, list[tuple[int, int]]]
    """For each axis, pairs of a unit's index and the index of a channel that belongs to that unit."""

    @abstractmethod
    def compute_scores(self, importance: str) -> Tensor:
        """Return one importance score per unit, with mean 1. "taylor" requires gradients."""


@dataclass(frozen=True, eq=False)
class ChannelGroup(PrunableGroup):
    """A layer's output channels and all dimensions coupled to them (DepGraph; Fang et al., 2023)."""

    dependencies: torch_pruning.Group

    def compute_scores(self, importance: str) -> Tensor:
        criterion = GroupTaylorImportance() if importance == "taylor" else GroupMagnitudeImportance()
        return criterion(self.dependencies)

    def count_weights(self) -> int:
        """Return the total weight count of the layers that produce or consume these channels."""
        modules = {item.dep.target.module for item in self.dependencies}
        return sum(module.weight.numel() for module in modules if isinstance(module, WeightedLayer))


@dataclass(frozen=True, eq=False)
class AttentionHeadGroup(PrunableGroup):
    """The heads of an attention block, scored by their columns of its output projection."""

    output_projection: Any

    def compute_scores(self, importance: str) -> Tensor:
        weight = self.output_projection.weight
        weight_scores = (weight * weight.grad).abs() if importance == "taylor" else weight.square()
        head_scores = weight_scores.detach().sum(dim=0).view(self.width, -1).sum(dim=1)
        return head_scores / head_scores.mean()


def find_candidate_groups(network: nn.Module, example_input: Tensor) -> dict[str, PrunableGroup]:
    """Return the groups of `network` by the name of their root layer or attention block.

    Tracing `example_input`, of shape [batch, 3, height, width], enables gradients and sets eval mode.
    """
    module_names = {module: name for name, module in network.named_modules()}
    logit_axes = {LayerAxis(name, is_input=False) for name in find_output_layers(network, example_input)}
    graph = trace_dependencies(network, example_input)

    groups: dict[str, PrunableGroup] = {}
    for dependencies in graph.get_all_groups():
        if all(_supports_channel_removal(item.dep.target) for item in dependencies):
            group = _create_channel_group(dependencies, graph, module_names)
            if _has_whole_units(group) and logit_axes.isdisjoint(group.channels):
                groups[module_names[dependencies[0].dep.target.module]] = group
    for block, name in module_names.items():
        head_group = _create_head_group(block, name)
        if head_group is not None:
            groups[name] = head_group
    return groups


def list_removed_channels(removed_units: Mapping[PrunableGroup, list[int]]) -> dict[LayerAxis, list[int]]:
    """Convert unit indices by group to sorted channel indices by layer axis."""
    removed_channels: dict[LayerAxis, set[int]] = defaultdict(set)
    for group, units in removed_units.items():
        unit_set = set(units)
        for axis, pairs in group.channels.items():
            removed_channels[axis].update(channel for unit, channel in pairs if unit in unit_set)
    return {axis: sorted(channels) for axis, channels in removed_channels.items() if channels}


def remove_channels(network: nn.Module, removed_channels: Mapping[LayerAxis, list[int]]) -> nn.Module:
    """Return a copy of `network`, in eval mode, without `removed_channels`."""
    pruned_network = deepcopy(network).requires_grad_().eval()
    graph = torch_pruning.DependencyGraph()
    for axis, channels in removed_channels.items():
        pruner = graph.get_pruner_of_module(network.get_submodule(axis.layer))
        prune_layer = pruner.prune_in_channels if axis.is_input else pruner.prune_out_channels
        prune_layer(pruned_network.get_submodule(axis.layer), channels)
    for name, block in network.named_modules():
        removed_columns = removed_channels.get(LayerAxis(f"{name}.proj", is_input=True))
        if removed_columns and _has_independent_heads(block):
            update_pruned_attention(pruned_network.get_submodule(name), removed_columns)
    return pruned_network


def _supports_channel_removal(node: Any) -> bool:
    module = node.module
    is_grouped = isinstance(module, nn.Conv2d) and module.groups not in (1, module.out_channels)
    return node.type in PRUNABLE_OPERATIONS and not is_grouped


def _create_channel_group(
    dependencies: torch_pruning.Group,
    graph: torch_pruning.DependencyGraph,
    module_names: dict[nn.Module, str],
) -> ChannelGroup:
    channels: dict[LayerAxis, list[tuple[int, int]]] = defaultdict(list)
    for item in dependencies:
        name = module_names.get(item.dep.target.module)
        if name is not None:
            axis = LayerAxis(name, is_input=not graph.is_out_channel_pruning_fn(item.dep.handler))
            channels[axis] += zip(item.root_idxs, item.idxs, strict=True)
    return ChannelGroup(width=len(dependencies[0].idxs), channels=dict(channels), dependencies=dependencies)


def _has_whole_units(group: PrunableGroup) -> bool:
    """Return whether every layer has all units. One with only some of them could lose every channel."""
    return all(len({unit for unit, _ in pairs}) == group.width for pairs in group.channels.values())


def _create_head_group(block: Any, name: str) -> AttentionHeadGroup | None:
    """Return the heads of `block`, or None unless it is an attention block of timm or of transformers."""
    if _has_independent_heads(block):
        *input_names, output_name = ("qkv", "proj")
        head_count = block.num_heads
    elif _has_separate_projections(block):
        *input_names, output_name = SEPARATE_PROJECTION_NAMES
        head_count = block.o_proj.in_features // block.head_dim
    else:
        return None
    output_projection = block.get_submodule(output_name)
    width = output_projection.in_features
    channel_counts = {LayerAxis(f"{name}.{output_name}", is_input=True): width}
    for input_name in input_names:
        axis = LayerAxis(f"{name}.{input_name}", is_input=False)
        channel_counts[axis] = block.get_submodule(input_name).out_features
    # A fused layer has the heads of the queries, then those of the keys, then those of the values.
    head_width = width // head_count
    channels = {
        axis: [(channel % width // head_width, channel) for channel in range(count)]
        for axis, count in channel_counts.items()
    }
    return AttentionHeadGroup(width=head_count, channels=channels, output_projection=output_projection)


def _has_independent_heads(block: nn.Module) -> bool:
    """Return whether `block` has a fused `qkv` layer and no normalization or gate across its heads."""
    return (
        isinstance(block, Attention | EvaAttention)
        and isinstance(block.qkv, nn.Linear)
        and isinstance(block.norm, nn.Identity)
        and getattr(block, "gate", None) is None
    )


def _has_separate_projections(block: nn.Module) -> bool:
    layers = [getattr(block, name, None) for name in SEPARATE_PROJECTION_NAMES]
    return hasattr(block, "head_dim") and all(isinstance(layer, nn.Linear) for layer in layers)
