"""Print results to stdout. Status messages go to stderr, through `plantcompress.console`."""

import json
import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import click

from plantcompress.console import escape_control_characters, log_warning

if TYPE_CHECKING:
    from plantcompress.formats.report import Report

# The console width when stdout is a file or a pipe, where rows must not wrap.
UNWRAPPED_WIDTH = 10_000
# A narrower terminal gets the table of models without its least used columns.
FULL_TABLE_WIDTH = 110


def print_text(text: str) -> None:
    """Print `text` with its control characters escaped."""
    click.echo(escape_control_characters(text))


def print_json(document: object) -> None:
    """Print `document` as JSON. A dataclass becomes an object of its fields."""
    click.echo(json.dumps(document, indent=1, default=vars))


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], left_aligned_count: int = 1
) -> None:
    """Print a table whose first `left_aligned_count` columns are left-aligned, and the rest right-aligned."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="left" if index < left_aligned_count else "right", overflow="fold")
    for row in rows:
        table.add_row(*(escape_control_characters(str(cell)) for cell in row))
    width = None if sys.stdout.isatty() else UNWRAPPED_WIDTH
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)


def print_report(report: Report, as_json: bool) -> None:
    """Print `report` as JSON or as a table with a summary, and log its failures."""
    if as_json:
        click.echo(report.model_dump_json(ensure_ascii=True))
    else:
        _print_model_table(report)
        _print_summary(report)
    for failure in report.failures:
        log_warning(f"Missed: {failure}")


def print_firmware_report(report: Report) -> None:
    """Print each model's flash, RAM and instructions. This machine's latency says nothing about a board."""
    from plantcompress.reporting.number_formats import MISSING_VALUE, format_percent
    from plantcompress.reporting.summary import list_model_notes

    rows = []
    for model in report.models:
        counts = (model.size_bytes, model.ram_bytes, model.instruction_count)
        cells = [MISSING_VALUE if count is None else f"{count:,}" for count in counts]
        rows.append([model.name, format_percent(model.accuracy), *cells])
    print_table(["Model", "Test", "Flash, bytes", "RAM, bytes", "Instructions"], rows)
    print_text("\n".join(["", *list_model_notes(report)]))


def _print_model_table(report: Report) -> None:
    from plantcompress.reporting.tables import build_model_table, list_headline_columns

    is_compact = sys.stdout.isatty() and shutil.get_terminal_size().columns < FULL_TABLE_WIDTH
    table = build_model_table(report, list_headline_columns(report, is_compact))
    print_table(table.headings, table.list_text_rows(), table.count_text_columns())


def _print_summary(report: Report) -> None:
    from plantcompress.reporting.summary import describe_latency_setup, describe_result, list_model_notes

    lines = ["", *describe_result(report), *list_model_notes(report), describe_latency_setup(report)]
    if report.data.synthetic:
        lines.append(str(report.data.credit))
    print_text("\n".join(lines))
