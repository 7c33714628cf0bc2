"""Select the groups that can be pruned safely, by comparing a trial pruning with masking.

Removing channels must give the outputs that zeroing their consumers' weights gives. That fails where the
network's code shuffles channels, hard-codes their count, or normalizes across them.
"""

from contextlib import ExitStack
from copy import deepcopy
from functools import partial

import torch
from torch import Tensor, nn

from plantcompress.errors import InputError, get_first_line
from plantcompress.models.head import WeightedLayer
from plantcompress.models.model import Model
from plantcompress.pruning.groups import (
    LayerAxis,
    PrunableGroup,
    find_candidate_groups,
    list_removed_channels,
    remove_channels,
)

# The largest difference between a layer's pruned and masked outputs, relative to their largest magnitude.
RELATIVE_TOLERANCE = 1e-3
# The trial removes one in this many units.
TRIAL_REMOVAL_DIVISOR = 3


class UnprunableModelError(InputError):
    """A model has no channel or attention head that can be pruned safely."""


def find_prunable_groups(model: Model) -> dict[str, PrunableGroup]:
    """Return the groups of `model` that can be pruned safely, by name. Raise if it has none.

    This enables the gradients of `model.network` and sets eval mode.
    """
    arch = model.metadata.arch
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(model.create_example_input().shape, generator=generator)
    try:
        candidates = find_candidate_groups(model.network, inputs)
    except Exception as error:  # Tracing runs the network's code, which can raise any exception.
        raise UnprunableModelError(f'Cannot trace "{arch}" for pruning: {get_first_line(error)}') from None

    trial_units = {}
    for group in candidates.values():
        if group.width > 1:
            removed_count = max(1, group.width // TRIAL_REMOVAL_DIVISOR)
            trial_units[group] = torch.randperm(group.width, generator=generator)[:removed_count].tolist()
    safe_groups = _select_safe_groups(model.network, trial_units, inputs[:1])
    if not safe_groups:
        raise UnprunableModelError(
            f'Cannot prune "{arch}": all its channels are coupled by normalization across channels, splits, '
            "shuffles or grouped convolutions. Remove the `prune` stage, or distill into a smaller `arch`."
        )
    return {name: group for name, group in candidates.items() if group in safe_groups}


def _select_safe_groups(
    network: nn.Module, trial_units: dict[PrunableGroup, list[int]], inputs: Tensor
) -> set[PrunableGroup]:
    """Try all groups of `trial_units` at once, and bisect to isolate those that fail."""
    if _is_pruning_exact(network, list_removed_channels(trial_units), inputs):
        return set(trial_units)
    if len(trial_units) <= 1:
        return set()
    items = list(trial_units.items())
    middle = len(items) // 2
    first_groups = _select_safe_groups(network, dict(items[:middle]), inputs)
    return first_groups | _select_safe_groups(network, dict(items[middle:]), inputs)


@torch.no_grad()
def _is_pruning_exact(
    network: nn.Module, removed_channels: dict[LayerAxis, list[int]], inputs: Tensor
) -> bool:
    """Return whether every linear and convolutional layer has the same outputs after pruning and masking."""
    try:
        pruned_outputs = _record_layer_outputs(remove_channels(network, removed_channels), inputs)
        masked_outputs = _record_layer_outputs(_mask_channels(network, removed_channels), inputs)
    except RuntimeError, AssertionError, ValueError, IndexError:
        return False
    for name in masked_outputs.keys() & pruned_outputs.keys():
        expected = masked_outputs[name]
        removed_outputs = set(removed_channels.get(LayerAxis(name, is_input=False), ()))
        expected = expected[
            ..., [index for index in range(expected.shape[-1]) if index not in removed_outputs]
        ]
        if pruned_outputs[name].shape != expected.shape:
            return False
        if (pruned_outputs[name] - expected).abs().max() > RELATIVE_TOLERANCE * expected.abs().max():
            return False
    return True


def _mask_channels(network: nn.Module, removed_channels: dict[LayerAxis, list[int]]) -> nn.Module:
    """Return a copy of `network` in which no layer reads `removed_channels`."""
    masked_network = deepcopy(network)
    for axis, channels in removed_channels.items():
        if axis.is_input:
            masked_network.get_parameter(f"{axis.layer}.weight")[:, channels] = 0
    return masked_network


def _record_layer_outputs(network: nn.Module, inputs: Tensor) -> dict[str, Tensor]:
    """Return the output of each linear and convolutional layer by name, with the channels last."""
    outputs = {}

    def record_output(name: str, layer: nn.Module, _inputs: object, output: Tensor) -> None:
        outputs[name] = output.movedim(1 if isinstance(layer, nn.Conv2d) else -1, -1).clone()

    with ExitStack() as hooks:
        for name, layer in network.named_modules():
            if isinstance(layer, WeightedLayer):
                hooks.enter_context(layer.register_forward_hook(partial(record_output, name)))
        network(inputs)
    return outputs
