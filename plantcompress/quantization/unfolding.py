"""Copy the parameters of a graph with folded batch norms back into the network that it was traced from."""

from contextlib import ExitStack
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from plantcompress.models.model import Model
from plantcompress.quantization.graph import find_layers, trace_model

# A channel whose batch norm multiplies by less than this is constant, and keeps its weights.
MIN_GAIN = 1e-6


@torch.no_grad()
def unfold_parameters(model: Model, parameters: dict[str, Tensor]) -> nn.Module:
    """Return a copy of `model.network` that, in eval mode, computes what its graph does with `parameters`.

    `parameters` are those of `trace_model(model)`, by name. Batch norms keep their gains and running
    statistics, so that the copy can be trained further.
    """
    graph = trace_model(model)
    network = deepcopy(model.network).cpu()
    graph_attributes = {node.target for node in graph.graph.find_nodes(op="get_attr") if node.users}
    remaining_parameters = dict(parameters)
    layers = find_layers(graph)
    for norm_name, layer_name in _find_normalized_layers(network, model.create_example_input()).items():
        folded_layer = layers.get(f"{layer_name}.weight")
        is_folded = f"{norm_name}.running_mean" not in graph_attributes
        if is_folded and folded_layer is not None and folded_layer.bias is not None:
            _unfold_batch_norm(
                network.get_submodule(layer_name),
                network.get_submodule(norm_name),
                folded_weight=remaining_parameters.pop(str(folded_layer.weight.target)),
                folded_bias=remaining_parameters.pop(str(folded_layer.bias.target)),
            )
    network.load_state_dict(remaining_parameters, strict=False)
    return network


def _find_normalized_layers(network: nn.Module, example_input: Tensor) -> dict[str, str]:
    """Return the name of the layer whose output each batch norm reads, by the name of the batch norm."""
    names = {module: name for name, module in network.named_modules()}
    layer_names_by_output: dict[Tensor, str] = {}
    layer_names: dict[str, str] = {}

    def record_layer(layer: nn.Module, _inputs: object, output: Tensor) -> None:
        layer_names_by_output[output] = names[layer]

    def record_norm(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs[0] in layer_names_by_output:
            layer_names[names[norm]] = layer_names_by_output[inputs[0]]

    with ExitStack() as hooks:
        for module in names:
            if isinstance(module, nn.Conv2d | nn.Linear):
                hooks.enter_context(module.register_forward_hook(record_layer))
            elif isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                hooks.enter_context(module.register_forward_pre_hook(record_norm))
        network.eval()(example_input)
    return layer_names


def _unfold_batch_norm(layer: Any, norm: Any, folded_weight: Tensor, folded_bias: Tensor) -> None:
    """Set the weight of `layer` and the shift of `norm`, such that folding them gives the two tensors."""
    gain = (norm.running_var + norm.eps).rsqrt()
    if norm.affine:
        gain = gain * norm.weight
    weight_gain = gain.view(-1, *[1] * (folded_weight.dim() - 1))
    layer.weight.copy_(torch.where(weight_gain.abs() < MIN_GAIN, layer.weight, folded_weight / weight_gain))
    layer_bias = 0 if layer.bias is None else layer.bias
    if norm.affine:
        norm.bias.copy_(folded_bias - gain * (layer_bias - norm.running_mean))
    else:
        norm.running_mean.copy_(layer_bias - folded_bias / gain)
