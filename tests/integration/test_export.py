"""The `export` command, and `predict` and `measure` on the files that it writes."""

import json
import re
import shutil
import sys
import zipfile
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from helpers import REPOSITORY_ROOT, create_test_image, read_directory_files
from PIL import Image
from torch import fx, nn
from torch.nn import functional

import plantcompress
from plantcompress.cache import compute_sha256
from plantcompress.evaluation.metrics import predict_dataset
from plantcompress.export.litert import convert_with_litert_torch
from plantcompress.export.onnx_export import export_onnx
from plantcompress.export.tflite.writer import package_model
from plantcompress.formats.calibration import OutlierDetector
from plantcompress.images import read_image
from plantcompress.inference.litert_session import LiteRTSession
from plantcompress.inference.onnxruntime_session import OnnxRuntimeSession
from plantcompress.inference.openvino_session import OpenVINOSession
from plantcompress.inference.session import softmax
from plantcompress.models.builder import create_model
from plantcompress.pipeline.conversion import MAX_ACCURACY_DROP
from plantcompress.quantization.equalization import equalize_channel_ranges
from plantcompress.quantization.graph import trace_model
from plantcompress.stages.context import CALIBRATION_SAMPLE_COUNT
from plantcompress.targets import TARGETS

STORED_MODEL_DIRECTORY = REPOSITORY_ROOT / "tests/stored/format-1/models/int8"
IMAGES = np.stack([create_test_image(seed, size=16) for seed in range(16)])
INTEGER_DTYPES = {np.int8, np.int32}


class ImbalancedBlock(nn.Module):
    """A small version of MobileNetV3's first block, whose channel ranges differ by orders of magnitude."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, kernel_size=3)
        self.depthwise = nn.Conv2d(8, 8, kernel_size=3, padding=1, groups=8)
        self.squeeze = nn.Conv2d(8, 8, kernel_size=1)
        self.pointwise = nn.Conv2d(8, 8, kernel_size=1)
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))
        channel_gains = torch.tensor([200, 1, 1, 2, 1, 3, 1, 1e-9]).view(-1, 1, 1, 1)
        self.stem.weight.data *= channel_gains
        self.depthwise.weight.data *= 8 / channel_gains.clamp(min=1)
        self.pointwise.weight.data *= 40
        self.head[2].weight.data[:, 0] = 0

    def forward(self, images):
        features = functional.hardswish(self.stem(images))
        hidden = self.depthwise(features).relu()
        hidden = hidden * functional.hardsigmoid(self.squeeze(hidden.mean((2, 3), keepdim=True)))
        return self.head(features + self.pointwise(hidden))


def get_tensor_dtypes(tflite_file):
    """Return the dtypes of all tensors in the file, before a delegate rewrites its graph."""
    resolver_type = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(str(tflite_file), experimental_op_resolver_type=resolver_type)
    return {tensor["dtype"] for tensor in interpreter.get_tensor_details()}


def run_in_opencv(onnx_file, images):
    """Return the logits and the outlier scores that OpenCV's DNN module computes."""
    network = cv2.dnn.readNetFromONNX(str(onnx_file))
    network.setInput(images)
    return network.forward(["logits", "outlier_score"])


def create_imbalanced_model():
    """Return a calibrated model of `ImbalancedBlock` whose channels differ in normalization."""
    torch.manual_seed(0)
    weight = np.random.default_rng(0).integers(-127, 128, (4, 8), np.int8)
    weight[:, 0] = 0
    detector = OutlierDetector.from_arrays(weight, np.full(4, 1e-4, np.float32), np.full(4, 0.2, np.float32))
    return create_model("leafnet", list("abc"), image_size=16).update(
        ImbalancedBlock(), mean=(0.4, 0.5, 0.6), calibration_temperature=0.5, outlier_detector=detector
    )


@pytest.fixture
def run_export(run_cli, tmp_path):
    """A function that exports a model to `tmp_path/out`."""

    def run_with_arguments(model, runtime, *arguments):
        return run_cli("export", model, "--to", runtime, "--out", tmp_path / "out", "--json", *arguments)

    return run_with_arguments


@pytest.fixture
def held_out_directory(dataset_directory, tmp_path):
    """A dataset in which every image belongs to the test split."""
    shutil.copytree(dataset_directory, tmp_path / "test-only/test")
    return tmp_path / "test-only"


