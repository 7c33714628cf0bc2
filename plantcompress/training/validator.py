"""The validation score that the training loop records after each epoch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from plantcompress.data.class_balance import compute_balanced_accuracy, compute_score_weights
from plantcompress.data.storage import IndexArray
from plantcompress.training.device import DeviceContext
from plantcompress.training.distributed import DistributedContext

MAX_VALIDATION_BATCH_SIZE = 64
# The Agresti-Coull interval adds this many correct and as many incorrect samples.
PSEUDO_SAMPLE_COUNT = 2


@dataclass(frozen=True, kw_only=True)
class ValidationResult:
    """`score` selects the epoch, and higher is better. `accuracy` is reported; it is None without labels."""

    accuracy: float | None
    score: float


class Validator(Protocol):
    """Scores a network on held-out data."""

    def evaluate_network(self, network: nn.Module, distributed: DistributedContext) -> ValidationResult:
        """Return the result of `network`, which is in eval mode. Every rank must return the same value."""

    def compute_standard_error(self, score: float) -> float:
        """Return the sampling error of `score`."""


@dataclass(frozen=True, kw_only=True)
class AccuracyValidator:
    """Top-1 accuracy. `load_inputs` maps indices into `labels` to network inputs on the device.

    The score is the balanced accuracy under `balance`, a value of that recipe key.
    """

    load_inputs: Callable[[IndexArray], Tensor]
    labels: IndexArray
    device_context: DeviceContext
    balance: str = "auto"

    @torch.no_grad()
    def evaluate_network(self, network: nn.Module, distributed: DistributedContext) -> ValidationResult:
        sample_count = len(self.labels)
        batches = np.array_split(np.arange(sample_count), sample_count // MAX_VALIDATION_BATCH_SIZE + 1)
        predictions = torch.zeros(sample_count, dtype=torch.int64, device=self.device_context.device)
        for indices in batches[distributed.rank :: distributed.world_size]:
            with self.device_context.autocast():
                predictions[indices[0] : indices[-1] + 1] = network(self.load_inputs(indices)).argmax(1)
        # Each sample is predicted on one rank, and is zero on the others.
        correct = distributed.reduce_sum(predictions).cpu().numpy() == self.labels
        score = compute_balanced_accuracy(correct, self.labels, self.balance)
        return ValidationResult(accuracy=float(correct.mean()), score=score)

    def compute_standard_error(self, score: float) -> float:
        """Return the Agresti-Coull error at Kish's effective sample size. It is positive at a score of 1."""
        weights = compute_score_weights(self.labels, self.balance)
        sample_count = weights.sum() ** 2 / np.square(weights).sum()
        adjusted_count = sample_count + 2 * PSEUDO_SAMPLE_COUNT
        adjusted_score = (score * sample_count + PSEUDO_SAMPLE_COUNT) / adjusted_count
        return math.sqrt(adjusted_score * (1 - adjusted_score) / adjusted_count)


class NullValidator:
    """For a task without labels. Every epoch has the same score, so the last one is kept."""

    def evaluate_network(self, network: nn.Module, distributed: DistributedContext) -> ValidationResult:
        return ValidationResult(accuracy=None, score=0.0)

    def compute_standard_error(self, score: float) -> float:
        return 0.0
