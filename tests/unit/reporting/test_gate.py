"""The `check` and `report` commands on runs with constructed per-image results."""

import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import REPOSITORY_ROOT, read_directory_files
from pydantic import ValidationError

from plantcompress.cache import compute_digest, compute_sha256
from plantcompress.formats.bitset import encode_bitset
from plantcompress.formats.image_ids import encode_image_ids
from plantcompress.formats.report import DataSummary, ModelResult, QuantizationSummary, Report
from plantcompress.recipe.schema import CheckSpec, ToleranceSpec

MODEL_FILE = REPOSITORY_ROOT / "tests/stored/format-1/models/int8/model.onnx"
TEST_IMAGES = {"blight": range(0, 100, 2), "rust": range(100, 200, 2)}
GROWN_TEST_IMAGES = {"blight": range(100), "mildew": range(300, 310), "rust": range(100, 200, 2)}


def write_run(
    directory, errors_by_model, test_images=TEST_IMAGES, model_fields=None, **report_fields
) -> Path:
    """Write a run whose models misclassify the given image identifiers. `test_images` has them by class."""
    image_ids = np.concatenate(list(test_images.values()))
    data = DataSummary(
        classes=list(test_images),
        counts={"test": [len(class_ids) for class_ids in test_images.values()]},
        test_fingerprint=compute_digest(test_images),
        test_ids=encode_image_ids(image_ids),
    )
    models = []
    for name, error_ids in errors_by_model.items():
        (directory / "models" / name).mkdir(parents=True)
        shutil.copy(MODEL_FILE, directory / "models" / name)
        correct = ~np.isin(image_ids, error_ids)
        fields = {"size_bytes": 1000, "params": 1, "gflops": 1, "latency_ms": 1}
        model = ModelResult(
            name=name,
            stage="train",
            file=f"models/{name}/model.onnx",
            sha256=compute_sha256(MODEL_FILE),
            correct=encode_bitset(correct),
            accuracy=correct.mean(),
            class_recall=[1 - np.isin(class_ids, error_ids).mean() for class_ids in test_images.values()],
            **fields | (model_fields or {}).get(name, {}),
        )
        models.append(model)
    report = Report(**{"recipe": "leaves", "data": data, "models": models} | report_fields)
    (directory / "report.json").write_text(report.model_dump_json())
    return directory


@pytest.fixture
def baseline(tmp_path) -> Path:
    return write_run(tmp_path / "baseline", {"tuned": []})


@pytest.fixture
def list_failures(run_cli, tmp_path):
    """A function that runs `check` and returns the (model, check) of each failure."""

    def run_check(*arguments) -> list[tuple[str, str]]:
        junit_file = tmp_path / "junit.xml"
        result = run_cli("check", *arguments, "--junit", junit_file)
        cases = ElementTree.parse(junit_file).findall(".//testcase[failure]")
        assert result.exit_code == int(bool(cases)), result
        return [(case.get("classname"), case.get("name")) for case in cases]

    return run_check


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("max_accuracy_drop", "1%", 0.01),
        ("max_accuracy_drop", "0.02", 0.02),
        ("max_class_drop", "100%", 1),
        ("max_size_increase", "250%", 2.5),
        *[("max_slowdown", value, 0.2) for value in ("20%", "1.2x", "0.2", 1.2)],
    ],
)
def test_tolerance_forms_give_a_fraction(key, value, expected):
    assert getattr(ToleranceSpec(**{key: value}), key) == expected


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("max_accuracy_drop", value) for value in ("1", 1.0, "101%", "-1%", "nan%", "%", "1e999")],
        ("max_class_drop", 1),
        ("max_size_increase", "5"),
        *[("max_slowdown", value) for value in ("0.99", "1.0", "20", "0.5x")],
    ],
)
def test_disabling_or_ambiguous_tolerance_is_rejected(key, value):
    with pytest.raises(ValidationError):
        ToleranceSpec(**{key: value})


