"""Inference in the generated C code, on this machine."""

import ctypes
import platform
from pathlib import Path

import numpy as np
import onnx

from plantcompress import cache
from plantcompress.console import log_debug
from plantcompress.export.c.simulation import Simulation
from plantcompress.export.c.toolchain import ToolError, find_host_compiler, run_tool, write_sources
from plantcompress.export.c.writer import SOURCE_FILE, render_c_files
from plantcompress.export.int8_graph import parse_int8_graph
from plantcompress.export.int8_layers import Int8Graph
from plantcompress.images import ImageArray
from plantcompress.inference.session import FloatArray, InferenceSession, SessionOutputs

LIBRARY_FILE = "model.so"
# Thread-local state lets several threads share one library.
COMPILER_FLAGS = ("-std=c99", "-O3", "-shared", "-fPIC", "-DMODEL_STATE_ATTRIBUTES=__thread")


class ModelResultStruct(ctypes.Structure):
    """`model_result` of model.h."""

    _fields_ = (
        ("class_index", ctypes.c_int),
        ("probability", ctypes.c_float),
        ("outlier_score", ctypes.c_float),
        ("unsure", ctypes.c_int),
        ("logits", ctypes.POINTER(ctypes.c_float)),
    )


class CSession(InferenceSession):
    """Runs the C code of a full-int8 ONNX `model`, built with this machine's compiler.

    Without a working compiler it runs `Simulation`, which has the same integer arithmetic.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        graph = parse_int8_graph(model)
        self.metadata = graph.metadata
        self.image_size = graph.image.width
        self._simulation = Simulation(graph)
        self._library = load_library(graph)
        if self._library is not None and self._library.model_run_self_test() != 0:
            raise RuntimeError("The generated C code failed its self-test on this machine.")
        self.runtime = "c (simulated in NumPy)" if self._library is None else "c"

    def compute_logits(self, images: ImageArray) -> FloatArray:
        return self.compute_outputs(images).logits

    def compute_outputs(self, images: ImageArray) -> SessionOutputs:
        if images.dtype != np.uint8 or images.shape[1:] != (self.image_size, self.image_size, 3):
            raise ValueError(
                f"Expected uint8 RGB images of {self.image_size} pixels, got {images.dtype} {images.shape}."
            )
        if self._library is None:
            return self._simulation.compute_outputs(images)
        logits = np.empty((len(images), len(self.classes)), np.float32)
        outlier_scores = np.empty(len(images), np.float32)
        result = ModelResultStruct()
        for index, image in enumerate(images):
            self._library.model_classify(image.tobytes(), None)
            self._library.model_get_result(ctypes.byref(result), None)
            logits[index] = result.logits[: len(self.classes)]
            outlier_scores[index] = result.outlier_score
        return SessionOutputs(logits, outlier_scores)


def load_library(graph: Int8Graph) -> ctypes.CDLL | None:
    """Build the C code of `graph` in the cache and load it. Return None if this machine cannot."""
    sources = render_c_files(graph)
    compiler = find_host_compiler()
    if compiler is None:
        return None

    def build_library(directory: Path) -> None:
        write_sources(sources, directory)
        run_tool([*compiler, *COMPILER_FLAGS, SOURCE_FILE, "-o", LIBRARY_FILE], directory)
        for name in sources:
            (directory / name).unlink()

    cache_key = cache.compute_digest(sources, compiler, COMPILER_FLAGS, platform.platform())
    try:
        return ctypes.CDLL(
            str(cache.get_or_build_entry("c-library", cache_key, build_library) / LIBRARY_FILE)
        )
    except (ToolError, OSError) as error:
        # For example, macOS has a `cc` that only offers to install one, and a mount can forbid execution.
        log_debug(f"Simulating the C code in NumPy, because it cannot be built or loaded: {error}")
        return None
