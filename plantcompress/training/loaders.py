"""What the training loop reads: batches, epochs, loaders, and a loader of cached features."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor

from plantcompress.data.storage import IndexArray, MemmapArray
from plantcompress.training.device import DeviceContext
from plantcompress.training.teacher_outputs import TeacherTargets, TeacherTargetTable


@dataclass(frozen=True)
class Batch:
    """The inputs and targets of one step, on the device."""

    inputs: Tensor
    labels: Tensor
    """Class indices of the last `len(labels)` inputs. Any inputs before those are unlabeled."""
    teacher_targets: TeacherTargets | None = None
    """The teacher's outputs for the first inputs."""
    mixed_fraction: Tensor | None = None
    """With CutMix or mixup, the fraction of each input that comes from the previous one, as a scalar."""


class Epoch(Protocol):
    """The batches of one epoch."""

    def load_batch(self, step: int, progress: float) -> object:
        """Return the batch of the epoch's `step`. `progress` is the completed fraction of all steps."""


class EpochLoader(Protocol):
    """A dataset that the training loop reads by sample index."""

    def __len__(self) -> int:
        """Return the number of samples in an epoch."""

    def sample_epoch(self, indices: IndexArray, rng: np.random.Generator) -> Epoch:
        """Return the epoch whose batches have the samples at `indices` [step, batch]."""


@dataclass(frozen=True)
class LazyEpoch:
    """An epoch that draws its random values in each step, by calling `load_samples` on `indices[step]`."""

    load_samples: Callable[[IndexArray, float, np.random.Generator], object]
    indices: IndexArray
    rng: np.random.Generator

    def load_batch(self, step: int, progress: float) -> object:
        return self.load_samples(self.indices[step], progress, self.rng)


@dataclass(frozen=True, kw_only=True)
class FeatureBatchLoader:
    """Loads cached features. `features` has one array for each view, in the order of the teacher's views."""

    features: list[MemmapArray]
    labels: IndexArray
    device_context: DeviceContext
    target_table: TeacherTargetTable | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def sample_epoch(self, indices: IndexArray, rng: np.random.Generator) -> LazyEpoch:
        return LazyEpoch(self.load_samples, indices, rng)

    def load_samples(self, indices: IndexArray, progress: float, rng: np.random.Generator) -> Batch:
        view_index = int(rng.integers(len(self.features)))
        teacher_targets = None
        if self.target_table is not None:
            row_indices = view_index * len(self) + indices
            teacher_targets = self.target_table.take(row_indices, row_indices)
        return Batch(
            inputs=self.device_context.move_tensor(self.features[view_index].take(indices)).float(),
            labels=self.device_context.move_tensor(self.labels[indices]),
            teacher_targets=teacher_targets,
        )