@pytest.mark.parametrize(
    ("errors_by_model", "expected_failures"),
    [
        pytest.param({"tuned": [], "pruned": range(20)}, [("pruned", "accuracy")], id="appended"),
        pytest.param({"renamed": range(20)}, [("renamed", "accuracy")], id="renamed-and-worse"),
        pytest.param({"renamed": []}, [], id="renamed"),
    ],
)
def test_deliverable_is_compared_whatever_its_name(
    list_failures, baseline, tmp_path, errors_by_model, expected_failures
):
    run = write_run(tmp_path / "run", errors_by_model)
    assert list_failures(run, "--baseline", baseline) == expected_failures


def test_missing_sweep_branch_fails(list_failures, tmp_path):
    baseline = write_run(tmp_path / "baseline", {"pruned--a": [], "pruned--b": range(20)})
    run = write_run(tmp_path / "run", {"pruned--b": range(20)})
    assert list_failures(run, "--baseline", baseline) == [("pruned--a", "present")]


def test_check_does_not_move_to_another_model_after_only(list_failures, tmp_path):
    run = write_run(tmp_path / "run", {"teacher": []}, deliverable="int8")
    assert list_failures(run, "--min-accuracy", "90%") == [("int8", "present")]
    assert list_failures(run, "--min-accuracy", "90%", "--model", "teacher") == []


def test_missed_budgets_of_other_models_fail(list_failures, tmp_path):
    quantization = QuantizationSummary(
        method="ptq", int8_share=1, float_layers=[], val_drop=0, max_drop=0, max_size=999, held=True, trials=1
    )
    run = write_run(
        tmp_path / "run",
        {"teacher": [0], "student": [], "int8": []},
        model_fields={"int8": {"quantization": quantization}},
        check=CheckSpec(model="teacher", min_accuracy=1),
        failures=["teacher: min_accuracy: missed", "no model met the deadline"],
    )
    other_failures = [("int8", "max_size"), ("leaves", "run")]
    assert list_failures(run, "--model", "student") == [("teacher", "min_accuracy"), *other_failures]
    assert list_failures(run, "--min-accuracy", 0.9) == other_failures


def test_worse_model_replaces_a_baseline_only_with_the_flag(run_cli, baseline, tmp_path):
    expected_files = read_directory_files(baseline)
    run = write_run(tmp_path / "run", {"tuned": range(150)}, recipe="update")
    arguments = ["check", run, "--save-baseline", baseline]
    assert run_cli(*arguments).exit_code == 1
    assert run_cli(*arguments, "--allow-regression", "--min-accuracy", 0.9).exit_code == 1
    assert read_directory_files(baseline) == expected_files
    assert run_cli(*arguments, "--allow-regression").exit_code == 0
    assert run_cli("check", run, "--baseline", baseline).exit_code == 0


@pytest.mark.parametrize(
    ("test_images", "error_ids", "expected_checks"),
    [
        pytest.param(GROWN_TEST_IMAGES, [*range(1, 100, 2), *range(300, 310)], [], id="errors-on-new-images"),
        pytest.param(GROWN_TEST_IMAGES, range(0, 60, 2), ["accuracy", "class recall"], id="regression"),
        pytest.param({"blight": range(20), "rust": range(100, 120)}, [], ["test set"], id="few-shared"),
        pytest.param(
            {"blight": range(100, 200, 2), "rust": range(0, 100, 2)}, [], ["test set"], id="relabeled"
        ),
        pytest.param({"blight": range(100)}, [], ["classes"], id="removed-class"),
    ],
)
def test_changed_data_is_compared_on_shared_images(
    list_failures, baseline, tmp_path, test_images, error_ids, expected_checks
):
    run = write_run(tmp_path / "run", {"tuned": error_ids}, test_images)
    assert list_failures(run, "--baseline", baseline) == [("tuned", check) for check in expected_checks]


