"""The builder for `torchvision:NAME` architectures."""

import sys
from contextlib import redirect_stdout
from typing import Any

import torchvision
from torch import nn

from plantcompress.models.head import replace_head
from plantcompress.models.registry import (
    AUXILIARY_HEAD_NAMES,
    INCEPTION_NAMES,
    TORCHVISION_PREFIX,
    BuildConfig,
)


def build_torchvision_network(config: BuildConfig) -> nn.Module:
    """Build a torchvision classifier; if `pretrained`, with its default weights and a new head."""
    name = config.entry.name.removeprefix(TORCHVISION_PREFIX)
    if config.pretrained:
        with redirect_stdout(sys.stderr):  # torch.hub prints its download message to stdout.
            network = torchvision.models.get_model(name, weights="DEFAULT", progress=False)
    else:
        arguments = {"num_classes": config.class_count}
        if name.startswith("vit_"):
            arguments["image_size"] = config.image_size
        if name in INCEPTION_NAMES:
            arguments["init_weights"] = False
        network = torchvision.models.get_model(name, **arguments)
    if name in INCEPTION_NAMES:
        _simplify_inception(network)
    if config.pretrained:
        replace_head(network, config.class_count, config.image_size)
    return network


def _simplify_inception(network: Any) -> None:
    """Remove the auxiliary heads, and the input transform that the entry's normalization replaces."""
    network.transform_input = False
    network.aux_logits = False
    for name in AUXILIARY_HEAD_NAMES:
        if hasattr(network, name):
            setattr(network, name, None)
