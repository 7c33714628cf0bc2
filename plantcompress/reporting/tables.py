"""The tables of models, shared by the terminal, Markdown and HTML renderings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any

from plantcompress.formats.report import ModelResult, Report
from plantcompress.reporting.display_names import create_display_names, remove_weights_tag
from plantcompress.reporting.number_formats import (
    MISSING_VALUE,
    format_count,
    format_interval,
    format_milliseconds,
    format_number,
    format_percent,
    format_size,
)


@dataclass(frozen=True)
class Cell:
    """The text of a table cell. `sort_key` is None for text and for a missing value."""

    text: str
    sort_key: float | None = None
    tooltip: str = ""


@dataclass(frozen=True)
class Table:
    """Rows of cells. The first cell of a row names it."""

    headings: list[str]
    rows: list[list[Cell]]

    def drop_empty_columns(self) -> Table:
        """Return the table without the columns that have no value, and without rows if only names remain."""
        indices = [
            index
            for index in range(len(self.headings))
            if index == 0 or any(row[index].text != MISSING_VALUE for row in self.rows)
        ]
        rows = [[row[index] for index in indices] for row in self.rows] if len(indices) > 1 else []
        return Table([self.headings[index] for index in indices], rows)

    def list_text_rows(self) -> list[list[str]]:
        """Return the text of every cell."""
        return [[cell.text for cell in row] for row in self.rows]

    def count_text_columns(self) -> int:
        """Return the number of leading columns without numbers, which are aligned to the left."""
        has_numbers = [
            any(cell.sort_key is not None for cell in cells) for cells in zip(*self.rows, strict=True)
        ]
        return [*has_numbers, True].index(True)


def create_cell(value: Any, format_value: Callable[[Any], str] = str) -> Cell:
    """Return the cell of a string, a number, None or an interval, which sorts by its lower bound."""
    if value is None:
        return Cell(MISSING_VALUE)
    if isinstance(value, str):
        return Cell(format_value(value))
    return Cell(format_value(value), sort_key=value[0] if isinstance(value, tuple) else value)


@dataclass(frozen=True)
class Column:
    """A column of a table with one row for each model. `get_value` returns None for a missing value."""

    title: str
    get_value: Callable[[ModelResult], Any]
    format_value: Callable[[Any], str]


PARAMETER_COLUMN = Column("Params", attrgetter("params"), format_count)
GFLOPS_COLUMN = Column("GFLOPs", attrgetter("gflops"), format_number)
QUALITY_COLUMNS = [
    Column("Test, 95% interval", attrgetter("accuracy_interval"), format_interval),
    Column("Val, 95% interval", attrgetter("val_interval"), format_interval),
    Column("Macro recall", attrgetter("macro_recall"), format_percent),
    Column("Macro F1", attrgetter("macro_f1"), format_percent),
    Column("Top-5", attrgetter("top5_accuracy"), format_percent),
    Column("Worst class recall", attrgetter("worst_class_recall"), format_percent),
    Column("Agreement with teacher or parent", attrgetter("teacher_agreement"), format_percent),
]
CONFIDENCE_COLUMNS = [
    Column("Answered", attrgetter("answered_fraction"), format_percent),
    Column("Accuracy when answered", attrgetter("answered_accuracy"), format_percent),
    Column("Calibration error", attrgetter("calibration_error"), format_percent),
    Column("Temperature", attrgetter("calibration_temperature"), format_number),
]
COMPUTE_COLUMNS = [
    Column("MACs", lambda model: model.macs or None, lambda count: format_number(count / 1e6, " M")),
    Column("Peak activations", lambda model: model.peak_activation_bytes or None, format_size),
    Column("p95 latency", attrgetter("latency_p95_ms"), format_milliseconds),
    Column("Images per second", attrgetter("throughput_per_s"), format_number),
    Column("CPU time", attrgetter("cpu_ms"), format_milliseconds),
    Column("Energy", attrgetter("energy_mj"), partial(format_number, unit=" mJ")),
    Column("Stage time", attrgetter("stage_seconds"), partial(format_number, unit=" s")),
]


def list_headline_columns(report: Report, is_compact: bool = False) -> list[Column]:
    """Return the main columns, and a latency column for each other machine with timings in `report`.

    `is_compact` leaves out the parameter count and GFLOPs, for a narrow terminal.
    """
    machine_names = dict.fromkeys(str(timing.machine) for model in report.models for timing in model.devices)
    return [
        Column("Architecture", attrgetter("arch"), remove_weights_tag),
        Column("Input", lambda model: model.image_size or None, "{} px".format),
        Column("Test", attrgetter("accuracy"), format_percent),
        Column("Val", attrgetter("val_accuracy"), format_percent),
        Column("Size", attrgetter("size_bytes"), format_size),
        Column("RAM", attrgetter("ram_bytes"), format_size),
        *([] if is_compact else [PARAMETER_COLUMN, GFLOPS_COLUMN]),
        Column("Latency", attrgetter("latency_ms"), format_milliseconds),
        *(Column(f"On {name}", partial(_get_latency, name), format_milliseconds) for name in machine_names),
    ]


def list_robustness_columns(report: Report) -> list[Column]:
    """Return the accuracy under each corruption, their mean, and the accuracy on each extra test set."""

    def create_columns(field: str, title_format: str) -> list[Column]:
        keys = dict.fromkeys(key for model in report.models for key in getattr(model, field))
        return [
            Column(title_format.format(key), partial(_get_entry, field, key), format_percent) for key in keys
        ]

    return [
        *create_columns("accuracy_under", "Sample, {}"),
        Column("Robustness", attrgetter("robustness"), format_percent),
        *create_columns("extra_tests", "{}"),
    ]


def build_model_table(report: Report, columns: Sequence[Column]) -> Table:
    """Return one row for each model, under its display name, without the empty ones of `columns`."""
    display_names = create_display_names(report.models)
    rows = []
    for model in report.models:
        cells = [create_cell(column.get_value(model), column.format_value) for column in columns]
        rows.append([Cell(display_names[model.name], tooltip=model.name), *cells])
    return Table(["Model", *(column.title for column in columns)], rows).drop_empty_columns()


def build_overview_table(report: Report, front: Sequence[ModelResult]) -> Table:
    """Return the headline table. Rows have the numbers that the plots use, and a star if in `front`."""
    table = build_model_table(report, list_headline_columns(report))
    front_names = {model.name for model in front}
    for number, (model, row) in enumerate(zip(report.models, table.rows, strict=True), start=1):
        star = " ★" if model.name in front_names else ""
        row[0] = replace(row[0], text=f"{number}. {row[0].text}{star}")
    return table


def _get_latency(machine_name: str, model: ModelResult) -> float | None:
    return next((timing.latency_ms for timing in model.devices if str(timing.machine) == machine_name), None)


def _get_entry(field: str, key: str, model: ModelResult) -> object:
    return getattr(model, field).get(key)