@pytest.mark.parametrize(
    ("runtime", "file_names"),
    [
        ("litert", {"model.tflite", "model.labels.txt"}),
        ("mediapipe", {"model.tflite", "model.labels.txt"}),
        ("c", {"model.c", "model.h", "example.c"}),
        ("openvino", {"model.xml", "model.bin", "model.labels.txt"}),
    ],
)
def test_exported_file_is_as_accurate_as_onnx(
    run_export, run_directory, dataset_directory, tmp_path, runtime, file_names
):
    conversion = run_export(run_directory / "models/int8", runtime, "--data", dataset_directory).parse_json()

    assert conversion["agreement"] > 0.9
    assert conversion["onnx_accuracy"] == plantcompress.open_report(run_directory).model("int8").accuracy
    assert conversion["failures"] == conversion["notes"] == []
    assert set(read_directory_files(tmp_path / "out")) == file_names
    # A second export replaces the files of the first.
    assert run_export(STORED_MODEL_DIRECTORY, runtime).exit_code == 0


def test_float_model_is_quantized_on_its_run_data_and_evaluated(
    run_export, run_directory, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, "litert_torch", None)
    model_directory = run_directory / "models/teacher"
    tflite_file = tmp_path / "out/model.tflite"

    conversion = run_export(model_directory, "litert").parse_json()

    assert conversion["agreement"] > 0.9
    assert conversion["size_bytes"] == tflite_file.stat().st_size
    assert get_tensor_dtypes(tflite_file) == INTEGER_DTYPES
    assert LiteRTSession(tflite_file).metadata["source_sha256"] == compute_sha256(
        model_directory / "model.onnx"
    )
    with zipfile.ZipFile(tflite_file) as archive:
        labels = archive.read("labels.txt").decode()
    assert labels.splitlines() == OnnxRuntimeSession(model_directory).classes
    assert labels == (tmp_path / "out/model.labels.txt").read_text("utf-8")


@pytest.mark.parametrize(("changed_count", "expected_exit_code"), [(2, 0), (20, 1)])
def test_only_a_significant_loss_exits_1(
    run_export, run_directory, dataset_directory, monkeypatch, changed_count, expected_exit_code
):
    def predict_with_errors(session, images, description):
        predictions = predict_dataset(onnx_session, images, description)
        if isinstance(session, OnnxRuntimeSession):
            return predictions
        top_classes = predictions.top_classes.copy()
        changed_indices = np.flatnonzero(predictions.predicted == images.labels)[:changed_count]
        top_classes[changed_indices, 0] = top_classes[changed_indices, 1]
        return replace(predictions, top_classes=top_classes)

    onnx_session = OnnxRuntimeSession(run_directory / "models/int8")
    monkeypatch.setattr("plantcompress.pipeline.conversion.predict_dataset", predict_with_errors)

    result = run_export(run_directory / "models/int8", "litert", "--data", dataset_directory)

    conversion = json.loads(result.stdout)
    assert conversion["onnx_accuracy"] - conversion["accuracy"] > MAX_ACCURACY_DROP
    assert result.exit_code == expected_exit_code
    assert bool(conversion["failures"]) == bool(expected_exit_code)


@pytest.mark.parametrize(
    ("runtime", "file_name"),
    [
        ("litert", "model.tflite"),
        ("litert", "model.labels.txt"),
        ("openvino", "model.xml"),
        ("openvino", "model.bin"),
        ("c", "model.h"),
    ],
)
def test_export_keeps_a_file_that_it_did_not_write(run_export, tmp_path, runtime, file_name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / file_name).write_text("<notes/>")

    assert file_name in run_export(STORED_MODEL_DIRECTORY, runtime).get_input_error()
    assert read_directory_files(tmp_path / "out") == {file_name: b"<notes/>"}


