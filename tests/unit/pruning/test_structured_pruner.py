"""Structured pruning of small networks with random weights."""

from functools import partial

import numpy as np
import pytest
import timm
import torch
from helpers import create_test_image
from torch import nn

from plantcompress.models.builder import create_model
from plantcompress.models.complexity import estimate_int8_bytes
from plantcompress.models.model import count_parameters
from plantcompress.pruning.pruner import StructuredPruner
from plantcompress.recipe.config import PruneConfig

CLASSES = list("abcde")
IMAGE_SIZE = 32
IMAGES = np.stack([create_test_image(seed, IMAGE_SIZE) for seed in range(32)])


@pytest.fixture(autouse=True)
def single_block_vits(monkeypatch):
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, depth=1, embed_dim=128, num_heads=4))


def create_random_model(arch):
    """Create a model whose logits depend on the image and on every layer, like those of a trained model."""
    torch.manual_seed(0)
    model = create_model(arch, CLASSES, IMAGE_SIZE)
    with torch.no_grad():
        for parameter in model.network.parameters():
            if parameter.dim() == 1:
                parameter += 0.2 * torch.rand_like(parameter)
            else:
                parameter += 0.02 * torch.randn_like(parameter)
        # With momentum 1, one forward pass sets the batch normalization statistics.
        for module in model.network.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = 1.0
        model.network.train()(model.normalize_images(IMAGES))
    model.network.eval()
    return model


def create_pruner(model, importance="taylor", scope="layer", max_size=None, round_to=None):
    config = PruneConfig(
        target="onnxruntime",
        max_ram=None,
        max_drop=None,
        image_size=IMAGE_SIZE,
        scoring="auto",
        seed=0,
        device="cpu",
        ratio=None,
        max_gflops=None,
        max_params=None,
        max_size=max_size,
        importance=importance,
        scope=scope,
        steps=1,
        round_to=round_to,
        training=None,  # The pruner does not train.
    )
    labels = torch.arange(len(IMAGES)) % len(CLASSES)
    return StructuredPruner(model, config, [(model.normalize_images(IMAGES), labels)])


def compute_logits(model):
    with torch.no_grad():
        return model.network(model.normalize_images(IMAGES))


def prune_one_group(pruner, group_name, ratio):
    """Prune only `group_name`, by giving every other group a base width that `ratio` cannot reduce."""
    widths = pruner.get_widths()
    base_widths = {name: 2 * width for name, width in widths.items()}
    base_widths[group_name] = widths[group_name]
    return pruner.prune_to_ratio(ratio, base_widths)


def list_channel_counts(model):
    return [module.out_channels for module in model.network.modules() if isinstance(module, nn.Conv2d)]


def test_taylor_importance_removes_the_channels_that_do_not_affect_the_logits():
    model = create_random_model("leafnet")
    with torch.no_grad():
        model.network[-1].weight[:, 16:64] = 0
    pruned_model = prune_one_group(create_pruner(model), "7.0", ratio=0.25)
    assert pruned_model.network[-1].in_features == 144
    assert pruned_model.network[-1].weight.all()
    assert torch.allclose(compute_logits(pruned_model), compute_logits(model), atol=1e-4)


def test_magnitude_importance_removes_the_channels_with_the_smallest_weights():
    model = create_random_model("leafnet")
    convolution, batch_norm, _ = model.network[7]
    with torch.no_grad():
        convolution.weight[16:64] *= 0.1
        batch_norm.weight[16:64] *= 0.1
    pruned_model = prune_one_group(create_pruner(model, importance="magnitude"), "7.0", ratio=0.25)
    expected_weight = torch.cat([convolution.weight[:16], convolution.weight[64:]])
    assert torch.equal(pruned_model.network[7][0].weight, expected_weight)


@pytest.mark.parametrize("arch", ["vit_small_patch16_224", "vit_small_patch16_dinov3"])
def test_pruning_removes_the_attention_head_that_does_not_affect_the_logits(arch):
    model = create_random_model(arch)
    with torch.no_grad():
        model.network.blocks[0].attn.proj.weight[:, 32:64] = 0
    pruned_model = prune_one_group(create_pruner(model), "blocks.0.attn", ratio=0.25)
    assert pruned_model.network.blocks[0].attn.num_heads == 3
    assert count_parameters(pruned_model) < count_parameters(model)
    assert torch.allclose(compute_logits(pruned_model), compute_logits(model), atol=1e-4)


@pytest.mark.parametrize(("round_to", "expected_multiple"), [(None, 8), (5, 5)])
def test_channel_counts_are_rounded(round_to, expected_multiple):
    model = create_random_model("leafnet")
    pruned_model = create_pruner(model, round_to=round_to).prune_to_ratio(0.37)
    assert count_parameters(pruned_model) < count_parameters(model)
    assert all(count % expected_multiple == 0 for count in list_channel_counts(pruned_model))


def test_budget_is_met_without_excess_pruning():
    pruner = create_pruner(create_random_model("leafnet"))
    assert 40_000 < count_parameters(pruner.prune_to_budget(count_parameters, 60_000)) <= 60_000


@pytest.mark.parametrize("scope", ["layer", "global"])
@pytest.mark.parametrize("budget", [45_000, 67_000, 85_000])
def test_pretrained_leafnet2_uses_most_of_a_size_budget(scope, budget):
    model = create_model("leafnet2-s", CLASSES, IMAGE_SIZE, pretrained=True)
    pruner = create_pruner(model, scope=scope, max_size=budget)
    size = estimate_int8_bytes(pruner.prune_to_budget(estimate_int8_bytes, budget))
    assert 0.95 * budget < size <= budget


def test_global_pruning_to_a_size_keeps_the_narrow_early_layers():
    torch.manual_seed(0)
    model = create_model("leafnet", CLASSES, IMAGE_SIZE)
    pruner = create_pruner(model, importance="magnitude", scope="global", max_size=90_000)
    pruned_model = pruner.prune_to_budget(estimate_int8_bytes, 90_000)
    assert estimate_int8_bytes(pruned_model) <= 90_000
    assert list_channel_counts(pruned_model)[:2] == [16, 32]
