"""Heat maps of the pixels that support a class, computed from an exported file without torch.

A graph that ends in global average pooling and a head gets class activation maps (Zhou et al. 2016). Any
other model, such as a vision transformer, a .tflite file or one with a coarse feature map, gets occlusion
maps (Zeiler and Fergus 2014).
"""

from itertools import batched, product
from pathlib import Path
from typing import Protocol

import numpy as np
import onnx
from onnx import helper
from PIL import Image

from plantcompress.export.onnx_confidence import remove_outlier_detector
from plantcompress.formats.run_directory import find_model_file
from plantcompress.images import ImageArray
from plantcompress.inference.onnxruntime_session import OnnxRuntimeSession, create_ort_session
from plantcompress.inference.session import INFERENCE_BATCH_SIZE, FloatArray, InferenceSession

# Occlusion locates lesions better than a smaller feature map, and costs little at such input sizes.
MIN_FEATURE_MAP_SIZE = 6
# The step of the finite difference through the head. It spans many quantization steps of an int8 head.
HEAD_STEP = 0.1
OCCLUSION_GRID_SIZE = 8
OCCLUDER_CELL_COUNT = 2


class SaliencyMethod(Protocol):
    """Attributes a class score to the cells of a grid over the image."""

    name: str

    def compute_evidence(self, image: ImageArray, class_index: int) -> FloatArray:
        """Return the support for `class_index` in each cell of `image` (H, W, 3), as (rows, columns)."""
        ...


class ClassActivationMapper:
    """Class activation maps. The head is differentiated numerically, so it may have hidden layers."""

    name = "class activation maps"

    def __init__(self, encoder: onnx.ModelProto, head: onnx.ModelProto) -> None:
        self._encoder = create_ort_session(encoder.SerializeToString())
        self._head = create_ort_session(head.SerializeToString())

    def compute_feature_map(self, image: ImageArray) -> FloatArray:
        """Return the input of the pooling layer for `image` (H, W, 3), as (channels, rows, columns)."""
        return np.asarray(self._encoder.run(None, {"image": image[None]})[0][0])

    def compute_evidence(self, image: ImageArray, class_index: int) -> FloatArray:
        feature_map = self.compute_feature_map(image)
        cell_features = feature_map.reshape(len(feature_map), -1).T
        pooled = cell_features.mean(axis=0)
        shifted = pooled + HEAD_STEP * (cell_features - pooled)
        (logits,) = self._head.run(None, {self._head.get_inputs()[0].name: shifted[:, :, None, None]})
        scores = _compute_class_scores(logits, class_index)
        return np.asarray(scores - scores.mean()).reshape(feature_map.shape[1:])


class OcclusionMapper:
    """Occlusion maps: the fall of the class score when a square is replaced by its median color."""

    name = "occlusion maps"

    def __init__(self, session: InferenceSession) -> None:
        self._session = session

    def compute_evidence(self, image: ImageArray, class_index: int) -> FloatArray:
        edges = np.linspace(0, len(image), OCCLUSION_GRID_SIZE + 1).round().astype(int)
        starts = range(OCCLUSION_GRID_SIZE - OCCLUDER_CELL_COUNT + 1)
        corners = list(product(starts, starts))
        variants = [image]
        for row, column in corners:
            variant = image.copy()
            rows = slice(edges[row], edges[row + OCCLUDER_CELL_COUNT])
            columns = slice(edges[column], edges[column + OCCLUDER_CELL_COUNT])
            variant[rows, columns] = np.median(image[rows, columns], axis=(0, 1))
            variants.append(variant)
        batches = batched(variants, INFERENCE_BATCH_SIZE, strict=False)
        logits = np.concatenate([self._session.compute_logits(np.stack(batch)) for batch in batches])
        scores = _compute_class_scores(logits, class_index)

        drop_sums = np.zeros((OCCLUSION_GRID_SIZE, OCCLUSION_GRID_SIZE), np.float32)
        occluder_counts = np.zeros_like(drop_sums)
        for (row, column), score in zip(corners, scores[1:], strict=True):
            cells = np.s_[row : row + OCCLUDER_CELL_COUNT, column : column + OCCLUDER_CELL_COUNT]
            drop_sums[cells] += scores[0] - score
            occluder_counts[cells] += 1
        return drop_sums / occluder_counts


def create_saliency_method(model: Path, session: InferenceSession) -> SaliencyMethod:
    """Return the method for `model`, a file or a model directory that `session` has opened."""
    if isinstance(session, OnnxRuntimeSession):
        parts = _split_at_pooling(onnx.load_from_string(find_model_file(model).read_bytes()))
        if parts is not None:
            mapper = ClassActivationMapper(*parts)
            blank_image = np.zeros((session.image_size, session.image_size, 3), np.uint8)
            _, *grid_shape = mapper.compute_feature_map(blank_image).shape
            if len(grid_shape) == 2 and min(grid_shape) >= MIN_FEATURE_MAP_SIZE:
                return mapper
    return OcclusionMapper(session)


def scale_heat_map(evidence: FloatArray, size: tuple[int, int]) -> FloatArray:
    """Interpolate `evidence` to `size` (width, height), and scale its positive part to [0, 1]."""
    grid = Image.fromarray(np.nan_to_num(evidence).astype(np.float32))
    heat_map = np.asarray(grid.resize(size, Image.Resampling.BICUBIC)).clip(min=0)
    return np.asarray(heat_map / max(heat_map.max(), np.finfo(np.float32).tiny))


def _compute_class_scores(logits: FloatArray, class_index: int) -> FloatArray:
    """Return the class's logit minus the mean logit, since evidence for every class decides nothing."""
    return np.asarray(logits[:, class_index] - logits.mean(axis=1))


def _split_at_pooling(model: onnx.ModelProto) -> tuple[onnx.ModelProto, onnx.ModelProto] | None:
    """Return the models before and after the last global pooling, or None if a path to `logits` skips it."""
    remove_outlier_detector(model)
    pooling_nodes = [node for node in model.graph.node if node.op_type == "GlobalAveragePool"]
    if not pooling_nodes:
        return None
    head = _extract_model(model, _describe_float_tensor(pooling_nodes[-1].output[0]), "logits")
    if any("image" in node.input for node in head.graph.node):
        return None
    return _extract_model(model, model.graph.input[0], pooling_nodes[-1].input[0]), head


def _extract_model(
    model: onnx.ModelProto, model_input: onnx.ValueInfoProto, output_name: str
) -> onnx.ModelProto:
    """Return the part of `model` that computes `output_name` from `model_input`.

    `onnx.utils.Extractor` requires the tensors' inferred shapes, which exported files omit.
    """
    required_names = {output_name}
    nodes = []
    for node in reversed(model.graph.node):
        if model_input.name not in node.output and required_names.intersection(node.output):
            required_names.update(node.input)
            nodes.append(node)
    graph = helper.make_graph(
        nodes[::-1],
        output_name,
        inputs=[model_input],
        outputs=[_describe_float_tensor(output_name)],
        initializer=[tensor for tensor in model.graph.initializer if tensor.name in required_names],
    )
    return helper.make_model(graph, ir_version=model.ir_version, opset_imports=model.opset_import)


def _describe_float_tensor(name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape=None)
