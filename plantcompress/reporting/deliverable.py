"""Find the models that a run delivers."""

from plantcompress.formats.report import ModelResult, Report, get_stage_name


def get_deliverable_name(report: Report) -> str:
    """Return the model or stage that the run delivers. `--only` may have left it out of `report.models`."""
    checked_name = report.check.model if report.check else None
    return checked_name or report.deliverable or get_stage_name(report.select(None)[0].name)


def select_deliverable(report: Report) -> list[ModelResult]:
    """Return the models of the run's deliverable, or those of its last stage if it was not built."""
    name = get_deliverable_name(report)
    return report.select(name if has_model(report, name) else None)


def has_model(report: Report, name: str) -> bool:
    """Return whether `name` is a model or a stage of `report`."""
    return any(name in (model.name, get_stage_name(model.name)) for model in report.models)
