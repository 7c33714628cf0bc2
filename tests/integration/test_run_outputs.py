"""The files and metrics of a complete run, and what a rerun rebuilds."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import read_directory_files
from PIL import Image
from ruamel.yaml import YAML
from sklearn import metrics

import plantcompress
from plantcompress.data.dataset_loading import open_dataset
from plantcompress.pipeline import executor
from plantcompress.recipe.schema import DataSpec

IMAGE_SIZE = 32
MEASURED_MODEL_NAMES = ["teacher", "pruned", "int8"]


@pytest.fixture
def executed_stages(run_directory, monkeypatch):
    """The names of the nodes that miss the cache during the test, after `run_directory` has filled it."""
    names = []
    execute_stage = executor.execute_stage

    def record_and_execute(node, *arguments, **keywords):
        names.append(node.name)
        execute_stage(node, *arguments, **keywords)

    monkeypatch.setattr(executor, "execute_stage", record_and_execute)
    return names


def compute_labels_and_logits(onnx_file, dataset, split):
    """Run `onnx_file` on a split with only Pillow and ONNX Runtime."""
    session = onnxruntime.InferenceSession(onnx_file)
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    paths = [Path(dataset.image_index.paths[index]) for index in dataset.split_indices[split]]
    images = [Image.open(path).resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BILINEAR) for path in paths]
    (logits,) = session.run(["logits"], {"image": np.stack(images)})
    return [classes.index(path.parent.name) for path in paths], logits


def count_macs_and_parameters(onnx_file):
    """Count the Conv and Gemm nodes of a sequential network, in which each stride divides the image size.

    Only the nodes that compute `logits` are counted, and not the outlier detector.
    """
    graph = onnx.utils.Extractor(onnx.load(onnx_file)).extract_model(["image"], ["logits"]).graph
    weight_shapes = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    feature_map_size = IMAGE_SIZE
    mac_count = 0
    parameter_count = 0
    for node in graph.node:
        if node.op_type in ("Conv", "Gemm"):
            shape = weight_shapes[node.input[1]]
            strides = {attribute.name: attribute.ints for attribute in node.attribute}.get("strides", [1])
            feature_map_size //= strides[0]
            position_count = feature_map_size**2 if node.op_type == "Conv" else 1
            mac_count += np.prod(shape) * position_count
            parameter_count += np.prod(shape) + shape[0]
        elif node.input[0] in weight_shapes:
            weight_shapes[node.output[0]] = weight_shapes[node.input[0]]
    return mac_count, parameter_count


def test_each_stage_shrinks_the_model_and_keeps_it_accurate(run_directory):
    report = plantcompress.open_report(run_directory)
    assert [(model.name, model.stage, model.parent, model.teacher) for model in report.models] == [
        ("teacher", "train", None, None),
        ("student", "distill", None, "teacher"),
        ("student--control", "distill", None, None),
        ("pruned", "prune", "student", "teacher"),
        ("int8", "quantize", "pruned", None),
    ]
    sizes = [report.model(name).size_bytes for name in ("teacher", "student", "pruned", "int8")]
    assert sizes == sorted(set(sizes), reverse=True)
    assert min(model.accuracy for model in report.models) > 0.45
    metadata = json.loads((run_directory / "models/int8/model.json").read_text())
    assert [entry.split(":")[0] for entry in metadata["lineage"]] == ["student", "pruned", "int8"]


@pytest.mark.parametrize("name", MEASURED_MODEL_NAMES)
def test_reported_accuracy_matches_the_written_file(run_directory, dataset_directory, name):
    model = plantcompress.open_report(run_directory).model(name)
    dataset = open_dataset(DataSpec(path=str(dataset_directory)), IMAGE_SIZE)

    labels, logits = compute_labels_and_logits(run_directory / model.file, dataset, "val")
    assert model.val_accuracy == metrics.accuracy_score(labels, logits.argmax(1))

    labels, logits = compute_labels_and_logits(run_directory / model.file, dataset, "test")
    predicted = logits.argmax(1)
    assert model.accuracy == metrics.accuracy_score(labels, predicted)
    assert model.macro_f1 == pytest.approx(metrics.f1_score(labels, predicted, average="macro"))
    assert model.macro_recall == pytest.approx(metrics.recall_score(labels, predicted, average="macro"))
    assert model.worst_class_recall == metrics.recall_score(labels, predicted, average=None).min()
    assert model.top5_accuracy == metrics.top_k_accuracy_score(labels, logits, k=5)


@pytest.mark.parametrize("name", MEASURED_MODEL_NAMES)
def test_reported_cost_matches_the_written_file(run_directory, name):
    model = plantcompress.open_report(run_directory).model(name)
    mac_count, parameter_count = count_macs_and_parameters(run_directory / model.file)
    assert model.size_bytes == (run_directory / model.file).stat().st_size
    assert model.macs == mac_count
    assert model.params == parameter_count
    assert model.gflops == 2 * mac_count / 1e9


def test_onnx_files_are_self_contained_and_contain_no_source_paths(run_directory):
    files = list(run_directory.glob("models/*/model.onnx"))
    assert len(files) == 5
    images = np.random.default_rng(0).integers(0, 256, (7, IMAGE_SIZE, IMAGE_SIZE, 3), dtype=np.uint8)
    for file in files:
        file_names = {path.name for path in file.parent.iterdir()}
        assert file_names == {
            "model.json",
            "model.onnx",
            "model.safetensors",
            "predictions.csv",
            "training-images.npz",
        }
        assert b".py" not in file.read_bytes()
        assert b"site-packages" not in file.read_bytes()
        onnx.checker.check_model(file, full_check=True)

        session = onnxruntime.InferenceSession(file)
        assert session.get_inputs()[0].shape == ["batch", IMAGE_SIZE, IMAGE_SIZE, 3]
        (batch_logits,) = session.run(["logits"], {"image": images})
        (single_logits,) = session.run(["logits"], {"image": images[:1]})
        assert batch_logits.shape == (7, 6)
        assert np.allclose(batch_logits[:1], single_logits, atol=1e-4)


def test_rerun_builds_nothing_and_changes_no_file(run_directory, recipe_file, run_cli, executed_stages):
    original_files = read_directory_files(run_directory)
    report = run_cli("run", recipe_file, "--out", run_directory, "--json").parse_json()
    assert executed_stages == []
    assert read_directory_files(run_directory) == original_files
    assert report == json.loads(original_files["report.json"])


def test_saved_recipe_has_resolved_defaults_and_reproduces_the_run(run_directory, tmp_path, executed_stages):
    teacher_values = YAML().load(run_directory / "recipe.yaml")["stages"][0]["train"]
    assert teacher_values["optimizer"] == "muon"
    assert "seed" not in teacher_values
    plantcompress.run(run_directory / "recipe.yaml", out=tmp_path)
    assert executed_stages == []
    assert read_directory_files(tmp_path / "models") == read_directory_files(run_directory / "models")


def test_changed_ratio_rebuilds_only_its_dependents_and_archives_the_previous_run(
    run_directory, recipe_file, run_cli, tmp_path
):
    output_directory = shutil.copytree(run_directory, tmp_path / "out")
    user_file = output_directory / "models/int8/notes.txt"
    user_file.write_text("user data")
    assert run_cli("run", recipe_file, "--out", output_directory, "--set", "pruned.ratio=0.6").exit_code == 0
    original_report = plantcompress.open_report(run_directory)
    new_report = plantcompress.open_report(output_directory)
    # A model from the same cache entry has exactly the same `stage_seconds`.
    rebuilt_names = [
        model.name
        for model in new_report.models
        if model.stage_seconds != original_report.model(model.name).stage_seconds
    ]
    assert rebuilt_names == ["pruned", "int8"]
    assert new_report.model("int8").params < original_report.model("int8").params
    (archive_directory,) = (output_directory / "earlier").iterdir()
    assert read_directory_files(archive_directory) == read_directory_files(run_directory)
    assert user_file.read_text() == "user data"


def test_chain_builds_the_same_model_as_the_recipe_file(
    run_directory, dataset_directory, run_cli, tmp_path, executed_stages
):
    options = ["--data", dataset_directory, "--image-size", IMAGE_SIZE, "--out", tmp_path]
    stage = ["train", "--name", "teacher", "--arch", "leafnet", "--width", 0.5, "--epochs", 10]
    assert "teacher" in run_cli("chain", *options, *stage).stdout
    assert executed_stages == []
    expected_files = read_directory_files(run_directory / "models/teacher")
    assert read_directory_files(tmp_path / "models/teacher") == expected_files


def test_only_builds_the_dependencies_and_an_exceeded_budget_exits_1(
    run_directory, recipe_file, run_cli, tmp_path
):
    budget = ["--set", "check.model=student", "--set", "check.max_size=1 kb"]
    result = run_cli("run", recipe_file, "--out", tmp_path, "--only", "student", *budget)
    assert result.exit_code == 1
    (failure,) = plantcompress.open_report(tmp_path).failures
    assert failure.startswith("student: max_size")
    assert "1,000" in failure
    assert failure in result.stderr
    assert {path.name for path in (tmp_path / "models").iterdir()} == {
        "teacher",
        "student",
        "student--control",
    }
    assert run_cli("check", tmp_path).exit_code == 1


def test_extra_test_set_is_evaluated_through_its_class_map_without_training_images(
    run_directory, recipe_file, dataset_directory, run_cli, tmp_path
):
    test_directory = tmp_path / "field"
    for class_name, test_label in {"rust": "orange", "healthy": "fine", "blight": "unmapped"}.items():
        shutil.copytree(dataset_directory / class_name, test_directory / test_label)
    class_map = tmp_path / "map.csv"
    class_map.write_text("label,maps_to\norange,rust\nfine,healthy\n")
    override = f"data.extra_tests={{field: {{path: {test_directory}, class_map: {class_map}}}}}"
    options = ["--out", tmp_path / "out", "--only", "teacher", "--set", override, "--json"]
    report = run_cli("run", recipe_file, *options).parse_json()

    dataset = open_dataset(DataSpec(path=str(dataset_directory)), IMAGE_SIZE)
    train_paths = set(dataset.list_paths("train"))
    mapped_paths = [*dataset_directory.glob("rust/*"), *dataset_directory.glob("healthy/*")]
    held_out_paths = [path for path in mapped_paths if str(path) not in train_paths]
    assert 0 < len(held_out_paths) < len(mapped_paths)
    predictions = plantcompress.predict(run_directory / "models/teacher", held_out_paths)
    correct = [prediction.label == Path(prediction.path).parent.name for prediction in predictions]
    assert report["models"][0]["extra_tests"]["field"] == np.mean(correct)


def test_latency_is_in_milliseconds_for_one_image(run_directory):
    """Both values are measured on this machine, so only a wrong unit or batch size differs 100-fold."""
    model = plantcompress.open_report(run_directory).model("teacher")
    session = onnxruntime.InferenceSession(run_directory / model.file)
    inputs = {"image": np.zeros((1, IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)}
    latencies_ms = []
    for _ in range(200):
        start_time = time.perf_counter()
        session.run(None, inputs)
        latencies_ms.append(1000 * (time.perf_counter() - start_time))
    assert 0.01 < model.latency_ms / min(latencies_ms) < 100
    assert model.latency_ms <= model.latency_p95_ms


@pytest.mark.parametrize(
    "command",
    [
        "--help",
        "predict {run}/models/int8 {data}/rust/0000.jpg",
        "report {run}",
        "check {run} --baseline {run}",
        "audit {data}",
        "measure {run}/models/int8",
        "run {recipe} --out {run}",
    ],
)
def test_command_without_training_does_not_import_torch(
    run_directory, dataset_directory, recipe_file, command
):
    arguments = command.format(run=run_directory, data=dataset_directory, recipe=recipe_file).split()
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "plantcompress", *arguments],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in imported_modules
    assert "torch" not in imported_modules
