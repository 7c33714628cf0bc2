"""Train the outlier detector: a small classifier of training images against outliers, on frozen features."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from plantcompress.formats.calibration import OutlierDetector, get_detector_shape
from plantcompress.inference.session import OUTLIER_THRESHOLD, FloatArray

STEP_COUNT = 300
LEARNING_RATE = 0.01
WEIGHT_DECAY = 0.01
SAMPLES_PER_GROUP = 96
# Inliers with this much Gaussian noise, in standard deviations, are virtual outliers. They make the score
# grow in every direction away from the training features, not only towards the given outliers.
NOISE_RANGE = (0.25, 1.25)
NOISE_VECTOR_COUNT = 2048
INITIAL_WEIGHT_NORM = 0.3
INITIAL_BOUNDARY = 3.0
MIN_STANDARD_DEVIATION = 1e-6
# Weight decay shrinks an unused unit towards zero. Its scale is bounded so that its bias fits in int32.
MIN_SCALE_RATIO = 0.01


@dataclass(frozen=True)
class OutlierGroup:
    """The features (N, feature count) of one kind of outlier."""

    features: FloatArray
    weight: float = 1
    """The group's weight in the loss, whatever N. The virtual outliers have weight 1."""
    margin: float = 0
    """How far beyond the decision boundary the loss pushes the group, in logits."""


@dataclass(frozen=True)
class TrainedDetector:
    """Float units on raw features. At a sum of `boundary`, inliers and outliers are equally likely."""

    weight: FloatArray
    """Shape (units, inputs)."""
    bias: FloatArray
    boundary: float

    def quantize(self, threshold: float = OUTLIER_THRESHOLD) -> OutlierDetector:
        """Return the int8 detector whose score is `OUTLIER_THRESHOLD` where the sum is `threshold`."""
        unit_maxima = np.abs(self.weight).max(axis=1)
        scale = unit_maxima.clip(MIN_SCALE_RATIO * unit_maxima.max()) / np.iinfo(np.int8).max
        int8_weight = np.round(self.weight / scale[:, None]).astype(np.int8)
        factor = np.float32(OUTLIER_THRESHOLD / threshold)
        return OutlierDetector.from_arrays(int8_weight, scale * factor, self.bias * factor)


def train_outlier_detector(inliers: FloatArray, outlier_groups: list[OutlierGroup]) -> TrainedDetector:
    """Train a detector of `outlier_groups` against the features `inliers`, of shape (N, feature count)."""
    unit_count, input_count = get_detector_shape(inliers.shape[1])
    mean = inliers[:, :input_count].mean(axis=0)
    deviation = inliers[:, :input_count].std(axis=0)
    # Adding the mean deviation keeps a nearly constant feature from dominating the int8 weights.
    deviation = deviation + max(float(deviation.mean()), MIN_STANDARD_DEVIATION)

    def standardize_features(features: FloatArray) -> FloatArray:
        return np.asarray((features[:, :input_count] - mean) / deviation)

    groups = [replace(group, features=standardize_features(group.features)) for group in outlier_groups]
    weight, bias, boundary = _optimize_units(standardize_features(inliers), groups, unit_count)
    raw_weight = weight / deviation
    return TrainedDetector(weight=raw_weight, bias=bias - raw_weight @ mean, boundary=boundary)


@torch.enable_grad()
def _optimize_units(
    inliers: FloatArray, outlier_groups: list[OutlierGroup], unit_count: int
) -> tuple[FloatArray, FloatArray, float]:
    """Minimize the logistic loss on standardized features. Return the weight, the bias and the boundary."""
    generator = torch.Generator().manual_seed(0)

    def sample_rows(rows: FloatArray | Tensor) -> Tensor:
        return torch.as_tensor(rows)[torch.randint(len(rows), (SAMPLES_PER_GROUP,), generator=generator)]

    input_count = inliers.shape[1]
    noise = torch.randn(NOISE_VECTOR_COUNT, input_count, generator=generator)
    noise *= torch.empty(len(noise), 1).uniform_(*NOISE_RANGE, generator=generator)
    weight = torch.randn(unit_count, input_count, generator=generator)
    weight *= INITIAL_WEIGHT_NORM / input_count**0.5
    bias = torch.zeros(unit_count)
    boundary = torch.tensor(INITIAL_BOUNDARY)
    parameter_groups: list[dict[str, Any]] = [
        {"params": [weight.requires_grad_()], "weight_decay": WEIGHT_DECAY},
        {"params": [bias.requires_grad_(), boundary.requires_grad_()]},
    ]
    optimizer = torch.optim.Adam(parameter_groups, lr=LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=STEP_COUNT)
    group_weights = torch.tensor([1.0, *(group.weight for group in outlier_groups)])
    margins = torch.tensor([0.0, *(group.margin for group in outlier_groups)])[:, None]
    for _ in range(STEP_COUNT):
        virtual_outliers = sample_rows(inliers) + sample_rows(noise)
        outliers = [sample_rows(group.features) for group in outlier_groups]
        batch = torch.stack([sample_rows(inliers), virtual_outliers, *outliers])
        logits = functional.linear(batch, weight, bias).relu().sum(dim=2) - boundary
        group_losses = functional.softplus(margins - logits[1:]).mean(dim=1)
        loss = functional.softplus(logits[0]).mean() + group_losses @ group_weights / group_weights.sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return weight.detach().numpy(), bias.detach().numpy(), boundary.item()
