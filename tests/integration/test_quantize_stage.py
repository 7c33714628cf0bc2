"""The `quantize` stage, run through the CLI on a trained model."""

import json
from dataclasses import replace

import numpy as np
import pytest
from helpers import write_recipe
from safetensors.numpy import load_file

import plantcompress
from plantcompress.quantization import mixed_precision
from plantcompress.stages import context as stage_context
from plantcompress.stages import quantize as quantize_stage


@pytest.fixture
def run_quantize(run_cli, run_directory, dataset_directory, tmp_path):
    """A function that loads the shared run's teacher and quantizes it with the given recipe keys."""

    def run_with_keys(**quantize_keys):
        document = {
            "data": {"path": dataset_directory, "image_size": 32},
            "stages": [{"load": {"weights": run_directory / "models/teacher"}}, {"quantize": quantize_keys}],
        }
        recipe_file = write_recipe(tmp_path, json.dumps(document, default=str))
        return run_cli("run", recipe_file, "--out", tmp_path / "out", "--json")

    return run_with_keys


def force_failed_trials(monkeypatch, failed_trial_count):
    """Limit tuning to three plans, and give the first `failed_trial_count` trials an accuracy of 0."""
    export_and_validate = stage_context.export_and_validate
    trial_count = 0

    def export_with_zero_accuracy(model, *arguments):
        nonlocal trial_count
        exported = export_and_validate(model, *arguments)
        if not model.metadata.layer_modes:
            return exported
        trial_count += 1
        if trial_count > failed_trial_count:
            return exported
        return replace(exported, val_correct=np.zeros_like(exported.val_correct))

    monkeypatch.setattr(stage_context, "export_and_validate", export_with_zero_accuracy)
    monkeypatch.setattr(mixed_precision, "ARITHMETIC_ERROR_FRACTIONS", (1, 0.4))
    monkeypatch.setattr(mixed_precision, "WEIGHT_ERROR_FRACTIONS", (0,))


def test_qat_and_weight_only_methods_compress_the_parent_and_only_qat_trains(run_quantize, tmp_path):
    result = run_quantize(max_drop=0.15, epochs=1, views=1, sweep={"method": ["qat", "weights"]})

    parent, qat, weight_only = result.parse_json()["models"]
    assert qat["quantization"]["method"] == "qat"
    assert qat["teacher"] == "load"
    assert len(qat["history"]) == 1
    assert weight_only["quantization"]["method"] == "weights"
    assert weight_only["teacher"] is None
    assert weight_only["history"] == []
    for model in (qat, weight_only):
        assert model["size_bytes"] < 0.35 * parent["size_bytes"]
        assert model["teacher_agreement"] > 0.8
    # A later stage starts from the float network, which must have the trained weights.
    weights = load_file(tmp_path / "out/models" / qat["name"] / "model.safetensors")
    assert np.array_equal(weights["10.weight"], weights["quantization/value/10.weight"])


def test_max_size_uses_int4_only_where_required_and_an_infeasible_size_exits_1(run_quantize, tmp_path):
    sweep = [{"max_size": "40KB", "method": "qat"}, {"max_size": "10KB", "method": "auto"}]
    result = run_quantize(max_drop=0.3, epochs=1, views=1, sweep=sweep)

    _, feasible, infeasible = json.loads(result.stdout)["models"]
    assert 33_000 < feasible["size_bytes"] <= 40_000
    assert feasible["teacher_agreement"] > 0.8
    assert infeasible["size_bytes"] > 10_000
    feasible_int4_layers = feasible["quantization"]["narrow_layers"]
    assert 0 < len(feasible_int4_layers) < len(infeasible["quantization"]["narrow_layers"])
    assert result.exit_code == 1
    (failure,) = plantcompress.open_report(tmp_path / "out").failures
    assert infeasible["name"] in failure
    assert failure in result.stderr


# Each of the next three tests has its own `seed`, which keeps its patched result out of other cache entries.


def test_sensitive_layers_are_kept_in_float_until_the_drop_is_within_max_drop(
    run_quantize, tmp_path, monkeypatch
):
    force_failed_trials(monkeypatch, failed_trial_count=1)

    summary = run_quantize(max_drop=0.1, seed=1).parse_json()["models"][1]["quantization"]

    assert summary["trials"] == 2
    assert summary["held"]
    assert summary["float_layers"][0] in (tmp_path / "out/report.md").read_text("utf-8")


def test_divergence_causes_a_fallback_although_validation_accuracy_is_kept(run_quantize, monkeypatch):
    divergences = iter([0.76, 0.74])
    monkeypatch.setattr(quantize_stage, "compute_divergence", lambda *_: next(divergences))

    model = run_quantize(max_drop=0.15, seed=2).parse_json()["models"][1]

    assert model["quantization"]["trials"] == 2
    assert model["quantization"]["held"]
    assert any("76.0%" in note for note in model["notes"])


def test_run_exits_1_if_no_plan_is_within_max_drop(run_quantize, monkeypatch):
    force_failed_trials(monkeypatch, failed_trial_count=3)

    result = run_quantize(max_drop=0.1, seed=99)

    summary = json.loads(result.stdout)["models"][1]["quantization"]
    assert result.exit_code == 1
    assert summary["trials"] == 3
    assert not summary["held"]
    assert "max_drop" in result.stderr
