"""Parse a full-int8 ONNX model into the layers of `int8_layers`. This module does not import torch."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from plantcompress.errors import InputError
from plantcompress.export.int8_layers import (
    UINT8_MAX,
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
    compute_output_size,
)
from plantcompress.export.onnx_confidence import read_outlier_detector

RESHAPE_OPS = ("Reshape", "Flatten", "Squeeze", "Identity")
IMAGE_CHANNELS = 3


class UnsupportedLayerError(InputError):
    """A network has a layer that is not one of the int8 layers."""


def parse_int8_graph(model: onnx.ModelProto) -> Int8Graph:
    """Return the layers from the input `image` to the output `logits`, and the outlier detector.

    Raises `UnsupportedLayerError`, which names the layer, for any other operator or float arithmetic.
    """
    return _GraphParser(model).parse_graph()


class _GraphParser:
    """Follows each tensor back to its producer, and collects the layers in execution order."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        self.producers = {output: node for node in model.graph.node for output in node.output}
        self.initializers = {tensor.name: tensor for tensor in model.graph.initializer}
        self.activations: dict[str, Activation] = {}
        self.layers: list[Layer] = []
        self.images: list[Activation] = []

    def parse_graph(self) -> Int8Graph:
        classifier = self._get_producer("logits")
        if classifier.op_type != "Gemm":
            raise self._create_error(classifier, "is the last layer, which must be linear")
        features = self._parse_input(classifier, self._skip_reshapes(classifier.input[0]))
        if (features.height, features.width) != (1, 1):
            raise self._create_error(classifier, "must follow global average pooling")
        weights, weight_scales = self._parse_weights(classifier)
        if not _get_attribute(classifier, "transB", 0):
            weights = weights.T
        bias = self._parse_bias(classifier, len(weights))
        head = Head(features, weights, np.broadcast_to(weight_scales, len(weights)), bias)
        metadata = {entry.key: entry.value for entry in self.model.metadata_props}
        detector = read_outlier_detector(self.model)
        detector_head = Head(features, detector.weight, detector.scale, detector.bias) if detector else None
        return Int8Graph(self.images[0], tuple(self.layers), head, metadata, detector_head)

    def _parse_input(self, consumer: onnx.NodeProto, name: str) -> Activation:
        """Return the activation of which `name`, an input of `consumer`, is the dequantized form."""
        dequantize = self._get_producer(name)
        if dequantize.op_type != "DequantizeLinear":
            raise self._create_float_error(consumer, dequantize)
        quantized_name = dequantize.input[0]
        if quantized_name not in self.activations:
            scale = float(self._get_constant(dequantize.input[1]))
            zero_point = int(self._get_constant(dequantize.input[2]))
            self.activations[quantized_name] = self._parse_activation(quantized_name, scale, zero_point)
        return self.activations[quantized_name]

    def _parse_activation(self, name: str, scale: float, zero_point: int) -> Activation:
        """Parse the layers up to the uint8 tensor `name`, and return that tensor."""
        quantize = self._get_producer(name)
        if quantize.op_type == "Transpose":
            return self._create_image(scale, zero_point)
        node = self._get_producer(self._skip_reshapes(quantize.input[0]))
        minimum, maximum = self._get_clamp_range(node)
        if node.op_type in ("Relu", "Clip"):
            node = self._get_producer(node.input[0])
        layer_type, inputs, fields = self._parse_operator(node)
        height, width, channels = _compute_output_shape(layer_type, inputs[0], fields)
        output = Activation(height, width, channels, scale, zero_point)
        if layer_type is MaxPool and (scale, zero_point) != (inputs[0].scale, inputs[0].zero_point):
            raise self._create_error(node, "changes the quantization scale")
        output_range = np.clip(np.rint(np.array([minimum, maximum]) / scale) + zero_point, 0, UINT8_MAX)
        output_min, output_max = output_range.astype(int).tolist()
        layer = layer_type(
            inputs=inputs, output=output, output_min=output_min, output_max=output_max, **fields
        )
        self.layers.append(layer)
        return output

    def _parse_operator(
        self, node: onnx.NodeProto
    ) -> tuple[type[Layer], tuple[Activation, ...], dict[str, Any]]:
        """Return the layer type of `node`, its inputs, and the fields that are specific to the type."""
        if self._is_normalization(node):
            subtract = self._get_producer(node.input[0])
            fields = {
                "shifts": np.broadcast_to(self._get_constant(subtract.input[1]).ravel(), IMAGE_CHANNELS),
                "factors": np.broadcast_to(self._get_constant(node.input[1]).ravel(), IMAGE_CHANNELS),
            }
            return Normalization, (self._create_image(scale=1, zero_point=0),), fields
        if node.op_type not in ("Conv", "MaxPool", "Add", "LeakyRelu", "GlobalAveragePool"):
            raise self._create_error(node, "is not supported")
        source = self._parse_input(node, node.input[0])
        if node.op_type == "Conv":
            return Convolution, (source,), self._parse_convolution(node, source)
        if node.op_type == "MaxPool":
            return MaxPool, (source,), self._parse_window(node, _get_attribute(node, "kernel_shape", []))
        if node.op_type == "LeakyRelu":
            return LeakyRelu, (source,), {"negative_slope": _get_attribute(node, "alpha", 0.01)}
        if node.op_type == "GlobalAveragePool":
            return GlobalAveragePool, (source,), {}
        addend = self._parse_input(node, node.input[1])
        if (source.height, source.width, source.channels) != (addend.height, addend.width, addend.channels):
            raise self._create_error(node, "has inputs of different shapes")
        return Add, (source, addend), {}

    def _parse_convolution(self, node: onnx.NodeProto, source: Activation) -> dict[str, Any]:
        weights, weight_scales = self._parse_weights(node)
        if weights.dtype != np.int8:
            raise self._create_error(node, "has float32 weights")
        group_count = _get_attribute(node, "group", 1)
        is_depthwise = group_count > 1
        if is_depthwise and not group_count == source.channels == len(weights):
            raise self._create_error(node, f"has {group_count} groups, but is not depthwise")
        return {
            **self._parse_window(node, weights.shape[2:]),
            "weights": np.ascontiguousarray(weights.transpose(0, 2, 3, 1)),
            "weight_scales": np.broadcast_to(weight_scales, len(weights)),
            "bias": self._parse_bias(node, len(weights)),
            "is_depthwise": is_depthwise,
        }

    def _parse_window(self, node: onnx.NodeProto, kernel_shape: tuple[int, ...]) -> dict[str, Any]:
        window = {
            "kernel_size": kernel_shape,
            "stride": _get_attribute(node, "strides", [1]),
            "padding": _get_attribute(node, "pads", [0]),
        }
        for name, values in window.items():
            if len(set(values)) != 1:
                raise self._create_error(node, f"has {name} {list(values)}, which differs between axes")
        if set(_get_attribute(node, "dilations", [1])) != {1} or _get_attribute(node, "ceil_mode", 0):
            raise self._create_error(node, "uses dilation or ceil_mode")
        if _get_attribute(node, "auto_pad", b"NOTSET") != b"NOTSET":
            raise self._create_error(node, "uses auto_pad")
        return {name: int(values[0]) for name, values in window.items()}

    def _parse_weights(self, layer: onnx.NodeProto) -> tuple[NDArray[Any], NDArray[np.float32]]:
        """Return the stored weights of `layer`, as int8 or float32, and their scales."""
        name = layer.input[1]
        scales = np.ones(1, np.float32)
        node = self.producers.get(name)
        if node is not None and node.op_type in ("DequantizeLinear", "Mul"):
            name = node.input[0]
            scales = self._get_constant(node.input[1]).ravel()
        while name in self.producers and self.producers[name].op_type == "Cast":
            name = self.producers[name].input[0]
        weights = self._get_constant(name)
        return weights.astype(np.float32 if weights.dtype.kind == "f" else np.int8), scales

    def _parse_bias(self, layer: onnx.NodeProto, channel_count: int) -> NDArray[np.float32]:
        if len(layer.input) < 3 or not layer.input[2]:
            return np.zeros(channel_count, np.float32)
        return self._get_constant(layer.input[2]).astype(np.float32)

    def _get_clamp_range(self, node: onnx.NodeProto) -> tuple[float, float]:
        """Return the real range to which `node` clamps, which is unbounded unless it is Relu or Clip."""
        bounds = [0.0 if node.op_type == "Relu" else -np.inf, np.inf]
        if node.op_type == "Clip":
            for index, name in enumerate(node.input[1:]):
                if name:
                    bounds[index] = float(self._get_constant(name))
        return bounds[0], bounds[1]

    def _is_normalization(self, node: onnx.NodeProto | None) -> bool:
        for op_type in ("Mul", "Sub", "Cast", "Transpose"):
            if node is None or node.op_type != op_type:
                return False
            node = self.producers.get(node.input[0])
        return node is None

    def _create_image(self, scale: float, zero_point: int) -> Activation:
        _, height, width, channels = self.model.graph.input[0].type.tensor_type.shape.dim
        image = Activation(height.dim_value, width.dim_value, channels.dim_value, scale, zero_point)
        self.images.append(image)
        return image

    def _skip_reshapes(self, name: str) -> str:
        while name in self.producers and self.producers[name].op_type in RESHAPE_OPS:
            name = self.producers[name].input[0]
        return name

    def _get_producer(self, name: str) -> onnx.NodeProto:
        if name not in self.producers:
            raise UnsupportedLayerError(f'the tensor "{name}" is not the output of an int8 layer')
        return self.producers[name]

    def _get_constant(self, name: str) -> NDArray[Any]:
        if name not in self.initializers:
            raise self._create_error(self._get_producer(name), "computes a value that must be constant")
        return onnx.numpy_helper.to_array(self.initializers[name])

    def _create_float_error(self, consumer: onnx.NodeProto, producer: onnx.NodeProto) -> InputError:
        """Name the cause of a float input of `consumer`: its `producer`, or its own float arithmetic."""
        if not any(node.op_type == "QuantizeLinear" for node in self.model.graph.node):
            return UnsupportedLayerError("the model has no int8 arithmetic: it is float or weight-only")
        if producer.op_type == "Mul" and producer.input[1] in self.initializers:
            return self._create_error(consumer, "uses float arithmetic")
        return self._create_error(producer, "has a float output")

    def _create_error(self, node: onnx.NodeProto, reason: str) -> InputError:
        same_type_nodes = [other for other in self.model.graph.node if other.op_type == node.op_type]
        position = f"{same_type_nodes.index(node) + 1} of {len(same_type_nodes)}"
        return UnsupportedLayerError(f"the layer {node.op_type} ({position}) {reason}")


def _compute_output_shape(
    layer_type: type[Layer], source: Activation, fields: dict[str, Any]
) -> tuple[int, int, int]:
    """Return the (height, width, channels) that a layer with `fields` computes from `source`."""
    if layer_type is GlobalAveragePool:
        return 1, 1, source.channels
    if layer_type not in (Convolution, MaxPool):
        return source.height, source.width, source.channels
    window = (fields["kernel_size"], fields["stride"], fields["padding"])
    channels = len(fields["weights"]) if layer_type is Convolution else source.channels
    return compute_output_size(source.height, *window), compute_output_size(source.width, *window), channels


def _get_attribute(node: onnx.NodeProto, name: str, default: Any) -> Any:
    for attribute in node.attribute:
        if attribute.name == name:
            return onnx.helper.get_attribute_value(attribute)
    return default
