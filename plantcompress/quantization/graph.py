"""Trace a network with its batch norms folded, and find the tensors that int8 kernels read and write."""

from copy import deepcopy
from dataclasses import dataclass

import torch
from torch import Tensor, fx, nn
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e
from torchao.quantization.pt2e.quantizer import ComposableQuantizer

from plantcompress.errors import InputError, get_first_line
from plantcompress.formats.model_metadata import LayerPrecision
from plantcompress.models.model import Model, get_dynamic_batch_shapes

aten = torch.ops.aten

# The precision of each layer, by weight name. "int8" has int8 weights and arithmetic, "weights" has int8
# weights and float arithmetic, and "float" is not quantized.
PrecisionPlan = dict[str, LayerPrecision]

CLAMP_OPS = (aten.relu.default, aten.hardtanh.default, aten.relu6.default)
RANGE_PRESERVING_OPS = (aten.max_pool2d.default, aten.clone.default)
INT8_KERNEL_OPS = (
    *RANGE_PRESERVING_OPS,
    aten.add.Tensor,
    aten.leaky_relu.default,
    aten.adaptive_avg_pool2d.default,
)
FLOAT_ONLY_OPS = (
    aten.silu.default,
    aten.hardswish.default,
    aten.gelu.default,
    aten.layer_norm.default,
    aten.mish.default,
)
# The position of `groups` among the arguments of `aten.conv2d`.
GROUPS_ARGUMENT_INDEX = 6


@dataclass(frozen=True)
class Layer:
    """The graph nodes of one convolution or linear layer. `bias` is None unless it is a parameter."""

    node: fx.Node
    input: fx.Node
    weight: fx.Node
    bias: fx.Node | None

    @property
    def weight_shape(self) -> torch.Size:
        return self.weight.meta["val"].shape

    @property
    def is_convolution(self) -> bool:
        return self.node.target is aten.conv2d.default

    @property
    def is_depthwise(self) -> bool:
        """Whether this is a convolution with one input channel and one output channel per group."""
        if not self.is_convolution or len(self.node.args) <= GROUPS_ARGUMENT_INDEX:
            return False
        out_channels, in_channels_per_group = self.weight_shape[:2]
        group_count = self.node.args[GROUPS_ARGUMENT_INDEX]
        return in_channels_per_group == 1 and bool(group_count == out_channels)

    @property
    def is_head(self) -> bool:
        """Whether this is a linear layer with one input vector per image."""
        return not self.is_convolution and self.input.meta["val"].dim() == 2


class ExportedGraphModule(nn.Module):
    """Wraps an exported graph, which rejects `train()` and `eval()`, so that it can replace its network."""

    def __init__(self, graph: fx.GraphModule) -> None:
        super().__init__()
        self.graph = graph

    def forward(self, images: Tensor) -> Tensor:
        return self.graph(images.contiguous())

    def train(self, mode: bool = True) -> ExportedGraphModule:
        return self


def get_attribute_parameter(graph: fx.GraphModule, node: fx.Node) -> nn.Parameter:
    """Return the parameter that the `get_attr` node `node` reads."""
    return graph.get_parameter(str(node.target))


def trace_model(model: Model) -> fx.GraphModule:
    """Export a copy of `model.network` as an ATen graph on the CPU, with batch norms folded."""
    if model.traced_graph is not None:
        return deepcopy(model.traced_graph)
    network = deepcopy(model.network).cpu().eval().to(memory_format=torch.contiguous_format)
    try:
        example_input = model.create_example_input().contiguous()
        program = torch.export.export(network, (example_input,), dynamic_shapes=get_dynamic_batch_shapes())
    except Exception as error:  # Tracing runs the network's code, which can raise any exception.
        raise InputError(
            f'Cannot trace "{model.metadata.arch}" for quantization: {get_first_line(error)}'
        ) from None
    # An empty decomposition table only removes in-place operations.
    graph = program.run_decompositions({}).module(check_guards=False)
    # A traced view assumes the strides of one attention kernel; computing gradients can select another.
    for node in graph.graph.find_nodes(op="call_function", target=aten.view.default):
        node.target = aten.reshape.default
    graph.recompile()
    # An empty quantizer only folds batch norms.
    return prepare_pt2e(graph, ComposableQuantizer([]))


def find_layers(graph: fx.GraphModule) -> dict[str, Layer]:
    """Return the convolutions and linear layers whose weight is not shared, by weight name."""
    layers = {}
    for node in graph.graph.nodes:
        if node.target not in (aten.conv2d.default, aten.linear.default):
            continue
        layer_input, weight = node.args[:2]
        if weight.op != "get_attr" or len(weight.users) != 1:
            continue
        bias = node.args[2] if len(node.args) > 2 else None
        if bias is not None and bias.op != "get_attr":
            bias = None
        layers[weight.target] = Layer(node=node, input=layer_input, weight=weight, bias=bias)
    return layers


def create_fastest_plan(graph: fx.GraphModule, method: str) -> PrecisionPlan:
    """Return the plan with the lowest latency that the quantization `method` allows.

    Unless `method` is "ptq", convolutions keep float arithmetic in a graph with `FLOAT_ONLY_OPS`. Those
    have no int8 kernels, so the runtime would dequantize and requantize at each one: slower, and lossy.
    The head keeps float arithmetic too: its latency is negligible, so int8 would only add error.
    """
    has_float_only_ops = any(node.target in FLOAT_ONLY_OPS for node in graph.graph.nodes)
    use_float_convolutions = has_float_only_ops and method != "ptq"
    plan: PrecisionPlan = {}
    for name, layer in find_layers(graph).items():
        if method == "weights" or layer.is_head or (use_float_convolutions and layer.is_convolution):
            plan[name] = "weights"
        else:
            plan[name] = "int8"
    return plan


def list_layer_activations(layer: Layer) -> list[fx.Node]:
    """Return the tensors that must be uint8 for `layer` to run in int8. A linear kernel can output floats."""
    if layer.is_convolution:
        return [layer.input, _get_fused_output(layer.node)]
    return [layer.input]


def list_quantized_activations(graph: fx.GraphModule, plan: PrecisionPlan) -> list[fx.Node]:
    """Return the tensors that are uint8 under `plan`, in graph order."""
    layers = find_layers(graph)
    quantized: set[fx.Node] = set()
    for name, precision in plan.items():
        if precision == "int8":
            quantized.update(list_layer_activations(layers[name]))
    for node in graph.graph.nodes:
        is_scalar_add = node.target is aten.add.Tensor and not isinstance(node.args[1], fx.Node)
        has_int8_kernel = node.target in INT8_KERNEL_OPS and not is_scalar_add
        if has_int8_kernel and quantized.issuperset(node.all_input_nodes):
            quantized.add(_get_fused_output(node))
    return [node for node in graph.graph.nodes if node in quantized]


def _get_fused_output(node: fx.Node) -> fx.Node:
    """Return the clamp that is the only user of `node`, since the runtime fuses the two, or else `node`."""
    users = list(node.users)
    if len(users) == 1 and users[0].target in CLAMP_OPS:
        return users[0]
    return node
