"""Train a LeafNet2 without its stem: the layers that run at a quarter of the input size or more.

They hold under a tenth of the weights, and take half of the time of a training step.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from plantcompress.models.architectures.leafnet2 import LeafNet2

# The two dense convolutions, and the block whose expansion runs at their output size.
STEM_BLOCK_COUNT = 3


@contextmanager
def freeze_stem(network: nn.Module) -> Iterator[None]:
    """Within the context, replace the stem of `network` with a copy that has no gradient or batch norm."""
    if not isinstance(network, LeafNet2):
        raise TypeError(f"{type(network).__name__} has no stem to freeze.")
    original_blocks = list(network.encoder[:STEM_BLOCK_COUNT])
    for index, block in enumerate(original_blocks):
        network.encoder[index] = _fold_batch_norms(block).requires_grad_(False)
    try:
        yield
    finally:
        for index, block in enumerate(original_blocks):
            network.encoder[index] = block


def _fold_batch_norms(block: nn.Module) -> nn.Module:
    """Return a copy of `block` in which each batch norm is part of the convolution before it."""
    layers: list[Any] = []
    for layer in deepcopy(block).eval().children():
        if isinstance(layer, nn.BatchNorm2d):
            layers[-1] = fuse_conv_bn_eval(layers[-1], layer)
        else:
            layers.append(layer)
    return type(block)(*layers)
