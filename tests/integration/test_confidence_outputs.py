"""Calibration, outlier rejection and `predictions.csv` in a completed run."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from PIL import Image, ImageDraw

import plantcompress
from plantcompress.data.dataset_loading import open_dataset
from plantcompress.data.synthetic import draw_leaf
from plantcompress.evaluation.confidence import fit_temperature
from plantcompress.export.onnx_confidence import remove_outlier_detector, serialize_with_features
from plantcompress.export.onnx_export import export_onnx
from plantcompress.formats.run_directory import ModelDirectory
from plantcompress.inference.onnxruntime_session import OnnxRuntimeSession
from plantcompress.inference.session import OUTLIER_THRESHOLD
from plantcompress.models.serialization import load_model
from plantcompress.recipe.schema import DataSpec
from plantcompress.reporting.predictions_csv import read_prediction_rows
from plantcompress.stages.calibration import fit_calibration
from plantcompress.training.torch_session import TorchSession


@pytest.fixture
def model_directory(run_directory):
    return ModelDirectory(run_directory / "models/int8")


@pytest.fixture(scope="module")
def dataset(dataset_directory):
    return open_dataset(DataSpec(path=str(dataset_directory)), 32)


@pytest.fixture
def non_plant_directory(tmp_path):
    for color in ("black", "white", "gray", "skyblue", "red", "green", "saddlebrown"):
        Image.new("RGB", (64, 64), color).save(tmp_path / f"{color}.png")
    for size in (8, 64):
        noise = np.random.default_rng(size).integers(0, 256, (size, size, 3), np.uint8)
        Image.fromarray(noise).save(tmp_path / f"noise-{size}.png")
    page = Image.new("RGB", (128, 128), "white")
    ImageDraw.Draw(page).multiline_text((2, 2), "0123 abcdefghij\n" * 8, "black", font_size=14)
    page.save(tmp_path / "text.png")
    return tmp_path


@pytest.mark.parametrize("model_name", ["teacher", "int8"])
def test_non_plant_images_are_outliers_at_any_min_confidence(run_directory, non_plant_directory, model_name):
    model_path = run_directory / "models" / model_name
    predictions = plantcompress.predict(model_path, non_plant_directory, min_confidence=0)
    assert all(prediction.unsure == prediction.outlier for prediction in predictions)
    # These models see 32 px and are about 90% accurate. benchmarks/confidence.py measures real ones.
    assert np.mean([prediction.outlier for prediction in predictions]) >= 0.8


def test_min_confidence_option_replaces_the_threshold(run_cli, model_directory, dataset_directory):
    arguments = ["predict", model_directory.path, dataset_directory / "rust", "--json"]
    median = float(np.median([entry["confidence"] for entry in run_cli(*arguments).parse_json()]))
    for entry in run_cli(*arguments, "--min-confidence", median).parse_json():
        assert entry["unsure"] == (entry["confidence"] < median or entry["outlier"])
    for invalid_value in ("80", "-0.1", "nan"):
        assert run_cli(*arguments, "--min-confidence", invalid_value).exit_code == 2


def test_exported_logits_need_no_further_temperature(model_directory, dataset):
    images = dataset.get_eval_images("val", 32)
    logits = OnnxRuntimeSession(model_directory.path).compute_logits(images.read_images(slice(None)))
    assert fit_temperature(logits, images.labels) == pytest.approx(1, abs=0.01)


def test_saved_model_exports_the_same_file(model_directory):
    content = export_onnx(load_model(model_directory.path)).SerializeToString()
    assert content == model_directory.onnx_file.read_bytes()


def test_torch_session_computes_the_outputs_of_the_exported_file(run_directory, dataset):
    model_path = run_directory / "models/teacher"
    images = dataset.get_eval_images("val", 32).read_images(slice(8))
    images[0] = 0
    expected = OnnxRuntimeSession(model_path).compute_outputs(images)
    outputs = TorchSession(load_model(model_path), "cpu").compute_outputs(images)
    np.testing.assert_allclose(outputs.logits, expected.logits, atol=1e-3)
    np.testing.assert_allclose(outputs.outlier_scores, expected.outlier_scores, atol=1e-3)


def test_report_and_predictions_csv_agree_with_predict(run_directory, model_directory, dataset_directory):
    report = plantcompress.open_report(run_directory)
    result = report.model("int8")
    rows = read_prediction_rows(model_directory.predictions_file)
    predictions = plantcompress.predict(model_directory.path, [dataset_directory / row.path for row in rows])

    assert len(rows) == sum(report.data.counts["val"]) + sum(report.data.counts["test"])
    test_pairs = []
    for row, prediction in zip(rows, predictions, strict=True):
        assert row.path.startswith(f"{row.label}/")
        assert row.predicted == prediction.label
        assert row.confidence == pytest.approx(prediction.confidence, abs=1e-5)
        if row.split == "test":
            test_pairs.append((row.label == row.predicted, not prediction.unsure))
    correct, is_answered = np.array(test_pairs).T
    assert result.accuracy == correct.mean()
    assert result.answered_fraction == is_answered.mean()
    assert result.answered_accuracy == correct[is_answered].mean()
    assert result.calibration_temperature == model_directory.read_metadata().calibration_temperature


def test_negatives_teach_the_detector_a_kind_of_image_that_it_would_answer(
    run_directory, dataset_directory, dataset, tmp_path
):
    # The negatives are "healthy" leaves, which lie amid the other classes. The data excludes that class.
    def draw_healthy_leaf(seed):
        return draw_leaf("healthy", np.random.default_rng([99, seed]))

    for seed in range(30):
        draw_healthy_leaf(seed).save(tmp_path / f"{seed}.png")
    classes = [name for name in dataset.classes if name != "healthy"]
    spec = DataSpec(path=str(dataset_directory), classes=classes, negatives=str(tmp_path))
    negatives_dataset = open_dataset(spec, 32)
    onnx_model = onnx.load(run_directory / "models/teacher/model.onnx")
    remove_outlier_detector(onnx_model)
    session = OnnxRuntimeSession(serialize_with_features(onnx_model))
    val_images = negatives_dataset.get_eval_images("val", 32)
    val_logits, val_features = session.compute_features(val_images.read_images(slice(None)))
    new_images = [
        draw_healthy_leaf(seed).resize((32, 32), Image.Resampling.BILINEAR) for seed in range(30, 70)
    ]
    _, new_features = session.compute_features(np.stack(new_images))

    def measure_rejected_fraction(fit_dataset):
        val_labels = val_images.map_labels(session.classes)
        calibration = fit_calibration(session, fit_dataset, 0.4, val_logits, val_features, val_labels)
        return (calibration.outlier_detector.compute_scores(new_features) > OUTLIER_THRESHOLD).mean()

    rejected_fraction = measure_rejected_fraction(negatives_dataset)
    assert rejected_fraction >= 0.9
    assert rejected_fraction > measure_rejected_fraction(replace(negatives_dataset, negatives=None))
