"""The interface through which stages and commands write, measure and run a target's files."""

import hashlib
import pkgutil
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import onnx

from plantcompress.cache import compute_digest, hash_source_code
from plantcompress.evaluation.evaluator import SessionFactory
from plantcompress.evaluation.onnx_profile import profile_onnx_model
from plantcompress.export.int8_graph import parse_int8_graph
from plantcompress.export.int8_layers import Int8Graph
from plantcompress.formats.report import ModelCost
from plantcompress.inference.onnxruntime_session import OnnxRuntimeSession
from plantcompress.inference.session import InferenceSession
from plantcompress.targets import Target, TargetFootprint


@dataclass(frozen=True)
class DeployedModel:
    """The files of an export, loaded in their runtime. Only a .tflite file lists `operators`."""

    session: InferenceSession
    footprint: TargetFootprint
    operators: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class TargetBackend(ABC):
    """Converts full-int8 ONNX models for `target`. Any other model raises `UnsupportedLayerError`."""

    target: Target

    @abstractmethod
    def render_files(self, onnx_content: bytes, source_sha256: str = "") -> dict[str, bytes]:
        """Return the content of each of `target.file_names`.

        `source_sha256` identifies the `model.onnx` from which `onnx_content` derives, if they differ.
        """

    @abstractmethod
    def compute_footprint(self, graph: Int8Graph) -> TargetFootprint:
        """Return the deployed size and RAM of `graph`, or an upper bound."""

    @abstractmethod
    def create_session(self, onnx_content: bytes) -> InferenceSession:
        """Load the deployed form of `onnx_content` in the target's runtime."""

    @abstractmethod
    def is_exported_file(self, file: Path) -> bool:
        """Return whether `file` is from an earlier export, which the next one may replace."""

    def open_files(self, contents: dict[str, bytes], onnx_content: bytes | None) -> DeployedModel:
        """Load `contents`, the result of `render_files(onnx_content)`.

        `onnx_content` is None only for a .tflite file that litert-torch wrote.
        """
        assert onnx_content is not None
        footprint = self.compute_footprint(parse_onnx_content(onnx_content))
        return DeployedModel(self.create_session(onnx_content), footprint)

    def create_session_factory(self, file: Path, threads: int) -> SessionFactory:
        """Return the factory that runs the deployed form of the ONNX `file`, here on one thread."""
        content = read_onnx_file(file)
        footprint = self.compute_footprint(parse_onnx_content(content))

        def compute_cost() -> ModelCost:
            deployed_content = self.render_files(content)[self.target.file_names[0]]
            fields = {**vars(footprint), "target_sha256": hashlib.sha256(deployed_content).hexdigest()}
            return profile_onnx_model(content).model_copy(update=fields)

        name = compute_digest(self.target.name, hash_source_code(("export",), ()))
        return SessionFactory(name, partial(self.create_session, content), compute_cost)


def create_backend(target: Target) -> TargetBackend:
    """Import the backend of a full-integer `target`. Raise `InputError` if its extra is not installed."""
    if target.backend_name is None:
        raise ValueError(f'The target "{target.name}" has no `backend_name`.')
    return pkgutil.resolve_name(target.backend_name)(target)


def parse_onnx_content(onnx_content: bytes) -> Int8Graph:
    """Return the layers of a serialized ONNX model, or raise `UnsupportedLayerError`."""
    return parse_int8_graph(onnx.load_from_string(onnx_content))


def read_onnx_file(file: Path) -> bytes:
    """Return the content of `file`, or raise `InputError` if it is not a plantcompress model."""
    OnnxRuntimeSession(file)
    return file.read_bytes()
