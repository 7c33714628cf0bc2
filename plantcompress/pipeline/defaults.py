"""Choose the automatic values of recipe keys from the dataset size and the architecture."""

import math
from dataclasses import dataclass

from plantcompress.models.registry import (
    DEFAULT_FINE_TUNING_LR,
    find_architecture,
    get_architecture,
)
from plantcompress.pipeline.base_network import BaseNetwork
from plantcompress.recipe.schema import (
    DistillSpec,
    PretrainSpec,
    PruneSpec,
    QuantizeSpec,
    TrainingSpec,
    TrainSpec,
)
from plantcompress.training.augmentation_spec import get_augmentation_spec

DEFAULT_FEATURE_WEIGHT = 4.0
DEFAULT_WEIGHT_DECAY = 0.05
# A tiny pretrained network overfits a dataset below `LARGE_DATASET_SIZE` without more decay.
TINY_WEIGHT_DECAY = 0.2
DEFAULT_PRUNE_RATIO = 0.25
DEFAULT_PRETRAIN_EPOCHS = 20
# A tiny pretrained network fine-tunes for this many epochs divided by the square root of the image count.
TINY_EPOCH_SCALE = 1400
# The number of teacher forward passes that the default `views` aims for.
TEACHER_PASS_BUDGET = 14_000
# Training sets of at least this many images get the larger default batch size.
LARGE_DATASET_SIZE = 5000
# On a smaller input, the time that a frozen stem saves does not make up for the accuracy that it loses.
MIN_FROZEN_STEM_IMAGE_SIZE = 112

LINEAR_PROBE_LR = 1e-3
SCRATCH_MUON_LR = 1.2e-2
SCRATCH_ADAM_LR = 3e-3
TINY_MUON_LR = 4e-3
# `augment: transfer` regularizes enough for a higher rate.
TRANSFER_LR_MULTIPLIER = 2
NON_CONVOLUTIONAL_LR_DIVISOR = 12
# Divides the from-scratch rate when a network that was trained from scratch is trained again.
FINE_TUNING_LR_DIVISOR = 4
# Divides the epochs of a first run when a loaded model is updated.
UPDATE_EPOCH_DIVISOR = 4
MIN_UPDATE_EPOCHS = 2
QAT_LR_DIVISOR = 50
SGD_LR_MULTIPLIER = 20


@dataclass(frozen=True, kw_only=True)
class TrainingDefaults:
    """The values of the training keys that a spec leaves null."""

    epochs: int
    batch_size: int
    optimizer: str
    lr: float
    weight_decay: float
    augment: str


def compute_default_epochs(train_count: int, from_scratch: bool, is_distillation: bool = True) -> int:
    """Return the epochs of a `train` or `distill` stage on `train_count` images."""
    if from_scratch:
        return _round_and_clamp(3200 / math.sqrt(train_count), 10, 120)
    epochs = _round_and_clamp(450 / math.sqrt(train_count), 2, 20)
    return 2 * epochs if is_distillation else epochs


def compute_fine_tuning_epochs(arch: str, train_count: int) -> int:
    """Return the epochs of a `train` stage that starts from the pretrained weights of `arch`."""
    if get_architecture(arch).is_tiny:
        return _round_and_clamp(TINY_EPOCH_SCALE / math.sqrt(train_count), 5, 80)
    return compute_default_epochs(train_count, from_scratch=False, is_distillation=False)


def should_freeze_stem(arch: str, image_size: int, train_count: int) -> bool:
    """Return whether fine-tuning the pretrained `arch` on `train_count` images defaults to `freeze: stem`."""
    is_small_dataset = train_count < LARGE_DATASET_SIZE
    return get_architecture(arch).is_tiny and is_small_dataset and image_size >= MIN_FROZEN_STEM_IMAGE_SIZE


def choose_freeze(spec: TrainSpec, network: BaseNetwork, train_count: int) -> str:
    """Return the default `freeze`. A pruned stem has to recover, so it is not frozen."""
    if not _is_tiny_fine_tuning(spec, network) or network.is_pruned:
        return "none"
    return "stem" if should_freeze_stem(network.arch, network.image_size, train_count) else "none"


def choose_augment(is_tiny_fine_tuning: bool) -> str:
    """Return the default `augment` of a stage that trains on images."""
    return "transfer" if is_tiny_fine_tuning else "standard"


def choose_view_count(augment: str, train_count: int) -> int:
    """Return the default `views`. Without exact views, one is the target of all augmentations."""
    if not get_augmentation_spec(augment).has_exact_teacher_views:
        return 1
    return _round_and_clamp(TEACHER_PASS_BUDGET / train_count, 1, 8)


