"""Optimizers and learning-rate schedules. Only this module turns `TrainingConfig.lr` into a step size."""

import math
from collections.abc import Set
from functools import partial
from typing import Any

import torch
from timm.optim import Muon, create_optimizer_v2, muon, param_groups_weight_decay
from torch import nn
from torch.optim import Optimizer

from plantcompress.errors import InputError
from plantcompress.recipe.config import TrainingConfig
from plantcompress.training.device import has_native_bfloat16

OPTIMIZER_ARGUMENTS: dict[str, dict[str, Any]] = {
    "muon": {"momentum": 0.9, "nesterov": True, "adjust_lr_fn": "match_rms_adamw"},
    "adamw": {"fused": True},
    "adam": {"fused": True},
    "sgd": {"momentum": 0.9},
}
# Randomly initialized layers on a trained network start further from convergence than its other layers.
NEW_LAYER_LR_SCALE = 10
# With Muon, that scale raises their rate at most to that of training from scratch.
MAX_NEW_LAYER_MUON_LR = 1.2e-2


class Float32Muon(Muon):
    """Muon with its Newton-Schulz orthogonalization in float32.

    timm always uses bfloat16 there and has no parameter for it. A CPU without native bfloat16 emulates it,
    up to 30 times slower.
    """

    def step(self, closure: Any = None) -> Any:
        orthogonalize = muon.zeropower_via_newtonschulz
        muon.zeropower_via_newtonschulz = partial(orthogonalize, dtype=torch.float32)
        try:
            return super().step(closure)
        finally:
            muon.zeropower_via_newtonschulz = orthogonalize


def create_optimizer(
    module: nn.Module, config: TrainingConfig, new_parameters: Set[nn.Parameter] = frozenset()
) -> Optimizer:
    """Create `config.optimizer` for `module`, which must already be on its device.

    Only the weight matrices of layers get weight decay: no bias, normalization scale, position embedding or
    class token does. `new_parameters` train at up to `NEW_LAYER_LR_SCALE` times `lr`.
    """
    new_layer_scale: float = NEW_LAYER_LR_SCALE
    if config.optimizer == "muon":
        new_layer_scale = max(1, min(new_layer_scale, MAX_NEW_LAYER_MUON_LR / config.lr))
    lr_scales = dict.fromkeys(new_parameters, new_layer_scale)
    groups = _create_parameter_groups(module, config.weight_decay, lr_scales)
    arguments = OPTIMIZER_ARGUMENTS[config.optimizer]
    device = next(module.parameters()).device
    if config.optimizer == "muon" and device.type == "cpu" and not has_native_bfloat16(device):
        return Float32Muon(groups, lr=config.lr, **arguments)
    return create_optimizer_v2(groups, opt=config.optimizer, lr=config.lr, **arguments)


def compute_learning_rate(config: TrainingConfig, step: float, steps_per_epoch: int) -> float:
    """Return the rate at `step`, counted from 0: a linear warmup to `lr`, then a decay towards `min_lr`."""
    total_steps = steps_per_epoch * config.epochs
    warmup_steps = config.warmup * total_steps
    warmup_factor = min(1, (step + 1) / max(warmup_steps, 1))
    decay_progress = max(0.0, step - warmup_steps) / (total_steps - warmup_steps)
    decay_factors = {
        "linear": 1 - decay_progress,
        "cosine": (1 + math.cos(math.pi * decay_progress)) / 2,
        "exponential": config.gamma ** (step // steps_per_epoch),
        "constant": 1.0,
    }
    return (config.min_lr + (config.lr - config.min_lr) * decay_factors[config.schedule]) * warmup_factor


def update_learning_rate(
    optimizer: Optimizer, config: TrainingConfig, step: float, steps_per_epoch: int
) -> None:
    """Set the rate of every parameter group for `step`."""
    learning_rate = compute_learning_rate(config, step, steps_per_epoch)
    for group in optimizer.param_groups:
        group["lr"] = learning_rate * group["lr_scale"]


def check_loss_finite(loss: float, config: TrainingConfig, name: str, epoch: int) -> None:
    """Raise `InputError` if the stage `name` diverged in `epoch`, counted from 0."""
    if not math.isfinite(loss):
        raise InputError(
            f"{name}: training diverged: the loss is not finite in epoch {epoch + 1}. "
            f"Lower `lr` from {config.lr:g}."
        )


def _create_parameter_groups(
    module: nn.Module, weight_decay: float, lr_scales: dict[nn.Parameter, float]
) -> list[dict[str, Any]]:
    """Split each of timm's weight-decay groups by learning-rate scale, which is 1 by default."""
    # timm exempts vectors. Other networks and traced graphs lack its `no_weight_decay` method.
    exempt_names = [name for name, _ in module.named_parameters() if not name.endswith("weight")]
    groups = []
    for group in param_groups_weight_decay(module, weight_decay, no_weight_decay_list=exempt_names):
        parameters_by_scale: dict[float, list[nn.Parameter]] = {}
        for parameter in group["params"]:
            parameters_by_scale.setdefault(lr_scales.get(parameter, 1), []).append(parameter)
        for lr_scale, parameters in parameters_by_scale.items():
            groups.append(group | {"params": parameters, "lr_scale": lr_scale})
    return groups
