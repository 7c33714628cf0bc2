"""Plot test accuracy against size, GFLOPs and latency, with intervals and labels that do not overlap."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, Locator, LogLocator, MaxNLocator, NullLocator

from plantcompress.evaluation.statistics import COST_METRICS, find_pareto_front
from plantcompress.formats.report import CONTROL_SUFFIX, ModelResult, Report
from plantcompress.recipe.stage_table import STAGES
from plantcompress.reporting import plots
from plantcompress.reporting.display_names import create_display_names
from plantcompress.reporting.number_formats import format_number
from plantcompress.reporting.pairing import count_test_images
from plantcompress.reporting.point_labels import draw_point_labels

COST_AXIS_LABELS = {"size_bytes": "File size", "gflops": "GFLOPs", "latency_ms": "Latency (ms)"}
# One test image spans at most the inverse of this of the accuracy axis.
MIN_ACCURACY_SPAN_IMAGES = 40
# The cost axis spans at least this ratio, so that timing noise does not look like a difference.
MIN_COST_RATIO = 2
# With more models or longer names, the points have the numbers of the table's rows.
MAX_NAMED_MODELS = 10
MAX_NAME_LENGTH = 20
LEGEND_ENTRIES_PER_PANEL = 4


def plot_tradeoffs(report: Report, cost_metrics: tuple[str, ...] = COST_METRICS) -> Figure:
    """Plot test accuracy against each of `cost_metrics`, with its Pareto front."""
    column_count = LEGEND_ENTRIES_PER_PANEL * len(cost_metrics)
    legend_entry_count = len(set(map(_get_kind, report.models))) + 1
    figure, panels = plots.create_panels(len(cost_metrics), math.ceil(legend_entry_count / column_count))
    for axes, cost_metric in zip(panels, cost_metrics, strict=True):
        _draw_tradeoff(axes, report, cost_metric)
    plots.add_legend(figure, column_count)
    return figure


def _draw_tradeoff(axes: Axes, report: Report, cost_metric: str) -> None:
    models = report.models
    points = np.array([_get_point(model, cost_metric) for model in models])
    intervals = 100 * np.array([model.accuracy_interval or (model.accuracy or 0,) * 2 for model in models])
    front = sorted(_get_point(model, cost_metric) for model in find_pareto_front(models, (cost_metric,)))

    axes.set(xscale="log", xlabel=COST_AXIS_LABELS[cost_metric], ylabel="Test accuracy (%), 95% interval")
    _configure_cost_axis(axes, points[:, 0], cost_metric)
    test_count = count_test_images(report.data)
    min_span = max(plots.MIN_ACCURACY_SPAN_POINTS, 100 * MIN_ACCURACY_SPAN_IMAGES / max(test_count, 1))
    plots.set_accuracy_limits(axes, intervals.ravel().tolist(), min_span)

    # Every known kind has an entry, so that a kind has the same style in every report.
    kinds = np.array([_get_kind(model) for model in models])
    for index, kind in enumerate(dict.fromkeys([*STAGES, "control", *kinds])):
        is_kind = kinds == kind
        if is_kind.any():
            style = plots.get_series_style(index)
            axes.vlines(points[is_kind, 0], *intervals[is_kind].T, color=style["color"], lw=1, alpha=0.45)
            axes.plot(*points[is_kind].T, linestyle="", markersize=6, label=kind, zorder=3, **style)
    axes.step(
        *np.array(front).T,
        where="post",
        label="Pareto front",
        color=plots.REFERENCE_COLOR,
        linestyle="--",
        linewidth=0.9,
    )
    draw_point_labels(axes, _list_labels(models), points, intervals)


def _get_point(model: ModelResult, cost_metric: str) -> tuple[float, float]:
    # A logarithmic axis has no position for a cost that was rounded to zero.
    return getattr(model, cost_metric) or 1e-6, 100 * (model.accuracy or 0)


def _get_kind(model: ModelResult) -> str:
    return "control" if model.name.endswith(CONTROL_SUFFIX) else model.stage


def _list_labels(models: list[ModelResult]) -> list[str]:
    names = list(create_display_names(models).values())
    if len(names) == len(models) <= MAX_NAMED_MODELS and max(map(len, names)) <= MAX_NAME_LENGTH:
        return names
    return [str(number) for number in range(1, len(models) + 1)]


def _configure_cost_axis(axes: Axes, costs: np.ndarray, cost_metric: str) -> None:
    exponents = np.log10(costs)
    decade_count = 1.4 * max(np.ptp(exponents), math.log10(MIN_COST_RATIO))
    center = (exponents.min() + exponents.max()) / 2
    axes.set_xlim(10 ** (center - decade_count / 2), 10 ** (center + decade_count / 2))
    locator: Locator
    if decade_count > 2:
        locator = LogLocator(subs=(1,), numticks=6)
    elif decade_count > 1.2:
        locator = LogLocator(subs=(1, 3))
    elif decade_count > 0.8:
        locator = LogLocator(subs=(1, 2, 5))
    else:
        locator = MaxNLocator(4)
    format_tick = _format_size_tick if cost_metric == "size_bytes" else format_number
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _position: format_tick(value)))
    axes.xaxis.set_minor_locator(NullLocator())


def _format_size_tick(byte_count: float) -> str:
    if byte_count >= 1e6:
        return f"{byte_count / 1e6:g} MB"
    return f"{byte_count / 1e3:g} KB"
