"""For `measure --runtime` and the report: the session and the cost of the file that a runtime deploys."""

from functools import partial
from importlib.metadata import version
from pathlib import Path

from plantcompress.errors import InputError, import_extra
from plantcompress.evaluation.backends.base import create_backend
from plantcompress.evaluation.evaluator import SessionFactory
from plantcompress.export.int8_graph import UnsupportedLayerError
from plantcompress.inference.litert_session import TFLITE_SUFFIX
from plantcompress.inference.onnxruntime_session import OnnxRuntimeSession
from plantcompress.inference.openvino_session import OpenVINOSession
from plantcompress.inference.runtimes import is_tflite_file
from plantcompress.targets import TARGETS


def create_session_factory(runtime: str, file: Path, threads: int = 1) -> SessionFactory:
    """Return the factory that runs the ONNX `file` in `runtime`, or the .tflite `file` in LiteRT.

    The runtime of a full-integer target raises `UnsupportedLayerError` if it cannot convert `file`.
    """
    if is_tflite_file(file):
        if runtime not in ("onnxruntime", "litert"):
            raise InputError(f"{file}: a .tflite file runs only in litert, not in {runtime}.")
        runtime = "litert"
    if runtime == "onnxruntime":
        return SessionFactory(runtime, partial(OnnxRuntimeSession, file, threads))
    if runtime == "openvino":
        import_extra("openvino", "openvino")
        return SessionFactory(f"openvino {version('openvino')}", partial(OpenVINOSession, file, threads))
    try:
        return create_backend(TARGETS[runtime]).create_session_factory(file, threads)
    except UnsupportedLayerError as error:
        fix = f"Measure a model of a `quantize` stage with `target: {runtime}`."
        if runtime == "litert":
            fix = (
                f"Run: plantcompress export {file.parent} --to litert --out {file.with_suffix(TFLITE_SUFFIX)}"
            )
        raise UnsupportedLayerError(f"{file} cannot run in {runtime}: {error}. {fix}") from None
