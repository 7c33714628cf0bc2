"""Resolved stage configurations: what a stage, the cache key, the cost model and the saved recipe read.

A `*Spec` (`recipe/schema.py`) is what users type, and its null values mean "choose for me".
`resolve_config` converts it to a `*Config`, in which every such choice has been made.
A field that is still optional here is absent, not automatic. Field names equal the recipe keys.
"""

from dataclasses import dataclass, fields, is_dataclass
from typing import Any

RgbValues = tuple[float, float, float]


@dataclass(frozen=True, kw_only=True)
class DistillationConfig:
    """The teacher's part of the loss. `views` is the number of cached augmentations of each image."""

    temperature: float
    soft_weight: float
    divergence: str
    feature_weight: float
    views: int


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """One run of the training loop. `distillation` is None for a stage that takes no teacher."""

    epochs: int
    max_seconds: float | None = None
    batch_size: int
    optimizer: str
    lr: float
    min_lr: float
    schedule: str
    warmup: float
    gamma: float
    weight_decay: float
    augment: str
    label_smoothing: float
    balance: str
    seed: int
    device: str
    precision: str
    distillation: DistillationConfig | None


@dataclass(frozen=True, kw_only=True)
class StageConfig:
    """What every stage has. `seed` initializes new weights; `device` is where torch scoring runs."""

    image_size: int
    scoring: str
    seed: int
    device: str

    def get_training_config(self) -> TrainingConfig | None:
        """Return the stage's training run, or None if the stage does not train."""
        return None


@dataclass(frozen=True, kw_only=True)
class LoadConfig(StageConfig):
    """The `load` stage. Null `classes`, `mean` and `std` are read from the weights or the architecture."""

    arch: str | None
    width: float | None
    weights: str | None
    factory: str | None
    classes: list[str] | str | None
    mean: RgbValues | None
    std: RgbValues | None
    resize: int | None
    center_crop: int | None


@dataclass(frozen=True, kw_only=True)
class NetworkConfig(StageConfig):
    """A stage that trains a whole network. `arch` and `pretrained` are None when a parent gives it."""

    arch: str | None
    width: float | None
    weights: str | None
    pretrained: bool | None
    training: TrainingConfig

    def get_training_config(self) -> TrainingConfig:
        return self.training


@dataclass(frozen=True, kw_only=True)
class PretrainConfig(NetworkConfig):
    """The `pretrain` stage. `training` is the label-free run, and `probe` then trains the head."""

    views: int
    probe: TrainingConfig


@dataclass(frozen=True, kw_only=True)
class TrainConfig(NetworkConfig):
    """The `train` and `distill` stages."""

    freeze: str


@dataclass(frozen=True, kw_only=True)
class PruneConfig(StageConfig):
    """The `prune` stage. It has either `ratio` or at least one budget. Size and RAM are in bytes."""

    target: str
    ratio: float | None
    max_gflops: float | None
    max_params: int | None
    max_size: int | None
    max_ram: int | None
    max_drop: float | None
    importance: str
    scope: str
    steps: int
    round_to: int | None
    training: TrainingConfig

    def get_training_config(self) -> TrainingConfig:
        return self.training


@dataclass(frozen=True, kw_only=True)
class QuantizeConfig(StageConfig):
    """The `quantize` stage. `qat` is None unless `method` trains. Size and RAM are in bytes."""

    target: str
    method: str
    max_drop: float
    max_size: int | None
    max_ram: int | None
    balance: str
    qat: TrainingConfig | None

    def get_training_config(self) -> TrainingConfig | None:
        return self.qat


def flatten_config(config: Any) -> dict[str, Any]:
    """Return the values of `config` and of the configs nested in it, by recipe key.

    Nulls are omitted. Of two values for one key, the first is kept.
    """
    values: dict[str, Any] = {}
    for field in fields(config):
        value = getattr(config, field.name)
        if is_dataclass(value):
            values = flatten_config(value) | values
        elif value is not None:
            values[field.name] = value
    return values
