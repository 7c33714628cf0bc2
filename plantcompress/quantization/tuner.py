"""Accuracy-aware tuning with neural-compressor's `autotune`.

Each precision plan becomes a config with one local config per layer. For each config, `autotune` copies the
traced model, resolves the config of every layer, applies the algorithm registered here, evaluates the result
and decides whether to stop.
"""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from neural_compressor.common.base_config import BaseConfig, register_config
from neural_compressor.torch.quantization import TuningConfig, autotune
from neural_compressor.torch.utils import register_algo
from torch import fx

from plantcompress.formats.model_metadata import LayerPrecision
from plantcompress.models.model import Model
from plantcompress.quantization.graph import PrecisionPlan, find_layers
from plantcompress.quantization.state import load_quantized_parameters

ALGORITHM_NAME = "plantcompress_mixed_precision"
# The key in `fx.GraphModule.meta` under which the algorithm stores its result.
QUANTIZED_MODEL_KEY = "quantized_model"
# Allows for float rounding when an accuracy drop equals its limit.
ACCURACY_EPSILON = 1e-9

QuantizeFunction = Callable[[fx.GraphModule, PrecisionPlan], Model]


@register_config(framework_name="torch", algo_name=ALGORITHM_NAME)
class MixedPrecisionConfig(BaseConfig):
    """The precision of one layer or, through its local configs, of every layer of a model."""

    name = ALGORITHM_NAME
    params_list = ["precision"]  # noqa: RUF012 - BaseConfig declares a mutable class attribute.

    def __init__(self, precision: LayerPrecision = "float", white_list: Any = "*") -> None:
        super().__init__(white_list=white_list)
        self.precision = precision
        self._post_init()

    @classmethod
    def from_plan(cls, plan: PrecisionPlan) -> MixedPrecisionConfig:
        """Return a config with one local config for each layer of `plan`."""
        config = cls()
        for layer_name, precision in plan.items():
            # neural-compressor treats the name as a regular expression, and matches it as a prefix.
            config.set_local(re.escape(layer_name) + "$", cls(precision))
        return config

    @staticmethod
    def get_model_info(model: fx.GraphModule) -> list[tuple[str, str]]:
        """Return the name and the operator of each quantizable layer."""
        return [(name, str(layer.node.target)) for name, layer in find_layers(model).items()]

    @classmethod
    def register_supported_configs(cls) -> None:
        """Do nothing: every layer supports every precision."""

    @classmethod
    def get_config_set_for_tuning(cls) -> MixedPrecisionConfig:
        """Return the default config. `BaseConfig` requires this; the tuned configs depend on the model."""
        return cls()


@register_algo(ALGORITHM_NAME)
def apply_mixed_precision(
    graph: fx.GraphModule,
    configs_mapping: dict[tuple[str, str], MixedPrecisionConfig],
    run_fn: QuantizeFunction,
    **_: Any,
) -> fx.GraphModule:
    """Quantize the weights of `graph` in place, each layer at the precision of its config."""
    plan = {layer_name: config.precision for (layer_name, _operator), config in configs_mapping.items()}
    quantized_model = run_fn(graph, plan)
    load_quantized_parameters(graph, quantized_model)
    graph.meta[QUANTIZED_MODEL_KEY] = quantized_model
    return graph


def tune_precision(
    graph: fx.GraphModule,
    plans: list[PrecisionPlan],
    quantize_graph: QuantizeFunction,
    measure_loss: Callable[[Model], float],
    max_drop: float,
) -> PrecisionPlan:
    """Return the first of `plans` whose loss is at most `max_drop`, or else the one with the least.

    `plans` must be distinct, and are evaluated in order, once each. `quantize_graph` receives a copy of the
    float `graph` and a plan. A loss is an absolute accuracy drop, or a value on that scale.
    """

    def evaluate_graph(candidate: fx.GraphModule) -> float:
        # `tolerable_loss` is relative to the float model's score. Offsetting accuracy so that this score is 1
        # makes the tolerance absolute, and prevents a division by zero.
        quantized_model = candidate.meta.get(QUANTIZED_MODEL_KEY)
        if quantized_model is None:
            return 1.0
        return 1 - measure_loss(quantized_model)

    tuning_config = TuningConfig(
        config_set=[MixedPrecisionConfig.from_plan(plan) for plan in plans],
        tolerable_loss=max_drop + ACCURACY_EPSILON,
        max_trials=len(plans),
    )
    with _limit_tuner_logging():
        best_graph = autotune(graph, tuning_config, eval_fn=evaluate_graph, run_fn=quantize_graph)
    return best_graph.meta[QUANTIZED_MODEL_KEY].metadata.layer_modes


@contextmanager
def _limit_tuner_logging() -> Iterator[None]:
    """Hide neural-compressor's INFO records, unless the "plantcompress" logger is at DEBUG level.

    It installs a stderr handler on import, and logs several lines for every layer of every trial.
    """
    tuner_logger = logging.getLogger("neural_compressor")
    previous_level = tuner_logger.level
    if not logging.getLogger("plantcompress").isEnabledFor(logging.DEBUG):
        tuner_logger.setLevel(max(previous_level, logging.WARNING))
    try:
        yield
    finally:
        tuner_logger.setLevel(previous_level)
