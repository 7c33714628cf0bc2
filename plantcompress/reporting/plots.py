"""The report's plots. Series differ in marker as well as in color, for color-blind readers.

Margins are fixed, because a layout engine doubles the drawing time.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from plantcompress.evaluation.statistics import compute_wilson_interval
from plantcompress.formats.report import ModelResult

OKABE_ITO_COLORS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000")
MARKERS = "osD^vP*X"
# The two lengths are coprime, so this many consecutive indices have distinct (color, marker) pairs.
STYLE_COUNT = len(OKABE_ITO_COLORS) * len(MARKERS)
CURVE_AXIS_LABELS = {"val_accuracy": "Val accuracy (%)", "loss": "Training loss"}
MAX_CURVE_COUNT = 8
MAX_MARKERS_PER_CURVE = 12
MAX_LABEL_LENGTH = 50
# The size of a panel, its plot area, and the margins of that area, in inches.
PANEL_WIDTH = 3.9
PLOT_WIDTH = 3.1
PLOT_HEIGHT = 2.7
LEFT_MARGIN = 0.65
TOP_MARGIN = 0.1
BOTTOM_MARGIN = 0.5
LEGEND_ROW_HEIGHT = 0.18
MIN_ACCURACY_SPAN_POINTS = 2
REFERENCE_COLOR = "#8a949e"
RC_PARAMS: dict[Any, Any] = {
    "font.size": 9,
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "plantcompress",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "axes.formatter.useoffset": False,
    # A fixed title position saves measuring every tick label again.
    "axes.titley": 1.0,
}
# Dates and version numbers are omitted so that the same report always gives the same bytes.
METADATA_BY_FORMAT = {
    "svg": {"Date": None, "Creator": None, "Format": None, "Type": None},
    "png": {"Software": None},
}


@contextmanager
def use_plot_style() -> Iterator[None]:
    """Apply `RC_PARAMS` within the context. Create and encode figures inside it."""
    with matplotlib.rc_context(RC_PARAMS):
        yield


def encode_figure(figure: Figure, image_format: str) -> bytes:
    """Return `figure` as a file of `image_format`, which is "png" or "svg"."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format=image_format, dpi=130, metadata=METADATA_BY_FORMAT[image_format])
    return buffer.getvalue()


def create_panels(panel_count: int = 1, legend_row_count: int = 0) -> tuple[Figure, list[Axes]]:
    """Return a figure with a row of panels, and space below them for `add_legend`."""
    width = PANEL_WIDTH * panel_count
    bottom = BOTTOM_MARGIN + LEGEND_ROW_HEIGHT * legend_row_count
    height = bottom + PLOT_HEIGHT + TOP_MARGIN
    figure = Figure((width, height))
    lefts = LEFT_MARGIN + PANEL_WIDTH * np.arange(panel_count)
    panels = [
        figure.add_axes((left / width, bottom / height, PLOT_WIDTH / width, PLOT_HEIGHT / height))
        for left in lefts
    ]
    return figure, panels


def add_legend(figure: Figure, column_count: int) -> None:
    """Draw the legend of the first panel below the panels."""
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="lower center", ncols=column_count, borderaxespad=0, columnspacing=1)


def set_accuracy_limits(axes: Axes, percentages: list[float], min_span: float) -> None:
    """Fit the y axis to `percentages`, with at least `min_span` points and no tick beyond 0 or 100."""
    span = min(100, max(1.2 * np.ptp(percentages), min_span))
    center = (min(percentages) + max(percentages)) / 2
    lower_limit = float(np.clip(center - span / 2, 0, 100 - span))
    padding = 0.03 * span
    axes.set_ylim(lower_limit - padding, lower_limit + span + padding)
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))


def get_series_style(index: int) -> dict[str, Any]:
    """Return the color and the marker of the series `index`."""
    return {"color": OKABE_ITO_COLORS[index % len(OKABE_ITO_COLORS)], "marker": MARKERS[index % len(MARKERS)]}


