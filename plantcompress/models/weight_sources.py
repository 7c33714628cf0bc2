"""Recognize what a `weights` path holds, and list the files that are read with it. Imports no torch."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from plantcompress.errors import InputError, get_first_line
from plantcompress.formats.run_directory import ModelDirectory
from plantcompress.models.registry import TRANSFORMERS_PREFIX, Normalization

CONFIG_NAME = "config.json"
PROCESSOR_NAME = "preprocessor_config.json"
SHARD_INDEX_SUFFIX = ".index.json"
TRANSFORMERS_WEIGHTS_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


@dataclass(frozen=True)
class TransformersCheckpoint:
    """What `save_pretrained` wrote. `processor` is empty if the directory has no image processor."""

    weights_file: Path
    config: dict[str, Any]
    processor: dict[str, Any]

    @property
    def arch(self) -> str:
        return TRANSFORMERS_PREFIX + self.config["model_type"]

    @property
    def image_size(self) -> int | None:
        """The input size in pixels that the model was trained at, if the files give it."""
        crop_size = self.processor.get("crop_size") if self.processor.get("do_center_crop") else None
        return _parse_size(crop_size or self.processor.get("size") or self.config.get("image_size"))

    @property
    def crop_fraction(self) -> float | None:
        """The fraction of an image's shorter side that the processor keeps; None if it does not crop."""
        if self.processor.get("crop_pct"):
            return float(self.processor["crop_pct"])
        resized_size = _parse_size(self.processor.get("size"))
        if self.processor.get("do_center_crop") and resized_size and self.image_size:
            return min(self.image_size / resized_size, 1)
        return None

    @property
    def normalization(self) -> Normalization | None:
        """The processor's normalization of pixels in [0, 1], if it gives one."""
        if self.processor.get("do_normalize") is False:
            return Normalization(mean=(0, 0, 0), std=(1, 1, 1))
        if not {"image_mean", "image_std"} <= self.processor.keys():
            return None
        try:
            values = {"mean": self.processor["image_mean"], "std": self.processor["image_std"]}
            return TypeAdapter(Normalization).validate_python(values)
        except ValidationError:
            file = self.weights_file.with_name(PROCESSOR_NAME)
            raise InputError(f"{file}: `image_mean` and `image_std` must have three numbers each.") from None

    def list_labels(self) -> list[str]:
        """Return the class names in output order; empty if the config has none or only placeholders."""
        labels = self.config.get("id2label") or {}
        names = [str(labels.get(str(index))) for index in range(len(labels))]
        return [] if all(re.fullmatch(r"LABEL_\d+", name) for name in names) else names


def find_transformers_checkpoint(path: Path) -> TransformersCheckpoint | None:
    """Return the checkpoint if `path` is a `save_pretrained` directory or the weights file of one."""
    directory = path if path.is_dir() else path.parent
    names = [name for name in TRANSFORMERS_WEIGHTS_NAMES if (directory / name).is_file()]
    if not path.is_dir():
        names = [name for name in names if name == path.name]
    if not names or not (directory / CONFIG_NAME).is_file():
        return None
    config = read_json_object(directory / CONFIG_NAME)
    if not re.fullmatch(r"[\w.-]+", str(config.get("model_type", ""))):
        return None
    processor_file = directory / PROCESSOR_NAME
    processor = read_json_object(processor_file) if processor_file.is_file() else {}
    return TransformersCheckpoint(weights_file=directory / names[0], config=config, processor=processor)


def find_transformers_arch(weights: str | None) -> str | None:
    """Return the architecture that the `weights` value defines, if it is a transformers checkpoint."""
    checkpoint = find_transformers_checkpoint(Path(weights)) if weights else None
    return checkpoint.arch if checkpoint else None


def is_model_directory(path: Path) -> bool:
    """Return whether the `weights` value `path` is to be read as a model directory of an earlier run."""
    return path.is_dir() and find_transformers_checkpoint(path) is None


def find_owning_model_directory(file: Path) -> ModelDirectory | None:
    """Return the model directory of an earlier run whose weights file is `file`, if there is one."""
    directory = ModelDirectory(file.parent)
    return directory if file == directory.weights_file and directory.metadata_file.is_file() else None


def list_shard_names(index_file: Path) -> list[str]:
    """Return the names of the files that the index of a sharded checkpoint lists."""
    weight_map = read_json_object(index_file).get("weight_map")
    if not isinstance(weight_map, dict):
        raise InputError(f'{index_file}: has no "weight_map".')
    return sorted({Path(str(name)).name for name in weight_map.values()})


def list_tensor_files(weights_file: Path) -> list[Path]:
    """Return `weights_file`, or its shards if it is an index."""
    if not weights_file.name.endswith(SHARD_INDEX_SUFFIX):
        return [weights_file]
    return [weights_file.with_name(name) for name in list_shard_names(weights_file)]


def list_source_files(path: Path) -> list[Path]:
    """Return every file whose content decides the model that the `weights` value `path` gives."""
    checkpoint = find_transformers_checkpoint(path)
    if checkpoint is not None:
        names = [CONFIG_NAME, PROCESSOR_NAME] if checkpoint.processor else [CONFIG_NAME]
        return [*map(checkpoint.weights_file.with_name, names), *list_tensor_files(checkpoint.weights_file)]
    directory = ModelDirectory(path) if path.is_dir() else find_owning_model_directory(path)
    return [path] if directory is None else [directory.metadata_file, directory.weights_file]


def read_json_object(file: Path) -> dict[str, Any]:
    """Parse `file`, or raise `InputError` unless it holds a JSON object."""
    try:
        document = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file}: not valid JSON: {get_first_line(error)}") from None
    if not isinstance(document, dict):
        raise InputError(f"{file}: expected a JSON object.")
    return document


def _parse_size(size: object) -> int | None:
    """Return the pixels of a size that is a number, a list, or a mapping by edge name."""
    if isinstance(size, dict):
        size = size.get("shortest_edge") or size.get("height")
    elif isinstance(size, list) and size:
        size = size[0]
    return size if isinstance(size, int) else None
