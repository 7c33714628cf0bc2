"""Inference in OpenVINO."""

import threading
from importlib.metadata import version
from pathlib import Path

import numpy as np

from plantcompress.errors import InputError, get_first_line, import_extra
from plantcompress.images import ImageArray
from plantcompress.inference.session import FloatArray, InferenceSession, SessionOutputs

METADATA_KEYS = ("classes", "unsure_below")


class OpenVINOSession(InferenceSession):
    """Runs an .xml file written by `plantcompress export`, or an ONNX file without conversion."""

    def __init__(self, file: Path, threads: int = 1) -> None:
        core = import_extra("openvino", "openvino").Core()
        compile_config = {
            "INFERENCE_NUM_THREADS": threads,
            # By default OpenVINO computes in 16 bits where the CPU supports it, which changes the logits.
            "INFERENCE_PRECISION_HINT": "f32",
            "ENABLE_CPU_PINNING": False,
        }
        try:
            model = core.read_model(file)
            runtime_info = model.get_rt_info(["framework"]).astype(dict)
            self.metadata = {
                key: runtime_info[key].astype(str) for key in METADATA_KEYS if key in runtime_info
            }
            self._compiled_model = core.compile_model(model, "CPU", compile_config)
        except RuntimeError as error:
            raise InputError(f"{file}: OpenVINO cannot load this file: {get_first_line(error)}") from None
        if "classes" not in self.metadata:
            raise InputError(f"{file}: not a plantcompress model: it has no `classes` metadata.")
        self._lock = threading.Lock()
        self.image_size = model.input().get_partial_shape()[1].get_length()
        self.runtime = f"openvino {version('openvino')}"

    def compute_logits(self, images: ImageArray) -> FloatArray:
        return self.compute_outputs(images).logits

    def compute_outputs(self, images: ImageArray) -> SessionOutputs:
        with self._lock:
            logits, *other_outputs = self._compiled_model(images).to_tuple()
        return SessionOutputs(
            logits, other_outputs[0] if other_outputs else np.zeros(len(images), np.float32)
        )
