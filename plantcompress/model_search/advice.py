"""Conclusions from the models of a finished search: whether it failed, and what would improve it."""

import math

from plantcompress.evaluation.statistics import compute_chance_recall, is_near_chance
from plantcompress.formats.report import ModelResult, Report
from plantcompress.reporting.number_formats import format_percent, format_size

MIN_MEANINGFUL_GAIN = 0.005
# After a shorter training, equal accuracies do not show that the network has converged.
MIN_CONCLUSIVE_EPOCH_FRACTION = 0.5


def check_above_chance(model: ModelResult) -> list[str]:
    """Return a failure if the macro recall, which a constant prediction cannot raise, is near chance."""
    class_count = sum(recall is not None for recall in model.class_recall)
    if model.macro_recall is None or not is_near_chance(model.macro_recall, class_count):
        return []
    chance = compute_chance_recall(class_count)
    return [
        f"{model.name}: macro recall {format_percent(model.macro_recall)} is near chance "
        f"({format_percent(chance)}). Run `plantcompress audit`, or raise --time or the budget."
    ]


def advise_on_time(
    report: Report, short_run: ModelResult, long_run: ModelResult, *, default_epochs: int, max_epochs: int
) -> str:
    """Compare the validation accuracy of one network after its trial and after its full training."""
    epoch_count = len(long_run.history)
    if epoch_count < MIN_CONCLUSIVE_EPOCH_FRACTION * default_epochs:
        return (
            f"More time would probably help: training ran {epoch_count} of {default_epochs} default epochs."
        )
    is_time_limited = epoch_count < max_epochs
    gain = _compute_gain(long_run, short_run)
    evidence = (
        f"validation accuracy went from {format_percent(short_run.val_accuracy)} after the trial "
        f"to {format_percent(long_run.val_accuracy)} after full training"
    )
    if is_time_limited and _is_significant(report, gain, long_run):
        return f"More time would probably help: {evidence}, and the time limit ended that."
    if is_time_limited:
        return f"More time would probably not help: {evidence}."
    return f"More time would probably not help: {evidence}, which ran all its epochs."


def advise_on_size(report: Report, best: ModelResult) -> str:
    """Compare `best` with the most accurate model that has more parameters or more bits."""
    larger_models = [model for model in report.models if model.size_bytes > best.size_bytes]
    rival = max(larger_models, key=lambda model: model.val_accuracy or 0, default=best)
    evidence = (
        f"{rival.name} ({format_size(rival.size_bytes)}) has a validation accuracy of "
        f"{format_percent(rival.val_accuracy)}, against {format_percent(best.val_accuracy)}"
    )
    if _is_significant(report, _compute_gain(rival, best), best):
        return f"More bytes would probably help: {evidence}."
    if any(model.arch != best.arch and model.params > best.params for model in larger_models):
        return f"More bytes would probably not help: no larger model was clearly better; {evidence}."
    return (
        "Quantization lost no clear accuracy. Whether a larger network would help is unknown: none was tried."
    )


def _compute_gain(model: ModelResult, reference: ModelResult) -> float:
    return (model.val_accuracy or 0) - (reference.val_accuracy or 0)


def _is_significant(report: Report, gain: float, model: ModelResult) -> bool:
    """Return whether `gain` exceeds one standard error of the validation accuracy of `model`."""
    accuracy = model.val_accuracy or 0
    standard_error = math.sqrt(accuracy * (1 - accuracy) / sum(report.data.counts["val"]))
    return gain > max(standard_error, MIN_MEANINGFUL_GAIN)
