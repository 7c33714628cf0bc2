"""A new stage or target needs one module, here this one, and one row in its table."""

from dataclasses import dataclass

import torch
from helpers import write_recipe
from int8_networks import TINY_MODEL_FILE
from safetensors.torch import load_file

import plantcompress
from plantcompress.evaluation.backends.base import TargetBackend
from plantcompress.inference.onnxruntime_session import OnnxRuntimeSession
from plantcompress.pipeline.conversion import convert_model
from plantcompress.pipeline.measurement import measure_models
from plantcompress.recipe.config import StageConfig
from plantcompress.recipe.reference import render_key_reference
from plantcompress.recipe.schema import TrainingSpec, define_key
from plantcompress.recipe.stage_table import STAGES, StageEntry
from plantcompress.stages.context import StageOutput
from plantcompress.targets import TARGETS, Target, TargetFootprint

CLIP_RECIPE = """
data: {{path: {dataset_directory}, image_size: 32}}
stages:
  - train: {{name: teacher, arch: leafnet, width: 0.5, epochs: 10}}
  - clip: {{limit: 0.25}}
"""
MAGIC = b"BLOB"


class ClipSpec(TrainingSpec):
    """Clamp the parameters."""

    limit: float = define_key(1.0, "The largest absolute value of a parameter.")


@dataclass(frozen=True, kw_only=True)
class ClipConfig(StageConfig):
    limit: float


@torch.no_grad()
def run_clip_stage(config, context):
    for parameter in context.parent.network.parameters():
        parameter.clamp_(-config.limit, config.limit)
    return StageOutput(context.parent)


class BlobBackend(TargetBackend):
    def render_files(self, onnx_content, source_sha256=""):
        return {"model.blob": MAGIC + onnx_content}

    def compute_footprint(self, graph):
        return TargetFootprint(size_bytes=1000 * len(graph.layers), ram_bytes=graph.image.width)

    def create_session(self, onnx_content):
        return OnnxRuntimeSession(onnx_content)

    def is_exported_file(self, file):
        return file.read_bytes().startswith(MAGIC)


def test_new_stage_runs_from_yaml_and_appears_in_the_help(dataset_directory, tmp_path, monkeypatch, run_cli):
    entry = StageEntry(f"{__name__}:ClipSpec", f"{__name__}:ClipConfig", f"{__name__}:run_clip_stage")
    monkeypatch.setitem(STAGES, "clip", entry)
    recipe_file = write_recipe(tmp_path, CLIP_RECIPE.format(dataset_directory=dataset_directory))

    report = plantcompress.run(recipe_file, out=tmp_path / "out")

    assert report.model("clip").parent == "teacher"
    tensors = load_file(tmp_path / "out/models/clip/model.safetensors")
    assert max(tensor.abs().max() for key, tensor in tensors.items() if key.endswith("weight")) == 0.25
    assert "--limit" in run_cli("chain", "clip", "--help").stdout
    assert "`limit`" in render_key_reference()


def test_new_target_exports_and_measures(tmp_path, monkeypatch):
    target = Target(
        name="blob", runtime="blob", file_names=("model.blob",), backend_name=f"{__name__}:BlobBackend"
    )
    monkeypatch.setitem(TARGETS, "blob", target)

    convert_model(TINY_MODEL_FILE, "blob", tmp_path)
    conversion = convert_model(TINY_MODEL_FILE, "blob", tmp_path)  # Replaces its own file.
    (result,) = measure_models(str(TINY_MODEL_FILE), runtime="blob").models

    assert (tmp_path / "model.blob").read_bytes() == MAGIC + TINY_MODEL_FILE.read_bytes()
    assert result.ram_bytes == conversion.ram_bytes == result.image_size
    assert result.size_bytes == conversion.size_bytes
