"""The training loop. It is independent of the loss, the kind of input and the validation metric."""

import math
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import update_bn

from plantcompress.console import log_status, track_progress
from plantcompress.formats.report import EpochMetrics
from plantcompress.recipe.config import TrainingConfig
from plantcompress.training.checkpoint import TrainingState, load_checkpoint, save_checkpoint
from plantcompress.training.clock import TrainingClock
from plantcompress.training.device import DeviceContext
from plantcompress.training.distributed import DistributedContext, get_distributed_context, run_on_all_ranks
from plantcompress.training.loaders import EpochLoader
from plantcompress.training.losses import TrainingTask
from plantcompress.training.optim import check_loss_finite, create_optimizer, update_learning_rate
from plantcompress.training.validator import Validator

MIN_SAMPLES_PER_RANK = 2  # Batch normalization needs more than one.
# Reading the loss synchronizes the device and the ranks, so it is not checked in every step.
STEPS_PER_DIVERGENCE_CHECK = 50
# The last epoch has completed the schedule, so an earlier one replaces it only if significantly better.
BEST_EPOCH_STANDARD_ERRORS = 2
# Validating after every epoch would take an eighth of the training time.
MAX_VALIDATION_COUNT = 10


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    """Everything that one run of the loop needs. It is pickled for the other ranks."""

    name: str
    config: TrainingConfig
    task: TrainingTask
    loader: EpochLoader
    validator: Validator
    device_context: DeviceContext
    checkpoint_file: Path
    new_parameters: Set[nn.Parameter] = frozenset()
    """Parameters of randomly initialized layers on a trained network, which get a higher learning rate."""
    load_batch_norm_inputs: Callable[[], Iterable[Tensor]] | None = None
    """If set, the last epoch ends by estimating the batch normalization statistics on these batches."""

    @property
    def steps_per_epoch(self) -> int:
        return max(1, round(len(self.loader) / self.config.batch_size))

    @property
    def samples_per_step(self) -> int:
        return math.ceil(len(self.loader) / self.steps_per_epoch)

    @property
    def total_steps(self) -> int:
        return self.steps_per_epoch * self.config.epochs


def run_training(job: TrainingJob) -> list[EpochMetrics]:
    """Train `job.task.network` in place, resuming from any checkpoint, and return each epoch's metrics.

    All ranks take part unless the batches are too small to shard. The network ends on the CPU, in eval mode.
    """
    if job.samples_per_step >= MIN_SAMPLES_PER_RANK * get_distributed_context().world_size:
        return run_on_all_ranks(partial(_train_on_rank, job))
    return _train_on_rank(job, DistributedContext())


def iterate_batches(
    job: TrainingJob, epoch: int, clock: TrainingClock, distributed: DistributedContext
) -> Iterator[tuple[object, float]]:
    """Yield this rank's shard of each batch of `epoch`, and the fraction of the batch that it holds.

    All batches have one size, so the last ones are completed with samples from the start of the epoch.
    All randomness depends only on the seed, the epoch and the rank, so without `max_seconds` a resumed run is
    bit-identical.
    """
    seed = job.config.seed
    shuffled_indices = np.random.default_rng([seed, epoch]).permutation(len(job.loader))
    rng = np.random.default_rng([seed, epoch, 1 + distributed.rank])
    torch.manual_seed(int(rng.integers(2**32)))
    batch_indices = np.resize(shuffled_indices, (job.steps_per_epoch, job.samples_per_step))
    shard_indices = batch_indices[:, distributed.rank :: distributed.world_size]
    batches = job.loader.sample_epoch(shard_indices, rng)
    for step in range(job.steps_per_epoch):
        progress = clock.get_schedule_step(epoch * job.steps_per_epoch + step) / job.total_steps
        yield batches.load_batch(step, progress), shard_indices.shape[1] / job.samples_per_step


def _train_on_rank(job: TrainingJob, distributed: DistributedContext) -> list[EpochMetrics]:
    job.device_context.move_module(job.task)
    with job.device_context.enable_reproducible_kernels():
        return _TrainingRun(job, distributed).train_epochs()


