"""The runs in `reports/` against their recipes, their files and the metrics that the documentation quotes.

Resolved hyperparameters are not compared, so changing a default does not require repeating these runs.
"""

import csv
import re
import shlex
from typing import Any

import pytest
from helpers import REPOSITORY_ROOT

from plantcompress.cache import compute_sha256
from plantcompress.cli.run import run_command
from plantcompress.formats.report import ModelResult, Report
from plantcompress.formats.run_directory import RunDirectory
from plantcompress.pipeline.graph import plan_recipe
from plantcompress.recipe.loader import Recipe, load_recipe, parse_overrides
from plantcompress.reporting.number_formats import format_percent, format_size

REPORTS_DIRECTORY = REPOSITORY_ROOT / "reports"
INDEX_TEXT = (REPORTS_DIRECTORY / "README.md").read_text("utf-8")
SHELL_VARIABLES = dict(re.findall(r"^(\w+)='(.*)'$", INDEX_TEXT, re.MULTILINE))
RUN_ARGUMENT_LINES = re.findall(r"^plantcompress run (.*)", INDEX_TEXT.replace("\\\n", ""), re.MULTILINE)
# Captures the run's directory name, the model's name and the remaining cells.
INDEX_ROW_PATTERN = re.compile(r"^\| \[.*?([\w-]+)/report\.md\) \|.*?\| `(\S+)` \| (.*)", re.MULTILINE)
# Captures the run's directory name and the cells from the accuracy on.
README_ROW_PATTERN = re.compile(r"^\|.*\(reports/([\w-]+)/report\.md\)[^|]*\| (.*)", re.MULTILINE)


@pytest.fixture(params=sorted(REPORTS_DIRECTORY.glob("*/report.json")), ids=lambda file: file.parent.name)
def published_run(request) -> RunDirectory:
    return RunDirectory(request.param)


def summarize_plan(recipe: Recipe) -> list[dict[str, Any]]:
    return [node.summarize() for node in plan_recipe(recipe)]


def summarize_models(report: Report) -> list[dict[str, Any]]:
    return [model.model_dump(include={"name", "stage", "parent", "teacher"}) for model in report.models]


def test_report_has_provenance_and_no_failures(published_run):
    report = published_run.read_report()
    assert report.data.credit
    assert report.machine.processor
    assert report.failures == []


def test_saved_recipe_plans_the_reported_models(published_run):
    report = published_run.read_report()
    assert published_run.recipe_file.read_text("utf-8") == report.recipe_text
    assert summarize_plan(load_recipe([published_run.recipe_file])) == summarize_models(report)


def test_documented_command_plans_the_reported_models(published_run, monkeypatch):
    monkeypatch.chdir(REPOSITORY_ROOT)
    (line,) = [line for line in RUN_ARGUMENT_LINES if f"--out reports/{published_run.path.name} " in line]
    expanded_line = re.sub(r"\$(\w+)", lambda match: SHELL_VARIABLES[match[1]], line)
    parameters = run_command.make_context("run", shlex.split(expanded_line)).params
    recipe = load_recipe(
        parameters["sources"], parameters["data"], parse_overrides(parameters["assignments"])
    )

    report = published_run.read_report()
    assert recipe.name == report.recipe
    assert recipe.spec.data.credit == report.data.credit
    assert summarize_plan(recipe) == summarize_models(report)


def test_model_files_match_the_report(published_run):
    # Only the small models' files are committed.
    for model in published_run.read_report().models:
        directory = published_run.get_model_directory(model.name)
        if directory.onnx_file.exists():
            assert compute_sha256(directory.onnx_file) == model.sha256
        if directory.metadata_file.exists():
            assert directory.read_metadata().image_size == model.image_size


def test_renderings_match_the_report(published_run):
    models = published_run.read_report().models
    with (published_run.path / RunDirectory.CSV_NAME).open(encoding="utf-8") as file:
        csv_metrics = [(row["name"], float(row["accuracy"])) for row in csv.DictReader(file)]
    assert csv_metrics == [(model.name, model.accuracy) for model in models]
    for file_name in (RunDirectory.MARKDOWN_NAME, RunDirectory.HTML_NAME):
        text = (published_run.path / file_name).read_text("utf-8")
        for model in models:
            assert format_percent(model.accuracy) in text
            assert format_size(model.size_bytes) in text


def format_metrics(model: ModelResult) -> str:
    return f"{format_percent(model.accuracy)} | {format_size(model.size_bytes)} |"


def test_readme_metrics_match_the_reports():
    rows = README_ROW_PATTERN.findall((REPOSITORY_ROOT / "README.md").read_text("utf-8"))
    assert len(rows) >= 4
    for run_name, cells in rows:
        models = RunDirectory(REPORTS_DIRECTORY / run_name).read_report().models
        assert any(cells.startswith(format_metrics(model)) for model in models)


def test_index_metrics_match_the_reports():
    rows = INDEX_ROW_PATTERN.findall(INDEX_TEXT)
    assert len(rows) >= 9
    for run_name, model_name, cells in rows:
        model = RunDirectory(REPORTS_DIRECTORY / run_name).read_report().model(model_name)
        assert cells.startswith(format_metrics(model))
