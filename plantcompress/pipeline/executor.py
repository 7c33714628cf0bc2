"""Run one stage and write its model to a directory. No other pipeline module imports torch on load."""

import pkgutil
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import torch

from plantcompress.console import log_status
from plantcompress.data.dataset import Dataset
from plantcompress.evaluation.backends.base import create_backend
from plantcompress.formats.model_metadata import Initialization
from plantcompress.formats.run_directory import ModelDirectory
from plantcompress.models.model import Model
from plantcompress.models.serialization import load_model, save_model
from plantcompress.models.weight_sources import is_model_directory
from plantcompress.pipeline.cached_model import CachedModel, get_stage_target, write_stage_results
from plantcompress.pipeline.graph import Node
from plantcompress.recipe.config import LoadConfig, NetworkConfig, StageConfig
from plantcompress.recipe.stage_table import STAGES
from plantcompress.stages.context import StageContext, StageOutput
from plantcompress.training.device import configure_allocator

StageRunner = Callable[[StageConfig, StageContext], StageOutput]


def execute_stage(
    node: Node,
    config: StageConfig,
    dataset: Dataset,
    directory: Path,
    parent: CachedModel | None,
    teacher: CachedModel | None,
) -> None:
    """Run the stage of `node` and write its cache entry to `directory`, resuming from checkpoints there."""
    log_status(f"{node.name}: {node.kind}...")
    configure_allocator()
    start_time = time.monotonic()
    checkpoint_directory = directory / "checkpoints"
    checkpoint_directory.mkdir(exist_ok=True)
    context = StageContext(
        name=node.name,
        dataset=dataset,
        checkpoint_directory=checkpoint_directory,
        parent=_load_float_model(parent) if parent else None,
        teacher=_load_float_model(teacher) if teacher else None,
        parent_val_correct=parent.read_val_correct() if parent else None,
    )
    # A stage's libraries take seconds to import, so only the runner of this stage is loaded.
    run_stage: StageRunner = pkgutil.resolve_name(STAGES[node.kind].runner_name)
    torch.manual_seed(config.seed)
    output = run_stage(config, context)

    model = _merge_provenance(output.model, context.teacher, dataset.splits_fingerprint)
    model = model.update(initialization=_get_initialization(config, context.parent or model))
    exported = output.exported or context.export_and_validate(model, config)
    model = model.update(**vars(exported.model.metadata.get_calibration()))
    save_model(model, directory)
    ModelDirectory(directory).onnx_file.write_bytes(exported.content)
    target = get_stage_target(config)
    if target.is_full_integer:
        for file_name, content in create_backend(target).render_files(exported.content).items():
            (directory / file_name).write_bytes(content)
    record = output.record.model_copy(
        update={"stage_seconds": time.monotonic() - start_time, "scored_in": exported.scored_in}
    )
    write_stage_results(directory, record, exported.val_correct)
    shutil.rmtree(checkpoint_directory)


def _load_float_model(cached_model: CachedModel) -> Model:
    return load_model(cached_model.directory.path, cached_model.factory).to_float()


def _get_initialization(config: StageConfig, source_model: Model) -> Initialization | None:
    """Return the origin of the first weights. A stage that creates no network keeps `source_model`'s."""
    if isinstance(config, LoadConfig) and not (config.weights and is_model_directory(Path(config.weights))):
        return "checkpoint"
    if not isinstance(config, NetworkConfig) or config.arch is None:
        return source_model.metadata.initialization
    if config.weights:
        return "checkpoint"
    return "pretrained" if config.pretrained else "random"


def _merge_provenance(model: Model, teacher: Model | None, splits_fingerprint: str) -> Model:
    """Add the teacher's licences, and clear `training_data` if either model was trained on other data."""
    sources = [model.metadata, teacher.metadata] if teacher else [model.metadata]
    licences = dict.fromkeys(licence for metadata in sources for licence in metadata.licences)
    has_same_data = all(metadata.training_data == splits_fingerprint for metadata in sources)
    return model.update(licences=list(licences), training_data=splits_fingerprint if has_same_data else None)
