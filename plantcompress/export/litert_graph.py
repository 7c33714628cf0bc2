"""Build the graph that LiteRT converts: every tensor is int8, and the input is `pixel - 128`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import Quantizer

from plantcompress.models.model import Model
from plantcompress.quantization.calibration import UINT8_MAX, calibrate_graph
from plantcompress.quantization.equalization import (
    apply_scaled_hardsigmoid,
    equalize_channel_ranges,
    scale_channels,
)
from plantcompress.quantization.gptq import (
    compute_absmax_scale,
    compute_min_weight_scale,
    quantize_weights_gptq,
)
from plantcompress.quantization.graph import (
    CLAMP_OPS,
    RANGE_PRESERVING_OPS,
    aten,
    find_layers,
    get_attribute_parameter,
    trace_model,
)
from plantcompress.quantization.quantizer import INT8_WEIGHT_MAX, UINT8_OFFSET, annotate_output
from plantcompress.quantization.state import (
    WEIGHT_SCALE_PREFIX,
    load_activation_qparams,
    load_quantized_parameters,
)

# The scale of the int8 input, whatever the model's normalization.
INPUT_SCALE = 1 / 64
# The output of these operators has the qparams of their input.
SHARED_QPARAMS_OPS = (
    *RANGE_PRESERVING_OPS,
    aten.view.default,
    aten.reshape.default,
    aten.flatten.using_ints,
    aten.permute.default,
)

# Returns batches of normalized training images, [batch, 3, height, width].
CalibrationLoader = Callable[[], list[Tensor]]


@dataclass(frozen=True)
class GraphQParams:
    """The quantization parameters of a whole graph. The rewrites in this module add entries."""

    activations: dict[str, Tensor]
    """The uint8 scale and zero point, by node name."""
    weight_scales: dict[str, Tensor]
    """The scale of each output channel, by weight name."""


class FullIntegerQuantizer(Quantizer):
    """Annotates every tensor in `qparams` as int8, with symmetric weights."""

    def __init__(self, qparams: GraphQParams) -> None:
        super().__init__()
        self.qparams = qparams

    def annotate(self, model: fx.GraphModule) -> fx.GraphModule:
        for node in model.graph.nodes:
            if node.op == "get_attr" and node.target in self.qparams.weight_scales:
                scale = self.qparams.weight_scales[node.target]
                annotate_output(
                    node,
                    scale=scale,
                    zero_point=torch.zeros_like(scale),
                    dtype=torch.int8,
                    quant_min=-INT8_WEIGHT_MAX,
                    quant_max=INT8_WEIGHT_MAX,
                    qscheme=torch.per_channel_symmetric,
                )
            elif node.name in self.qparams.activations:
                scale, zero_point = self.qparams.activations[node.name]
                annotate_output(
                    node,
                    scale=scale,
                    zero_point=zero_point - UINT8_OFFSET,
                    dtype=torch.int8,
                    quant_min=-UINT8_OFFSET,
                    quant_max=UINT8_MAX - UINT8_OFFSET,
                    qscheme=torch.per_tensor_affine,
                )
        return model

    def validate(self, model: fx.GraphModule) -> None:
        """Do nothing: no annotation refers to another, so none can conflict."""


def create_full_integer_graph(model: Model, load_calibration_batches: CalibrationLoader) -> fx.GraphModule:
    """Return the graph of `model` with quantize and dequantize operations around every tensor.

    A quantized model keeps its stored qparams. `load_calibration_batches` is called only if some tensor has
    none.
    """
    graph = trace_model(model)
    load_quantized_parameters(graph, model)
    qparams = _quantize_remaining_tensors(graph, model, load_calibration_batches)
    _insert_input_normalization(graph, model, qparams)
    _replace_elementwise_ops(graph, qparams)
    graph.recompile()
    return convert_pt2e(prepare_pt2e(graph, FullIntegerQuantizer(qparams)), fold_quantize=False)


def _quantize_remaining_tensors(
    graph: fx.GraphModule, model: Model, load_calibration_batches: CalibrationLoader
) -> GraphQParams:
    """Calibrate the activations that have no stored qparams, and round all weights of `graph` in place."""
    activation_qparams = load_activation_qparams(graph, model)
    hessians: dict[str, Tensor] = {}
    equalized_weights: set[str] = set()
    if _list_uncalibrated_activations(graph, activation_qparams):
        batches = load_calibration_batches()
        # The outlier detector reads the input of the head, so that must keep its values.
        *_, head = find_layers(graph).values()
        frozen_nodes = {*activation_qparams, head.input.name}
        equalized_weights = equalize_channel_ranges(graph, batches, frozen_nodes)
        # Equalization may have added nodes.
        activations = _list_uncalibrated_activations(graph, activation_qparams)
        calibration = calibrate_graph(graph, activations, batches)
        activation_qparams |= calibration.activation_qparams
        hessians = calibration.hessians
    for node in _list_activations(graph):
        if node.target in SHARED_QPARAMS_OPS and node.all_input_nodes[0].name in activation_qparams:
            activation_qparams[node.name] = activation_qparams[node.all_input_nodes[0].name]

    weight_scales = {}
    for name, layer in find_layers(graph).items():
        weight = graph.get_parameter(name).data
        scale = model.quantization_state.get(WEIGHT_SCALE_PREFIX + name)
        if scale is None or name in equalized_weights:
            scale = compute_absmax_scale(weight, INT8_WEIGHT_MAX).clamp(min=1e-8)
        if layer.bias is not None and layer.input.name in activation_qparams:
            input_scale, _ = activation_qparams[layer.input.name]
            bias = get_attribute_parameter(graph, layer.bias)
            scale = scale.maximum(compute_min_weight_scale(bias, input_scale))
        weight.copy_(quantize_weights_gptq(weight, scale, INT8_WEIGHT_MAX, hessians.get(name)))
        weight_scales[name] = scale
    return GraphQParams(activations=activation_qparams, weight_scales=weight_scales)


def _list_activations(graph: fx.GraphModule) -> list[fx.Node]:
    """Return the float tensors that need qparams. One that only clamps read is fused with them."""
    activations = []
    for node in graph.graph.nodes:
        value = node.meta.get("val")
        is_float_tensor = isinstance(value, Tensor) and value.is_floating_point()
        is_fused = all(user.target in CLAMP_OPS for user in node.users)
        if is_float_tensor and not is_fused and node.op not in ("get_attr", "output"):
            activations.append(node)
    return activations


def _list_uncalibrated_activations(graph: fx.GraphModule, qparams: dict[str, Tensor]) -> list[fx.Node]:
    return [
        node
        for node in _list_activations(graph)
        if node.name not in qparams and node.target not in SHARED_QPARAMS_OPS
    ]


def _insert_input_normalization(graph: fx.GraphModule, model: Model, qparams: GraphQParams) -> None:
    """Make the graph's input `(pixel - 128) * INPUT_SCALE`, and map it to the network's normalization."""
    (image,) = graph.graph.find_nodes(op="placeholder")
    normalized_qparams = qparams.activations[image.name]
    qparams.activations[image.name] = torch.tensor([INPUT_SCALE, UINT8_OFFSET])

    shift, scale = model.compute_normalization_constants()
    weight = scale / INPUT_SCALE
    bias = (UINT8_OFFSET - shift) * scale
    is_identity = torch.allclose(weight, torch.ones(3)) and torch.allclose(bias, torch.zeros(3), atol=1e-5)
    if is_identity:
        return
    users = list(image.users)
    normalized = _insert_channel_affine(graph, image, weight, bias, qparams)
    for user in users:
        user.replace_input_with(image, normalized)
    qparams.activations[normalized.name] = normalized_qparams


def _replace_elementwise_ops(graph: fx.GraphModule, qparams: GraphQParams) -> None:
    """Replace hard sigmoids and channel scalings, which the converter computes in float, with affine maps.

    A hard sigmoid is `x / 6 + 1 / 2` clamped to [0, 1], and quantizing to that range does the clamping.
    """
    replaced_ops = (aten.hardsigmoid.default, apply_scaled_hardsigmoid, scale_channels)
    for node in list(graph.graph.nodes):
        if node.target not in replaced_ops or node.meta["val"].dim() != 4:
            continue
        input_node = node.args[0]
        ones = torch.ones(node.meta["val"].shape[1])
        channel_scales = node.args[1] if len(node.args) > 1 else ones
        if node.target is scale_channels:
            affine = _insert_channel_affine(
                graph, input_node, channel_scales, torch.zeros_like(ones), qparams
            )
            qparams.activations[affine.name] = qparams.activations[node.name]
        else:
            affine = _insert_channel_affine(graph, input_node, channel_scales / 6, ones / 2, qparams)
            qparams.activations[affine.name] = torch.tensor([1 / UINT8_MAX, 0])
        node.replace_all_uses_with(affine)
        graph.graph.erase_node(node)


def _insert_channel_affine(
    graph: fx.GraphModule, input_node: fx.Node, weight: Tensor, bias: Tensor, qparams: GraphQParams
) -> fx.Node:
    """Insert `weight * x + bias` after `input_node`, as a 1x1 depthwise convolution, and return its node.

    `weight` and `bias` are [channels]. Every LiteRT platform has an int8 kernel for this convolution.
    """
    # The converter quantizes a bias of equal values with the first channel's scale, so make them differ.
    bias = bias * torch.linspace(1, 1 + 1e-5, len(bias))
    weight_name = f"gain_{len(qparams.weight_scales)}"
    bias_name = f"shift_{len(qparams.weight_scales)}"
    graph.register_parameter(weight_name, nn.Parameter(weight.view(-1, 1, 1, 1)))
    graph.register_parameter(bias_name, nn.Parameter(bias))
    with graph.graph.inserting_before(input_node.next):
        weight_node = graph.graph.get_attr(weight_name)
        bias_node = graph.graph.get_attr(bias_name)
        # The arguments after the bias are the stride, the padding, the dilation and the group count.
        arguments: tuple[Any, ...] = (input_node, weight_node, bias_node, [1, 1], [0, 0], [1, 1], len(weight))
        convolution = graph.graph.call_function(aten.conv2d.default, arguments)
    for node in (weight_node, bias_node, convolution):
        node.meta["val"] = input_node.meta["val"]
    qparams.weight_scales[weight_name] = weight / INT8_WEIGHT_MAX
    return convolution
