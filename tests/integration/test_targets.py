"""Recipes with a `target`: budgets, results and files describe what is deployed."""

import json

import pytest
from helpers import write_recipe

import plantcompress
from plantcompress.cache import compute_sha256
from plantcompress.models.serialization import load_model
from plantcompress.stages.footprint import estimate_footprint
from plantcompress.targets import TARGETS


@pytest.fixture
def run_stages(run_cli, dataset_directory, tmp_path):
    """A function that runs `stages` for a target, into `tmp_path/out`."""

    def run_with_target(target_name, *stages):
        document = {
            "target": target_name,
            "data": {"path": dataset_directory, "image_size": 32},
            "stages": stages,
        }
        recipe_file = write_recipe(tmp_path, json.dumps(document, default=str))
        return run_cli("run", recipe_file, "--out", tmp_path / "out", "--json")

    return run_with_target


@pytest.mark.parametrize("target_name", ["mediapipe", "c"])
def test_budgets_and_results_describe_the_deployed_file(
    run_stages, run_cli, run_directory, dataset_directory, tmp_path, target_name
):
    target = TARGETS[target_name]
    parent_directory = run_directory / "models/pruned"
    estimate = estimate_footprint(load_model(parent_directory), target_name)
    budgets = {"max_size": estimate.size_bytes - 1000, "max_ram": estimate.ram_bytes // 2, "max_drop": 0.3}

    result = run_stages(target_name, {"load": {"weights": parent_directory}}, {"quantize": budgets})

    report = plantcompress.open_report(tmp_path / "out")
    parent, model = report.models
    model_directory = tmp_path / "out/models" / model.name
    assert result.exit_code == 1
    assert [failure.split(": ")[1] for failure in report.failures] == ["max_ram"]
    assert model.quantization.narrow_layers
    assert 0.9 * budgets["max_size"] < model.size_bytes <= budgets["max_size"]
    assert model.ram_bytes == pytest.approx(estimate.ram_bytes, rel=0.1)
    assert (parent.target_file, model.scored_in) == (None, target.runtime)
    assert model.target_sha256 == compute_sha256(tmp_path / "out" / model.target_file)
    assert model.sha256 == compute_sha256(tmp_path / "out" / model.file)

    arguments = ["--data", dataset_directory, "--json"]
    conversion = run_cli(
        "export", model_directory, "--to", target_name, "--out", tmp_path / "files", *arguments
    )
    (measured,) = run_cli("measure", tmp_path / "out", "--runtime", target.runtime, *arguments).parse_json()[
        "models"
    ]
    for field in ("size_bytes", "ram_bytes", "accuracy"):
        assert conversion.parse_json()[field] == measured[field] == getattr(model, field)
    for file_name in target.file_names:
        assert (tmp_path / "files" / file_name).read_bytes() == (model_directory / file_name).read_bytes()

    # A later run owns the target's files, and removes them if it has no such model.
    assert run_stages("onnxruntime", {"load": {"weights": parent_directory}}).exit_code == 0
    assert not model_directory.exists()


@pytest.mark.parametrize(
    ("target_name", "arch", "method", "expected_cause"),
    [
        ("c", "mobilenetv3_small_050", "auto", "hardswish"),
        ("litert", "test_efficientnet", "ptq", "silu"),
        ("litert", "leafnet", "weights", "method"),
    ],
)
def test_unsupported_network_is_refused_before_training(
    run_stages, monkeypatch, target_name, arch, method, expected_cause
):
    monkeypatch.delattr("plantcompress.pipeline.executor.execute_stage")

    result = run_stages(
        target_name, {"train": {"arch": arch, "pretrained": False}}, {"quantize": {"method": method}}
    )

    assert expected_cause in result.get_input_error()
