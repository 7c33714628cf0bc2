"""Build a node through the cache, under a key that hashes every input of its model."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from plantcompress.cache import (
    compute_digest,
    get_or_build_entry,
    hash_file,
    hash_python_program,
    hash_source_code,
)
from plantcompress.console import log_status
from plantcompress.data.dataset import Dataset
from plantcompress.errors import InputError
from plantcompress.formats.run_directory import ModelDirectory
from plantcompress.models.weight_sources import list_source_files
from plantcompress.pipeline.cached_model import CachedModel
from plantcompress.pipeline.device_type import resolve_device_type
from plantcompress.pipeline.graph import Node
from plantcompress.recipe.config import LoadConfig, PretrainConfig, StageConfig
from plantcompress.recipe.paths import check_paths_resolved
from plantcompress.recipe.stage_table import STAGES

# The code that determines a model's files. `inference` and `evaluation` compute the `unsure_below` threshold
# in the ONNX file, and the validation accuracy by which `quantize` selects a precision plan.
MODEL_SOURCE_MODULES = (
    "images",
    "targets",
    "formats",
    "inference",
    "data",
    "models",
    "training",
    "pruning",
    "quantization",
    "export",
    "evaluation",
    "stages",
    "pipeline.cached_model",
    "pipeline.executor",
)
MODEL_LIBRARIES = (
    "torch",
    "torchao",
    "torchvision",
    "timm",
    "torch-pruning",
    "onnx",
    "onnxscript",
    "onnxruntime",
)


def build_node(
    node: Node, config: StageConfig, dataset: Dataset, built_models: Mapping[str, CachedModel]
) -> CachedModel:
    """Return the model of `node`, running its stage on a cache miss.

    `built_models` maps node names to models, and must contain the dependencies of `node`.
    """
    parent = built_models[node.parent.name] if node.parent else None
    teacher = built_models[node.teacher.name] if node.teacher else None
    dataset = select_stage_dataset(dataset, config, teacher.config if teacher else None)
    cache_key = compute_model_key(node, config, dataset, parent=parent, teacher=teacher)
    is_cache_hit = True

    def build_entry(directory: Path) -> None:
        # The executor imports torch, which a fully cached run does not need.
        from plantcompress.pipeline.executor import execute_stage

        nonlocal is_cache_hit
        is_cache_hit = False
        execute_stage(node, config, dataset, directory, parent=parent, teacher=teacher)

    factory = parent.factory if parent else None
    if isinstance(config, LoadConfig):
        factory = config.factory
    directory = ModelDirectory(get_or_build_entry("model", cache_key, build_entry))
    model = CachedModel(node=node, config=config, cache_key=cache_key, directory=directory, factory=factory)
    log_model_status(model, is_cache_hit)
    return model


def log_model_status(model: CachedModel, is_cache_hit: bool) -> None:
    """Log the validation accuracy of `model`, and whether this process built it."""
    source = "from the cache" if is_cache_hit else f"built in {model.read_record().stage_seconds:.0f} s"
    log_status(f"{model.node.name}: validation accuracy {model.read_val_accuracy():.2%}, {source}.")


def select_stage_dataset(
    dataset: Dataset, config: StageConfig, teacher_config: StageConfig | None
) -> Dataset:
    """Return `dataset` decoded for one stage, independently of the image sizes of unrelated stages."""
    teacher_image_size = teacher_config.image_size if teacher_config else 0
    return dataset.with_image_size(max(config.image_size, teacher_image_size))


def compute_model_key(
    node: Node, config: StageConfig, dataset: Dataset, parent: CachedModel | None, teacher: CachedModel | None
) -> str:
    """Hash the config, the content of the files that it names, the dependencies, the data and the code."""
    values = asdict(config, dict_factory=_resolve_device_value)
    for key, value in _get_path_values(node).items():
        values[key] = _hash_input_path(node, key, value)
    dependency_keys = [model.cache_key if model else None for model in (parent, teacher)]
    if dataset.unlabeled and (teacher or isinstance(config, PretrainConfig)):
        dependency_keys.append(dataset.unlabeled.cache_key)
    if dataset.negatives:
        dependency_keys.append(dataset.negatives.cache_key)
    # Hashing the runner, not the stage kind, lets a control share the entry of an equal `train` stage.
    runner = STAGES[node.kind].runner_name
    code_hash = hash_source_code(MODEL_SOURCE_MODULES, MODEL_LIBRARIES)
    return compute_digest(runner, values, dependency_keys, dataset.cache_key, code_hash)


def check_input_paths(node: Node) -> None:
    """Raise `InputError` if a path key of `node` names a path that does not exist."""
    check_paths_resolved(_get_path_values(node), type(node.spec), node.definition.values.location)
    for key, value in _get_path_values(node).items():
        path = _parse_input_path(key, value)
        if not path.exists():
            location = node.definition.values.get_location(key)
            raise InputError(f"{location}: `{key}` names {path}, which does not exist.")


def _resolve_device_value(items: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return the fields of a config, or of a config nested in it, with `device` as a device type."""
    return {key: resolve_device_type(value) if key == "device" else value for key, value in items}


def _get_path_values(node: Node) -> dict[str, str]:
    """Return the keys of `node` that are set to a path."""
    return {key: value for key, value in node.spec if key in node.spec.path_keys and isinstance(value, str)}


def _parse_input_path(key: str, value: str) -> Path:
    return Path(value.rpartition(":")[0] if key == "factory" else value)


def _hash_input_path(node: Node, key: str, value: str) -> list[str]:
    """Identify the file or model directory `value` by its content, so that moving it keeps the cache key."""
    path = _parse_input_path(key, value)
    if key == "factory":
        function_name = value.rpartition(":")[2]
        return [function_name, hash_python_program(path)]

    files = list_source_files(path) if key == "weights" else [path]
    for file in files:
        if not file.is_file():
            location = node.definition.values.get_location(key)
            raise InputError(f"{location}: `{key}` requires {file}, which does not exist.")
    return [hash_file(file) for file in files]
