"""Convert a stage's spec to its config, in which every automatic value has been chosen."""

from dataclasses import fields
from typing import Any

from plantcompress.errors import InputError
from plantcompress.pipeline.base_network import BaseNetwork, resolve_base_network
from plantcompress.pipeline.defaults import (
    DEFAULT_FEATURE_WEIGHT,
    DEFAULT_PRUNE_RATIO,
    choose_freeze,
    choose_training_defaults,
    choose_view_count,
)
from plantcompress.pipeline.graph import Node
from plantcompress.recipe.config import DistillationConfig, StageConfig, TrainingConfig
from plantcompress.recipe.schema import (
    DistillSpec,
    NetworkSpec,
    PretrainSpec,
    PruneSpec,
    QuantizeSpec,
    RecipeSpec,
    TeacherSpec,
    TrainingSpec,
    TrainSpec,
)
from plantcompress.recipe.stage_table import STAGES


def resolve_config(node: Node, recipe_spec: RecipeSpec, train_count: int) -> StageConfig:
    """Return the config of `node` for a training split of `train_count` images.

    A field that nothing here resolves gets the value of the spec's key of the same name.
    """
    spec = node.spec
    network = resolve_base_network(node, recipe_spec)
    values: dict[str, Any] = {"seed": 0, "device": "auto"}  # `load` has neither key.
    values |= dict(spec)
    values["image_size"] = network.image_size
    values["target"] = recipe_spec.target

    if isinstance(spec, TrainingSpec):
        training = _resolve_training_config(spec, network, recipe_spec, train_count)
        values["training"] = training
        values["seed"] = training.seed
    if isinstance(spec, NetworkSpec):
        pretrained = _get_or_default(spec.pretrained, not network.from_scratch)
        values["arch"] = None if spec.parent else network.arch
        values["pretrained"] = None if spec.parent else pretrained

    match spec:
        case PretrainSpec():
            probe_spec = TrainSpec(freeze="encoder", seed=spec.seed, device=spec.device, balance=spec.balance)
            values["probe"] = _resolve_training_config(probe_spec, network, recipe_spec, train_count)
        case TrainSpec():
            values["freeze"] = _resolve_freeze(node, spec, network, train_count)
        case PruneSpec():
            values["ratio"] = None if spec.has_budget else _get_or_default(spec.ratio, DEFAULT_PRUNE_RATIO)
            # Only these budgets depend on the target. Without them, all targets share the cached model.
            values["target"] = recipe_spec.target if spec.max_size or spec.max_ram else "onnxruntime"
        case QuantizeSpec():
            values["qat"] = values["training"] if spec.method == "qat" else None

    config_type = STAGES[node.kind].config
    return config_type(**{field.name: values[field.name] for field in fields(config_type)})


def _resolve_freeze(node: Node, spec: TrainSpec, network: BaseNetwork, train_count: int) -> str:
    if spec.freeze == "stem" and not network.is_tiny:
        raise InputError(
            f"{node.definition.values.get_location('freeze')}: `freeze: stem` requires a `leafnet2` "
            f'network, but "{node.name}" is "{network.arch}". Set `freeze` to none or encoder.'
        )
    return spec.freeze or choose_freeze(spec, network, train_count)


def _resolve_training_config(
    spec: TrainingSpec, network: BaseNetwork, recipe_spec: RecipeSpec, train_count: int
) -> TrainingConfig:
    defaults = choose_training_defaults(spec, network, train_count)
    augment = _get_or_default(spec.augment, defaults.augment)
    distillation = None
    if isinstance(spec, TeacherSpec):
        distillation = _resolve_distillation_config(spec, augment, train_count)
    return TrainingConfig(
        epochs=_get_or_default(spec.epochs, defaults.epochs),
        max_seconds=spec.max_seconds,
        batch_size=_get_or_default(spec.batch_size, defaults.batch_size),
        optimizer=_get_or_default(spec.optimizer, defaults.optimizer),
        lr=_get_or_default(spec.lr, defaults.lr),
        min_lr=spec.min_lr,
        schedule=spec.schedule,
        warmup=spec.warmup,
        gamma=spec.gamma,
        weight_decay=_get_or_default(spec.weight_decay, defaults.weight_decay),
        augment=augment,
        label_smoothing=spec.label_smoothing,
        balance=spec.balance,
        seed=_get_or_default(spec.seed, recipe_spec.seed),
        device=spec.device,
        precision=spec.precision,
        distillation=distillation,
    )


def _resolve_distillation_config(spec: TeacherSpec, augment: str, train_count: int) -> DistillationConfig:
    default_feature_weight = DEFAULT_FEATURE_WEIGHT if isinstance(spec, DistillSpec) else 0.0
    return DistillationConfig(
        temperature=spec.temperature,
        soft_weight=spec.soft_weight,
        divergence=spec.divergence,
        feature_weight=_get_or_default(spec.feature_weight, default_feature_weight),
        views=_get_or_default(spec.views, choose_view_count(augment, train_count)),
    )


def _get_or_default[T](value: T | None, default: T) -> T:
    return default if value is None else value
