"""Run one training step under torchrun, first in rank 0 alone and then on all ranks, and save the gradients.

The only argument is the output directory. `test_distributed.py` compares the files.
The ranks then train under `max_seconds`, with clocks that run at different speeds.
"""

import os
import sys
from dataclasses import replace
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from plantcompress.recipe.config import TrainingConfig
from plantcompress.training import clock
from plantcompress.training.device import create_device_context
from plantcompress.training.distributed import join_process_group
from plantcompress.training.loaders import Batch, LazyEpoch
from plantcompress.training.loop import TrainingJob, run_training
from plantcompress.training.losses import ClassificationTask
from plantcompress.training.validator import AccuracyValidator

SAMPLE_COUNT = 7  # Two ranks get unequal shards, of 4 and 3 samples.
CONFIG = TrainingConfig(
    epochs=1,
    batch_size=SAMPLE_COUNT,
    optimizer="sgd",
    lr=0.1,
    min_lr=0,
    schedule="constant",
    warmup=0,
    gamma=1,
    weight_decay=0,
    augment="none",
    label_smoothing=0.1,
    balance="none",
    seed=0,
    device="cpu",
    precision="float32",
    distillation=None,
)


class TensorLoader:
    """Loads fixed random samples, and records the size of the last batch."""

    def __init__(self):
        self.inputs = torch.randn(SAMPLE_COUNT, 5)
        self.labels = torch.arange(SAMPLE_COUNT) % 3
        self.last_batch_size = 0

    def __len__(self):
        return SAMPLE_COUNT

    def sample_epoch(self, indices, rng):
        return LazyEpoch(self.load_samples, indices, rng)

    def load_samples(self, indices, progress, rng):
        self.last_batch_size = len(indices)
        return Batch(self.inputs[indices], self.labels[indices])


def create_job(config, output_file):
    """Return the same job on every call."""
    torch.manual_seed(0)
    # There is no batch normalization, because its statistics would differ between shards.
    network = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))
    loader = TensorLoader()
    device_context = create_device_context(CONFIG.device, CONFIG.precision)
    validator = AccuracyValidator(
        load_inputs=lambda indices: loader.inputs[indices],
        labels=loader.labels.numpy(),
        device_context=device_context,
    )
    return TrainingJob(
        name=output_file.stem,
        config=config,
        task=ClassificationTask(network, CONFIG.label_smoothing),
        loader=loader,
        validator=validator,
        device_context=device_context,
        checkpoint_file=output_file.with_suffix(".checkpoint"),
    )


def record_training_step(output_file):
    """Save the gradients of the step, its loss, and the number of samples that this rank loaded."""
    job = create_job(CONFIG, output_file)
    tensors = {}

    def record_gradients(*_):
        for name, parameter in job.task.network.named_parameters():
            tensors[name] = parameter.grad.clone()

    with register_optimizer_step_pre_hook(record_gradients):
        (metrics,) = run_training(job)
    tensors["loss"] = torch.tensor(metrics.loss)
    tensors["val_accuracy"] = torch.tensor(metrics.val_accuracy)
    tensors["shard_size"] = torch.tensor(job.loader.last_batch_size)
    save_file(tensors, output_file)


def record_timed_epoch_count(output_file):
    history = run_training(create_job(replace(CONFIG, epochs=1000, max_seconds=20), output_file))
    output_file.write_text(str(len(history)))


if __name__ == "__main__":
    # Each reading advances this rank's clock: by 1 second on rank 0, and by 10 on rank 1.
    clock.time = SimpleNamespace(monotonic=count(step=1 + 9 * int(os.environ["RANK"])).__next__)
    output_directory = Path(sys.argv[1])
    if os.environ["RANK"] == "0":
        record_training_step(output_directory / "one-rank.safetensors")
        record_timed_epoch_count(output_directory / "timed-one-rank.txt")
    with join_process_group():
        record_training_step(output_directory / "all-ranks.safetensors")
        record_timed_epoch_count(output_directory / "timed-all-ranks.txt")
