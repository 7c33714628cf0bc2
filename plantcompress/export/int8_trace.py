"""Find the int8 layers of a float torch model from one forward pass, before training or quantization."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from plantcompress.export.int8_graph import UnsupportedLayerError
from plantcompress.export.int8_layers import (
    Activation,
    Add,
    Convolution,
    GlobalAveragePool,
    Head,
    Int8Graph,
    Layer,
    LeakyRelu,
    MaxPool,
    Normalization,
)
from plantcompress.formats.calibration import get_detector_shape
from plantcompress.models.model import Model

# This value does not fit int4, so its layer counts as int8.
PLACEHOLDER_WEIGHT = np.int8(127)
# Functions that quantization folds into the layer before them.
FUSED_FUNCTIONS = ("batch_norm", "relu", "relu6", "hardtanh")
IDENTITY_FUNCTIONS = ("dropout", "dropout2d", "contiguous", "clone")
RESHAPE_FUNCTIONS = ("flatten", "view", "reshape", "squeeze")
# The leading parameters of the functions whose arguments are read.
CONV2D_PARAMETERS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
MAX_POOL2D_PARAMETERS = ("input", "kernel_size", "stride", "padding", "dilation", "ceil_mode")


def trace_int8_graph(model: Model) -> Int8Graph:
    """Return the layers that `model` has once it is quantized to int8 and calibrated.

    The shapes are true and the values are placeholders. Raises `UnsupportedLayerError`, which names the
    module, if the network has any other layer.
    """
    device = next(model.network.parameters()).device
    example_input = model.normalize_images(model.create_blank_images(count=1), device)
    tracer = _LayerTracer(model, example_input)
    training_modes = {module: module.training for module in model.network.modules()}
    hooks = []
    for name, module in model.network.named_modules():
        hooks.extend(tracer.track_module(name, module))
    try:
        model.network.eval()
        with torch.no_grad(), tracer:
            model.network(example_input)
    finally:
        for hook in hooks:
            hook.remove()
        for module, is_training in training_modes.items():
            module.training = is_training
    if tracer.head is None:
        raise UnsupportedLayerError("the last layer is not linear")
    features = tracer.head.input
    detector = _create_head(features, get_detector_shape(features.channels))
    metadata = {"classes": json.dumps(model.metadata.classes)}
    return Int8Graph(tracer.image, tuple(tracer.layers), tracer.head, metadata, detector)


class _LayerTracer(TorchFunctionMode):
    """Records a `Layer` for each torch function that is called on an activation."""

    def __init__(self, model: Model, example_input: Tensor) -> None:
        super().__init__()
        self.layers: list[Layer] = []
        self.head: Head | None = None
        self.module_names: list[str] = []
        self.image = _create_activation(example_input)
        # Tensors hash by identity, and these references keep them alive.
        self.activations = {example_input: self.image}
        if model.metadata.find_input_zero_point() is None:
            constants = np.ones(self.image.channels, np.float32)
            self._add_layer(Normalization, [self.image], example_input, shifts=constants, factors=constants)

    def track_module(self, name: str, module: nn.Module) -> list[torch.utils.hooks.RemovableHandle]:
        """Keep `module_names` current while `module` runs, and return the hooks that do it."""

        def exit_module(*_: object) -> None:
            self.module_names.pop()

        return [
            module.register_forward_pre_hook(lambda *_: self.module_names.append(name)),
            module.register_forward_hook(exit_module),
        ]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        tensors = _list_tensors([*args, *kwargs.values()])
        inputs = [self.activations[tensor] for tensor in tensors if tensor in self.activations]
        if inputs and _list_tensors([output]):
            name = func.__name__.strip("_").replace("iadd", "add")
            self._record_call(name, inputs, output, args, kwargs)
        return output

    def _record_call(
        self, name: str, inputs: list[Activation], output: Tensor, args: Any, kwargs: dict[str, Any]
    ) -> None:
        source = inputs[0]
        is_pooled = (source.height, source.width) == (1, 1)
        is_fusable = any(
            isinstance(layer, Convolution | Add) and layer.output is source for layer in self.layers
        )
        if self.head is not None:
            raise self._create_error(name, "follows a linear layer, which must be the last layer")
        if (
            name in IDENTITY_FUNCTIONS
            or (name in RESHAPE_FUNCTIONS and is_pooled)
            or (name in FUSED_FUNCTIONS and is_fusable)
        ):
            self.activations[output] = source
        elif name == "conv2d":
            self._add_convolution(source, output, dict(zip(CONV2D_PARAMETERS, args, strict=False)) | kwargs)
        elif name == "max_pool2d":
            arguments = dict(zip(MAX_POOL2D_PARAMETERS, args, strict=False)) | kwargs
            arguments["stride"] = arguments.get("stride") or arguments["kernel_size"]
            self._add_layer(MaxPool, inputs, output, **self._parse_window(name, arguments))
        elif name == "leaky_relu":
            self._add_layer(LeakyRelu, inputs, output, negative_slope=0)
        elif name == "add" and len(inputs) == 2 and args[0].shape == args[1].shape:
            self._add_layer(Add, inputs, output)
        elif name == "adaptive_avg_pool2d" and output.shape[2:] == (1, 1):
            self._add_layer(GlobalAveragePool, inputs, output)
        elif name == "linear" and is_pooled:
            self.head = _create_head(source, (output.shape[-1], source.channels))
            self.activations[output] = source
        else:
            raise self._create_error(name, "is not supported")

    def _add_convolution(self, source: Activation, output: Tensor, arguments: dict[str, Any]) -> None:
        channel_count, group_channel_count, *kernel_shape = arguments["weight"].shape
        group_count = arguments.get("groups", 1)
        if group_count > 1 and not group_count == source.channels == channel_count:
            raise self._create_error("conv2d", f"has {group_count} groups, but is not depthwise")
        weight_shape = (channel_count, *kernel_shape, group_channel_count)
        self._add_layer(
            Convolution,
            [source],
            output,
            weights=np.broadcast_to(PLACEHOLDER_WEIGHT, weight_shape),
            weight_scales=np.ones(channel_count, np.float32),
            bias=np.zeros(channel_count, np.float32),
            is_depthwise=group_count > 1,
            **self._parse_window("conv2d", {**arguments, "kernel_size": kernel_shape}),
        )

    def _parse_window(self, function_name: str, arguments: dict[str, Any]) -> dict[str, int]:
        if np.any(np.not_equal(arguments.get("dilation", 1), 1)) or arguments.get("ceil_mode"):
            raise self._create_error(function_name, "uses dilation or ceil_mode")
        window = {}
        for name, default in (("kernel_size", 1), ("stride", 1), ("padding", 0)):
            values = np.unique(arguments.get(name, default))
            if len(values) != 1 or values.dtype.kind != "i":
                raise self._create_error(function_name, f"has {name} {arguments[name]}, not one number")
            window[name] = int(values[0])
        return window

    def _add_layer(
        self, layer_type: type[Layer], inputs: list[Activation], output: Tensor, **fields: Any
    ) -> None:
        self.activations[output] = _create_activation(output)
        self.layers.append(layer_type(inputs=tuple(inputs), output=self.activations[output], **fields))

    def _create_error(self, function_name: str, reason: str) -> UnsupportedLayerError:
        module_name = self.module_names[-1] or "the top module"
        return UnsupportedLayerError(f"the layer {function_name} (in {module_name}) {reason}")


def _list_tensors(values: list[Any]) -> list[Tensor]:
    """Return the tensors among `values` and in the lists and tuples among them."""
    tensors: list[Tensor] = []
    for value in values:
        items = value if isinstance(value, list | tuple) else [value]
        tensors.extend(item for item in items if isinstance(item, Tensor))
    return tensors


def _create_activation(tensor: Tensor) -> Activation:
    _, channels, height, width = tensor.shape
    return Activation(height, width, channels, scale=1, zero_point=0)


def _create_head(features: Activation, shape: tuple[int, int]) -> Head:
    constants = np.ones(shape[0], np.float32)
    return Head(features, np.broadcast_to(PLACEHOLDER_WEIGHT, shape), constants, constants)