def plot_training_curves(models_by_name: dict[str, ModelResult], metric: str) -> Figure:
    """Plot `metric`, a key of `CURVE_AXIS_LABELS`, by epoch for the first `MAX_CURVE_COUNT` models."""
    plotted = list(models_by_name.items())[:MAX_CURVE_COUNT]
    figure, (axes,) = create_panels(legend_row_count=len(plotted))
    scale = 100 if metric == "val_accuracy" else 1
    for index, (name, model) in enumerate(plotted):
        values = {
            epoch: scale * getattr(metrics, metric)
            for epoch, metrics in enumerate(model.history, start=1)
            if getattr(metrics, metric) is not None
        }
        axes.plot(
            list(values),
            list(values.values()),
            markersize=4,
            markevery=len(values) // MAX_MARKERS_PER_CURVE + 1,
            linewidth=1.2,
            label=_truncate_label(name),
            **get_series_style(index),
        )
    axes.set(xlabel="Epoch", ylabel=CURVE_AXIS_LABELS[metric])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    add_legend(figure, column_count=1)
    return figure


def plot_reliability(model: ModelResult) -> Figure:
    """Plot accuracy against mean confidence for each confidence bin, with 95% Wilson intervals."""
    figure, (axes,) = create_panels(legend_row_count=1)
    confidence, accuracy, _ = 100 * np.array(model.reliability).T
    intervals = [
        compute_wilson_interval(np.arange(count) < round(bin_accuracy * count))
        for _, bin_accuracy, count in model.reliability
    ]
    axes.plot([0, 100], [0, 100], color=REFERENCE_COLOR, linestyle="--", linewidth=1, label="calibrated")
    axes.vlines(confidence, *100 * np.array(intervals).T, color=OKABE_ITO_COLORS[0], linewidth=1, alpha=0.45)
    axes.plot(confidence, accuracy, linestyle="", markersize=5, label="confidence bin", **get_series_style(0))
    axes.set(xlabel="Confidence (%)", ylabel="Test accuracy (%)", xlim=(-3, 103), ylim=(-3, 103))
    add_legend(figure, column_count=2)
    return figure


def plot_coverage(model: ModelResult) -> Figure:
    """Plot the accuracy of the answers against the coverage, and the default operating point."""
    figure, (axes,) = create_panels(legend_row_count=1)
    coverage, accuracy = 100 * np.array(model.coverage_curve).T
    percentages = accuracy.tolist()
    axes.plot(coverage, accuracy, color=OKABE_ITO_COLORS[0], label="most confident first")
    if model.answered_fraction and model.answered_accuracy is not None:
        point = (100 * model.answered_fraction, 100 * model.answered_accuracy)
        axes.plot(*point, linestyle="", label="default threshold", **get_series_style(3))
        percentages.append(point[1])
    axes.set(xlabel="Test images answered (%)", ylabel="Accuracy of the answers (%)", xlim=(-3, 103))
    set_accuracy_limits(axes, percentages, MIN_ACCURACY_SPAN_POINTS)
    add_legend(figure, column_count=2)
    return figure


def plot_embeddings(models_by_title: dict[str, ModelResult]) -> Figure:
    """Plot each model's t-SNE embedding in its own panel."""
    panel_count = len(models_by_title)
    figure = Figure((3.3 * panel_count, 3.3))
    figure.subplots_adjust(left=0.02, right=0.98, bottom=0.02, top=0.9, wspace=0.06)
    for panel_number, (title, model) in enumerate(models_by_title.items(), start=1):
        axes = figure.add_subplot(1, panel_count, panel_number)
        points = np.array(model.embedding)
        style_indices = points[:, 2].astype(int) % STYLE_COUNT
        for style_index in np.unique(style_indices):
            series = points[style_indices == style_index]
            axes.scatter(series[:, 0], series[:, 1], s=12, linewidths=0, **get_series_style(style_index))
        axes.set_title(_truncate_label(title))
        axes.set_axis_off()
    return figure


def _truncate_label(text: str) -> str:
    """Remove unprintable characters, and elide the middle of a label longer than `MAX_LABEL_LENGTH`."""
    label = "".join(filter(str.isprintable, text))
    if len(label) <= MAX_LABEL_LENGTH:
        return label
    return f"{label[: MAX_LABEL_LENGTH // 2]}…{label[1 - MAX_LABEL_LENGTH // 2 :]}"
