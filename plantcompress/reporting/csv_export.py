"""CSV renderings of reports and predictions, with formulas and control characters escaped."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from plantcompress.console import escape_control_characters
from plantcompress.formats.report import DataSummary, ModelResult, Report
from plantcompress.reporting.class_metrics import find_majority_class, list_class_metrics, rank_tested_classes

if TYPE_CHECKING:
    from plantcompress.inference.prediction import Prediction

LEADING_COLUMNS = (
    "name",
    "stage",
    "parent",
    "teacher",
    "file",
    "accuracy",
    "size_bytes",
    "params",
    "gflops",
    "latency_ms",
)
LIST_FIELDS = {
    "class_precision",
    "reliability",
    "coverage_curve",
    "collapsed_classes",
    "class_recall",
    "confusion",
    "correct",
    "history",
    "embedding",
    "licences",
    "notes",
    "devices",
}
OPTIONAL_NESTED_FIELDS = ("quantization", "pruning", "gain_over_control")
FORMULA_PREFIXES = ("=", "+", "-", "@")


def render_csv(rows: Sequence[Mapping[str, object]]) -> str:
    """Return `rows` as CSV with a header. The columns are all keys, in order of first appearance."""
    headings = list(dict.fromkeys(key for row in rows for key in row))
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(_escape_cell(heading) for heading in headings)
    for row in rows:
        writer.writerow(_escape_cell(row.get(heading)) for heading in headings)
    return buffer.getvalue()


def render_report_csv(report: Report) -> str:
    """Return `report.csv`, with one row for each model."""
    rows = [_flatten_model(model) for model in report.models]
    # Every row gets every model column first, so that the many class columns are the last.
    empty_row = dict.fromkeys(heading for row in rows for heading in row)
    class_cells = [_flatten_class_metrics(model, report.data) for model in report.models]
    return render_csv([empty_row | row | cells for row, cells in zip(rows, class_cells, strict=True)])


def render_predictions_csv(predictions: Sequence[Prediction]) -> str:
    """Return one row for each image. Classes after the first are in `label_RANK` and `confidence_RANK`."""
    rows = []
    for prediction in predictions:
        row = {
            "path": prediction.path,
            "label": prediction.label,
            "confidence": prediction.confidence,
            "unsure": str(prediction.unsure).lower(),
        }
        for rank, alternative in enumerate(prediction.top[1:], start=2):
            row[f"label_{rank}"] = alternative.label
            row[f"confidence_{rank}"] = alternative.confidence
        rows.append(row)
    return render_csv(rows)


def _escape_cell(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    text = escape_control_characters(cell, keep_newlines=False)
    return f"'{text}" if cell.lstrip().startswith(FORMULA_PREFIXES) else text


def _flatten_model(model: ModelResult) -> dict[str, Any]:
    """Return the cells of one row. A nested field becomes columns named `FIELD.KEY`."""
    row: dict[str, Any] = dict.fromkeys(LEADING_COLUMNS)
    for field, value in model.model_dump(exclude=LIST_FIELDS).items():
        if isinstance(value, tuple):
            row[f"{field}.low"], row[f"{field}.high"] = value
        elif isinstance(value, dict):
            for key, item in value.items():
                row[f"{field}.{key}"] = " ".join(item) if isinstance(item, list) else item
        elif field not in OPTIONAL_NESTED_FIELDS:
            row[field] = value
    for timing in model.devices:
        row[f"latency_ms on {timing.machine}"] = timing.latency_ms
    return row


def _flatten_class_metrics(model: ModelResult, data: DataSummary) -> dict[str, Any]:
    """Return the worst class, the baseline, and `recall.CLASS` and `precision.CLASS` for each class."""
    ranked_classes = rank_tested_classes(model, data)
    majority = find_majority_class(data)
    cells: dict[str, Any] = {
        "worst_class": ranked_classes[0].name if ranked_classes else None,
        "majority_baseline": majority[1] if majority else None,
    }
    for metrics in list_class_metrics(model, data):
        cells[f"recall.{metrics.name}"] = metrics.recall
        cells[f"precision.{metrics.name}"] = metrics.precision
    return cells