class _TrainingRun:
    """The loop on one rank. `job.task` must already be on its device."""

    def __init__(self, job: TrainingJob, distributed: DistributedContext) -> None:
        self.job = job
        self.distributed = distributed
        optimizer = create_optimizer(job.task, job.config, job.new_parameters)
        self.state = TrainingState(module=job.task, optimizer=optimizer)
        load_checkpoint(self.state, job.checkpoint_file)
        self.task: nn.Module = job.task
        if distributed.world_size > 1:
            self.task = DistributedDataParallel(job.task, find_unused_parameters=True)
        self.clock = TrainingClock(
            job.total_steps, job.config.max_seconds, distributed, elapsed_seconds=self.state.elapsed_seconds
        )
        self.completed_steps = int(
            self.clock.get_schedule_step(len(self.state.history) * job.steps_per_epoch)
        )
        self.running_loss: float | None = None
        self.val_accuracy: float | None = None
        self.validation_seconds = 0.0
        self.checkpoint_seconds = 0.0

    @property
    def is_finished(self) -> bool:
        return len(self.state.history) == self.job.config.epochs or self.clock.is_expired

    def train_epochs(self) -> list[EpochMetrics]:
        """Run the remaining epochs, leave the selected weights in the network, and return the history."""
        job = self.job
        state = self.state
        if state.history and self.distributed.is_primary:
            log_status(f"{job.name}: resuming after epoch {len(state.history)}.")
        with track_progress(
            job.name,
            job.total_steps,
            completed=self.completed_steps,
            hidden=not self.distributed.is_primary,
            get_detail=self._format_metrics,
        ) as advance:
            while not self.is_finished:
                loss = self._train_epoch(len(state.history), advance)
                state.history.append(EpochMetrics(loss=loss, val_accuracy=None))
                self._finish_epoch()
        if self.distributed.is_primary and self.running_loss is not None:
            log_status(f"{job.name}: epoch {len(state.history)}, {self._format_metrics()}.")

        margin = BEST_EPOCH_STANDARD_ERRORS * job.validator.compute_standard_error(max(state.scores))
        if max(state.scores) - state.scores[-1] > margin:
            job.task.network.load_state_dict(state.best_weights)
        job.task.network.cpu().eval()
        return state.history

    def _train_epoch(self, epoch: int, advance: Callable[[int], None]) -> float:
        """Run `epoch` to its end or until the clock expires, and return its mean loss."""
        job = self.job
        job.task.train()
        loss_sum = torch.zeros((), device=job.device_context.device)
        batches = job.device_context.prefetch(iterate_batches(job, epoch, self.clock, self.distributed))
        with closing(batches):
            for index, (batch, shard_fraction) in enumerate(batches):
                schedule_step = self.clock.get_schedule_step(epoch * job.steps_per_epoch + index)
                loss_sum += self._train_step(batch, shard_fraction, schedule_step)
                self.clock.update()
                is_last_step = index + 1 == job.steps_per_epoch or self.clock.is_expired
                if is_last_step or index % STEPS_PER_DIVERGENCE_CHECK == 0:
                    mean_loss = self.distributed.reduce_sum(loss_sum).item() / (index + 1)
                    check_loss_finite(mean_loss, job.config, job.name, epoch)
                    self.running_loss = mean_loss
                advance(int(schedule_step) + 1 - self.completed_steps)
                self.completed_steps = int(schedule_step) + 1
                if is_last_step:
                    break
        return mean_loss

    def _train_step(self, batch: object, shard_fraction: float, schedule_step: float) -> Tensor:
        """Take one optimizer step, and return this rank's part of the batch's loss."""
        optimizer = self.state.optimizer
        update_learning_rate(optimizer, self.job.config, schedule_step, self.job.steps_per_epoch)
        with self.job.device_context.enable_training_kernels():
            loss = shard_fraction * self.task(batch)
        # DistributedDataParallel averages gradients over ranks; the weighted losses need their sum.
        (loss * self.distributed.world_size).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    def _finish_epoch(self) -> None:
        """Validate and save a checkpoint. Either may be skipped to save time, except after the last epoch."""
        is_last_epoch = self.is_finished
        if is_last_epoch and self.job.load_batch_norm_inputs is not None:
            update_bn(self.job.load_batch_norm_inputs(), self.job.task.network)
        if is_last_epoch or self._is_validation_due():
            self._validate_network()
            self.validation_seconds += self.clock.update()

        should_save = is_last_epoch or self.clock.can_afford_overhead(self.checkpoint_seconds)
        if should_save and self.distributed.is_primary:
            self.state.elapsed_seconds = self.clock.elapsed_seconds
            save_checkpoint(self.state, self.job.checkpoint_file)
        self.checkpoint_seconds += self.clock.update()

    def _is_validation_due(self) -> bool:
        """Validation selects the final weights, so without `max_seconds` this must not depend on time."""
        config = self.job.config
        if config.max_seconds is not None:
            return self.clock.can_afford_overhead(self.validation_seconds)
        interval = math.ceil(config.epochs / MAX_VALIDATION_COUNT)
        return len(self.state.history) % interval == 0

    def _validate_network(self) -> None:
        """Record the result of the latest epoch, with the buffers of rank 0 on every rank."""
        state = self.state
        network = self.job.task.network.eval()
        self.distributed.broadcast_tensors(network.buffers())
        result = self.job.validator.evaluate_network(network, self.distributed)
        state.scores.append(result.score)
        if result.score == max(state.scores):
            state.best_weights = {key: tensor.clone() for key, tensor in network.state_dict().items()}
        state.history[-1].val_accuracy = result.accuracy
        self.val_accuracy = result.accuracy

    def _format_metrics(self) -> str:
        parts = []
        if self.running_loss is not None:
            parts.append(f"loss {self.running_loss:.3f}")
        if self.val_accuracy is not None:
            parts.append(f"val accuracy {self.val_accuracy:.1%}")
        return ", ".join(parts)
