"""Add classes to a trained model."""

from copy import deepcopy

import torch
from torch import nn

from plantcompress.errors import InputError
from plantcompress.models.head import find_output_layers
from plantcompress.models.model import Model
from plantcompress.models.serialization import get_module_dimensions


def list_missing_classes(model: Model, classes: list[str]) -> list[str]:
    """Return those of `classes` for which `model` has no output, in their given order."""
    known_classes = set(model.metadata.classes)
    return [name for name in classes if name not in known_classes]


def extend_classes(model: Model, classes: list[str]) -> Model:
    """Return a float copy of `model` with an output appended for each of `classes` that it lacks.

    The existing outputs keep their indices and weights. A new logit starts as the mean of the existing ones,
    so no prediction changes before training. If no class is missing, `model` itself is returned.
    """
    new_classes = list_missing_classes(model, classes)
    if not new_classes:
        return model
    extended_classes = [*model.metadata.classes, *new_classes]
    network = deepcopy(model.network).cpu()
    example_input = model.create_example_input()
    for name in find_output_layers(network, example_input):
        _append_outputs(network.get_submodule(name), len(new_classes))
    if not _has_output_count(network, example_input, len(extended_classes)):
        raise InputError(
            f'Cannot add class "{new_classes[0]}" to "{model.metadata.arch}": its logits are not the output '
            "of a linear or convolutional layer. Train a new model with `arch`."
        )
    dimensions = get_module_dimensions(network)
    shapes = {name: dimensions[name] for name in model.metadata.shapes}
    return model.to_float().update(network, classes=extended_classes, shapes=shapes)


def _append_outputs(layer: nn.Module, count: int) -> None:
    """Append `count` outputs to a linear or convolutional `layer`, each the mean of the existing ones."""
    for name, parameter in list(layer.named_parameters(recurse=False)):
        values = parameter.detach()
        new_values = values.mean(dim=0, keepdim=True).repeat_interleave(count, dim=0)
        layer.register_parameter(name, nn.Parameter(torch.cat([values, new_values])))
    attribute = "out_features" if isinstance(layer, nn.Linear) else "out_channels"
    setattr(layer, attribute, getattr(layer, attribute) + count)


def _has_output_count(network: nn.Module, example_input: torch.Tensor, count: int) -> bool:
    try:
        with torch.no_grad():
            return bool(network(example_input).shape[1] == count)
    except RuntimeError:
        return False
