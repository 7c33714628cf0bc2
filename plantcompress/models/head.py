"""Find and replace a network's classification head, and capture the features that it receives."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

WeightedLayer = nn.Linear | nn.Conv2d


def find_head(network: nn.Module, example_input: Tensor) -> str | None:
    """Return the module name of the head, or None if the logits are not the output of a single layer.

    A network with a multi-layer head declares it with a `get_trainable_head` method. Any other network is
    put in eval mode and run on `example_input`, of shape [batch, 3, height, width].
    """
    module_names = {module: name for name, module in network.named_modules()}
    if hasattr(network, "get_trainable_head"):
        return module_names[network.get_trainable_head()]  # type: ignore[operator]

    last_call: tuple[nn.Module, Tensor] | None = None

    def record_call(layer: nn.Module, _inputs: object, output: Tensor) -> None:
        nonlocal last_call
        last_call = (layer, output)

    with ExitStack() as hooks, torch.no_grad():
        for module in module_names:
            if isinstance(module, WeightedLayer):
                hooks.enter_context(module.register_forward_hook(record_call))
        logits = network.eval()(example_input)
    if last_call is None:
        return None
    last_layer, last_output = last_call
    return module_names[last_layer] if torch.equal(last_output.nan_to_num(), logits.nan_to_num()) else None


def find_output_layers(network: nn.Module, example_input: Tensor) -> list[str]:
    """Return the names of the linear and convolutional layers with no such layer between them and the logits.

    Most networks have one; a distilled DeiT averages two. `network` is put in eval mode.
    """
    layers = {name: layer for name, layer in network.named_modules() if isinstance(layer, WeightedLayer)}
    outputs: dict[str, Tensor] = {}

    def start_graph_at_output(name: str, _layer: nn.Module, _inputs: object, output: Tensor) -> Tensor:
        outputs[name] = output.detach().requires_grad_()
        return outputs[name].clone()  # A leaf tensor cannot be the input of an in-place activation.

    with ExitStack() as hooks, torch.enable_grad():
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(start_graph_at_output, name)))
        logits = network.eval()(example_input)
        if not outputs:
            return []
        gradients = torch.autograd.grad(logits.sum(), list(outputs.values()), allow_unused=True)
    return [name for name, gradient in zip(outputs, gradients, strict=True) if gradient is not None]


def replace_head(network: nn.Module, class_count: int, image_size: int) -> None:
    """Replace each output layer of `network` with a newly initialized one of `class_count` outputs."""
    for name in find_output_layers(network, torch.zeros(2, 3, image_size, image_size)):
        layer: Any = network.get_submodule(name)
        if isinstance(layer, nn.Linear):
            network.set_submodule(name, nn.Linear(layer.in_features, class_count))
        else:
            network.set_submodule(name, nn.Conv2d(layer.in_channels, class_count, layer.kernel_size))


def add_logits_hook(network: nn.Module) -> nn.Module:
    """Make `network` return only its logits, if its output is a mapping or a tuple that starts with them."""
    network.register_forward_hook(_select_logits)
    return network


def _select_logits(_network: nn.Module, _inputs: object, output: Any) -> Any:
    if isinstance(output, Mapping):
        return output.get("logits", output)
    return output[0] if isinstance(output, tuple | list) else output


@contextmanager
def capture_input(module: nn.Module) -> Iterator[list[Tensor]]:
    """Yield a list whose only item, after each forward pass, is the first input of `module`."""
    captured: list[Tensor] = []

    def record_input(_module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        captured[:] = inputs[:1]

    with module.register_forward_pre_hook(record_input):
        yield captured
