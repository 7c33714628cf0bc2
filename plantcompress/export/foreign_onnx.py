"""Give another tool's ONNX classifier the input, output and metadata of `model.onnx`. Imports no torch."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, compose, helper, numpy_helper

from plantcompress.errors import InputError, get_first_line
from plantcompress.images import ImageArray
from plantcompress.inference.onnxruntime_session import OnnxRuntimeSession
from plantcompress.inference.session import FloatArray
from plantcompress.recipe.config import RgbValues

# Keeps the file's own tensor names apart from those that are added.
NAME_PREFIX = "foreign/"
INPUT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.UINT8)
MIN_PROBABILITY = 1e-30
PROBABILITY_SUM_TOLERANCE = 1e-2


@dataclass(frozen=True)
class ForeignModel:
    """The ONNX file `file`. `size_bytes` includes its external weight files."""

    file: Path
    proto: onnx.ModelProto
    size_bytes: int

    @property
    def image_input(self) -> onnx.ValueInfoProto:
        initializer_names = {tensor.name for tensor in self.proto.graph.initializer}
        inputs = [value for value in self.proto.graph.input if value.name not in initializer_names]
        if len(inputs) != 1 or inputs[0].type.tensor_type.elem_type not in INPUT_TYPES:
            raise InputError(f"{self.file}: expected exactly one input, of a float type or uint8.")
        return inputs[0]

    @property
    def takes_raw_pixels(self) -> bool:
        return self.image_input.type.tensor_type.elem_type == TensorProto.UINT8


class ForeignSession(OnnxRuntimeSession):
    """Runs an adapted model on one image at a time, because most exported files fix their batch size at 1."""

    def compute_logits(self, images: ImageArray) -> FloatArray:
        compute_batch_logits = super().compute_logits
        return np.concatenate([compute_batch_logits(image[None]) for image in images])


def read_foreign_model(file: Path) -> ForeignModel | None:
    """Read `file`, or return None unless it is an ONNX model that plantcompress did not write."""
    if file.suffix.lower() != ".onnx" or not file.is_file():
        return None
    try:
        proto = onnx.load(file, load_external_data=False)
        if proto.producer_name == "plantcompress" or not proto.graph.output:
            return None
        tensors = filter(onnx.external_data_helper.uses_external_data, proto.graph.initializer)
        locations = {onnx.external_data_helper.ExternalDataInfo(tensor).location for tensor in tensors}
        onnx.load_external_data_for_model(proto, str(file.parent))
    except (DecodeError, onnx.checker.ValidationError, ValueError) as error:
        raise InputError(f"{file}: not a readable ONNX file: {get_first_line(error)}") from None
    external_bytes = sum((file.parent / location).stat().st_size for location in locations)
    return ForeignModel(file, proto, size_bytes=file.stat().st_size + external_bytes)


def adapt_foreign_model(
    model: ForeignModel, classes: list[str] | None, mean: RgbValues, std: RgbValues, image_size: int | None
) -> bytes:
    """Return the serialized model with the input `image`, uint8 [1, height, width, 3], and `logits`.

    Args:
        classes: The names of the outputs. None numbers them.
        mean: With `std`, the normalization of pixels in [0, 1]. A uint8 input takes the pixels unchanged.
        image_size: The input size in pixels, required only if the file does not fix it.
    """
    is_channels_first, image_size = _read_input_layout(model, image_size)
    proto = compose.add_prefix(model.proto, NAME_PREFIX)
    graph = proto.graph
    input_nodes = _create_input_nodes(model, is_channels_first, mean, std)
    output_node = helper.make_node("Cast", [graph.output[0].name], ["scores"], to=TensorProto.FLOAT)
    nodes = [*input_nodes, *graph.node, output_node, helper.make_node("Flatten", ["scores"], ["logits"])]
    image = helper.make_tensor_value_info("image", TensorProto.UINT8, [1, image_size, image_size, 3])
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, None)
    graph.CopyFrom(helper.make_graph(nodes, "adapted", [image], [logits], graph.initializer))
    # Earlier versions require every initializer to be an input too.
    proto.ir_version = max(proto.ir_version, 4)
    helper.set_model_props(proto, {"classes": "[]"})

    scores = _run_trial_images(proto, image_size, model.file)
    if scores.min() >= 0 and np.allclose(scores.sum(axis=1), 1, atol=PROBABILITY_SUM_TOLERANCE):
        graph.node[-1].output[0] = "probabilities"
        graph.node.append(_create_constant("min_probability", np.array(MIN_PROBABILITY, np.float32)))
        graph.node.append(helper.make_node("Add", ["probabilities", "min_probability"], ["positive"]))
        graph.node.append(helper.make_node("Log", ["positive"], ["logits"]))
    output_count = scores.shape[1]
    if classes is not None and len(classes) != output_count:
        raise InputError(f"{model.file}: has {output_count} outputs, but --classes has {len(classes)} names.")
    helper.set_model_props(proto, {"classes": json.dumps(classes or list(map(str, range(output_count))))})
    return bytes(proto.SerializeToString())


def _read_input_layout(model: ForeignModel, image_size: int | None) -> tuple[bool, int]:
    """Return whether the input is channels first, and its height and width in pixels."""
    # The `dim_value` of a dynamic axis is 0 or negative.
    shape = [max(dimension.dim_value, 0) for dimension in model.image_input.type.tensor_type.shape.dim]
    if len(shape) != 4 or shape[0] > 1 or 3 not in (shape[1], shape[3]):
        raise InputError(
            f"{model.file}: the input has shape {shape}; expected [1, 3, size, size] or [1, size, size, 3], "
            "in which the batch and the size may be dynamic."
        )
    is_channels_first = shape[1] == 3
    height, width = shape[2:] if is_channels_first else shape[1:3]
    sizes = {height, width, image_size or 0} - {0}
    if not sizes:
        raise InputError(f"{model.file}: the input size is dynamic. Set --image-size.")
    if len(sizes) > 1:
        raise InputError(
            f"{model.file}: the input is {height} x {width} pixels, but it must be square and equal to any "
            "--image-size."
        )
    return is_channels_first, sizes.pop()


def _create_input_nodes(
    model: ForeignModel, is_channels_first: bool, mean: RgbValues, std: RgbValues
) -> list[onnx.NodeProto]:
    """Return the nodes that compute the file's own input from `image`."""
    nodes = []
    if not model.takes_raw_pixels:
        nodes = [
            _create_constant("shift", 255 * np.array(mean, np.float32)),
            _create_constant("divisor", 255 * np.array(std, np.float32)),
            helper.make_node("Cast", ["image"], ["pixels"], to=TensorProto.FLOAT),
            helper.make_node("Sub", ["pixels", "shift"], ["centered"]),
            helper.make_node("Div", ["centered", "divisor"], ["normalized"]),
        ]
    value_name = nodes[-1].output[0] if nodes else "image"
    if is_channels_first:
        nodes.append(helper.make_node("Transpose", [value_name], ["transposed"], perm=[0, 3, 1, 2]))
        value_name = "transposed"
    input_type = model.image_input.type.tensor_type.elem_type
    return [
        *nodes,
        helper.make_node("Cast", [value_name], [NAME_PREFIX + model.image_input.name], to=input_type),
    ]


def _create_constant(name: str, value: FloatArray) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))


def _run_trial_images(proto: onnx.ModelProto, image_size: int, file: Path) -> FloatArray:
    """Return the outputs [2, output count] for two random images."""
    images = np.random.default_rng(0).integers(0, 256, (2, image_size, image_size, 3), dtype=np.uint8)
    try:
        return ForeignSession(proto.SerializeToString()).compute_logits(images)
    except Exception as error:  # ONNX Runtime's exceptions have no common base class.
        reason = get_first_line(error).rpartition("cannot load this file: ")[2]
        raise InputError(f"{file}: ONNX Runtime cannot run this file: {reason}") from None
