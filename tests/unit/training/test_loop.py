from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from plantcompress.training import clock
from plantcompress.training.clock import TrainingClock
from plantcompress.training.device import create_device_context
from plantcompress.training.distributed import DistributedContext
from plantcompress.training.loaders import LazyEpoch
from plantcompress.training.loop import TrainingJob, iterate_batches, run_training
from plantcompress.training.losses import TrainingTask
from plantcompress.training.validator import AccuracyValidator, NullValidator, ValidationResult

STEPS_PER_EPOCH = 5


class IndexLoader:
    """A loader of 47 samples whose batches are their indices. Each batch takes one simulated second."""

    def __init__(self, interrupted_step=None):
        self.interrupted_step = interrupted_step
        self.seconds = 0.0
        self.progress_values = []

    def __len__(self):
        return 47

    def sample_epoch(self, indices, rng):
        return LazyEpoch(self.load_samples, indices, rng)

    def load_samples(self, indices, progress, rng):
        if len(self.progress_values) == self.interrupted_step:
            raise KeyboardInterrupt
        self.seconds += 1
        self.progress_values.append(progress)
        return indices


class StepCountingTask(TrainingTask):
    """A task whose buffer `network.step_count` counts the training steps."""

    def __init__(self):
        super().__init__(nn.Linear(1, 1))
        self.network.register_buffer("step_count", torch.zeros(()))

    def forward(self, batch):
        self.network.step_count += 1
        return self.network.bias.sum()


class ScriptedValidator:
    """Returns `scores` in order, with the standard error of 100 images. Each takes `seconds` of `loader`."""

    def __init__(self, scores, loader, seconds=0):
        self.scores = iter(scores)
        self.loader = loader
        self.seconds = seconds
        validator = AccuracyValidator(load_inputs=None, labels=np.arange(100) % 2, device_context=None)
        self.compute_standard_error = validator.compute_standard_error

    def evaluate_network(self, network, distributed):
        self.loader.seconds += self.seconds
        return ValidationResult(accuracy=0.5, score=next(self.scores))


@pytest.fixture
def create_job(training_config, tmp_path, monkeypatch):
    """A function that creates a job whose clock reads the simulated time of its loader."""

    def create_simulated_job(loader, validator=None, **config_values):
        monkeypatch.setattr(clock, "time", SimpleNamespace(monotonic=lambda: loader.seconds))
        return TrainingJob(
            name="job",
            config=replace(training_config, **config_values),
            task=StepCountingTask(),
            loader=loader,
            validator=validator or NullValidator(),
            device_context=create_device_context("cpu"),
            checkpoint_file=tmp_path / "0.checkpoint",
        )

    return create_simulated_job


def test_uneven_shards_cover_every_sample_in_batches_of_one_size(create_job):
    job = create_job(IndexLoader())
    contexts = [DistributedContext(rank, world_size=3) for rank in range(3)]

    shards_by_rank = [
        iterate_batches(job, 0, TrainingClock(job.total_steps, None, context), context)
        for context in contexts
    ]

    steps = list(zip(*shards_by_rank, strict=True))
    assert len(steps) == STEPS_PER_EPOCH
    assert {index for shards in steps for indices, _ in shards for index in indices} == set(range(47))
    for shards in steps:
        assert [(len(indices), fraction) for indices, fraction in shards] == [(4, 0.4), (3, 0.3), (3, 0.3)]


def test_batch_norm_statistics_are_estimated_once_after_the_last_epoch(create_job):
    step_counts = []
    job = create_job(IndexLoader(), epochs=3)
    network = job.task.network
    network.batch_norm = nn.BatchNorm1d(1)
    network.forward = network.batch_norm.forward

    def load_inputs():
        step_counts.append(int(network.step_count))
        return [torch.tensor([[1.0], [3.0]]), torch.tensor([[5.0], [7.0]])]

    run_training(replace(job, load_batch_norm_inputs=load_inputs))

    assert step_counts == [3 * STEPS_PER_EPOCH]
    assert network.batch_norm.running_mean == 4


def test_max_seconds_compresses_the_schedule_and_stops_within_an_epoch(create_job):
    loader = IndexLoader()
    job = create_job(loader, epochs=100, max_seconds=8, schedule="linear")
    rates = []

    with register_optimizer_step_pre_hook(
        lambda optimizer, *_: rates.append(optimizer.param_groups[0]["lr"])
    ):
        history = run_training(job)

    assert len(history) == 2
    assert loader.progress_values == pytest.approx([step / 8 for step in range(8)])
    assert rates == pytest.approx([1 - step / 8 for step in range(8)])


def test_max_seconds_that_is_not_reached_leaves_the_schedule_unchanged(create_job):
    loader = IndexLoader()
    run_training(create_job(loader, epochs=2, max_seconds=1000))
    assert loader.progress_values == [step / 10 for step in range(10)]


def test_resumed_run_gets_only_the_remaining_seconds(create_job):
    with pytest.raises(KeyboardInterrupt):
        run_training(create_job(IndexLoader(interrupted_step=7), epochs=100, max_seconds=8))
    resumed_loader = IndexLoader()
    finished_loader = IndexLoader()

    run_training(create_job(resumed_loader, epochs=100, max_seconds=8))
    run_training(create_job(finished_loader, epochs=100, max_seconds=8))

    assert resumed_loader.progress_values == pytest.approx([5 / 8, 6 / 8, 7 / 8])
    assert finished_loader.progress_values == []


def test_validated_epochs_depend_on_time_only_under_max_seconds(create_job, tmp_path):
    def list_validated_epochs(max_seconds):
        (tmp_path / "0.checkpoint").unlink(missing_ok=True)
        loader = IndexLoader()
        validator = ScriptedValidator([1] * 20, loader, seconds=2.5)
        history = run_training(create_job(loader, validator, epochs=20, max_seconds=max_seconds))
        return [epoch for epoch, metrics in enumerate(history) if metrics.val_accuracy is not None]

    assert list_validated_epochs(max_seconds=None) == list(range(1, 20, 2))
    assert list_validated_epochs(max_seconds=1000) == [0, 11, 19]


def test_run_resumes_from_a_checkpoint_that_precedes_its_first_validation(create_job):
    with pytest.raises(KeyboardInterrupt):
        run_training(create_job(IndexLoader(interrupted_step=7), epochs=30))
    resumed_loader = IndexLoader()

    history = run_training(create_job(resumed_loader, epochs=30))

    assert len(history) == 30
    assert len(resumed_loader.progress_values) == 29 * STEPS_PER_EPOCH


@pytest.mark.parametrize(("scores", "expected_epoch"), [([1, 0.99], 2), ([1, 0.9], 1), ([0.8, 0.75], 2)])
def test_earlier_epoch_replaces_the_last_only_if_significantly_better(create_job, scores, expected_epoch):
    loader = IndexLoader()
    job = create_job(loader, ScriptedValidator(scores, loader), epochs=2)
    run_training(job)
    assert job.task.network.step_count == expected_epoch * STEPS_PER_EPOCH


@pytest.mark.parametrize("has_labels", [True, False])
def test_progress_shows_the_loss_and_any_val_accuracy(create_job, monkeypatch, has_labels):
    messages = []
    monkeypatch.setattr("plantcompress.training.loop.log_status", messages.append)
    loader = IndexLoader()

    (metrics,) = run_training(create_job(loader, ScriptedValidator([1], loader) if has_labels else None))

    assert f"{metrics.loss:.3f}" in messages[-1]
    assert ("50.0%" in messages[-1]) is has_labels
