"""The headline, the class results, display names and trade-off plots."""

import csv
from itertools import combinations

import pytest
from helpers import REPOSITORY_ROOT

from plantcompress.formats.report import Report
from plantcompress.formats.run_directory import RunDirectory
from plantcompress.reporting import class_metrics, plots, summary, tables
from plantcompress.reporting.csv_export import render_report_csv
from plantcompress.reporting.display_names import create_display_names
from plantcompress.reporting.lineage import select_reference_model
from plantcompress.reporting.merge import merge_runs
from plantcompress.reporting.tradeoff_plot import MIN_ACCURACY_SPAN_IMAGES, plot_tradeoffs


@pytest.fixture
def report() -> Report:
    return RunDirectory(REPOSITORY_ROOT / "tests/stored/format-1").read_report()


def test_reference_is_the_teacher_rather_than_the_root(report):
    report.model("student").parent = "student--control"
    assert select_reference_model(report, report.model("int8")).name == "teacher"


def test_merged_report_has_the_target_of_its_headline_model(report, tmp_path):
    report.target = "c"
    (tmp_path / "report.json").write_text(report.model_dump_json(), "utf-8")
    assert merge_runs([REPOSITORY_ROOT / "tests/stored/format-1", tmp_path], tmp_path).target == "c"


def test_constant_predictor_has_a_warning_and_class_results(report):
    model = report.model("int8")
    normal_headline = summary.describe_result(report)[0]
    report.data.classes = ["common", "rare"]
    report.data.counts = {"test": [94, 6]}
    model.confusion = [(0, 0, 94), (1, 0, 6)]
    model.class_recall = [1, 0]
    headline, details, *_ = summary.describe_result(report)
    assert headline != normal_headline
    assert "94.00%" in details
    assert '"rare"' in details
    *_, row = csv.DictReader(render_report_csv(report).splitlines())
    assert (row["precision.common"], row["recall.rare"], row["precision.rare"]) == ("0.94", "0", "")


def test_large_confusion_matrix_keeps_the_commonest_confusion_and_row_totals(report):
    report.data.classes = [str(index) for index in range(1000)]
    model = report.model("int8")
    model.confusion = [(999, 500, 7), (999, 999, 2), (999, -1, 1)]
    matrix = class_metrics.build_confusion_matrix(model, report.data)
    assert len(matrix.classes) == class_metrics.MAX_MATRIX_CLASSES
    assert matrix.classes[-2:] == ["500", "999"]
    assert matrix.counts[-1][-3:] == [7, 2, 1]


def test_display_names_are_short_and_unique(report):
    expected = {
        "s--arch-resnet18.a1_in1k--pretrained-false": "s (resnet18, scratch)",
        "s--arch-vit_tiny.a--control": "s (vit_tiny, control)",
        "s--arch-vit_small.a": "s (vit_small)",
        "s--ratio-0.5": "s (ratio 0.5)",
    }
    models = [report.models[0].model_copy(update={"name": name}) for name in expected]
    assert create_display_names(models) == expected


def test_empty_columns_are_dropped(report):
    table = tables.build_model_table(report, tables.CONFIDENCE_COLUMNS)
    assert table.headings == ["Model", "Calibration error"]


def test_tradeoff_labels_do_not_overlap_and_one_image_is_not_magnified(report):
    with plots.use_plot_style():
        figure = plot_tradeoffs(report, ("gflops",))
        figure.draw_without_rendering()
        (axes,) = figure.axes
        boxes = [label.get_window_extent() for label in axes.texts]
    assert len(boxes) == len(report.models)
    assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))
    bottom, top = axes.get_ylim()
    assert top - bottom >= 100 * MIN_ACCURACY_SPAN_IMAGES / sum(report.data.counts["test"])
