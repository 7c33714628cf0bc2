"""Read a network's last spatial feature map and its pooled features, for CNNs and vision transformers."""

import math
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from plantcompress.errors import InputError
from plantcompress.models.head import capture_input, find_head
from plantcompress.models.model import Model


@dataclass(frozen=True)
class FeatureLayers:
    """The names of the module that outputs the last feature map, and of the head."""

    feature_map: str
    head: str

    def extract_features(self, network: nn.Module, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the head's input [batch, channels] and the feature map [batch, channels, height, width]."""
        outputs: list[Tensor] = []
        map_module = network.get_submodule(self.feature_map)
        with (
            map_module.register_forward_hook(lambda _module, _inputs, output: outputs.append(output)),
            capture_input(network.get_submodule(self.head)) as head_inputs,
        ):
            network(inputs)
        return pool_features(head_inputs[0]), _to_channels_first(outputs[-1])


def find_feature_layers(model: Model) -> FeatureLayers:
    """Find the last module before the head whose output has more than one position."""
    example_input = model.create_example_input()
    head_name = find_head(model.network.cpu(), example_input)
    module_names = {module: name for name, module in model.network.named_modules()}
    spatial_names: list[str] = []

    def record_output(module: nn.Module, _inputs: object, output: object) -> None:
        name = module_names[module]
        is_in_head = f"{name}.".startswith(f"{head_name}.")
        if isinstance(output, Tensor) and output.dim() > 2 and output.shape[-2] > 1 and not is_in_head:
            spatial_names.append(name)

    with ExitStack() as hooks, torch.no_grad():
        for module in module_names:
            hooks.enter_context(module.register_forward_hook(record_output))
        model.network.eval()(example_input)
    if head_name is None or not spatial_names:
        raise InputError(f'"{model.metadata.arch}" has no feature map followed by a classification head.')
    return FeatureLayers(feature_map=spatial_names[-1], head=head_name)


def pool_features(features: Tensor) -> Tensor:
    """Apply global average pooling: [batch, channels, ...] to [batch, channels]."""
    return features.flatten(2).mean(2) if features.dim() > 2 else features


def _to_channels_first(features: Tensor) -> Tensor:
    """Convert tokens [batch, tokens, channels] or a square map in either layout to channels first."""
    if features.dim() == 3:
        # The class and register tokens come first, and are fewer than two rows of patches.
        map_size = math.isqrt(features.shape[1])
        features = features[:, -(map_size**2) :].unflatten(1, (map_size, map_size))
        return features.permute(0, 3, 1, 2)
    is_channels_last = features.shape[2] != features.shape[3]
    return features.permute(0, 3, 1, 2) if is_channels_last else features
