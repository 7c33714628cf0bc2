"""Build full-int8 ONNX models with seeded random shapes and weights, without torch."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from plantcompress.export.onnx_confidence import apply_calibration
from plantcompress.formats.calibration import Calibration, OutlierDetector

# `tiny` of the plantvillage recipe, as first released. The documented firmware figures are for this file.
TINY_MODEL_FILE = Path(__file__).parent / "models" / "plantvillage-tiny.onnx"
# Larger dense weights saturate in ONNX Runtime on CPUs without VNNI.
INT8_WEIGHT_MAX = 64
INT4_WEIGHT_MAX = 7


@dataclass(frozen=True)
class QuantizedTensor:
    """The dequantized form of a square activation."""

    name: str
    size: int
    channels: int
    scale: float
    zero_point: int


class NetworkBuilder:
    """Appends layers in the QDQ form that `export_onnx` writes. `output` is the last activation."""

    def __init__(self, seed: int, image_size: int, normalize: bool = False) -> None:
        self.rng = np.random.default_rng(seed)
        self.image_size = image_size
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[TensorProto] = []
        pixels = self.add_node("Transpose", "image", perm=[0, 3, 1, 2])
        if normalize:
            shifts = self.rng.uniform(100, 140, (3, 1, 1)).astype(np.float32)
            factors = self.rng.uniform(0.015, 0.02, (3, 1, 1)).astype(np.float32)
            centered = self.add_node("Sub", self.add_node("Cast", pixels, to=TensorProto.FLOAT), shifts)
            self.quantize_output(self.add_node("Mul", centered, factors), image_size, 3, 0.02, 120)
        else:
            name = self.add_node("DequantizeLinear", pixels, np.float32(1 / 64), np.uint8(128))
            self.output = QuantizedTensor(name, image_size, 3, 1 / 64, 128)

    def add_node(self, op_type: str, *inputs, **attributes) -> str:
        """Append a node, whose `inputs` are names or constants, and return the name of its output."""
        input_names = []
        for node_input in inputs:
            if not isinstance(node_input, str):
                constant = numpy_helper.from_array(np.asarray(node_input), f"c{len(self.initializers)}")
                self.initializers.append(constant)
                node_input = constant.name
            input_names.append(node_input)
        self.nodes.append(helper.make_node(op_type, input_names, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def quantize_output(self, name: str, size: int, channels: int, scale: float, zero_point: int) -> None:
        parameters = (np.float32(scale), np.uint8(zero_point))
        quantized = self.add_node("QuantizeLinear", name, *parameters)
        dequantized = self.add_node("DequantizeLinear", quantized, *parameters)
        self.output = QuantizedTensor(dequantized, size, channels, scale, zero_point)

    def create_weights(self, *shape: int) -> np.ndarray:
        weight_max = self.rng.choice([INT4_WEIGHT_MAX, INT8_WEIGHT_MAX])
        return (
            self.rng.integers(-weight_max - 1, weight_max + 1, shape).clip(-INT8_WEIGHT_MAX).astype(np.int8)
        )

    def add_convolution(
        self, channels: int | None, kernel_size: int = 3, stride: int = 1, padding: int | None = None
    ) -> None:
        """Append a convolution, which is depthwise if `channels` is None, with a random activation."""
        source = self.output
        padding = kernel_size // 2 if padding is None else padding
        group_count = source.channels if channels is None else 1
        channels = channels or source.channels
        weights = self.create_weights(channels, source.channels // group_count, kernel_size, kernel_size)
        scale = self.rng.uniform(0.02, 0.05)
        # These scales and biases spread the outputs over the uint8 range.
        rows = weights.reshape(channels, -1).astype(float)
        weight_scales = scale / source.scale * self.rng.uniform(0.5, 1.2, channels)
        weight_scales /= np.linalg.norm(rows, axis=1).clip(1)
        mean_sums = rows.sum(axis=1) * weight_scales * source.scale * (110 - source.zero_point)
        activation = self.rng.choice(["none", "fused", "Relu", "Clip"])
        zero_point = 0 if activation == "fused" else int(self.rng.integers(1, 130))
        bias = scale * (self.rng.normal(120, 15, channels) - zero_point) - mean_sums
        name = self.add_node(
            "Conv",
            source.name,
            self.add_node("DequantizeLinear", weights, weight_scales.astype(np.float32), axis=0),
            bias.astype(np.float32),
            strides=[stride] * 2,
            pads=[padding] * 4,
            group=group_count,
        )
        if activation == "Relu":
            name = self.add_node("Relu", name)
        elif activation == "Clip":
            name = self.add_node("Clip", name, np.float32(0), np.float32(scale * (190 - zero_point)))
        size = (source.size + 2 * padding - kernel_size) // stride + 1
        self.quantize_output(name, size, channels, scale, zero_point)

    def add_shortcut(self, shortcut: QuantizedTensor) -> None:
        source = self.output
        scale = (source.scale + shortcut.scale) * self.rng.uniform(0.9, 1.1)
        name = self.add_node("Add", shortcut.name, source.name)
        zero_point = (source.zero_point + shortcut.zero_point) // 2
        self.quantize_output(name, source.size, source.channels, scale, zero_point)

    def add_leaky_relu(self) -> None:
        source = self.output
        name = self.add_node("LeakyRelu", source.name, alpha=0.1)
        self.quantize_output(name, source.size, source.channels, source.scale * 0.87, source.zero_point // 8)

    def add_max_pool(self, kernel_size: int, padding: int) -> None:
        source = self.output
        name = self.add_node(
            "MaxPool", source.name, kernel_shape=[kernel_size] * 2, strides=[2, 2], pads=[padding] * 4
        )
        size = (source.size + 2 * padding - kernel_size) // 2 + 1
        self.quantize_output(name, size, source.channels, source.scale, source.zero_point)

    def add_global_pool(self) -> None:
        source = self.output
        name = self.add_node("GlobalAveragePool", source.name)
        self.quantize_output(name, 1, source.channels, source.scale * 0.93, source.zero_point)

    def build_model(self, classes: list[str], float_head: bool = False) -> onnx.ModelProto:
        """Append global pooling and the head, and return the calibrated model."""
        self.add_global_pool()
        feature_count = self.output.channels
        weights = self.create_weights(len(classes), feature_count)
        weight_scales = (1 / np.linalg.norm(weights, axis=1, keepdims=True).clip(1)).astype(np.float32)
        head_weights = weights * weight_scales
        if not float_head:
            float_weights = self.add_node("Cast", weights, to=TensorProto.FLOAT)
            head_weights = self.add_node("Mul", float_weights, weight_scales)
        features = self.add_node("Reshape", self.output.name, np.array([-1, feature_count]))
        self.add_node("Gemm", features, head_weights, self.rng.random(len(classes), np.float32), transB=1)
        self.nodes[-1].output[0] = "logits"
        image_shape = ["batch", self.image_size, self.image_size, 3]
        graph = helper.make_graph(
            self.nodes,
            "network",
            [helper.make_tensor_value_info("image", TensorProto.UINT8, image_shape)],
            [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", len(classes)])],
            self.initializers,
        )
        model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])
        helper.set_model_props(model, {"classes": json.dumps(classes)})
        detector = OutlierDetector.from_arrays(
            self.rng.integers(-127, 128, (5, feature_count), np.int8),
            np.full(5, 0.002 / np.sqrt(feature_count), np.float32),
            self.rng.random(5, np.float32) / 4,
        )
        apply_calibration(model, Calibration(unsure_below=0.5, outlier_detector=detector))
        return model


def create_random_model(seed: int) -> onnx.ModelProto:
    """Return a network of random blocks, with odd and even image sizes and channel counts."""
    rng = np.random.default_rng(seed)
    builder = NetworkBuilder(seed, image_size=int(rng.integers(9, 34)), normalize=seed % 4 == 1)
    builder.add_convolution(int(rng.integers(2, 14)), stride=int(rng.integers(1, 3)))
    for _ in range(rng.integers(3, 7)):
        _add_random_block(builder, rng)
    classes = [f"class {index}" for index in range(rng.integers(2, 8))]
    return builder.build_model(classes, float_head=seed % 3 == 2)


def create_random_images(image_size: int, count: int = 3) -> np.ndarray:
    """Return noise images (count, image_size, image_size, 3), each channel with its own brightness."""
    rng = np.random.default_rng(image_size)
    brightness = rng.uniform(0.3, 1, (count, 1, 1, 3))
    return (rng.integers(0, 256, (count, image_size, image_size, 3)) * brightness).astype(np.uint8)


def _add_random_block(builder: NetworkBuilder, rng: np.random.Generator) -> None:
    source = builder.output
    channels = int(rng.integers(1, 24))
    kernel_size = int(rng.choice([1, 3, 3, 5]))
    stride = int(rng.integers(1, 3))
    block_type = rng.choice(["dense", "unpadded", "depthwise", "residual", "projection", "leaky", "pool"])
    if block_type == "depthwise":
        builder.add_convolution(None, kernel_size, stride)
    elif block_type == "residual":
        builder.add_convolution(channels, 1)
        builder.add_convolution(None, kernel_size)
        builder.add_convolution(source.channels, int(rng.choice([1, 3])))
        builder.add_shortcut(source)
    elif block_type == "projection":
        builder.add_convolution(channels, 1, stride)
        shortcut = builder.output
        builder.output = source
        builder.add_convolution(channels, kernel_size, stride)
        builder.add_convolution(channels, 3)
        builder.add_shortcut(shortcut)
    elif block_type == "leaky":
        builder.add_leaky_relu()
    elif block_type == "pool" and source.size > 1:
        builder.add_max_pool(kernel_size=1 + stride, padding=stride - 1)
    elif block_type == "unpadded" and source.size > 1:
        builder.add_convolution(channels, kernel_size=2, stride=stride, padding=0)
    else:
        builder.add_convolution(channels, kernel_size, stride)
