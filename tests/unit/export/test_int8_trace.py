"""Tracing the int8 layers of a float model."""

from dataclasses import replace
from pathlib import Path

import onnx
import pytest
import torch
from torch import nn

from plantcompress.export.int8_graph import UnsupportedLayerError, parse_int8_graph
from plantcompress.export.int8_layers import Int8Graph
from plantcompress.export.int8_trace import trace_int8_graph
from plantcompress.models.builder import create_reference_model
from plantcompress.models.serialization import load_model

MODEL_DIRECTORY = Path(__file__).parents[2] / "stored" / "format-1" / "models" / "int8"


def list_layer_shapes(graph: Int8Graph) -> list[tuple]:
    return [(type(layer), layer.output.height, layer.output.channels) for layer in graph.layers]


def test_traced_layers_have_the_shapes_of_the_exported_file():
    traced_graph = trace_int8_graph(load_model(MODEL_DIRECTORY).to_float())

    exported_graph = parse_int8_graph(onnx.load(MODEL_DIRECTORY / "model.onnx"))
    assert list_layer_shapes(traced_graph) == list_layer_shapes(exported_graph)
    assert traced_graph.head.weights.shape == exported_graph.head.weights.shape


def test_tracing_does_not_modify_a_network_in_training():
    model = create_reference_model("leafnet", 32)
    model.network.train()
    expected_state = {name: tensor.clone() for name, tensor in model.network.state_dict().items()}

    trace_int8_graph(model)

    assert all(module.training for module in model.network.modules())
    torch.testing.assert_close(model.network.state_dict(), expected_state, check_stride=False)


@pytest.mark.parametrize(
    "layer",
    [
        nn.Hardswish(),
        nn.AvgPool2d(2),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.Conv2d(4, 4, 3, groups=2),
        nn.Conv2d(4, 4, 3, dilation=2),
        nn.Conv2d(4, 4, (1, 3)),
        nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"),
    ],
)
def test_unsupported_module_is_named(layer):
    network = nn.Sequential(nn.Conv2d(3, 4, 3))
    network.add_module("unsupported_module", layer)
    network.add_module("classifier", nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)))
    model = replace(create_reference_model("leafnet", 32), network=network)

    with pytest.raises(UnsupportedLayerError, match="unsupported_module"):
        trace_int8_graph(model)
