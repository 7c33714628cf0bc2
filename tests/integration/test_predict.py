import csv
import io
import shutil
from pathlib import Path

import pytest

from plantcompress.inference.onnxruntime_session import OnnxRuntimeSession


@pytest.fixture
def model_directory(run_directory):
    return run_directory / "models/int8"


def test_table_json_and_csv_outputs_agree_and_flag_unsure_predictions(
    run_cli, model_directory, dataset_directory
):
    sources = [dataset_directory / "rust", dataset_directory / "blight/0001.jpg"]
    arguments = ["predict", model_directory, *sources, "--top", 3]
    predictions = run_cli(*arguments, "--json").parse_json()
    csv_rows = list(csv.DictReader(io.StringIO(run_cli(*arguments, "--csv").stdout)))
    threshold = OnnxRuntimeSession(model_directory).unsure_below

    assert len(predictions) == 81
    assert 0 < threshold <= 1
    for prediction, csv_row in zip(predictions, csv_rows, strict=True):
        confidences = [entry["confidence"] for entry in prediction["top"]]
        assert confidences == sorted(confidences, reverse=True)
        assert prediction["confidence"] == confidences[0]
        assert prediction["unsure"] == (confidences[0] < threshold or prediction["outlier"])
        assert csv_row["unsure"] == str(prediction["unsure"]).lower()
        assert csv_row["path"] == prediction["path"]
        assert csv_row["label"] == prediction["label"]
        assert csv_row["label_3"] == prediction["top"][2]["label"]
    unsure_predictions = [prediction for prediction in predictions if prediction["unsure"]]
    assert run_cli(*arguments).stdout.count("unsure") == len(unsure_predictions)


def test_unreadable_file_argument_is_an_input_error(run_cli, model_directory, tmp_path):
    (tmp_path / "empty.jpg").touch()
    assert "empty.jpg" in run_cli("predict", model_directory, tmp_path / "empty.jpg").get_input_error()


def test_unreadable_file_in_a_directory_is_reported_in_json_and_in_a_warning(
    run_cli, model_directory, dataset_directory, tmp_path
):
    shutil.copy(dataset_directory / "rust/0000.jpg", tmp_path)
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "notes.txt").write_text("not an image")
    result = run_cli("predict", model_directory, tmp_path, "--json")
    prediction, *skipped_entries = result.parse_json()
    assert prediction["path"] == str(tmp_path / "0000.jpg")
    assert [Path(entry["path"]).name for entry in skipped_entries] == ["empty.jpg", "notes.txt"]
    for entry in skipped_entries:
        assert entry.keys() == {*prediction, "error"}
        assert entry["label"] is None
        assert entry["unsure"] is True
    assert "empty.jpg" in result.stderr


def test_run_directory_as_model_is_rejected_with_the_path_of_a_model(
    run_cli, run_directory, model_directory, dataset_directory
):
    assert str(model_directory) in run_cli("predict", run_directory, dataset_directory).get_input_error()


def test_non_onnx_file_as_model_is_rejected(run_cli, run_directory, dataset_directory):
    assert "report.md" in run_cli("predict", run_directory / "report.md", dataset_directory).get_input_error()
