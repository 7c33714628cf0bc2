"""Recognize a head of linear layers from a checkpoint's keys, and build it in place of the architecture's."""

import math
import re
from itertools import pairwise

import torch
from torch import Tensor, nn

from plantcompress.formats.model_metadata import CustomHead, HeadActivation
from plantcompress.models.checkpoint_file import StateDict

ACTIVATION_TYPES: dict[HeadActivation, type[nn.Module]] = {
    "relu": nn.ReLU,
    "none": nn.Identity,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
}


def list_linear_layers(state_dict: StateDict) -> list[tuple[Tensor, Tensor]]:
    """Return the weight and bias of each layer, in the order of their numbers.

    The list is empty unless `state_dict` holds only linear layers, each of which can feed the next.
    """
    layer_names = {key.rpartition(".")[0] for key in state_dict}
    layers = []
    for name in sorted(layer_names, key=_parse_layer_numbers):
        weight = state_dict.get(f"{name}.weight")
        if weight is None or weight.dim() != 2:
            return []
        layers.append((weight, state_dict.get(f"{name}.bias", torch.zeros(len(weight)))))
    is_chain = all(len(first) == second.shape[1] for (first, _), (second, _) in pairwise(layers))
    return layers if is_chain else []


def find_head_module(network: nn.Module, output_layer: str, input_width: int) -> str | None:
    """Return the innermost module around `output_layer` that holds only linear layers from `input_width`."""
    name = output_layer
    while name:
        layers = list_linear_layers(network.get_submodule(name).state_dict(prefix="head."))
        if not layers:
            return None
        if layers[0][0].shape[1] == input_width:
            return name
        name = name.rpartition(".")[0]
    return None


def install_custom_head(network: nn.Module, head: CustomHead, class_count: int) -> None:
    """Replace `head.module` in `network` with newly initialized layers."""
    linear_layers = [
        layer for layer in network.get_submodule(head.module).modules() if isinstance(layer, nn.Linear)
    ]
    if not linear_layers:
        raise AttributeError(f'"{head.module}" has no linear layer.')
    layers: list[nn.Module] = []
    for input_width, output_width in pairwise(
        [linear_layers[0].in_features, *head.hidden_widths, class_count]
    ):
        layers += [nn.Linear(input_width, output_width), ACTIVATION_TYPES[head.activation]()]
    network.set_submodule(head.module, nn.Sequential(*layers[:-1]))


def set_head_activation(network: nn.Module, head: CustomHead) -> None:
    """Replace the activations of the installed custom head with `head.activation`, keeping its weights."""
    for index in range(len(head.hidden_widths)):
        network.set_submodule(f"{head.module}.{2 * index + 1}", ACTIVATION_TYPES[head.activation]())


def _parse_layer_numbers(name: str) -> list[float]:
    """Return the sort key of a layer name. A name without a number, such as `out` after `fc1`, is last."""
    return [int(number) for number in re.findall(r"\d+", name)] or [math.inf]
