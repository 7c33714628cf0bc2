"""The stored format of `Model.quantization_state`, and how it is matched to a newly traced graph.

An activation's qparams are stored under its node name, such as `add_80`. The number also counts internal
steps of torch's tracer, which differ between torch releases. So matching relies only on a name's operator
and on its order among the names with that operator.
"""

import re

import torch
from torch import Tensor, fx

from plantcompress.errors import InputError
from plantcompress.models.model import Model
from plantcompress.quantization.graph import create_fastest_plan, list_quantized_activations

# Followed by a node name: the activation's scale and zero point.
ACTIVATION_QPARAMS_PREFIX = "grid/"
# Followed by a weight name: the scale of each output channel.
WEIGHT_SCALE_PREFIX = "scale/"
# Followed by a parameter name: its value after batch norm folding, rounding and any training.
PARAMETER_VALUE_PREFIX = "value/"


def list_calibrated_activations(graph: fx.GraphModule, method: str) -> list[fx.Node]:
    """Return the activations whose qparams are stored. The list and its order are part of the format.

    The logits stay float in ONNX; their qparams are for integer-only runtimes.
    """
    activations = list_quantized_activations(graph, create_fastest_plan(graph, method))
    outputs = graph.graph.output_node().all_input_nodes
    return list(dict.fromkeys([*activations, *outputs]))


def load_activation_qparams(graph: fx.GraphModule, model: Model) -> dict[str, Tensor]:
    """Return the scales and zero points that `model` stores, by the node names of `graph`."""
    stored_qparams = {
        key.removeprefix(ACTIVATION_QPARAMS_PREFIX): qparams
        for key, qparams in model.quantization_state.items()
        if key.startswith(ACTIVATION_QPARAMS_PREFIX)
    }
    if not stored_qparams:
        return {}
    stored_names = sorted(stored_qparams, key=_parse_node_name)
    for method in ("weights", "auto", "ptq"):
        calibrated_names = [node.name for node in list_calibrated_activations(graph, method)]
        # The qparams of the logits, which are last, are optional.
        for candidate_names in (calibrated_names, calibrated_names[:-1]):
            node_names = sorted(candidate_names, key=_parse_node_name)
            if _list_operators(node_names) == _list_operators(stored_names):
                return {
                    node_name: stored_qparams[stored_name]
                    for node_name, stored_name in zip(node_names, stored_names, strict=True)
                }
    raise InputError(
        f'The quantization parameters stored with "{model.metadata.arch}" do not match its network. '
        "Quantize the model again."
    )


@torch.no_grad()
def load_quantized_parameters(graph: fx.GraphModule, model: Model) -> None:
    """Overwrite the parameters of `graph` with the values that `model` stores for them, if any."""
    for name, parameter in graph.named_parameters():
        value = model.quantization_state.get(PARAMETER_VALUE_PREFIX + name)
        if value is not None:
            parameter.copy_(value)


def _parse_node_name(name: str) -> tuple[str, int]:
    """Split `add_80` into ("add", 80). A name without a number has number 0."""
    match = re.fullmatch(r"(.*)_(\d+)", name)
    if match is None:
        return name, 0
    return match[1], int(match[2])


def _list_operators(node_names: list[str]) -> list[str]:
    return [_parse_node_name(name)[0] for name in node_names]