def test_new_classes_are_listed_and_costs_are_compared_without_shared_images(run_cli, baseline, tmp_path):
    grown_run = write_run(tmp_path / "grown", {"tuned": range(300, 303)}, GROWN_TEST_IMAGES)
    assert '"mildew": recall 70.00%' in run_cli("check", grown_run, "--baseline", baseline).stdout
    other_images = {"blight": range(500, 550), "rust": range(600, 650)}
    run = write_run(tmp_path / "run", {"tuned": []}, other_images, {"tuned": {"size_bytes": 2000}})
    stdout = run_cli("check", run, "--baseline", baseline).stdout
    for line_start in ("FAIL  tuned: size_bytes", "pass  tuned: gflops", "pass  tuned: slowdown"):
        assert line_start in stdout


def test_merged_report_covers_only_shared_images(run_cli, baseline, tmp_path):
    run = write_run(tmp_path / "run", {"updated": [*range(20), 300]}, GROWN_TEST_IMAGES)
    report = Report(**run_cli("report", baseline, run, "--json").parse_json())
    assert report.data.classes == ["blight", "rust"]
    assert report.data.counts["test"] == [50, 50]
    assert [model.accuracy for model in report.models] == [1, 0.9]
    assert report.model("updated").class_recall == [0.8, 1]
    notes = " ".join(report.model("updated").notes)
    assert "p = 0.002" in notes
    assert '"mildew"' in notes


def test_merged_report_compares_with_the_branch_that_is_best_on_val(run_cli, tmp_path):
    errors = {"tuned--lr-1": [], "tuned--lr-2": [0, 2]}
    fields = {"tuned--lr-1": {"val_accuracy": 0.8}, "tuned--lr-2": {"val_accuracy": 0.9}}
    sweep = write_run(tmp_path / "sweep", errors, model_fields=fields)
    run = write_run(tmp_path / "run", {"updated": []})
    report = Report(**run_cli("report", sweep, run, "--json").parse_json())
    assert '+2.00 points from that of "tuned--lr-2"' in report.model("updated").notes[0]


def test_min_class_recall_names_the_classes_that_miss(run_cli, tmp_path):
    run = write_run(tmp_path / "run", {"tuned": range(305)}, GROWN_TEST_IMAGES | {"rust": range(400, 410)})
    stdout = run_cli("check", run, "--min-class-recall", "50%").stdout
    assert [name in stdout for name in GROWN_TEST_IMAGES] == [True, False, False]
    assert run_cli("check", run, "--min-class-recall", "{blight: 0, rust: 100%}").exit_code == 0


def test_constant_predictor_fails(list_failures, tmp_path):
    model_fields = {"tuned": {"confusion": [(0, 0, 50), (1, 0, 50)]}}
    run = write_run(tmp_path / "run", {"tuned": range(100, 200)}, model_fields=model_fields)
    assert list_failures(run, "--min-accuracy", 0.5) == [("tuned", "class_collapse")]


def test_deployed_file_ram_and_target_are_checked(list_failures, tmp_path):
    fields = {
        "target_file": "models/int8/model.c",
        "target_sha256": compute_sha256(MODEL_FILE),
        "ram_bytes": 900,
    }
    run = write_run(tmp_path / "run", {"int8": []}, model_fields={"int8": fields}, target="c")
    shutil.copy(MODEL_FILE, run / fields["target_file"])
    assert list_failures(run, "--max-ram", "1KB", "--target", "c") == []
    (run / fields["target_file"]).write_text("edited")
    failures = list_failures(run, "--max-ram", 899, "--target", "litert")
    assert [check for _, check in failures] == ["target", "max_ram", "present"]


def test_junit_does_not_overwrite_another_file(run_cli, baseline):
    expected_files = read_directory_files(baseline)
    run_cli("check", baseline, "--min-accuracy", 0.5, "--junit", baseline / "report.json").get_input_error()
    assert read_directory_files(baseline) == expected_files
