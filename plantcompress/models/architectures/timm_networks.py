"""Builders for timm architectures and for the foundation models that load into them."""

from typing import Any

import timm
from torch import nn

from plantcompress.models.checkpoints import load_weights
from plantcompress.models.head import replace_head
from plantcompress.models.registry import BuildConfig


def build_timm_network(config: BuildConfig) -> nn.Module:
    """Build the timm architecture that has the entry's name."""
    timm_name = config.entry.name
    network = _create_timm_model(timm_name, config, **get_pretrained_arguments(config))
    # timm keeps the pretrained head whenever the class count matches, even for different classes.
    if config.pretrained and config.class_count == timm.get_pretrained_cfg_value(timm_name, "num_classes"):
        replace_head(network, config.class_count, config.image_size)
    return network


def build_foundation_network(config: BuildConfig) -> nn.Module:
    """Build a foundation model's timm network and, if `pretrained`, load its publisher's checkpoint."""
    weights = config.entry.foundation_weights
    if weights is None:
        raise ValueError(f'The registry entry "{config.entry.name}" has no foundation_weights.')
    network = _create_timm_model(weights.timm_name, config, **weights.timm_arguments)
    if config.hub_file is not None:
        load_weights(network, config.hub_file.path, new_head=network.pretrained_cfg["classifier"])
    return network


def get_pretrained_arguments(config: BuildConfig) -> dict[str, Any]:
    """Return the arguments with which `timm.create_model` reads `config.hub_file` from the hub cache."""
    overlay = None if config.hub_file is None else {"hf_hub_id": config.hub_file.source}
    return {"pretrained": config.pretrained, "pretrained_cfg_overlay": overlay}


def _create_timm_model(timm_name: str, config: BuildConfig, **arguments: Any) -> Any:
    """Call `timm.create_model`, passing the image size to architectures that fix it at construction."""
    pretrained_config = timm.get_pretrained_cfg(timm_name)
    if pretrained_config is not None and pretrained_config.fixed_input_size:
        arguments["img_size"] = config.image_size
    return timm.create_model(timm_name, num_classes=config.class_count, **arguments)
