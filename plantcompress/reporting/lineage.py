"""Select the model that a report is about, its ancestors, and the model to compare it with."""

from plantcompress.formats.report import ModelResult, Report
from plantcompress.reporting.deliverable import select_deliverable


def select_headline_model(report: Report, name: str | None = None) -> ModelResult:
    """Return the model or stage `name`, by default the deliverable. Of a sweep, return the best on val."""
    return _select_most_accurate(report.select(name) if name else select_deliverable(report))


def list_lineage(report: Report, model: ModelResult) -> list[ModelResult]:
    """Return the ancestors of `model`, root first, and then `model`.

    The predecessor of a student without a parent is its teacher.
    """
    unvisited = {other.name: other for other in report.models}
    lineage = [model]
    while True:
        predecessor_name = lineage[0].parent or lineage[0].teacher
        if predecessor_name not in unvisited:
            return lineage
        lineage.insert(0, unvisited.pop(predecessor_name))


def list_teachers(report: Report, model: ModelResult) -> list[ModelResult]:
    """Return the teachers of `model` and of its ancestors."""
    teacher_names = {ancestor.teacher for ancestor in list_lineage(report, model)}
    return [other for other in report.models if other.name in teacher_names]


def select_reference_model(report: Report, model: ModelResult) -> ModelResult | None:
    """Return the best teacher of `model` on val, or else its best ancestor, or None if it has neither."""
    candidates = list_teachers(report, model) or list_lineage(report, model)[:-1]
    return _select_most_accurate(candidates) if candidates else None


def _select_most_accurate(models: list[ModelResult]) -> ModelResult:
    return max(models, key=lambda model: model.val_accuracy or 0)
