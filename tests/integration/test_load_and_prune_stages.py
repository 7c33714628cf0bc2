"""The `load` and `prune` stages, run from recipes."""

import json
import shutil

import onnx
import pytest
import torch
from helpers import write_recipe
from safetensors.torch import load_file, save_file

import plantcompress
from plantcompress.export.onnx_confidence import remove_outlier_detector
from plantcompress.models.complexity import estimate_int8_bytes
from plantcompress.models.serialization import load_model

CLASSES = ["blight", "healthy", "leaf spot", "mildew", "mosaic", "rust"]
FACTORY_SOURCE = """
from plantcompress.models.builder import create_model

def build(num_classes):
    classes = [str(index) for index in range(num_classes)]
    return create_model("leafnet", classes, image_size=32, width=0.5).network
"""


@pytest.fixture
def run_stages(run_cli, dataset_directory, tmp_path):
    """Return a function that runs a recipe of the given stages, with its output in `tmp_path / "out"`."""

    def run_recipe(*stages):
        document = {"data": {"path": dataset_directory, "image_size": 32}, "stages": stages}
        recipe_file = write_recipe(tmp_path, json.dumps(document, default=str))
        return run_cli("run", recipe_file, "--out", tmp_path / "out", "--json")

    return run_recipe


@pytest.fixture
def teacher_state_dict(run_directory):
    return load_file(run_directory / "models/teacher/model.safetensors")


@pytest.fixture
def teacher_accuracy(run_directory):
    return plantcompress.open_report(run_directory).model("teacher").accuracy


def test_classes_are_matched_by_name_and_a_wrong_order_is_rejected(
    run_stages, teacher_state_dict, teacher_accuracy, tmp_path
):
    weights_file = tmp_path / "weights.safetensors"
    reversed_head = {key: teacher_state_dict[key].flip(0) for key in ("10.weight", "10.bias")}
    save_file(teacher_state_dict | reversed_head, weights_file)
    load_values = {"arch": "leafnet", "width": 0.5, "weights": weights_file}
    error = run_stages({"load": load_values}, {"prune": {"name": "downstream"}}).get_input_error()
    assert "`classes`" in error
    assert "downstream" not in error

    reversed_load = {"load": load_values | {"classes": CLASSES[::-1]}}
    distill_values = {"arch": "leafnet", "width": 0.4, "epochs": 8, "soft_weight": 1, "feature_weight": 0}
    loaded, student = run_stages(reversed_load, {"distill": distill_values}).parse_json()["models"]
    assert loaded["accuracy"] == teacher_accuracy
    assert len(loaded["notes"]) == 1  # A checkpoint's training data is unknown and may include test images.
    assert student["accuracy"] > 0.4

    save_file(teacher_state_dict, weights_file)
    assert "`classes`" in run_stages(reversed_load).get_input_error()


def test_two_swapped_classes_are_rejected_unless_the_checkpoint_stores_its_order(
    run_stages, teacher_state_dict, teacher_accuracy, tmp_path
):
    order = [0, 1, 2, 3, 5, 4]
    state_dict = teacher_state_dict | {
        key: teacher_state_dict[key][order] for key in ("10.weight", "10.bias")
    }
    load_stage = {
        "load": {"arch": "leafnet", "width": 0.5, "weights": "last.pth", "resize": 64, "center_crop": 32}
    }
    torch.save(state_dict, tmp_path / "last.pth")
    error = run_stages(load_stage).get_input_error()
    assert '"mosaic"' in error and '"rust"' in error

    class_to_idx = {CLASSES[label].title(): index for index, label in enumerate(order)}
    torch.save({"state_dict": state_dict, "class_to_idx": class_to_idx}, tmp_path / "last.pth")
    (loaded,) = run_stages(load_stage).parse_json()["models"]
    assert loaded["accuracy"] == teacher_accuracy
    assert any("50.0%" in note for note in loaded["notes"])  # The crop fraction.


def test_model_that_lacks_a_class_is_loaded(run_stages, teacher_state_dict, teacher_accuracy, tmp_path):
    head = {key: teacher_state_dict[key][:-1] for key in ("10.weight", "10.bias")}
    save_file(teacher_state_dict | head, tmp_path / "weights.safetensors")
    values = {"arch": "leafnet", "width": 0.5, "weights": "weights.safetensors", "classes": CLASSES[:-1]}
    (loaded,) = run_stages({"load": values}).parse_json()["models"]
    assert loaded["class_recall"][-1] == 0
    assert loaded["accuracy"] > teacher_accuracy - 0.2


def test_factory_runs_only_when_the_recipe_names_it(
    run_stages, teacher_state_dict, teacher_accuracy, tmp_path
):
    (tmp_path / "network.py").write_text(FACTORY_SOURCE)
    torch.save(teacher_state_dict, tmp_path / "weights.pth")
    load_values = {
        "factory": "network.py:build",
        "weights": "weights.pth",
        "mean": [128 / 255] * 3,
        "std": [64 / 255] * 3,
    }
    prune_values = {"epochs": 0, "allow_collapse": True}
    report = run_stages({"load": load_values}, {"prune": prune_values}).parse_json()
    assert report["models"][0]["accuracy"] == teacher_accuracy

    model_directory = shutil.copytree(tmp_path / "out/models/prune", tmp_path / "copy")
    assert "`factory`" in run_stages({"load": {"weights": model_directory}}).get_input_error()


@pytest.mark.parametrize("arch", ["hf-hub:someone/model", "local-dir:/somewhere", "os.system"])
def test_model_directory_with_an_unknown_architecture_is_rejected(run_stages, run_directory, tmp_path, arch):
    model_directory = shutil.copytree(run_directory / "models/pruned", tmp_path / "copy")
    metadata_file = model_directory / "model.json"
    metadata_file.write_text(metadata_file.read_text().replace("leafnet", arch))
    assert "arch" in run_stages({"load": {"weights": model_directory}}).get_input_error()


def test_model_directory_loads_unchanged_and_is_a_valid_parent(run_stages, run_directory, tmp_path):
    result = run_stages(
        {"load": {"weights": run_directory / "models/int8"}},
        {"prune": {"max_params": 10_000, "steps": 2, "epochs": 2, "views": 1}},
        {"distill": {"from": "prune", "teacher": "load", "epochs": 1, "views": 1}},
    )
    loaded, pruned, student = result.parse_json()["models"]
    original_content = (run_directory / "models/int8/model.onnx").read_bytes()
    assert (tmp_path / "out" / loaded["file"]).read_bytes() == original_content
    assert not loaded["notes"]
    assert len(pruned["history"]) == 2
    assert student["params"] == pruned["params"] <= 10_000 < loaded["params"]


def test_int8_size_estimate_is_at_most_3_percent_above_the_file_size(run_directory):
    onnx_model = onnx.load(run_directory / "models/int8/model.onnx")
    remove_outlier_detector(onnx_model)  # A budget reserves its bytes separately.
    file_size = onnx_model.ByteSize()
    estimate = estimate_int8_bytes(load_model(run_directory / "models/pruned"))
    assert file_size <= estimate < 1.03 * file_size
