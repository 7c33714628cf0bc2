"""neural-compressor's `autotune` over the precision plans of a small traced model."""

import logging

import pytest
import torch
from torch import nn

from plantcompress.models.builder import create_model
from plantcompress.quantization.mixed_precision import MixedPrecisionPlanner
from plantcompress.quantization.tuner import tune_precision

# "0.weight" is a prefix of the second name and, as a regular expression, also matches the third.
LAYER_NAMES = ("0.weight", "0.weight_projection.weight", "0_weight.weight")
PLANS = [
    dict(zip(LAYER_NAMES, precisions, strict=True))
    for precisions in [
        ("int8", "int8", "weights"),
        ("weights", "int8", "weights"),
        ("float", "weights", "weights"),
        ("int8", "float", "float"),
    ]
]


class NestedConvolution(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 4, kernel_size=3)
        self.weight_projection = nn.Conv2d(4, 4, kernel_size=1)

    def forward(self, images):
        return self.weight_projection(super().forward(images))


@pytest.fixture(scope="module")
def planner():
    torch.manual_seed(0)
    network = nn.Sequential(NestedConvolution(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    network.add_module("0_weight", nn.Linear(4, 2))
    model = create_model("leafnet", ["a", "b"], image_size=16).update(network)
    return MixedPrecisionPlanner(model, "ptq", [torch.randn(4, 3, 16, 16)])


def run_tuner(planner, plans, drops, max_drop):
    """Tune with accuracy drop `drops[index]` for `plans[index]`. Return the best plan and the models."""
    evaluated_models = []

    def measure_accuracy_drop(model):
        evaluated_models.append(model)
        return drops[plans.index(model.metadata.layer_modes)]

    best_plan = tune_precision(planner.graph, plans, planner.quantize_model, measure_accuracy_drop, max_drop)
    return best_plan, evaluated_models


@pytest.mark.parametrize(
    ("drops", "max_drop", "expected_index", "expected_trial_count"),
    [
        ([0.01, 0.0], 0.01, 0, 1),
        ([0.3, 0.02, 0.005, 0.0], 0.01, 2, 3),
        ([0.3, 0.05, 0.05, 0.2], 0.01, 1, 4),
        ([0.1, 0.0, -0.1], 0.0, 1, 2),
        ([1.0], 0.0, 0, 1),
    ],
)
def test_tuner_selects_the_first_plan_within_max_drop_or_else_the_best(
    planner, drops, max_drop, expected_index, expected_trial_count
):
    best_plan, evaluated_models = run_tuner(planner, PLANS[: len(drops)], drops, max_drop)
    assert best_plan == PLANS[expected_index]
    assert [model.metadata.layer_modes for model in evaluated_models] == PLANS[:expected_trial_count]


def test_tuner_quantizes_each_layer_at_its_own_precision_and_preserves_the_float_graph(planner):
    float_weights = {name: planner.graph.get_parameter(name).clone() for name in LAYER_NAMES}
    plan = dict(zip(LAYER_NAMES, ("int8", "float", "weights"), strict=True))

    _, (model,) = run_tuner(planner, [plan], drops=[0.0], max_drop=0.0)

    state = model.quantization_state
    assert "value/0.weight_projection.weight" not in state
    for name, expected_quant_max in [("0.weight", 64), ("0_weight.weight", 127)]:
        float_maxima = float_weights[name].flatten(1).abs().amax(1)
        assert torch.allclose(state[f"scale/{name}"], float_maxima / expected_quant_max)
        assert not torch.equal(state[f"value/{name}"], float_weights[name])
    for name, weight in float_weights.items():
        assert torch.equal(planner.graph.get_parameter(name), weight)


def test_tuner_emits_no_log_records_and_restores_the_log_level(planner, monkeypatch):
    records = []
    handler = logging.Handler()
    handler.emit = records.append
    tuner_logger = logging.getLogger("neural_compressor")
    monkeypatch.setattr(tuner_logger, "handlers", [handler])
    monkeypatch.setattr(logging.getLogger("plantcompress"), "isEnabledFor", lambda level: False)
    initial_level = tuner_logger.level

    run_tuner(planner, PLANS[:1], drops=[0.0], max_drop=0.0)

    assert records == []
    assert tuner_logger.level == initial_level
