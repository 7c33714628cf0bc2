"""The built-in recipes, and the distillation studies that they reproduce."""

from collections import Counter

import pytest
from helpers import write_recipe

import plantcompress
from plantcompress.models.builder import create_model
from plantcompress.recipe.paths import list_builtin_recipes
from plantcompress.reporting.study import STUDY_HEADINGS, build_study_rows


@pytest.mark.parametrize("name", list_builtin_recipes())
def test_builtin_recipe_can_be_printed_and_planned(run_cli, tmp_path, name):
    assert name in run_cli("recipes").stdout
    file = write_recipe(tmp_path, run_cli("recipes", name).stdout)
    assert run_cli("run", file, "--dry-run", "--json").parse_json()["models"]


@pytest.mark.parametrize("name", ["plantnet-grid", "plant-disease-grid"])
def test_grid_has_3_teachers_8_controls_and_24_distilled_students(run_cli, name):
    plan = run_cli("run", name, "--dry-run", "--json").parse_json()
    counts = Counter((model["stage"], model["teacher"] is not None) for model in plan["models"])
    assert counts == {("train", False): 3, ("distill", False): 8, ("distill", True): 24}
    assert plan["estimate"]["photos_counted"] is False
    assert plan["estimate"]["disk_bytes"] > 20e9


def test_dry_run_applies_set_and_only(run_cli, recipe_file):
    options = ["--set", "student.control=false", "--only", "student", "--dry-run", "--json"]
    plan = run_cli("run", recipe_file, *options).parse_json()
    assert [model["name"] for model in plan["models"]] == ["teacher", "student"]
    assert plan["estimate"]["photos"] == 480


def test_diseasedcnn_has_its_published_parameter_count():
    network = create_model("diseasedcnn", [str(index) for index in range(38)], 224).network
    parameter_count = sum(parameter.numel() for parameter in network.parameters())
    assert round(parameter_count / 1e6, 2) == 34.15


def test_sweep_is_reported_as_a_study_and_encodes_the_teacher_once(
    dataset_directory, tmp_path, isolated_cache
):
    text = f"""
    data: {{path: {dataset_directory}, image_size: 24}}
    defaults: {{epochs: 1, width: 0.1, augment: plant-monitoring, views: 2, divergence: reverse}}
    stages:
      - train: {{name: teacher, arch: leafnet, freeze: encoder, augment: none, scoring: torch}}
      - distill: {{name: student, control: true, sweep: {{arch: [leafnet, deepcnn]}}}}
    """
    report = plantcompress.run(write_recipe(tmp_path, text), out=tmp_path / "run")
    rows = [
        (model.split()[0], strategy, teacher.split()[0])
        for model, _, strategy, teacher, *_ in build_study_rows(report)
    ]
    assert rows == [
        ("leafnet", "linear probe", "-"),
        ("leafnet", "fine-tune", "-"),
        ("leafnet", "distill", "leafnet"),
        ("deepcnn", "fine-tune", "-"),
        ("deepcnn", "distill", "leafnet"),
    ]
    markdown = (tmp_path / "run/report.md").read_text("utf-8")
    assert " | ".join(STUDY_HEADINGS) in markdown
    assert (tmp_path / "run/tsne.png").is_file()

    teacher, student, *_ = report.models
    assert teacher.scored_in.startswith("torch")
    assert teacher.scored_in in markdown
    assert student.scored_in == "onnxruntime"
    # The features and logits of two training views, and the features of the validation split.
    assert len(list(isolated_cache.glob("*-outputs-*"))) == 5
