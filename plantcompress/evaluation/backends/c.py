"""The backend of the target `c`."""

from pathlib import Path

import onnx

from plantcompress.evaluation.backends.base import TargetBackend, parse_onnx_content
from plantcompress.export.c.footprint import compute_footprint
from plantcompress.export.c.session import CSession
from plantcompress.export.c.writer import is_generated_c_file, render_c_files
from plantcompress.export.int8_layers import Int8Graph
from plantcompress.inference.session import InferenceSession
from plantcompress.targets import TargetFootprint


class CBackend(TargetBackend):
    def render_files(self, onnx_content: bytes, source_sha256: str = "") -> dict[str, bytes]:
        texts = render_c_files(parse_onnx_content(onnx_content))
        return {name: text.encode() for name, text in texts.items()}

    def compute_footprint(self, graph: Int8Graph) -> TargetFootprint:
        footprint = compute_footprint(graph)
        return TargetFootprint(footprint.flash_bytes, footprint.ram_bytes)

    def create_session(self, onnx_content: bytes) -> InferenceSession:
        return CSession(onnx.load_from_string(onnx_content))

    def is_exported_file(self, file: Path) -> bool:
        return is_generated_c_file(file)
