"""Open a model file in the runtime that its suffix names."""

from pathlib import Path

from plantcompress.inference.litert_session import TFLITE_SUFFIX, LiteRTSession
from plantcompress.inference.onnxruntime_session import OnnxRuntimeSession
from plantcompress.inference.session import InferenceSession


def is_tflite_file(path: Path) -> bool:
    return path.suffix.lower() == TFLITE_SUFFIX and path.is_file()


def open_session(model: Path) -> InferenceSession:
    """Load `model`: a .tflite file, an ONNX file or a model directory."""
    return LiteRTSession(model) if is_tflite_file(model) else OnnxRuntimeSession(model)
