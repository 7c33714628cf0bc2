"""The backend of the targets `litert` and `mediapipe`.

`export.tflite` imports the `litert` extra, so it is imported only after the check for that extra.
"""

import hashlib
from functools import partial
from pathlib import Path

from plantcompress.cache import compute_digest, compute_sha256, hash_source_code
from plantcompress.errors import InputError, import_extra
from plantcompress.evaluation.backends.base import (
    DeployedModel,
    TargetBackend,
    parse_onnx_content,
    read_onnx_file,
)
from plantcompress.evaluation.evaluator import SessionFactory
from plantcompress.export.int8_layers import Int8Graph
from plantcompress.formats.report import ModelCost
from plantcompress.inference.litert_session import (
    TFLITE_SUFFIX,
    LiteRTSession,
    read_tflite_classes,
    read_tflite_metadata,
)
from plantcompress.inference.runtimes import is_tflite_file
from plantcompress.inference.session import InferenceSession
from plantcompress.targets import TFLITE_FILE_NAME, Target, TargetFootprint

# For the confidence threshold and the logit range, which a .tflite file stores as text of varying length.
SIZE_MARGIN_BYTES = 64


class LiteRTBackend(TargetBackend):
    def __init__(self, target: Target) -> None:
        import_extra("ai_edge_litert", "litert")
        super().__init__(target)

    def render_files(self, onnx_content: bytes, source_sha256: str = "") -> dict[str, bytes]:
        from plantcompress.export.tflite.writer import write_tflite

        graph = parse_onnx_content(onnx_content)
        source_sha256 = source_sha256 or hashlib.sha256(onnx_content).hexdigest()
        return {TFLITE_FILE_NAME: write_tflite(graph, self.target, source_sha256)}

    def compute_footprint(self, graph: Int8Graph) -> TargetFootprint:
        from plantcompress.export.tflite.profile import profile_tflite
        from plantcompress.export.tflite.writer import write_tflite

        content = write_tflite(graph, self.target, hashlib.sha256().hexdigest())
        return TargetFootprint(len(content) + SIZE_MARGIN_BYTES, profile_tflite(content).arena_bytes)

    def create_session(self, onnx_content: bytes) -> InferenceSession:
        return LiteRTSession(self.render_files(onnx_content)[TFLITE_FILE_NAME])

    def is_exported_file(self, file: Path) -> bool:
        return bool(read_tflite_classes(file))

    def open_files(self, contents: dict[str, bytes], onnx_content: bytes | None) -> DeployedModel:
        from plantcompress.export.tflite.profile import profile_tflite

        content = contents[TFLITE_FILE_NAME]
        profile = profile_tflite(content)
        footprint = TargetFootprint(len(content), profile.arena_bytes)
        return DeployedModel(LiteRTSession(content), footprint, profile.operators)

    def create_session_factory(self, file: Path, threads: int) -> SessionFactory:
        """Run the .tflite file with the stem of `file` if there is one, and else convert `file` in memory."""
        tflite_file = file if is_tflite_file(file) else file.with_suffix(TFLITE_SUFFIX)
        if tflite_file.is_file():
            content = tflite_file.read_bytes()
        else:
            content = self.render_files(read_onnx_file(file))[TFLITE_FILE_NAME]
        source_sha256 = (read_tflite_metadata(content) or {}).get("source_sha256")
        if tflite_file != file and source_sha256 != compute_sha256(file):
            raise InputError(
                f"{tflite_file} was not exported from {file}. "
                f"Run: plantcompress export {file.parent} --to litert --out {tflite_file}"
            )
        name = compute_digest(
            hashlib.sha256(content).hexdigest(), hash_source_code(("export",), ("ai-edge-litert",))
        )
        create_session = partial(LiteRTSession, tflite_file if tflite_file.is_file() else content, threads)
        return SessionFactory(name, create_session, partial(_compute_cost, content, source_sha256))


def _compute_cost(content: bytes, source_sha256: str | None) -> ModelCost:
    from plantcompress.export.tflite.profile import profile_tflite

    profile = profile_tflite(content)
    return ModelCost(
        size_bytes=len(content),
        ram_bytes=profile.arena_bytes,
        params=profile.parameter_count,
        gflops=2 * profile.macs / 1e9,
        macs=profile.macs,
        peak_activation_bytes=profile.peak_activation_bytes,
        image_size=profile.image_size,
        sha256=source_sha256,
        target_sha256=hashlib.sha256(content).hexdigest(),
    )
