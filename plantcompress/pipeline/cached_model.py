"""The cache entry of a built node: a model directory, the stage's record and its validation results."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from plantcompress.formats.bitset import BoolArray
from plantcompress.formats.report import StageRecord
from plantcompress.formats.run_directory import ModelDirectory
from plantcompress.pipeline.graph import Node
from plantcompress.recipe.config import QuantizeConfig, StageConfig
from plantcompress.targets import TARGETS, Target

RECORD_FILE = "record.json"
VAL_CORRECT_FILE = "val-correct.npy"


@dataclass(frozen=True, kw_only=True)
class CachedModel:
    node: Node
    config: StageConfig
    cache_key: str
    directory: ModelDirectory
    factory: str | None
    """The recipe's `file.py:function` that builds the root network of this model's lineage."""

    @property
    def target(self) -> Target:
        return get_stage_target(self.config)

    def read_record(self) -> StageRecord:
        return StageRecord.model_validate_json((self.directory.path / RECORD_FILE).read_bytes())

    def read_val_correct(self) -> BoolArray:
        """Return whether each validation image was classified correctly, with shape (image_count,)."""
        return np.asarray(np.load(self.directory.path / VAL_CORRECT_FILE))

    def read_val_accuracy(self) -> float:
        return float(self.read_val_correct().mean())


def get_stage_target(config: StageConfig) -> Target:
    """Return the target whose files a stage writes. Only `quantize` writes more than ONNX."""
    return TARGETS[config.target if isinstance(config, QuantizeConfig) else "onnxruntime"]


def write_stage_results(directory: Path, record: StageRecord, val_correct: BoolArray) -> None:
    """Write the files that `CachedModel` reads, other than those of the model itself."""
    np.save(directory / VAL_CORRECT_FILE, val_correct)
    (directory / RECORD_FILE).write_text(record.model_dump_json(), "utf-8")
