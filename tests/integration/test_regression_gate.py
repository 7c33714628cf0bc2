"""The `check` command on a completed run and its saved baseline."""

import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import REPOSITORY_ROOT, read_directory_files
from ruamel.yaml import YAML

import plantcompress
from plantcompress.cache import compute_sha256
from plantcompress.evaluation import benchmark
from plantcompress.formats.report import Report
from plantcompress.reporting.number_formats import format_percent


@pytest.fixture
def baseline_directory(run_cli, run_directory, tmp_path) -> Path:
    directory = tmp_path / "baseline"
    assert run_cli("check", run_directory, "--save-baseline", directory).exit_code == 0
    return directory


def remove_model_result(report: Report, directory: Path) -> None:
    report.models.pop()


def remove_model_directory(report: Report, directory: Path) -> None:
    shutil.rmtree(directory / "models/int8")


def overwrite_model_file(report: Report, directory: Path) -> None:
    (directory / "models/int8/model.onnx").write_bytes(b"other")


def change_test_fingerprint(report: Report, directory: Path) -> None:
    report.data.test_fingerprint = "other"


def change_reported_accuracy(report: Report, directory: Path) -> None:
    report.model("int8").accuracy = 0.01


def replace_model_with_teacher(report: Report, directory: Path) -> None:
    model_file = directory / "models/int8/model.onnx"
    shutil.copy(directory / "models/teacher/model.onnx", model_file)
    report.model("int8").size_bytes = model_file.stat().st_size
    report.model("int8").sha256 = compute_sha256(model_file)


def test_baseline_has_only_the_checked_model_and_its_run_passes(run_cli, run_directory, baseline_directory):
    assert sorted(read_directory_files(baseline_directory)) == ["models/int8/model.onnx", "report.json"]
    assert run_cli("check", run_directory, "--baseline", baseline_directory).exit_code == 0


def test_baseline_does_not_overwrite_a_run(run_cli, run_directory):
    expected_files = read_directory_files(run_directory)
    result = run_cli("check", run_directory, "--save-baseline", run_directory)
    assert result.exit_code == 2
    assert str(run_directory) in result.stderr
    assert read_directory_files(run_directory) == expected_files


@pytest.mark.parametrize(
    ("modify_run", "expected_check"),
    [
        (remove_model_result, "present"),
        (remove_model_directory, "present"),
        (overwrite_model_file, "present"),
        (change_test_fingerprint, "test set"),
        (change_reported_accuracy, "accuracy"),
        (replace_model_with_teacher, "size_bytes"),
    ],
)
def test_regression_is_written_to_stdout_junit_and_step_summary(
    run_cli, run_directory, baseline_directory, tmp_path, monkeypatch, modify_run, expected_check
):
    modified_directory = shutil.copytree(run_directory, tmp_path / "modified")
    report = plantcompress.open_report(run_directory)
    modify_run(report, modified_directory)
    (modified_directory / "report.json").write_text(report.model_dump_json(), "utf-8")
    junit_file = tmp_path / "output/junit.xml"
    summary_file = tmp_path / "summary.md"
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary_file))

    result = run_cli("check", modified_directory, "--baseline", baseline_directory, "--junit", junit_file)

    assert result.exit_code == 1
    (failure_line,) = [line for line in result.stdout.splitlines() if line.startswith("FAIL")]
    assert f": {expected_check}: " in failure_line
    failed_cases = ElementTree.parse(junit_file).findall(".//testcase[failure]")
    assert [case.get("name") for case in failed_cases] == [expected_check]
    summary_lines = summary_file.read_text("utf-8").splitlines()
    (failure_row,) = [line for line in summary_lines if line.startswith("| FAIL |")]
    assert f"| {expected_check} |" in failure_row


@pytest.mark.parametrize("max_slowdown", [0.2, 1.2])
@pytest.mark.parametrize(("latency_ratio", "expected_exit_code"), [(1.0, 0), (1.5, 1)])
def test_slowdown_is_compared_per_round_under_varying_load(
    run_cli, run_directory, baseline_directory, monkeypatch, max_slowdown, latency_ratio, expected_exit_code
):
    def benchmark_under_varying_load(sessions, round_count):
        baseline_ms = np.random.default_rng(0).uniform(1, 5, round_count)
        return [
            benchmark.LatencyStats(latency_ms=0, latency_p95_ms=0, cpu_ms=0, rounds_ms=rounds_ms.tolist())
            for rounds_ms in (baseline_ms, baseline_ms * latency_ratio)
        ]

    monkeypatch.setattr(benchmark, "benchmark_interleaved", benchmark_under_varying_load)
    result = run_cli("check", run_directory, "--baseline", baseline_directory, "--max-slowdown", max_slowdown)
    assert result.exit_code == expected_exit_code


def test_baseline_without_image_identifiers_is_scored_again(run_cli, run_directory, baseline_directory):
    report = plantcompress.open_report(baseline_directory)
    report.data.test_ids = ""
    report.data.test_fingerprint = "before images were added"
    (baseline_directory / "report.json").write_text(report.model_dump_json(), "utf-8")
    result = run_cli("check", run_directory, "--baseline", baseline_directory)
    accuracy = format_percent(report.model("int8").accuracy)
    assert result.exit_code == 0
    assert f"accuracy: {accuracy} to {accuracy}" in result.stdout


def test_check_without_a_budget_or_baseline_is_rejected(run_cli, run_directory):
    assert "--baseline" in run_cli("check", run_directory, "--model", "teacher").get_input_error()


def test_example_workflow_is_valid_and_checks_a_baseline():
    workflow_file = REPOSITORY_ROOT / "docs/workflow.yml"
    steps = YAML().load(workflow_file)["jobs"]["model"]["steps"]
    assert any("--baseline" in step.get("run", "") for step in steps)
    if shutil.which("actionlint"):
        subprocess.run(["actionlint", workflow_file], check=True)
