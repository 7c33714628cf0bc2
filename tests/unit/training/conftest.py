import pytest

from plantcompress.recipe.config import TrainingConfig


@pytest.fixture
def training_config() -> TrainingConfig:
    """One epoch of SGD at a constant rate on the CPU. Tests change it with `dataclasses.replace`."""
    return TrainingConfig(
        epochs=1,
        batch_size=10,
        optimizer="sgd",
        lr=1.0,
        min_lr=0.0,
        schedule="constant",
        warmup=0.0,
        gamma=0.9,
        weight_decay=0.05,
        augment="none",
        label_smoothing=0.0,
        balance="none",
        seed=3,
        device="cpu",
        precision="float32",
        distillation=None,
    )
