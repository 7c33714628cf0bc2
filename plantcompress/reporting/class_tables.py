"""The tables of recall, precision and confusions that Markdown and HTML share."""

from plantcompress.formats.report import ModelResult, Report
from plantcompress.reporting.class_metrics import list_confusions, rank_tested_classes
from plantcompress.reporting.display_names import create_display_names
from plantcompress.reporting.lineage import select_reference_model
from plantcompress.reporting.number_formats import format_count, format_percent
from plantcompress.reporting.tables import Cell, Table, create_cell

MAX_LISTED_CONFUSIONS = 10


def build_class_table(report: Report, model: ModelResult) -> Table:
    """Return each tested class's recall and precision, the lowest recall first.

    Two further columns compare the recall with that of the teacher or the best ancestor.
    """
    reference = select_reference_model(report, model)
    reference_classes = rank_tested_classes(reference, report.data) if reference else []
    reference_recalls = {metrics.name: metrics.recall for metrics in reference_classes}
    reference_name = create_display_names(report.models)[reference.name] if reference else ""
    rows = []
    for metrics in rank_tested_classes(model, report.data):
        reference_recall = reference_recalls.get(metrics.name)
        change = None if reference_recall is None else (metrics.recall or 0) - reference_recall
        row = [
            create_cell(metrics.name),
            create_cell(metrics.test_count, format_count),
            create_cell(metrics.recall, format_percent),
            create_cell(metrics.precision, format_percent),
            create_cell(reference_recall, format_percent),
            create_cell(change, lambda fraction: f"{100 * fraction:+z.1f}"),
        ]
        rows.append(row)
    headings = [
        "Class",
        "Test images",
        "Recall",
        "Precision",
        f"Recall of {reference_name}",
        "Change (points)",
    ]
    return Table(headings, rows).drop_empty_columns()


def build_confusion_table(report: Report, model: ModelResult) -> Table:
    """Return the `MAX_LISTED_CONFUSIONS` commonest confusions of `model`."""
    rows = [
        [
            Cell(confusion.label),
            Cell(confusion.predicted),
            create_cell(confusion.count, format_count),
            create_cell(confusion.count / confusion.test_count, format_percent),
        ]
        for confusion in list_confusions(model, report.data)[:MAX_LISTED_CONFUSIONS]
    ]
    return Table(["True class", "Predicted as", "Images", "Of the true class"], rows)