@pytest.mark.parametrize("runtime", ["litert", "mediapipe"])
def test_predict_and_measure_open_a_tflite_file(
    run_cli, run_export, run_directory, dataset_directory, tmp_path, runtime
):
    model_directory = run_directory / "models/int8"
    conversion = run_export(model_directory, runtime).parse_json()
    tflite_file = tmp_path / "out/model.tflite"
    image_directory = dataset_directory / "rust"
    Image.new("RGB", (32, 32), "red").save(tmp_path / "red.png")

    *predictions, outlier = plantcompress.predict(tflite_file, [image_directory, tmp_path / "red.png"])
    (measured,) = run_cli("measure", tflite_file, "--json").parse_json()["models"]

    expected_predictions = plantcompress.predict(model_directory, image_directory)
    confidence_errors = [
        abs(prediction.confidence - expected.confidence)
        for prediction, expected in zip(predictions, expected_predictions, strict=True)
    ]
    assert np.mean(confidence_errors) < 0.02
    assert outlier.outlier
    expected_result = plantcompress.open_report(run_directory).model("int8")
    assert measured["size_bytes"] == tflite_file.stat().st_size
    assert measured["ram_bytes"] == conversion["ram_bytes"]
    for field in ("sha256", "macs", "params", "image_size"):
        assert measured[field] == getattr(expected_result, field)

    tflite_file.write_bytes(tflite_file.read_bytes()[:1000])
    assert tflite_file.name in run_cli("predict", tflite_file, image_directory).get_input_error()


def test_openvino_computes_the_outlier_score(run_directory):
    onnx_file = run_directory / "models/teacher/model.onnx"
    images = np.stack([create_test_image(seed, size=32) for seed in range(4)])

    scores = OpenVINOSession(onnx_file).compute_outputs(images).outlier_scores

    assert scores.max() > 1
    assert np.allclose(
        scores, OnnxRuntimeSession(onnx_file).compute_outputs(images).outlier_scores, atol=1e-2
    )


def test_litert_export_rejects_test_images_as_calibration_data(
    run_cli, run_directory, held_out_directory, tmp_path
):
    model_directory = shutil.copytree(run_directory / "models/teacher", tmp_path / "model")
    output_directory = tmp_path / "out"

    result = run_cli(
        "export", model_directory, "--to", "litert", "--out", output_directory, "--data", held_out_directory
    )

    assert "--data" in result.get_input_error()
    assert not output_directory.exists()


def test_litert_export_calibrates_on_the_run_data_if_given_only_test_images(
    run_cli, run_directory, held_out_directory, tmp_path, monkeypatch
):
    calibration_batches = []

    def record_batches_and_abort(model, metadata, load_calibration_batches):
        calibration_batches.extend(load_calibration_batches())
        raise plantcompress.InputError("Conversion skipped.")

    monkeypatch.setattr("plantcompress.stages.requantization.export_full_int8_onnx", record_batches_and_abort)
    model_directory = run_directory / "models/teacher"

    run_cli(
        "export", model_directory, "--to", "litert", "--out", tmp_path / "out", "--data", held_out_directory
    ).get_input_error()

    assert sum(len(batch) for batch in calibration_batches) == CALIBRATION_SAMPLE_COUNT


def test_measure_describes_the_tflite_file_of_a_model_and_rejects_a_stale_one(
    run_cli, run_directory, tmp_path
):
    model_directory = shutil.copytree(run_directory / "models/int8", tmp_path / "model")
    tflite_file = model_directory / "model.tflite"
    # The second file replaces the first, so a cached result of the first would be wrong.
    for runtime in ("litert", "mediapipe"):
        assert run_cli("export", model_directory, "--to", runtime, "--out", model_directory).exit_code == 0
        report = run_cli("measure", model_directory, "--runtime", "litert", "--json").parse_json()
        assert report["machine"]["runtime"].startswith("litert")
        assert report["models"][0]["size_bytes"] == tflite_file.stat().st_size
        assert report["models"][0]["target_sha256"] == compute_sha256(tflite_file)

    shutil.copy(run_directory / "models/teacher/model.onnx", model_directory)
    assert tflite_file.name in run_cli("measure", model_directory, "--runtime", "litert").get_input_error()


def test_equalization_preserves_the_function():
    model = create_imbalanced_model()
    inputs = model.normalize_images(IMAGES).contiguous()
    graph = trace_model(model)

    changed_weights = equalize_channel_ranges(graph, [inputs], frozen_nodes=())

    assert changed_weights == {"stem.weight", "depthwise.weight", "squeeze.weight", "pointwise.weight"}
    assert torch.allclose(fx.Interpreter(graph).run(inputs), model.network(inputs).detach(), atol=1e-4)
    assert equalize_channel_ranges(trace_model(model), [inputs], frozen_nodes=("hardswish", "relu")) == set()