def choose_training_defaults(spec: TrainingSpec, network: BaseNetwork, train_count: int) -> TrainingDefaults:
    """Return the defaults of `spec` for a training split of `train_count` images."""
    is_large_dataset = train_count >= LARGE_DATASET_SIZE
    if isinstance(spec, TrainSpec) and spec.freeze == "encoder":
        return TrainingDefaults(
            epochs=_round_and_clamp(300_000 / train_count, 10, 60),
            batch_size=256 if is_large_dataset else 64,
            optimizer="adamw",
            lr=LINEAR_PROBE_LR,
            weight_decay=DEFAULT_WEIGHT_DECAY,
            augment="none",
        )

    default_optimizer = "muon" if network.prefers_muon and not isinstance(spec, QuantizeSpec) else "adamw"
    optimizer = spec.optimizer or default_optimizer
    is_transfer = _is_tiny_fine_tuning(spec, network)
    needs_high_decay = is_transfer and optimizer == "muon" and not is_large_dataset
    return TrainingDefaults(
        epochs=_choose_epochs(spec, network, train_count),
        batch_size=64 if is_large_dataset else 32,
        optimizer=optimizer,
        lr=_choose_lr(spec, network, optimizer),
        weight_decay=TINY_WEIGHT_DECAY if needs_high_decay else DEFAULT_WEIGHT_DECAY,
        augment=choose_augment(is_transfer),
    )


def _is_tiny_fine_tuning(spec: TrainingSpec, network: BaseNetwork) -> bool:
    """Return whether `spec` is a `train` or `distill` stage of a tiny network with pretrained weights.

    The update of a loaded model is not: its few epochs do not recover from strong regularization.
    """
    return isinstance(spec, TrainSpec) and network.is_tiny_pretrained and not network.is_loaded


def _choose_epochs(spec: TrainingSpec, network: BaseNetwork, train_count: int) -> int:
    if isinstance(spec, PretrainSpec):
        return DEFAULT_PRETRAIN_EPOCHS
    if isinstance(spec, QuantizeSpec):
        return _round_and_clamp(100 / math.sqrt(train_count), 1, 5)
    is_distillation = isinstance(spec, DistillSpec)
    if network.is_tiny_pretrained:
        first_run_epochs = compute_fine_tuning_epochs(network.arch, train_count)
    else:
        first_run_epochs = compute_default_epochs(train_count, network.from_scratch, is_distillation)
    if isinstance(spec, PruneSpec):
        return first_run_epochs // 3 if network.prefers_muon else first_run_epochs
    if network.is_loaded:
        return max(MIN_UPDATE_EPOCHS, first_run_epochs // UPDATE_EPOCH_DIVISOR)
    if network.is_trained and network.from_scratch:
        return compute_default_epochs(train_count, from_scratch=False, is_distillation=is_distillation)
    return first_run_epochs


def _choose_lr(spec: TrainingSpec, network: BaseNetwork, optimizer: str) -> float:
    lr = _choose_base_lr(network, optimizer)
    if isinstance(spec, TrainSpec) and network.is_trained and network.from_scratch:
        lr /= FINE_TUNING_LR_DIVISOR
    if _is_tiny_fine_tuning(spec, network) and optimizer == "muon":
        lr *= TRANSFER_LR_MULTIPLIER
    if isinstance(spec, PruneSpec) and network.prefers_muon:
        lr /= 2
    if isinstance(spec, QuantizeSpec):
        lr /= QAT_LR_DIVISOR
    return lr * SGD_LR_MULTIPLIER if optimizer == "sgd" else lr


def _choose_base_lr(network: BaseNetwork, optimizer: str) -> float:
    """Return the peak learning rate of a `train` stage, before the scaling for SGD."""
    if network.is_tiny_pretrained and optimizer == "muon":
        return TINY_MUON_LR
    architecture = find_architecture(network.arch)
    if not network.from_scratch:
        return architecture.fine_tuning_lr if architecture else DEFAULT_FINE_TUNING_LR
    lr = SCRATCH_MUON_LR if optimizer == "muon" else SCRATCH_ADAM_LR
    if architecture and architecture.is_convolutional:
        return lr
    return lr / NON_CONVOLUTIONAL_LR_DIVISOR


def _round_and_clamp(value: float, minimum: int, maximum: int) -> int:
    return min(max(round(value), minimum), maximum)
