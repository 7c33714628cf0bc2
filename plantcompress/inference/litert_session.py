"""Inference in LiteRT."""

import io
import json
import threading
import zipfile
import zlib
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from plantcompress.errors import InputError, get_first_line, import_extra
from plantcompress.images import ImageArray
from plantcompress.inference.session import FloatArray, InferenceSession, SessionOutputs

TFLITE_SUFFIX = ".tflite"
# An exported .tflite file ends in a zip archive, as LiteRT models with metadata do. These are its members.
LABELS_MEMBER = "labels.txt"
METADATA_MEMBER = "plantcompress.json"
PROBABILITIES_OUTPUT = "probabilities"


def read_tflite_classes(file: Path) -> list[str]:
    """Return the classes of an exported .tflite file, or [] if `file` is missing or is not one."""
    try:
        metadata = read_tflite_metadata(file.read_bytes()) or {}
        return list(json.loads(metadata.get("classes", "[]")))
    except OSError, ValueError, TypeError:
        return []


def format_labels(classes: list[str]) -> str:
    """Return the content of a labels file: one class name per line, with spaces for its line breaks."""
    return "".join(f"{' '.join(name.splitlines())}\n" for name in classes)


def read_tflite_metadata(content: bytes) -> dict[str, str] | None:
    """Return the metadata of the .tflite file `content`, or None if plantcompress did not write it."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            metadata = json.loads(archive.read(METADATA_MEMBER))
    except zipfile.BadZipFile, zlib.error, KeyError, ValueError:
        return None
    return metadata if isinstance(metadata, dict) and "classes" in metadata else None


class LiteRTSession(InferenceSession):
    """Runs a .tflite file of the target `litert` or `mediapipe`, or its content, at batch size 1."""

    def __init__(self, model: Path | bytes, threads: int = 1) -> None:
        content = model if isinstance(model, bytes) else model.read_bytes()
        source = "The exported model" if isinstance(model, bytes) else str(model)
        metadata = read_tflite_metadata(content)
        if metadata is None:
            raise InputError(f"{source}: not a .tflite file written by plantcompress, or it is truncated.")
        litert = import_extra("ai_edge_litert.interpreter", "litert")
        try:
            self._interpreter = litert.Interpreter(model_content=content, num_threads=threads)
            self._interpreter.allocate_tensors()
        except (ValueError, RuntimeError) as error:
            raise InputError(f"{source}: LiteRT cannot load this file: {get_first_line(error)}") from None
        (self._input_details,) = self._interpreter.get_input_details()
        self._output_details = self._interpreter.get_output_details()
        self._lock = threading.Lock()
        self.metadata = metadata
        self.image_size = int(self._input_details["shape"][1])
        self.runtime = f"litert {version('ai-edge-litert')}"

    def compute_logits(self, images: ImageArray) -> FloatArray:
        return self.compute_outputs(images).logits

    def compute_outputs(self, images: ImageArray) -> SessionOutputs:
        # Flipping the sign bit converts a uint8 pixel to the int8 value `pixel - 128`.
        inputs = images if self._input_details["dtype"] == np.uint8 else (images ^ 128).view(np.int8)
        logits = np.empty((len(images), self._output_details[0]["shape"][-1]), np.float32)
        outlier_scores = np.zeros(len(images), np.float32)
        for index, image in enumerate(inputs):
            with self._lock:
                self._interpreter.set_tensor(self._input_details["index"], image[None])
                self._interpreter.invoke()
                logits[index] = self._read_output(self._output_details[0])
                if len(self._output_details) > 1:
                    (outlier_scores[index],) = self._read_output(self._output_details[1])
        if self._output_details[0]["name"] == PROBABILITIES_OUTPUT:
            logits = np.log(logits.clip(min=np.finfo(np.float32).tiny))
        return SessionOutputs(logits, outlier_scores)

    def _read_output(self, details: dict[str, Any]) -> FloatArray:
        """Return the real values of an output, without the batch axis."""
        values = np.asarray(self._interpreter.get_tensor(details["index"])[0], np.float32)
        scale, zero_point = details["quantization"]
        return (values - zero_point) * scale if scale else values
