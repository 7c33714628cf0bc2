"""Write a .tflite file from the layers of a full-int8 ONNX model."""

import io
import json
import zipfile
from collections.abc import Mapping

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from plantcompress.export.int8_layers import UINT8_MAX, Activation, Head, Int8Graph, Layer
from plantcompress.export.tflite import operators
from plantcompress.export.tflite.editor import ModelEditor
from plantcompress.export.tflite.mediapipe import OUTLIER_LABELS_MEMBER, adapt_for_mediapipe
from plantcompress.inference.litert_session import LABELS_MEMBER, METADATA_MEMBER, format_labels
from plantcompress.targets import Target

SIGNATURE_KEY = "serving_default"
LAYER_NAME_PREFIXES = {"Convolution": "conv", "GlobalAveragePool": "mean", "LeakyRelu": "leaky"}


def write_tflite(graph: Int8Graph, target: Target, source_sha256: str) -> bytes:
    """Return the .tflite file of `graph`. `source_sha256` is the digest of its ONNX file."""
    editor = ModelEditor()
    tensors = {graph.image: operators.add_activation(editor, "image", graph.image)}
    for index, layer in enumerate(graph.layers):
        inputs = [tensors[activation] for activation in layer.inputs]
        tensors[layer.output] = operators.add_layer(editor, _get_layer_name(layer, index), layer, inputs)
    features = tensors[graph.head.input]
    head_output = _choose_logit_quantization(graph)
    logits = operators.add_head(editor, "head", graph.head, features, head_output)
    editor.subgraph.inputs = [tensors[graph.image]]
    editor.subgraph.outputs = [operators.add_reshape(editor, "logits", logits, [1, head_output.channels])]
    if graph.outlier_detector is not None:
        editor.subgraph.outputs.append(operators.add_outlier_score(editor, graph.outlier_detector, features))
    return package_model(editor, graph.metadata, target, source_sha256)


def package_model(
    editor: ModelEditor, metadata: Mapping[str, str], target: Target, source_sha256: str
) -> bytes:
    """Return the file of a model with an int8 input and int8 outputs: its logits, and any outlier score.

    This adds the signature, and appends the labels and the ONNX file's `metadata` as a zip archive.
    """
    members = {
        LABELS_MEMBER: format_labels(json.loads(metadata["classes"])),
        METADATA_MEMBER: json.dumps({**metadata, "source_sha256": source_sha256}, ensure_ascii=False),
    }
    if target.name == "mediapipe":
        adapt_for_mediapipe(editor)
        if len(editor.subgraph.outputs) > 1:
            members[OUTLIER_LABELS_MEMBER] = format_labels(["outlier"])
    _set_signature(editor)
    stream = io.BytesIO(editor.serialize_model())
    with zipfile.ZipFile(stream, "a") as archive:
        # MediaPipe refuses an archive with any compressed member. A `ZipInfo` has a constant date.
        for name, text in members.items():
            archive.writestr(zipfile.ZipInfo(name), text)
    return stream.getvalue()


def _set_signature(editor: ModelEditor) -> None:
    subgraph = editor.subgraph

    def create_tensor_maps(tensors: list[int]) -> list[schema.TensorMapT]:
        return [schema.TensorMapT(subgraph.tensors[tensor].name, tensor) for tensor in tensors]

    signature = schema.SignatureDefT(
        inputs=create_tensor_maps(subgraph.inputs),
        outputs=create_tensor_maps(subgraph.outputs),
        signatureKey=SIGNATURE_KEY,
    )
    editor.model.signatureDefs = [signature]


def _get_layer_name(layer: Layer, index: int) -> str:
    type_name = type(layer).__name__
    return f"{LAYER_NAME_PREFIXES.get(type_name, type_name.lower())}{index}"


def _choose_logit_quantization(graph: Int8Graph) -> Activation:
    """Return the output of the head, which is float in ONNX, with a range that contains 0."""
    stored_range = graph.metadata.get("logit_range")
    low, high = json.loads(stored_range) if stored_range else _estimate_logit_range(graph.head)
    scale = (high - low) / UINT8_MAX
    return Activation(1, 1, len(graph.head.weights), scale, zero_point=round(-low / scale))


def _estimate_logit_range(head: Head) -> tuple[float, float]:
    """Estimate the range of the logits without images, for an ONNX file that does not store it.

    The features of a class correlate with its weights. So the estimate is the logits of each class's own
    weights, scaled to fill the range of the features.
    """
    weights = head.weights * head.weight_scales[:, None]
    feature_min = -head.input.zero_point * head.input.scale
    feature_max = feature_min + UINT8_MAX * head.input.scale
    unit_features = weights / np.abs(weights).max(axis=1, keepdims=True).clip(min=1e-12)
    features = (feature_max * unit_features).clip(feature_min, feature_max)
    logits = features @ weights.T + head.bias
    return min(float(logits.min()), -1), max(float(logits.max()), 1)
