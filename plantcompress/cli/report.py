"""`plantcompress report`."""

from pathlib import Path

import click

from plantcompress.cli import options, output
from plantcompress.console import log_status


@click.command("report")
@click.argument("run_paths", metavar="RUN...", nargs=-1, required=True, type=Path)
@click.option(
    "--out", "output_directory", type=Path, metavar="DIR", help="Write HTML, Markdown, CSV and JSON here."
)
@options.timings_option
@options.json_option
@options.verbose_option
def report_command(
    run_paths: tuple[Path, ...], output_directory: Path | None, timing_files: tuple[Path, ...], as_json: bool
) -> None:
    """Show a run's report, or merge several runs into one."""
    from plantcompress.formats.run_directory import RunDirectory
    from plantcompress.reporting.merge import merge_runs
    from plantcompress.reporting.render import publish_report
    from plantcompress.reporting.timings import add_timings

    report = merge_runs(list(run_paths), output_directory)
    report = add_timings(report, timing_files)
    if output_directory:
        publish_report(output_directory, report)
        log_status(f"Wrote {RunDirectory(output_directory).html_file}.")
    output.print_report(report, as_json)
