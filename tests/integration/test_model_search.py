"""The `search` command."""

import json

import pytest
from helpers import read_directory_files

import plantcompress
from plantcompress.model_search.strategy import ModelSearch

SMALL_DATA = ["--set", "data.image_size=32", "--time", "1s"]


def test_best_model_meets_the_budget_and_its_recipe_reproduces_it(
    run_cli, run_directory, dataset_directory, tmp_path
):
    output_directory = tmp_path / "search"
    options = ["--from", run_directory / "models/teacher", "--max-size", "40KB", *SMALL_DATA, "--json"]
    report = run_cli("search", "--data", dataset_directory, "--out", output_directory, *options).parse_json()
    models = {model["name"]: model for model in report["models"]}
    assert models["student"]["teacher"] == "yours"
    best = report["models"][-1]
    assert best["name"] == "best"
    assert (output_directory / best["file"]).stat().st_size <= 40_000
    assert best["accuracy"] > models["yours"]["accuracy"] - 0.15
    assert any(best["arch"] in note for note in best["notes"])

    plantcompress.run(output_directory / "recipe.yaml", out=tmp_path / "rerun")
    assert read_directory_files(output_directory / "models") == read_directory_files(
        tmp_path / "rerun/models"
    )


def test_infeasible_budget_exits_1_with_the_smallest_model(run_cli, dataset_directory, tmp_path):
    options = ["--max-size", "1KB", *SMALL_DATA, "--json"]
    result = run_cli("search", "--data", dataset_directory, "--out", tmp_path, *options)
    assert result.exit_code == 1
    assert "max_size" in result.stderr
    report = json.loads(result.stdout)
    assert report["check"]["max_size"] == 1000
    assert 1000 < report["models"][-1]["size_bytes"] < 16_000


def test_interrupted_search_publishes_its_first_model(dataset_directory, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(ModelSearch, "train_and_quantize", interrupt)
    with pytest.raises(KeyboardInterrupt):
        plantcompress.search(
            dataset_directory, seconds=1, out=tmp_path, overrides={"data.image_size": 32}, max_size="40KB"
        )
    assert plantcompress.open_report(tmp_path).model("first").size_bytes <= 40_000


def test_stage_keys_cannot_be_set(run_cli, dataset_directory, tmp_path):
    result = run_cli("search", "--data", dataset_directory, "--out", tmp_path, "--set", "train.epochs=1")
    assert "train.epochs" in result.get_input_error()
