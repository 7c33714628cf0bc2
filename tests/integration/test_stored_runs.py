"""Files written by a released version open in every later one. Add to `tests/stored`; never regenerate it."""

import numpy as np
import pytest
from helpers import REPOSITORY_ROOT, create_test_image

import plantcompress
from plantcompress.export.onnx_export import export_onnx
from plantcompress.inference.onnxruntime_session import OnnxRuntimeSession
from plantcompress.models.serialization import load_model

STORED_DIRECTORIES = sorted((REPOSITORY_ROOT / "tests/stored").glob("format-*"))

pytestmark = pytest.mark.parametrize("stored_directory", STORED_DIRECTORIES, ids=lambda path: path.name)


def test_recipe_plans_the_models_of_the_report(run_cli, stored_directory):
    plan = run_cli("run", stored_directory / "recipe.yaml", "--dry-run", "--json").parse_json()
    report = plantcompress.open_report(stored_directory)
    assert [model["name"] for model in plan["models"]] == [model.name for model in report.models]


def test_run_is_a_valid_baseline(run_cli, stored_directory):
    result = run_cli("check", stored_directory, "--baseline", stored_directory, "--model", "int8")
    assert result.exit_code == 0


def test_pruned_int8_model_is_rebuilt_with_the_same_logits(stored_directory):
    model_directory = stored_directory / "models/int8"
    images = np.stack([create_test_image(seed, size=64) for seed in range(8)])
    rebuilt_session = OnnxRuntimeSession(export_onnx(load_model(model_directory)).SerializeToString())
    expected_logits = OnnxRuntimeSession(model_directory).compute_logits(images)
    assert np.allclose(rebuilt_session.compute_logits(images), expected_logits, atol=1e-4)
