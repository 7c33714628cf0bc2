"""`plantcompress explain`."""

from pathlib import Path

import click

from plantcompress.cli import options, output
from plantcompress.console import log_status


@click.command("explain")
@click.argument("source", metavar="RUN|MODEL", type=Path)
@click.argument("image_paths", metavar="[IMAGE_OR_DIRECTORY]...", nargs=-1, type=Path)
@click.option(
    "--out", "output_file", type=Path, required=True, metavar="PAGE.html", help="The page to write."
)
@click.option("--model", "model_name", metavar="NAME", help="A model of RUN. Default: its deliverable.")
@click.option(
    "--data", metavar="PATH", help="Show the errors on this data's test split, not on the run's data."
)
@options.verbose_option
def explain_command(
    source: Path, image_paths: tuple[Path, ...], output_file: Path, model_name: str | None, data: str | None
) -> None:
    """Show a model's errors, or its predictions for images, with heat maps."""
    from plantcompress.pipeline.explanation import write_explanation

    summary = write_explanation(source, image_paths, output_file, model_name=model_name, data=data)
    output.print_text("\n".join(summary))
    log_status(f"Wrote {output_file}.")
