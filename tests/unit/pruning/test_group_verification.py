"""Channels that cannot be pruned safely are left whole, and the others are pruned."""

import pytest
import torch
from torch import nn

from plantcompress.models.builder import create_model
from plantcompress.pruning.verification import UnprunableModelError, find_prunable_groups

WIDTH = 24
OPERATIONS = {
    "shuffle": lambda x: x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2),
    "split": lambda x: torch.cat(x.chunk(2, dim=1)[::-1], dim=1),
    "slice": lambda x: torch.cat([x[:, 8:], x[:, :8]], dim=1),
    "roll": lambda x: x.roll(1, dims=1),
    "softmax": lambda x: x.softmax(dim=1),
    "fixed_count": lambda x: x * torch.ones(WIDTH, 1, 1),
}


class Operation(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)


def wrap_layers(*layers):
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, 2))
    return create_model("leafnet2-xs", ["a", "b"], 16).update(network)


@pytest.mark.parametrize("name", OPERATIONS)
def test_only_the_group_that_reaches_an_unsafe_operation_is_excluded(name):
    model = wrap_layers(
        nn.Conv2d(3, WIDTH, 1),
        nn.Conv2d(WIDTH, WIDTH, 1),
        Operation(OPERATIONS[name]),
        nn.Conv2d(WIDTH, WIDTH, 1),
    )
    assert find_prunable_groups(model).keys() == {"0", "3"}


def test_model_without_a_safe_group_is_rejected():
    with pytest.raises(UnprunableModelError):
        find_prunable_groups(wrap_layers(nn.Conv2d(3, WIDTH, 1), Operation(OPERATIONS["shuffle"])))


def test_shufflenet_keeps_its_shuffled_channels_and_prunes_inside_its_branches():
    groups = find_prunable_groups(create_model("torchvision:shufflenet_v2_x0_5", ["a", "b"], 32))
    root_layers = {axis.layer for group in groups.values() for axis in group.channels if not axis.is_input}
    assert "stage2.1.branch2.0" in root_layers
    assert "stage2.1.branch2.5" not in root_layers
