"""The input and the output of every stage runner."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from plantcompress.data.class_balance import compute_accuracy_drop, sample_balanced_indices, should_balance
from plantcompress.data.dataset import Dataset
from plantcompress.errors import check_classes_known
from plantcompress.formats.bitset import BoolArray
from plantcompress.formats.report import StageRecord
from plantcompress.models.complexity import count_gflops
from plantcompress.models.model import Model
from plantcompress.recipe.config import StageConfig, TrainingConfig
from plantcompress.stages.validation import ExportedModel, export_and_validate
from plantcompress.training.augmentation import AugmentationParams, apply_augmentation
from plantcompress.training.device import create_device_context
from plantcompress.training.torch_session import TorchSession
from plantcompress.training.trainer import Trainer

# With `scoring: auto` and a GPU, a float model above this cost per image is scored in torch.
MAX_ONNX_SCORING_GFLOPS = 30
CALIBRATION_SAMPLE_COUNT = 160
CALIBRATION_BATCH_SIZE = 16


@dataclass(frozen=True)
class StageContext:
    """The data and the upstream models of the stage `name`."""

    name: str
    dataset: Dataset
    checkpoint_directory: Path
    """Persists if the stage is interrupted, so that training can resume."""
    parent: Model | None = None
    teacher: Model | None = None
    parent_val_correct: BoolArray | None = None
    """Whether the parent's exported file classifies each validation image correctly."""

    def create_trainer(self, config: TrainingConfig, phase: int = 0) -> Trainer:
        """Return a trainer. A stage that trains several times gives each `phase` a separate checkpoint."""
        return Trainer(
            name=self.name,
            config=config,
            dataset=self.dataset,
            checkpoint_file=self.checkpoint_directory / f"{phase}.checkpoint",
            teacher=self.teacher,
        )

    def export_and_validate(self, model: Model, config: StageConfig) -> ExportedModel:
        """Export `model`, and score its validation accuracy in the runtime that `config.scoring` selects."""
        create_session = None
        if _should_score_in_torch(model, config):
            create_session = partial(TorchSession, model, config.device)
        return export_and_validate(model, self.dataset, self.name, create_session)

    def compute_val_drop(self, val_correct: BoolArray, balance: str) -> float:
        """Return the validation drop from the parent, in accuracy or balanced accuracy if that is larger."""
        if self.parent_val_correct is None:
            raise ValueError(f'The stage "{self.name}" has no `parent_val_correct`.')
        labels = self.dataset.labels[self.dataset.split_indices["val"]]
        return compute_accuracy_drop(self.parent_val_correct, val_correct, labels, balance)


@dataclass(frozen=True)
class StageOutput:
    """A stage's model, and its record for the report."""

    model: Model
    record: StageRecord = field(default_factory=StageRecord)
    exported: ExportedModel | None = None
    """Set if the stage has already exported `model`, so that the executor does not export it again."""


def sample_calibration_batches(
    dataset: Dataset, model: Model, count: int = CALIBRATION_SAMPLE_COUNT, balance: str = "auto"
) -> list[tuple[Tensor, Tensor]]:
    """Return the same `count` unaugmented training images on every call, in equal numbers by class.

    Each batch is a pair of normalized inputs [batch, 3, image_size, image_size] and class indices [batch].
    """
    check_classes_known(
        dataset.classes, model.metadata.classes, "The `from` model", "Add it with a `train` stage first."
    )
    train_images = dataset.get_train_images()
    if should_balance(train_images.labels, balance):
        selection = sample_balanced_indices(train_images.labels, count)
    else:
        selection = train_images.sample_indices(count)
    samples = train_images.select(selection)
    labels = torch.from_numpy(samples.map_labels(model.metadata.classes))
    batches = []
    for batch_slice in samples.list_batch_slices(CALIBRATION_BATCH_SIZE):
        images = torch.from_numpy(samples.read_images(batch_slice))
        images = apply_augmentation(images, AugmentationParams(), model.metadata.image_size)
        batches.append((model.normalize_images(images).contiguous(), labels[batch_slice]))
    return batches


def _should_score_in_torch(model: Model, config: StageConfig) -> bool:
    # Only the exported file of a quantized model computes its deployed outputs.
    is_quantized = bool(model.metadata.layer_modes)
    if is_quantized or config.scoring == "onnxruntime":
        return False
    if config.scoring == "torch":
        return True
    has_gpu = not create_device_context(config.device).is_cpu
    return has_gpu and count_gflops(model) > MAX_ONNX_SCORING_GFLOPS
