"""The HTML, Markdown, CSV and terminal renderings of a completed run, and merging of runs."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from helpers import open_browser_page, read_directory_files, write_test_images

import plantcompress
from plantcompress.console import escape_control_characters

SCRIPT_TAG = "<script>alert(1)</script>"
SPECIAL_CLASS_NAMES = ["=1+1", SCRIPT_TAG, "[red]", r"$\frac{", "a|b\x1b[2J", "葉"]
MOBILE_VIEWPORT = {"width": 375, "height": 700}
PLOT_COUNTS = {"trade-offs": 3, "training curves": 2, "confidence": 2, "t-SNE": 3}


@pytest.fixture
def special_names_directory(run_cli, run_directory, tmp_path) -> Path:
    """The renderings of a report whose class names are syntax in some output format."""
    report = plantcompress.open_report(run_directory)
    report.data.classes = SPECIAL_CLASS_NAMES
    report.data.credit = SCRIPT_TAG
    report.models[0].class_recall[0] = 0
    (tmp_path / "report.json").write_text(report.model_dump_json(), "utf-8")
    output_directory = tmp_path / "output"
    assert run_cli("report", tmp_path, "--out", output_directory).exit_code == 0
    return output_directory


def read_csv_rows(directory: Path) -> list[dict[str, str]]:
    with (directory / "report.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_html_works_offline_and_escapes_class_names(special_names_directory):
    with open_browser_page() as page:
        events = []
        request_urls = []
        page.set_viewport_size(MOBILE_VIEWPORT)
        for event_name in ("console", "pageerror", "dialog"):
            page.on(event_name, lambda event: events.append(event))
        page.on("request", lambda request: request_urls.append(request.url))
        page.goto((special_names_directory / "report.html").as_uri())

        result_sentence, *_, comparison_sentence = page.locator(".result p").all_text_contents()
        assert "int8" in result_sentence
        assert "teacher" in comparison_sentence
        assert set(map(escape_control_characters, SPECIAL_CLASS_NAMES)) <= set(
            page.locator("tbody th").all_text_contents()
        )
        loaded_image_count = page.evaluate("[...document.images].filter(image => image.naturalWidth).length")
        assert loaded_image_count == sum(PLOT_COUNTS.values())
        assert page.evaluate("document.documentElement.scrollWidth") <= MOBILE_VIEWPORT["width"]
        # The first click sorts in ascending order, and the second in descending order.
        for expected_first_model in ("int8", "teacher"):
            page.get_by_role("button", name="Size").click()
            assert page.get_attribute("tbody th", "title") == expected_first_model
        assert events == []
        assert all(url.startswith(("file:", "data:")) for url in request_urls)


def test_csv_and_markdown_escape_class_names(special_names_directory):
    assert read_csv_rows(special_names_directory)[0]["worst_class"] == "'=1+1"
    markdown = (special_names_directory / "report.md").read_text("utf-8")
    assert r"\<script\>" in markdown
    assert "<script>" not in markdown


def test_terminal_output_escapes_class_names(run_cli, tmp_path):
    files = write_test_images(tmp_path, ["."], count=len(SPECIAL_CLASS_NAMES))
    table_file = tmp_path / "labels.csv"
    # A label with "|" lists several classes, which `audit` refuses.
    names = [name.replace("|", "") for name in SPECIAL_CLASS_NAMES]
    rows = "".join(f"{file.name},{name}\n" for file, name in zip(files, names, strict=True))
    table_file.write_text(f"path,label\n{rows}", "utf-8")
    stdout = run_cli("audit", table_file).stdout
    assert "[red]" in stdout
    assert "\x1b" not in stdout


def test_all_renderings_have_the_same_metrics(run_directory):
    report = plantcompress.open_report(run_directory)
    rows = read_csv_rows(run_directory)
    csv_metrics = [(row["name"], float(row["accuracy"]), int(row["size_bytes"])) for row in rows]
    assert csv_metrics == [(model.name, model.accuracy, model.size_bytes) for model in report.models]

    markdown = (run_directory / "report.md").read_text("utf-8")
    html = (run_directory / "report.html").read_text("utf-8")
    p_value = report.model("student").gain_over_control.p_value
    for text in (markdown, html):
        assert all(f"{100 * model.accuracy:.2f}%" in text for model in report.models)
        assert f"p = {p_value:.2g}" in text
    assert "image/jpeg" not in html
    assert "(report.png)" in markdown
    assert (run_directory / "report.png").read_bytes().startswith(b"\x89PNG")


def test_merge_prefixes_shared_names_and_keeps_file_paths_valid(run_cli, run_directory, tmp_path):
    other_directory = shutil.copytree(run_directory, tmp_path / "other")
    output_directory = tmp_path / "merged"
    result = run_cli("report", run_directory, other_directory, "--out", output_directory, "--json")
    models = result.parse_json()["models"]
    assert len(models) == 10
    assert models[-1]["name"] == "other.int8"
    assert models[-1]["parent"] == "other.pruned"
    assert all((output_directory / model["file"]).is_file() for model in models)


def test_merged_report_does_not_overwrite_a_run(run_cli, run_directory, tmp_path):
    other_directory = shutil.copytree(run_directory, tmp_path / "other")
    result = run_cli("report", run_directory, other_directory, "--out", other_directory)
    assert str(other_directory) in result.get_input_error()
    assert read_directory_files(other_directory) == read_directory_files(run_directory)


def test_runs_with_different_test_sets_are_not_merged(run_cli, run_directory, tmp_path):
    document = json.loads((run_directory / "report.json").read_text("utf-8"))
    document["data"]["test_fingerprint"] = "different"
    (tmp_path / "report.json").write_text(json.dumps(document))
    assert "split_seed" in run_cli("report", run_directory, tmp_path).get_input_error()