def test_litert_torch_and_opencv_compute_the_calibrated_outputs_of_a_gated_network(tmp_path):
    model = create_imbalanced_model()
    inputs = model.normalize_images(IMAGES).contiguous()
    onnx_file = tmp_path / "model.onnx"
    onnx_file.write_bytes(export_onnx(model).SerializeToString())
    onnx_session = OnnxRuntimeSession(onnx_file)
    expected = onnx_session.compute_outputs(IMAGES)

    editor = convert_with_litert_torch(model, load_calibration_batches=lambda: [inputs])
    tflite_file = tmp_path / "model.tflite"
    tflite_file.write_bytes(package_model(editor, onnx_session.metadata, TARGETS["litert"], source_sha256=""))
    mediapipe_content = package_model(editor, onnx_session.metadata, TARGETS["mediapipe"], source_sha256="")

    outputs = LiteRTSession(tflite_file).compute_outputs(IMAGES)
    assert get_tensor_dtypes(tflite_file) == INTEGER_DTYPES
    assert np.abs(outputs.logits - expected.logits).max() < 0.04 * np.abs(expected.logits).max()
    assert np.allclose(outputs.outlier_scores, expected.outlier_scores, atol=0.05)
    mediapipe_logits = LiteRTSession(mediapipe_content).compute_logits(IMAGES)
    assert np.allclose(softmax(mediapipe_logits), softmax(outputs.logits), atol=1e-4)
    opencv_logits, opencv_scores = run_in_opencv(onnx_file, IMAGES)
    assert np.allclose(opencv_logits, expected.logits, atol=1e-3)
    assert np.allclose(opencv_scores, expected.outlier_scores, atol=1e-3)


def test_opencv_classifies_like_onnxruntime_with_an_int8_model(run_directory, dataset_directory):
    onnx_file = run_directory / "models/int8/model.onnx"
    images = np.stack([read_image(file, 32) for file in sorted(dataset_directory.glob("*/000[0-3].jpg"))])

    logits, _ = run_in_opencv(onnx_file, images)

    expected_logits = OnnxRuntimeSession(onnx_file).compute_logits(images)
    assert np.abs(logits - expected_logits).max() < 0.05 * np.abs(expected_logits).max()


@pytest.mark.parametrize(("extra", "module"), [("litert", "ai_edge_litert"), ("openvino", "openvino")])
def test_missing_extra_is_reported_with_its_install_command(
    run_cli, run_directory, tmp_path, monkeypatch, extra, module
):
    monkeypatch.setitem(sys.modules, module, None)
    result = run_cli("export", run_directory / "models/int8", "--to", extra, "--out", tmp_path)
    assert f"[{extra}]" in result.get_input_error()


def test_device_timings_are_matched_by_file_hash_in_reports_and_checks(run_cli, run_directory, tmp_path):
    timings = run_cli(
        "measure", run_directory / "models/int8", "--runtime", "openvino", "--device-name", "Robot", "--json"
    ).parse_json()
    timings["models"][0] |= {"latency_ms": 77.0, "name": "renamed"}
    timings_file = tmp_path / "robot.json"
    timings_file.write_text(json.dumps(timings))

    summary = run_cli("report", run_directory, "--timings", timings_file, "--out", tmp_path / "report").stdout
    assert re.search(r"Robot.*openvino", summary)
    assert re.search(r"int8 .* 77 ms", summary)
    for suffix in ("html", "md", "csv"):
        assert "Robot" in (tmp_path / f"report/report.{suffix}").read_text("utf-8")

    def check_latency(max_latency_ms, *arguments):
        return run_cli(
            "check", run_directory, "--timings", timings_file, "--max-latency-ms", max_latency_ms, *arguments
        )

    assert check_latency(80).exit_code == 0
    assert check_latency(70).exit_code == 1
    # The timings file has no entry for the teacher.
    assert check_latency(80, "--model", "teacher").exit_code == 1

    timings["models"][0]["sha256"] = "0" * 64
    timings_file.write_text(json.dumps(timings))
    assert timings_file.name in check_latency(80).get_input_error()
