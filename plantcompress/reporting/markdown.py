"""Render `report.md`, for a pull request or a README."""

import re
from collections.abc import Iterable, Sequence

from plantcompress.console import escape_control_characters
from plantcompress.evaluation.statistics import find_pareto_front
from plantcompress.formats.report import Report
from plantcompress.formats.run_directory import RunDirectory
from plantcompress.reporting import class_tables, study, summary, tables
from plantcompress.reporting.display_names import create_display_names
from plantcompress.reporting.lineage import select_headline_model

# An underscore inside a word is not Markdown syntax. It is left unescaped so that names stay readable.
SPECIAL_CHARACTER_PATTERN = re.compile(r"[\\`*\[\]<>|~&$@#]|(?<![^\W_])_|_(?![^\W_])")
# Keeps the file within the size limit of a pull request comment.
MAX_LISTED_CLASSES = 100


def escape_markdown(text: str) -> str:
    """Collapse whitespace in `text` and escape control characters and Markdown syntax."""
    single_line = escape_control_characters(" ".join(text.split()))
    return SPECIAL_CHARACTER_PATTERN.sub(r"\\\g<0>", single_line)


def render_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], alignment: str = "--:", text_column_count: int = 1
) -> str:
    """Return a table with escaped cells. `alignment` is the delimiter of the columns after the text ones."""
    delimiters = ["---"] * text_column_count + [alignment] * (len(headings) - text_column_count)
    delimiter_row = "|" + "|".join(delimiters) + "|"
    return "\n".join([_render_row(headings), delimiter_row, *map(_render_row, rows)])


def render_markdown(report: Report) -> str:
    """Return `report.md`. It links to the plots in its own directory."""
    notes = ["★ marks the Pareto front.", *summary.list_model_notes(report)]
    blocks = [
        f"# {escape_markdown(report.recipe)}",
        "\n".join(f"- **Failed:** {escape_markdown(failure)}" for failure in report.failures),
        escape_markdown(" ".join(summary.describe_result(report))),
        _render_cells(tables.build_overview_table(report, find_pareto_front(report.models))),
        f"![Test accuracy against size, GFLOPs and latency]({RunDirectory.TRADEOFF_PLOT_NAME})",
        _render_list(notes),
    ]
    study_rows = study.build_study_rows(report)
    if study_rows:
        blocks.append(render_table(study.STUDY_HEADINGS, study_rows))
    if study.select_embedded_models(report):
        blocks.append(f"![t-SNE of the test images' embeddings]({RunDirectory.EMBEDDING_PLOT_NAME})")
    column_groups = (
        tables.QUALITY_COLUMNS,
        tables.CONFIDENCE_COLUMNS,
        tables.list_robustness_columns(report),
        tables.COMPUTE_COLUMNS,
    )
    blocks += [
        *_render_class_results(report),
        "<details><summary>More metrics</summary>",
        *(_render_cells(tables.build_model_table(report, columns)) for columns in column_groups),
        "</details>",
        _render_list(summary.describe_provenance(report)),
    ]
    return "\n\n".join(block for block in blocks if block) + "\n"


def _render_class_results(report: Report) -> list[str]:
    model = select_headline_model(report)
    table = class_tables.build_class_table(report, model)
    if not table.rows:
        return []
    blocks = [
        f"## Recall and precision of {escape_markdown(create_display_names(report.models)[model.name])}",
        _render_cells(tables.Table(table.headings, table.rows[:MAX_LISTED_CLASSES])),
    ]
    if len(table.rows) > MAX_LISTED_CLASSES:
        blocks.append(
            f"These are the {MAX_LISTED_CLASSES} lowest recalls. [{RunDirectory.CSV_NAME}]"
            f"({RunDirectory.CSV_NAME}) has all {len(table.rows):,} classes."
        )
    return [*blocks, _render_cells(class_tables.build_confusion_table(report, model))]


def _render_row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(map(escape_markdown, cells)) + " |"


def _render_list(sentences: Iterable[str]) -> str:
    return "\n".join(f"- {escape_markdown(sentence)}" for sentence in sentences)


def _render_cells(table: tables.Table) -> str:
    if not table.rows:
        return ""
    return render_table(table.headings, table.list_text_rows(), text_column_count=table.count_text_columns())
