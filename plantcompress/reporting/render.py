"""Render a report in every format, and publish the files."""

from functools import partial
from pathlib import Path
from typing import Any

from plantcompress.cache import compute_digest, get_or_build_entry, hash_source_code
from plantcompress.errors import InputError
from plantcompress.formats.publishing import list_report_files, publish_files
from plantcompress.formats.report import Report
from plantcompress.formats.run_directory import RunDirectory
from plantcompress.reporting.csv_export import render_report_csv
from plantcompress.reporting.markdown import render_markdown
from plantcompress.reporting.study import select_embedded_models

RENDERING_MODULES = ("reporting", "formats", "evaluation.statistics")


def render_report_files(report: Report) -> dict[str, Path]:
    """Return the rendered files by name. They are cached, since plotting takes seconds."""
    code_digest = hash_source_code(RENDERING_MODULES, ("matplotlib",))
    cache_key = compute_digest(report.model_dump_json(), code_digest)
    directory = get_or_build_entry("report", cache_key, partial(_write_report_files, report))
    return {name: directory / name for name in RunDirectory.RENDERED_NAMES if (directory / name).exists()}


def publish_report(output_directory: Path, report: Report) -> None:
    """Write the renderings of `report`, without models, to `output_directory`.

    A directory that contains models accepts only its own report, optionally with new device timings.
    """
    files = render_report_files(report)
    run = RunDirectory(output_directory)
    if run.models_directory.exists():
        if _dump_without_device_timings(run.read_report()) != _dump_without_device_timings(report):
            raise InputError(
                f"{output_directory} contains the models of a run with a different report. "
                "Choose another output directory."
            )
        # The run's other files are published as themselves, since `publish_files` removes unlisted ones.
        run_paths = list_report_files(report)
        existing_files = {path: run.path / path for path in run_paths if (run.path / path).is_file()}
        files = existing_files | files
    publish_files(output_directory, report.recipe, files)


def _write_report_files(report: Report, directory: Path) -> None:
    # Imported here so that a cache hit does not load matplotlib.
    from plantcompress.reporting import plots, tradeoff_plot
    from plantcompress.reporting.html import render_html

    with plots.use_plot_style():
        tradeoff_png = plots.encode_figure(tradeoff_plot.plot_tradeoffs(report), "png")
        (directory / RunDirectory.TRADEOFF_PLOT_NAME).write_bytes(tradeoff_png)
        embedded_models = select_embedded_models(report)
        if embedded_models:
            embedding_png = plots.encode_figure(plots.plot_embeddings(embedded_models), "png")
            (directory / RunDirectory.EMBEDDING_PLOT_NAME).write_bytes(embedding_png)
        (directory / RunDirectory.HTML_NAME).write_text(render_html(report), "utf-8")
    (directory / RunDirectory.MARKDOWN_NAME).write_text(render_markdown(report), "utf-8")
    (directory / RunDirectory.CSV_NAME).write_text(render_report_csv(report), "utf-8")
    (directory / RunDirectory.REPORT_NAME).write_text(report.model_dump_json() + "\n", "utf-8")


def _dump_without_device_timings(report: Report) -> dict[str, Any]:
    return report.model_dump(exclude={"models": {"__all__": {"devices"}}})
