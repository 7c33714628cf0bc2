import math
from dataclasses import replace

import pytest
import torch
from timm.models import VisionTransformer
from timm.optim import muon
from torch import nn
from torch.overrides import TorchFunctionMode

from plantcompress.training.losses import TrainingTask
from plantcompress.training.optim import (
    NEW_LAYER_LR_SCALE,
    compute_learning_rate,
    create_optimizer,
    update_learning_rate,
)


class DtypeRecorder(TorchFunctionMode):
    """Records the dtype of every tensor that a torch function returns."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.dtypes.add(result.dtype)
        return result


@pytest.mark.parametrize(
    ("schedule", "expected_factors"),
    [
        ("linear", [1, 0.75, 0.5, 0.25]),
        ("cosine", [1, (2 + math.sqrt(2)) / 4, 0.5, (2 - math.sqrt(2)) / 4]),
        ("exponential", [1, 0.9**2, 0.9**5, 0.9**7]),
        ("constant", [1, 1, 1, 1]),
    ],
)
def test_schedule_decays_from_lr_towards_min_lr(training_config, schedule, expected_factors):
    config = replace(training_config, epochs=10, lr=1, min_lr=0.1, schedule=schedule)
    rates = [compute_learning_rate(config, step, steps_per_epoch=10) for step in (0, 25, 50, 75)]
    assert rates == pytest.approx([0.1 + 0.9 * factor for factor in expected_factors])


def test_warmup_rises_linearly_before_the_decay_starts(training_config):
    config = replace(training_config, schedule="linear", warmup=0.2)
    rates = [compute_learning_rate(config, step, steps_per_epoch=100) for step in (0, 9, 19, 20, 60)]
    assert rates == pytest.approx([0.05, 0.5, 1, 1, 0.5])


def test_biases_have_no_weight_decay_and_new_layers_have_a_higher_rate(training_config):
    config = replace(training_config, lr=0.5, schedule="linear")
    network = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    optimizer = create_optimizer(network, config, new_parameters=set(network[1].parameters()))

    update_learning_rate(optimizer, config, step=50, steps_per_epoch=100)

    names = {parameter: name for name, parameter in network.named_parameters()}
    hyperparameters = {
        names[parameter]: (group["lr"], group["weight_decay"])
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    assert hyperparameters == {
        "0.weight": (0.25, 0.05),
        "0.bias": (0.25, 0),
        "1.weight": (0.25 * NEW_LAYER_LR_SCALE, 0.05),
        "1.bias": (0.25 * NEW_LAYER_LR_SCALE, 0),
    }


@pytest.mark.parametrize(("lr", "expected_lr"), [(3e-4, 3e-3), (8e-3, 1.2e-2), (2e-2, 2e-2)])
def test_muon_raises_the_rate_of_new_layers_only_up_to_a_limit(training_config, lr, expected_lr):
    config = replace(training_config, optimizer="muon", lr=lr)
    layer = nn.Linear(2, 2, bias=False)
    optimizer = create_optimizer(layer, config, new_parameters={layer.weight})

    update_learning_rate(optimizer, config, step=0, steps_per_epoch=1)

    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([expected_lr])


@pytest.mark.parametrize("is_native", [True, False])
def test_muon_orthogonalizes_in_float32_unless_bfloat16_is_native(training_config, monkeypatch, is_native):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": is_native})
    torch.manual_seed(0)
    layer = nn.Linear(32, 16, bias=False)
    nn.init.zeros_(layer.weight)
    layer.weight.grad = torch.randn(16, 32) * torch.logspace(-1, 0, 16)[:, None]
    optimizer = create_optimizer(layer, replace(training_config, optimizer="muon"))
    timm_orthogonalize = muon.zeropower_via_newtonschulz

    with DtypeRecorder() as recorder:
        optimizer.step()

    assert (torch.bfloat16 in recorder.dtypes) is is_native
    assert torch.linalg.cond(layer.weight) < 2  # That of the gradient is above 10.
    assert muon.zeropower_via_newtonschulz is timm_orthogonalize


def test_position_embeddings_and_class_tokens_have_no_weight_decay(training_config):
    network = VisionTransformer(img_size=16, patch_size=8, embed_dim=8, depth=1, num_heads=1, num_classes=2)

    optimizer = create_optimizer(TrainingTask(network), training_config)

    decays = {
        parameter: group["weight_decay"] for group in optimizer.param_groups for parameter in group["params"]
    }
    assert decays[network.pos_embed] == decays[network.cls_token] == 0
    assert decays[network.head.weight] == training_config.weight_decay
