"""Inference in ONNX Runtime."""

from pathlib import Path

import numpy as np
import onnxruntime

from plantcompress.errors import InputError, get_first_line
from plantcompress.formats.run_directory import find_model_file
from plantcompress.images import ImageArray
from plantcompress.inference.session import FeatureSession, FloatArray, SessionOutputs

LOG_SEVERITY_FATAL = 4
OUTLIER_OUTPUT = "outlier_score"
FEATURES_OUTPUT = "features"


def create_ort_session(
    content: bytes, threads: int = 1, optimize: bool = True
) -> onnxruntime.InferenceSession:
    """Load the serialized ONNX model `content` on the CPU. `optimize=False` disables graph optimization."""
    options = onnxruntime.SessionOptions()
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads
    options.log_severity_level = LOG_SEVERITY_FATAL
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


class OnnxRuntimeSession(FeatureSession):
    """Runs an ONNX file, its model directory or a serialized model, on `threads` threads per call."""

    def __init__(self, model: Path | bytes, threads: int = 1) -> None:
        if isinstance(model, bytes):
            content = model
            source = "The exported model"
        else:
            content = find_model_file(model).read_bytes()
            source = str(model)
        try:
            self._session = create_ort_session(content, threads)
        except Exception as error:  # ONNX Runtime's exceptions have no common base class.
            raise InputError(
                f"{source}: ONNX Runtime cannot load this file: {get_first_line(error)}"
            ) from None

        self.metadata = self._session.get_modelmeta().custom_metadata_map
        model_input = self._session.get_inputs()[0]
        has_image_input = model_input.name == "image" and model_input.type == "tensor(uint8)"
        if "classes" not in self.metadata or not has_image_input:
            raise InputError(
                f"{source}: not a plantcompress model, which has a uint8 input `image` and `classes` "
                "metadata. Import your weights with a `load` stage."
            )
        self._has_detector = any(output.name == OUTLIER_OUTPUT for output in self._session.get_outputs())
        self.image_size = model_input.shape[1]
        self.runtime = f"onnxruntime {onnxruntime.__version__}"

    def compute_logits(self, images: ImageArray) -> FloatArray:
        return np.asarray(self._session.run(["logits"], {"image": images})[0])

    def compute_outputs(self, images: ImageArray) -> SessionOutputs:
        if not self._has_detector:
            return super().compute_outputs(images)
        logits, outlier_scores = self._session.run(["logits", OUTLIER_OUTPUT], {"image": images})
        return SessionOutputs(np.asarray(logits), np.asarray(outlier_scores))

    def compute_features(self, images: ImageArray) -> tuple[FloatArray, FloatArray]:
        """Return the logits and the head's input. The model must come from `serialize_with_features`."""
        logits, features = self._session.run(["logits", FEATURES_OUTPUT], {"image": images})
        return np.asarray(logits), np.asarray(features)
