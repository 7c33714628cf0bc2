"""`plantcompress export`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from plantcompress.cli import options, output
from plantcompress.cli.exit_codes import ExitCode, get_exit_code
from plantcompress.console import log_warning
from plantcompress.targets import TARGETS

if TYPE_CHECKING:
    from plantcompress.pipeline.conversion import Conversion

EXPORT_FORMATS = [*(name for name, target in TARGETS.items() if target.file_names), "openvino"]


@click.command("export")
@click.argument("model", type=Path)
@click.option(
    "--to",
    "runtime",
    type=click.Choice(EXPORT_FORMATS),
    required=True,
    help="The target runtime.",
)
@click.option(
    "--out",
    "output_path",
    type=Path,
    required=True,
    metavar="PATH",
    help="A .tflite or .xml file, or a directory.",
)
@click.option(
    "--data",
    metavar="PATH",
    help="Evaluate both files on this dataset; exit 1 on a significant drop of over 0.5 accuracy points.",
)
@options.json_option
@options.verbose_option
def export_command(model: Path, runtime: str, output_path: Path, data: str | None, as_json: bool) -> ExitCode:
    """Convert a model for phones, microcontrollers or OpenVINO."""
    from plantcompress.pipeline.conversion import convert_model

    conversion = convert_model(model, runtime, output_path, data)
    if as_json:
        output.print_json(conversion)
    else:
        _print_conversion(conversion, runtime)
    for failure in conversion.failures:
        log_warning(f"Missed: {failure}")
    return get_exit_code(passed=not conversion.failures)


def _print_conversion(conversion: Conversion, runtime: str) -> None:
    from plantcompress.reporting.number_formats import format_number, format_percent, format_size

    output.print_text(
        f"{', '.join(conversion.files)}: {format_size(conversion.size_bytes)}, "
        f"{format_number(conversion.latency_ms)} ms in {conversion.runtime}."
    )
    if runtime == "litert":
        output.print_text(f"Operators: {', '.join(conversion.operators)}.")
        output.print_text(f"tflite-micro arena: {conversion.ram_bytes:,} bytes (computed).")
    if runtime == "c":
        output.print_text(
            f"Firmware: {conversion.size_bytes:,} bytes of flash, {conversion.ram_bytes:,} of RAM (computed)."
        )
    output.print_text(f"Confidence threshold (`unsure_below`): {conversion.unsure_below:g}.")
    if conversion.accuracy is not None:
        output.print_text(
            f"Test accuracy: {format_percent(conversion.accuracy)}; "
            f"model.onnx: {format_percent(conversion.onnx_accuracy)}. "
            f"Top-1 agreement: {format_percent(conversion.agreement)}."
        )
