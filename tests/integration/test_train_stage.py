"""The `train` and `distill` stages."""

import json

import pytest
import torch
from helpers import write_recipe, write_test_images
from safetensors.torch import load_file, save_file

import plantcompress
from plantcompress.training import feature_cache


@pytest.fixture
def run_stages(run_cli, dataset_directory, tmp_path):
    """A function that runs its arguments as the stages of a recipe, into `tmp_path / "out"`."""

    def run_recipe(*stages):
        document = {"data": {"path": dataset_directory, "image_size": 32}, "stages": stages}
        recipe_file = write_recipe(tmp_path, json.dumps(document, default=str))
        return run_cli("run", recipe_file, "--out", tmp_path / "out", "--json")

    return run_recipe


@pytest.fixture
def teacher_weights_file(run_directory):
    return run_directory / "models/teacher/model.safetensors"


def test_linear_probe_trains_only_the_head_and_its_students_reuse_its_features(
    run_stages, teacher_weights_file, tmp_path, isolated_cache, monkeypatch
):
    encoded_batch_sizes = []
    apply_augmentation = feature_cache.apply_augmentation

    def record_batch_size(images, *arguments):
        encoded_batch_sizes.append(len(images))
        return apply_augmentation(images, *arguments)

    monkeypatch.setattr(feature_cache, "apply_augmentation", record_batch_size)
    probe = {"arch": "leafnet", "width": 0.5, "weights": teacher_weights_file, "freeze": "encoder"}
    students = {"arch": "leafnet", "width": 0.25, "epochs": 1, "views": 1}
    students["sweep"] = {"image_size": [32, 48]}  # Below and above the teacher's size.

    report = run_stages({"train": probe | {"image_size": 36}}, {"distill": students}).parse_json()

    image_counts = report["data"]["counts"]
    assert sum(encoded_batch_sizes) == sum(image_counts["train"]) + sum(image_counts["val"])
    assert report["models"][0]["accuracy"] > 0.5
    initial_weights = load_file(teacher_weights_file)
    trained_weights = load_file(tmp_path / "out/models/train/model.safetensors")
    changed_keys = {
        key
        for key, tensor in initial_weights.items()
        if tensor.dim() > 0 and not torch.equal(tensor, trained_weights[key])
    }
    assert changed_keys == {"10.weight", "10.bias"}


def test_non_finite_encoder_outputs_are_an_input_error(run_stages, teacher_weights_file, tmp_path):
    weights = load_file(teacher_weights_file)
    weights["0.0.weight"] *= torch.nan
    save_file(weights, tmp_path / "nan.safetensors")
    probe = {"arch": "leafnet", "width": 0.5, "weights": "nan.safetensors", "freeze": "encoder"}

    error = run_stages({"train": probe}).get_input_error()

    assert "`mean`" in error  # The error of a diverged loss would name `lr` instead.


def test_unlabeled_images_change_the_student_but_not_its_teacher(run_directory, recipe_file, tmp_path):
    write_test_images(tmp_path / "unlabeled", ["."], count=12)
    overrides = {"data.unlabeled": str(tmp_path / "unlabeled"), "student.control": False}

    report = plantcompress.run(recipe_file, out=tmp_path / "out", overrides=overrides, only="student")

    labeled_only_report = plantcompress.open_report(run_directory)
    assert report.data.unlabeled == 12
    assert report.model("teacher").sha256 == labeled_only_report.model("teacher").sha256
    assert report.model("student").sha256 != labeled_only_report.model("student").sha256
