"""The network that a linear probe trains: a classification head over a frozen encoder's features."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from plantcompress.data.storage import MemmapArray

MAX_STATISTICS_SAMPLE_COUNT = 4096
# This fraction of the mean standard deviation is added to each, so near-constant features are not amplified.
STD_REGULARIZATION = 0.2
MIN_STD = 1e-6


class StandardizedLinear(nn.Module):
    """A linear `head` on standardized features, so that one `lr` suits every encoder."""

    mean: Tensor
    std: Tensor

    def __init__(self, head: nn.Linear, features: MemmapArray) -> None:
        """Estimate the mean and standard deviation from `features` [image count, channels].

        The weights of `head` are rewritten for standardized features, so that the logits do not change.
        """
        super().__init__()
        image_count = len(features.array)
        stride = image_count // MAX_STATISTICS_SAMPLE_COUNT + 1
        samples = torch.from_numpy(features.take(np.arange(0, image_count, stride))).float()
        mean = samples.mean(0)
        if head.bias is None:  # A mean can only be folded into a bias.
            mean = torch.zeros_like(mean)
        std = samples.std(0)
        self.head = head
        self.register_buffer("mean", mean)
        self.register_buffer("std", (std + STD_REGULARIZATION * std.mean()).clamp(min=MIN_STD))
        with torch.no_grad():
            if head.bias is not None:
                head.bias.add_(head.weight @ self.mean)
            head.weight.mul_(self.std)

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return self.head((features - self.mean) / self.std)

    @torch.no_grad()
    def fold_standardization(self) -> None:
        """Fold the mean and standard deviation into `head`, which then takes unstandardized features."""
        self.head.weight.div_(self.std)
        if self.head.bias is not None:
            self.head.bias.sub_(self.head.weight @ self.mean)


@contextmanager
def create_probe_network(head: nn.Module, features: MemmapArray, has_new_head: bool) -> Iterator[nn.Module]:
    """Yield a network from `features` to logits. Training it within the block trains `head` in place.

    If `has_new_head`, a linear head starts from zero.
    """
    if isinstance(head, nn.Linear):
        if has_new_head:
            for parameter in head.parameters():
                nn.init.zeros_(parameter)
        network = StandardizedLinear(head, features)
        yield network
        network.fold_standardization()
    else:
        yield nn.Sequential(head, nn.Flatten())
